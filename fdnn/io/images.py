"""Decoding of image files to upright 8-bit sRGB, encoding, and conversion to and from tensors."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional as F

from ..errors import FDNNError
from .color import convert_to_srgb
from .files import atomic_write
from .formats import IMAGE_SUFFIXES as IMAGE_SUFFIXES
from .formats import FileInput, open_image_file, translate_decoder_errors
from .limits import MAX_PIXELS as MAX_PIXELS
from .limits import validate_size
from .metadata import Metadata, extract_metadata, make_save_options

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"
PACKAGE_DIRECTORY = str(Path(__file__).parent.parent)


@dataclass(frozen=True, eq=False)
class Page:
    """An image as `load_image` returns it, and the fields that its outputs keep. `load_image` does not copy it."""

    image: Image.Image
    metadata: Metadata


ImageInput = FileInput | Image.Image | np.ndarray | Page


def load_image(source: ImageInput) -> Image.Image:
    """Returns a new RGB image (RGBA if `source` has transparency): EXIF-rotated, in sRGB and without metadata.

    Of a file with several pages or frames it returns the first, with a warning.
    """
    if isinstance(source, Page):
        return source.image
    if isinstance(source, np.ndarray):
        source = _convert_array(source)
    if isinstance(source, Image.Image):
        try:
            with translate_decoder_errors():
                return _normalize_image(source)
        except AssertionError:  # Pillow asserts that the file is open
            raise FDNNError("The PIL image's file is closed. Call its load() before closing it.") from None
    with open_image_file(source) as file:
        if len(file.pages) > 1 or file.is_animated:
            remedy = "fdnn.video.destylize_video" if file.is_animated else "fdnn.load_pages"
            message = f"Only the first of the file's {'frames' if file.is_animated else 'pages'} is read. Use {remedy}."
            warnings.warn(message, skip_file_prefixes=(PACKAGE_DIRECTORY,), stacklevel=2)
        return _normalize_image(file.pages[0](), in_place=True)


def load_pages(source: FileInput) -> Iterator[Image.Image]:
    """Yields each page of a file as `load_image` would return it. TIFF, HEIC and stereo JPEG can have several."""
    return (page.image for page in read_pages(source))


def read_pages(source: FileInput) -> Iterator[Page]:
    """Decodes one page at a time."""
    with open_image_file(source) as file:
        for open_page in file.pages:
            validate_size((image := open_page()).size)  # reading a PNG's metadata may decode it
            metadata = extract_metadata(image)
            yield Page(_normalize_image(image, in_place=len(file.pages) == 1), metadata)


def read_metadata(source: FileInput) -> Metadata:
    """Returns the fields of an image file that its outputs keep. Call it only on a file that `load_image` accepts."""
    with open_image_file(source) as file:
        return extract_metadata(file.pages[0]())


def _convert_array(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise FDNNError(f"An array must be uint8 and height x width x 3 (RGB), not {array.dtype} {array.shape}.")
    return Image.fromarray(array)


def _normalize_image(image: Image.Image, in_place: bool = False) -> Image.Image:
    validate_size(image.size)
    tiff_tags = getattr(image, "tag_v2", {})
    if in_place and image.mode == "RGB":
        ImageOps.exif_transpose(image, in_place=True)
        image = image._new(image.im)  # detaches the pixels from the file: a copy would cost as much as decoding
    else:
        image = ImageOps.exif_transpose(image)  # always copies, so the caller's image is not modified
    return convert_to_srgb(image, tiff_tags)


def composite_on_white(image: Image.Image) -> Image.Image:
    """Converts RGBA to RGB, so that color under transparent pixels has no effect. Returns an RGB `image` itself."""
    if image.mode == "RGB":
        return image
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=image)
    return background


def encode_image(image: Image.Image, file: Path | IO[bytes], suffix: str, metadata: Metadata | None = None) -> None:
    """Writes JPEG to `file` if `suffix` is .jpg or .jpeg, and PNG otherwise."""
    is_jpeg = suffix.lower() in (".jpg", ".jpeg")
    image_format, options = ("JPEG", {"quality": 95}) if is_jpeg else ("PNG", {"compress_level": 1})
    image.save(file, image_format, **options, **(make_save_options(metadata, image_format) if metadata else {}))


def encode_pages(pages: Iterable[Page], path: Path) -> None:
    """Writes a lossless multi-page TIFF, one page at a time."""
    from .tiff import write_tiff_pages  # tifffile and imagecodecs are slow to import

    write_tiff_pages(((page.image, page.metadata) for page in pages), path)


def save_image(image: Image.Image, path: Path, metadata: Metadata | None = None) -> None:
    """Writes JPEG or PNG atomically, according to the suffix of `path`."""
    with atomic_write(path) as temporary_path:
        encode_image(image, temporary_path, path.suffix, metadata)


def _stack_images(images: Iterable[Image.Image]) -> np.ndarray:
    return np.stack([np.asarray(image) for image in images]).transpose(0, 3, 1, 2)


def to_uint8_tensor(images: Iterable[Image.Image]) -> Tensor:
    """Converts RGB images of one size to N x 3 x H x W uint8."""
    return torch.from_numpy(_stack_images(images))


def to_float_tensor(images: Iterable[Image.Image]) -> Tensor:
    """Converts RGB images of one size to N x 3 x H x W float32 in [0, 1]."""
    # NumPy divides on one thread. PyTorch's idle threads would spin on the cores that ONNX Runtime needs next.
    return torch.from_numpy(_stack_images(images) / np.float32(255))


def to_pil_images(batch: Tensor) -> list[Image.Image]:
    """Converts N x 3 x H x W to RGB images. Values outside [0, 1] are clipped."""
    return [Image.fromarray(pixels) for pixels in quantize_to_uint8(255 * batch.detach().float().cpu().numpy())]


def quantize_to_uint8(values: np.ndarray) -> np.ndarray:
    """Converts N x C x H x W floats in [0, 255] to N x H x W x C uint8."""
    return np.ascontiguousarray(values.round().clip(0, 255).astype(np.uint8).transpose(0, 2, 3, 1))


def make_image_grid(rows: Sequence[Tensor]) -> Image.Image:
    """Returns a grid with one row for each N x 3 x S x S batch. Short rows are padded with white."""
    strips = [torch.cat(list(row.float().cpu()), 2) for row in rows]
    width = max(strip.shape[2] for strip in strips)
    strips = [F.pad(strip, (0, width - strip.shape[2]), value=1) for strip in strips]
    return to_pil_images(torch.cat(strips, 1)[None])[0]
