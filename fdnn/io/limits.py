"""The limit on an image's size, which is checked before its pixels are decoded."""

from PIL import Image

from ..errors import FDNNError

MAX_PIXELS = 100_000_000
TOO_LARGE_MESSAGE = f"The image exceeds the limit of {MAX_PIXELS // 10**6} megapixels. Downsample it first."
PILLOW_DEFAULT_MAX_PIXELS = 89_478_485

# Pillow warns above its own limit, in `open`, `crop` and filters. A limit that the program has set stays.
if Image.MAX_IMAGE_PIXELS == PILLOW_DEFAULT_MAX_PIXELS:
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS


def validate_size(size: tuple[int, int]) -> None:
    width, height = size
    if width * height > MAX_PIXELS:
        raise FDNNError(TOO_LARGE_MESSAGE)
    if not width or not height:
        raise FDNNError(f"The image has no pixels: its size is {width} x {height}. Check its source.")
