"""Styles by name: a procedural style, or the path of a trained stylizer."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch.nn import functional as F

from ..errors import FDNNError
from ..io.images import composite_on_white, to_float_tensor, to_pil_images
from . import neural, procedural
from .ops import Style
from .rng import Rng

MAX_STYLIZE_SIZE = 1024  # styles are designed for faces; a higher resolution costs memory and adds no detail
MIN_STYLIZE_SIZE = 44  # TransformerNet needs a multiple of 4 that exceeds its reflection padding of 40


def load_styles(names: Sequence[str], device: torch.device | str = "cpu") -> dict[str, Style]:
    """Returns the styles, keyed by their value in a dataset's `style` column: the name, or the stem of the path."""
    styles: dict[str, Style] = {}
    for name in names:
        if name in procedural.STYLES:
            key, style = name, procedural.STYLES[name]
        elif Path(name).exists():
            key, style = Path(name).resolve().stem, partial(neural.apply_stylizer, neural.load_stylizer(name, device))
        else:
            raise FDNNError(
                f"There is no style {name}. Pass the path of a stylizer, or one of {', '.join(procedural.STYLES)}."
            )
        if key in styles:
            raise FDNNError(f"Two styles have the same name, {key}. Rename one of the files, or omit it.")
        styles[key] = style
    return styles


@torch.inference_mode()
def stylize_image(image: Image.Image, style: Style, rng: Rng) -> Image.Image:
    """Applies `style`, on `rng.device`, to an image of any size from `load_image`. Size and alpha are preserved."""
    scale = min(1, MAX_STYLIZE_SIZE / max(image.size))
    width, height = (max(1, round(scale * length)) for length in image.size)
    resized = composite_on_white(image).resize((width, height), Image.Resampling.LANCZOS, reducing_gap=2.0)
    pad_right, pad_bottom = (max(-length % 4, MIN_STYLIZE_SIZE - length) for length in resized.size)
    padded = F.pad(to_float_tensor([resized]).to(rng.device), (0, pad_right, 0, pad_bottom), mode="replicate")
    result = to_pil_images(style(padded, rng)[:, :, :height, :width])[0].resize(image.size, Image.Resampling.LANCZOS)
    if image.mode == "RGBA":
        result.putalpha(image.getchannel("A"))
    return result
