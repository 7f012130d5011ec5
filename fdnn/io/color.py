"""Conversion of decoded pixels, in any mode, bit depth and color profile, to 8-bit sRGB."""

import io
from collections.abc import Mapping
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
from PIL import Image, ImageCms
from PIL.ExifTags import Base as Tag

from .hdr import HDR_TRANSFERS, make_view_lut

WIDE_GAMUT_PROFILES: dict[int | None, Any] = {9: "rec2020", 12: "displayp3"}  # by ITU-T H.273 code of the primaries
WHITE_LEVELS = (1, 2**8 - 1, 2**16 - 1, 2**32 - 1, 2**64 - 1)


def convert_to_srgb(image: Image.Image, tiff_tags: Mapping[int, Any]) -> Image.Image:
    """Returns RGB, or RGBA if any pixel is transparent, with an empty `info`. It may modify and return `image`."""
    nclx_profile = image.info.get("nclx_profile") or {}  # HEIC and AVIF have it beside an ICC profile, or instead
    transfer = nclx_profile.get("transfer_characteristics")
    icc_profile = image.info.get("icc_profile") or _make_icc_profile(nclx_profile.get("color_primaries"))
    if image.mode[0] in "IF":
        image = _convert_to_8_bit(image, tiff_tags)
    elif image.mode in ("La", "RGBa"):
        image = image.convert(image.mode.upper())
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image.info = {}
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if transfer in HDR_TRANSFERS:
        image = image.convert("RGB").filter(make_view_lut(transfer))
    elif isinstance(icc_profile, bytes) and (transform := _build_srgb_transform(icc_profile, mode)):
        image = transform.apply(image if image.mode == mode else image.convert(mode))
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is not None and alpha.getextrema()[0] != 255:
        image.putalpha(alpha)
    image.info = {}
    return image


def normalize_samples(samples: np.ndarray, bit_count: int) -> np.ndarray:
    """Returns new float32 samples in [0, 1].

    Floats, signed and 32-bit integers have no standard range. Their white level follows from the mean of
    the nonzero samples, since the maximum may be a highlight above it.
    """
    if samples.dtype.kind == "i" and samples.min() < -(2 ** (bit_count - 2)):  # unsigned values, read as signed
        samples = samples.astype(f"u{bit_count // 8}")
    values = samples.astype(np.float32)
    if samples.dtype.kind == "u" and bit_count <= 16:
        values /= 2**bit_count - 1
    else:
        np.nan_to_num(values, copy=False, posinf=1, neginf=0)
        mean = values.sum(dtype=float) / max(1, np.count_nonzero(values))
        values /= next((level for level in WHITE_LEVELS if mean <= 2 * level), WHITE_LEVELS[-1])
    return values.clip(0, 1, out=values)


def _convert_to_8_bit(image: Image.Image, tags: Mapping[int, Any]) -> Image.Image:
    """Rescales grayscale in the modes I;16, I and F. Pillow's conversion clips integers to white and floats to black.

    Pillow applies neither the bit depth nor the polarity in a TIFF's `tags` to these modes.
    """
    samples = np.asarray(image)
    values = normalize_samples(samples, tags.get(Tag.BitsPerSample, (8 * samples.itemsize,))[0])
    if tags.get(Tag.PhotometricInterpretation) == 0:
        values = 1 - values
    grayscale = Image.fromarray((255 * values).round().astype(np.uint8))
    if "transparency" in image.info:
        grayscale.putalpha(Image.fromarray(samples != image.info["transparency"]).convert("L"))
    return grayscale


def _make_icc_profile(color_primaries: int | None) -> bytes | None:
    if color_primaries not in WIDE_GAMUT_PROFILES:
        return None
    import imagecodecs  # slow to import

    return imagecodecs.cms_profile(WIDE_GAMUT_PROFILES[color_primaries])


@lru_cache(maxsize=8)
def _build_srgb_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns None for any version of sRGB itself, because a transform takes longer than decoding a JPEG."""
    try:
        srgb = ImageCms.createProfile("sRGB")
        # Without its one-pixel cache, a transform is safe to share between threads.
        transform = ImageCms.buildTransform(io.BytesIO(icc_profile), srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)  # type: ignore[arg-type]
    except ImageCms.PyCMSError:
        return None  # viewers also ignore a profile that is corrupt or meant for another mode
    colors = np.array([list(product(range(0, 256, 15), repeat=3))], np.uint8)
    if mode == "RGB" and np.abs(np.asarray(transform.apply(Image.fromarray(colors)), int) - colors).max() <= 1:
        return None
    return transform
