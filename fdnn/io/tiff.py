"""Multi-page TIFF files, and the decoding of pages that Pillow misreads or rejects."""

import math
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import IFDRational
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from ..errors import FDNNError
from .color import normalize_samples
from .limits import validate_size
from .metadata import SOFTWARE, Metadata, serialize_xmp

# Pillow's mode and Little CMS's color space for each photometric interpretation.
COLOR_MODELS = {
    PHOTOMETRIC.MINISWHITE: ("L", "gray"),
    PHOTOMETRIC.MINISBLACK: ("L", "gray"),
    PHOTOMETRIC.RGB: ("RGB", "rgb"),
    PHOTOMETRIC.SEPARATED: ("CMYK", "cmyk"),
    PHOTOMETRIC.CIELAB: ("LAB", "lab"),
}
EXIF_TAGS = (Tag.Orientation, Tag.Artist, Tag.Copyright, Tag.XResolution, Tag.YResolution, Tag.ResolutionUnit)


def list_tiff_pages(file: IO[bytes]) -> list[Callable[[], Image.Image]]:
    """Returns a function that opens each page. Thumbnails, pyramid levels and masks are not pages."""
    tiff = tifffile.TiffFile(file, offset=0)
    directories: list[Any] = list(tiff.pages)
    file.seek(tiff.pages.next_page_offset or 0)
    if not directories or struct.unpack(tiff.tiff.offsetformat, file.read(tiff.tiff.offsetsize))[0]:
        raise EOFError(f"page {len(directories) + 1} is missing")  # tifffile only logs this
    open_with_pillow = cache(partial(Image.open, file, formats=["TIFF"]))

    def open_page(page: tifffile.TiffPage) -> Image.Image:
        has_cmyk_alpha = page.photometric == PHOTOMETRIC.SEPARATED and page.extrasamples
        if page.photometric in COLOR_MODELS and (np.max(page.bitspersample) > 8 or has_cmyk_alpha):
            return _decode_page(page)
        (image := open_with_pillow()).seek(page.index)
        return image

    if not (pages := [page for page in directories if not (page.is_reduced or page.is_mask)]):
        raise FDNNError("The file has only a preview image, as camera raw files do. Export it as TIFF or JPEG first.")
    return [partial(open_page, page) for page in pages]


def write_tiff_pages(pages: Iterable[tuple[Image.Image, Metadata]], path: Path) -> None:
    """Writes RGB or RGBA images with lossless compression."""
    with tifffile.TiffWriter(path) as writer:
        for image, metadata in pages:
            texts = {Tag.Artist: metadata.artist, Tag.Copyright: metadata.copyright}
            tags = [(tag, "s", 0, text.encode(), False) for tag, text in texts.items() if text]
            xmp = serialize_xmp(metadata)
            writer.write(
                np.asarray(image),
                photometric="rgb",
                compression="zlib",
                compressionargs={"level": 1},
                predictor=True,
                resolution=metadata.dpi,
                software=SOFTWARE,
                metadata=None,
                extratags=[*tags, (Tag.XMLPacket, "B", len(xmp), xmp, False)],
            )


def _decode_page(page: tifffile.TiffPage) -> Image.Image:
    """Returns 8-bit RGB or RGBA, with the page's `EXIF_TAGS` and XMP."""
    validate_size((page.imagewidth, page.imagelength))
    validate_size((page.tilewidth or 1, (page.tilelength or 1) * page.tiledepth))
    segment_ends = list(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
    if len(segment_ends) < math.prod(page.chunked) or max(segment_ends) > page.parent.filehandle.size:
        raise EOFError("some strips or tiles are missing")  # tifffile would fill them with black
    plane_count, _, height, width, sample_count = page.shaped
    mode, color_space = COLOR_MODELS[page.photometric]  # type: ignore[index]
    band_count = Image.getmodebands(mode)
    if page.imagedepth > 1 or plane_count * sample_count > band_count + 4:  # bounds the memory of a decoded page
        raise FDNNError(f"The TIFF has a volume or too many channels: its shape is {page.shape}. Save it as RGB.")
    samples = np.moveaxis(page.asarray(squeeze=False)[:, 0], 0, 2).reshape(height, width, -1)
    values = normalize_samples(samples, page.bitspersample)
    colors, alpha = values[..., :band_count], None
    if page.extrasamples and page.extrasamples[0] != EXTRASAMPLE.UNSPECIFIED:
        alpha = values[..., band_count]
        if page.extrasamples[0] == EXTRASAMPLE.ASSOCALPHA:
            colors /= np.maximum(alpha[..., None], np.maximum(colors, 1e-6))
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        colors = 1 - colors
    image = None
    if page.iccprofile and mode != "LAB":  # before quantization, which would band the shadows of a linear profile
        with suppress(imagecodecs.CmsError, ValueError):  # viewers also ignore a corrupt profile
            options = {"colorspace": color_space, "planar": False, "outcolorspace": "rgb", "outdtype": np.uint8}
            srgb = imagecodecs.cms_profile("srgb")
            pixels = imagecodecs.cms_transform(_quantize(colors, np.uint16), page.iccprofile, srgb, **options)  # type: ignore[arg-type]
            image = Image.fromarray(pixels)
    if image is None:
        image = Image.frombytes(mode, (width, height), _quantize(colors, np.uint8).tobytes()).convert("RGB")
    if alpha is not None:
        image.putalpha(Image.fromarray(_quantize(alpha, np.uint8)))
    image.info = {"xmp": page.tags.valueof(Tag.XMLPacket, b"")}
    exif = image.getexif()
    exif.update({tag: page.tags[tag].value for tag in EXIF_TAGS if tag in page.tags})
    for tag in exif.keys() & {Tag.XResolution, Tag.YResolution}:
        exif[tag] = IFDRational(*exif[tag][:2])
    return image


def _quantize(values: np.ndarray, dtype: type[np.unsignedinteger]) -> np.ndarray:
    """Truncates, so that a 16-bit sample keeps its high byte, and with it the sign of a CIELAB component."""
    scaled = values * np.nextafter(np.float32(np.iinfo(dtype).max + 1), np.float32(0))
    return scaled.astype(dtype)
