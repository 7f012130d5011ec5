"""Synthetic inputs for the timing benchmarks, made from the bundled example images."""

import numpy as np
from PIL import Image, ImageOps

from fdnn.io.images import EXAMPLES_DIRECTORY, load_image

PORTRAIT_PATH = EXAMPLES_DIRECTORY / "portraits" / "hopper-pencil.jpg"
PORTRAITS = [load_image(path) for path in sorted(EXAMPLES_DIRECTORY.glob("portraits/*.jpg"))]
PHOTOS = [load_image(path) for path in sorted(EXAMPLES_DIRECTORY.glob("photos/*.jpg"))]
BACKGROUND = load_image(EXAMPLES_DIRECTORY / "art" / "harvest.jpg")


def embed_in_canvas(image: Image.Image, size: tuple[int, int], scale: float, x_position: float = 0.5) -> Image.Image:
    """Pastes `image` on a painted background, at `scale` times its shorter side and `x_position` from 0 to 1.

    Sensor-like noise is added, since codecs are unrealistically fast on a smooth image.
    """
    canvas = ImageOps.fit(BACKGROUND, size)
    image = ImageOps.contain(image, (round(scale * min(size)),) * 2)
    canvas.paste(image, (round(x_position * (size[0] - image.width)), (size[1] - image.height) // 2))
    noise = np.random.default_rng(0).integers(0, 8, (size[1], size[0], 1), np.uint8)
    return Image.fromarray(np.minimum(np.asarray(canvas), 248) + noise)
