"""Opening of image files: the accepted formats, their pages, and one error type for every decoder."""

import io
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import pillow_heif
from PIL import Image, UnidentifiedImageError

from ..errors import FDNNError
from .limits import TOO_LARGE_MESSAGE

pillow_heif.register_heif_opener()

FileInput = str | os.PathLike[str] | IO[bytes]
# The allowlist keeps untrusted files from Pillow's rarer decoders, one of which runs Ghostscript.
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM")
IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .apng .webp .avif .heic .heif .hif .tif .tiff .bmp .gif .ppm .pgm .pnm".split()
)
ANIMATION_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MP_ENTRY_TAG = 0xB002
MAX_HEADER_BYTES = 1 << 16


@dataclass(frozen=True)
class ImageFile:
    """An open file. Each function in `pages` returns one page as stored, which is valid until the next is called.

    An animation has one page, its first frame.
    """

    format: str
    pages: list[Callable[[], Image.Image]]
    is_animated: bool = False


@contextmanager
def open_image_file(source: FileInput) -> Iterator[ImageFile]:
    """Identifies the format by content. Errors in the block, where pages are decoded, become `FDNNError`."""
    if isinstance(source, io.TextIOBase) or not (isinstance(source, str | os.PathLike) or hasattr(source, "read")):
        raise FDNNError(
            f"Expected a path, a binary file, a PIL image or a uint8 RGB array, not {type(source).__name__}."
        )
    with translate_decoder_errors(), ExitStack() as stack:
        if not isinstance(source, str | os.PathLike):
            file = source if getattr(source, "seekable", bool)() else io.BytesIO(source.read())
        else:
            try:
                file = stack.enter_context(open(os.path.expanduser(source), "rb"))
            except FileNotFoundError:
                raise FDNNError(f"There is no file {source}. Check the path.") from None
            except (OSError, ValueError) as error:
                raise FDNNError(f"Cannot open {source}: {error}. Pass a readable image file.") from None
            if not file.seekable():
                file = io.BytesIO(file.read())
        file.seek(0)
        if file.read(4) in TIFF_SIGNATURES:
            from .tiff import list_tiff_pages  # tifffile and imagecodecs are slow to import

            yield ImageFile("TIFF", list_tiff_pages(file))
            return
        image: Any = stack.enter_context(Image.open(file, formats=IMAGE_FORMATS))
        if image.format == "AVIF":  # Pillow omits the color description, which pillow-heif reports under this key
            image.info["nclx_profile"] = _read_nclx_profile(file)
        pages = [partial(_seek_page, image, index) for index in _list_page_indices(image)]
        is_animated = image.format in ANIMATION_FORMATS and image.is_animated
        yield ImageFile("JPEG" if image.format == "MPO" else image.format, list(pages), is_animated)


@contextmanager
def translate_decoder_errors() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise FDNNError(
            "The file is empty or not an image. Use JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF."
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise FDNNError(TOO_LARGE_MESSAGE) from None
    except (
        OSError,
        SyntaxError,
        ValueError,
        EOFError,
        RuntimeError,
        TypeError,
        LookupError,
        ArithmeticError,
        struct.error,
    ) as error:  # the type depends on the decoder
        raise FDNNError(f"The image is truncated or corrupt ({error}). Save or copy it again.") from error


def _list_page_indices(image: Any) -> list[int]:
    """The primary image comes first. A JPEG's previews, gain maps and depth maps are not pages."""
    indices: list[int] = []
    if image.format == "HEIF":
        indices += range(image.n_frames)
    elif image.format == "MPO":
        image_types = (entry["Attribute"]["MPType"] for entry in image.mpinfo[MP_ENTRY_TAG])
        indices += [index for index, image_type in enumerate(image_types) if image_type.startswith("Multi-Frame")]
    return list(dict.fromkeys([image.tell(), *indices]))


def _read_nclx_profile(file: IO[bytes]) -> dict[str, int]:
    """Returns the ITU-T H.273 codes in the first `colr` box, which is the primary image's."""
    file.seek(0)
    codes = file.read(MAX_HEADER_BYTES).partition(b"colrnclx")[2]
    return {"color_primaries": int.from_bytes(codes[:2]), "transfer_characteristics": int.from_bytes(codes[2:4])}


def _seek_page(image: Image.Image, index: int) -> Image.Image:
    image.seek(index)
    return image
