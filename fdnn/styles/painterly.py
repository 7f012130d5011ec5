"""Gives a photo the proportions, local contrast and color cast of a real painted face."""

import torch
from torch import Tensor

from ..face.geometry import TEMPLATE
from ..models.layers import get_chroma, get_luma
from . import ops
from .rng import Rng


def distort_proportions(images: Tensor, rng: Rng) -> Tensor:
    """Warps aligned faces as artists do: larger eyes, a thinner nose, a smaller mouth and uneven contours."""
    grid, amount = ops.make_grid(images), rng.uniform_per_image(images, -0.3, 1).clamp(min=0)
    offsets = rng.uniform_per_image(images, 0, 0.01) * ops.make_smooth_noise(images, 36, rng, 2)
    offsets = offsets + rng.uniform_per_image(images, 0, 0.005) * ops.make_smooth_noise(images, 12, rng, 2)
    eye_zoom = rng.uniform_per_image(images, -0.05, 0.3) + rng.uniform_per_image(images, -0.08, 0.08, 2)
    landmarks = 2 * TEMPLATE - 1
    for center, radius, zoom in (
        (landmarks[0], 0.15, eye_zoom),
        (landmarks[1], 0.15, eye_zoom),
        (landmarks[2], 0.16, rng.uniform_per_image(images, -0.3, 0.1, 2)),
        (landmarks[3:].mean(0), 0.2, rng.uniform_per_image(images, -0.2, 0.08, 2)),
    ):
        offset = grid - ops.make_channel_constant(images, tuple(center.tolist()))
        falloff = (-offset.square().sum(1, keepdim=True) / (2 * radius**2)).clamp(min=-20).exp()
        offsets = offsets - zoom * offset * falloff
    return ops.sample_grid(images, grid + amount * offsets, mode="bicubic").clamp(0, 1)


def transfer_band_statistics(images: Tensor, paintings: Tensor, rng: Rng) -> Tensor:
    """Gives each Laplacian band the local energy that it has in an aligned painting (after Shih et al. 2014)."""
    source, reference = get_luma(images), get_luma(paintings)
    luma, amount = torch.zeros_like(source), rng.uniform_per_image(images, 0.3, 1)
    for sigma in (1, 2, 4, 8):
        source_low, reference_low = ops.blur(source, sigma), ops.blur(reference, sigma)
        bands = source - source_low, reference - reference_low
        source_energy, reference_energy = (ops.blur(band.square(), 3 + 2.5 * sigma) + 2e-5 for band in bands)
        gain = (reference_energy / source_energy).sqrt().clamp(0.35, 2.5) ** amount
        luma = luma + bands[0] * gain * rng.uniform_per_image(images, -0.2, 0.2).exp()
        source, reference = source_low, reference_low
    # The lowest band stays mostly the photo's, so that the skin tone remains recoverable.
    luma = luma + torch.lerp(source, reference, rng.uniform_per_image(images, -0.3, 0.3).clamp(min=0))
    chroma = ops.blur(get_chroma(images), rng.uniform_per_image(images, 0, 2))
    chroma = chroma * rng.uniform_per_image(images, 0.6, 1.15)
    unit = images.shape[3] // 32
    cast = (get_chroma(paintings) - chroma)[:, :, 14 * unit : 25 * unit, 11 * unit : 21 * unit].mean(
        (2, 3), keepdim=True
    )
    return (luma + chroma + rng.uniform_per_image(images, 0.3, 1) * cast * (2 * luma).clamp(0.2, 1.2)).clamp(0, 1)
