"""Styles from stylizer networks, and the perturbation that derives many more styles from a few."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ..models.stylizer import TransformerNet
from . import ops
from .rng import Rng


def load_stylizer(path: str | Path, device: torch.device | str = "cpu") -> TransformerNet:
    """Loads a frozen stylizer from a safetensors file or from the output directory of a training run."""
    return TransformerNet.from_pretrained(path, device=device).eval().requires_grad_(False)


def _sample_style_index(stylizer: TransformerNet, images: Tensor, rng: Rng) -> Tensor | None:
    style_count = stylizer.config.style_count
    return rng.randint(style_count, len(images)) if style_count > 1 else None


def apply_stylizer(stylizer: TransformerNet, images: Tensor, rng: Rng) -> Tensor:
    """Runs `stylizer`. A multi-style network gives each image a random one of its styles."""
    return stylizer(images, _sample_style_index(stylizer, images, rng))


def perturb_norm_parameters(stylizer: TransformerNet, rng: Rng) -> dict[str, Tensor]:
    """Returns noisy copies of the normalization layers' scales and shifts, which encode much of a style."""
    noise_level = rng.uniform(0.05, 0.35)
    parameters = {}
    for name, norm in stylizer.named_modules():
        if isinstance(norm, nn.GroupNorm):
            scale_noise, shift_noise = rng.randn(norm.num_channels), rng.randn(norm.num_channels)
            parameters[f"{name}.weight"] = norm.weight * (noise_level * scale_noise).exp()
            parameters[f"{name}.bias"] = norm.bias + 0.5 * noise_level * norm.bias.std() * shift_noise
    return parameters


def apply_perturbed_stylizer(stylizer: TransformerNet, images: Tensor, rng: Rng) -> Tensor:
    """Applies a style that was never trained: `stylizer` with perturbed normalization, on a rotated input.

    `functional_call` swaps the parameters during the call, so two threads must not share `stylizer`.
    """
    parameters = perturb_norm_parameters(stylizer, rng)
    quarter_turns = rng.choice(range(4))
    # A different input hue changes where the network puts its strokes.
    images = ops.rotate_hue(images, rng.uniform_per_image(images, -1.5, 1.5)).rot90(quarter_turns, (2, 3))
    stylized = functional_call(stylizer, parameters, (images, _sample_style_index(stylizer, images, rng)))
    return stylized.rot90(-quarter_turns, (2, 3))
