"""Augmentations that are independent of the style: occlusions, geometric distortion, and camera artifacts."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from ..models.layers import get_chroma, get_luma
from . import ops
from .ops import make_smooth_noise
from .rng import Rng


def add_random_strokes(images: Tensor, rng: Rng) -> Tensor:
    """Adds curves, flat patches and oriented texture. Removing them requires a face prior, not just a local filter."""
    uniform = partial(rng.uniform_per_image, images)
    for _ in range(2):
        field = make_smooth_noise(images, rng.uniform(14, 48), rng)  # its zero crossings are the curves
        gradient_norm = torch.hypot(*torch.gradient(field, dim=(2, 3))) + 1e-4
        curves = (uniform(0.7, 1.8) * ops.get_pixel_scale(images) - field.abs() / gradient_norm).clamp(0, 1)
        curves = curves * (make_smooth_noise(images, 24, rng) > 0.1)
        color = ops.random_select(0.6, uniform(0, 0.2, 3), uniform(0, 1, 3), rng)
        images = torch.lerp(images, color, curves * uniform(-0.4, 1.3).clamp(0, 1))
        patch_mask = (make_smooth_noise(images, rng.uniform(10, 36), rng) * 12 - uniform(4, 18)).sigmoid()
        images = images + patch_mask * (uniform(-0.22, 0.22) + uniform(-0.2, 0.2, 3))
    blur_mask = (make_smooth_noise(images, rng.uniform(8, 20), rng) * 12 - uniform(14, 28)).sigmoid()
    images = torch.lerp(images, ops.blur(images, 5), blur_mask)
    texture = ops.make_directional_noise(images, rng.uniform(1.5, 5), rng.uniform(6, 24), rng, curvature=0.2)
    return (images + uniform(-0.05, 0.16).clamp(min=0) * texture.mul(2).tanh() * uniform(0.5, 1.2, 3)).clamp(0, 1)


def warp_facial_features(images: Tensor, rng: Rng) -> Tensor:
    """Enlarges the eyes, shrinks the mouth and adds a slight elastic warp: art does not preserve a photo's geometry."""
    uniform = partial(rng.uniform_per_image, images)
    grid = ops.make_grid(images)
    warped_grid = grid + uniform(0, 0.008) * make_smooth_noise(images, 28, rng, channels=2)
    eye_zoom, mouth_zoom = uniform(-0.1, 0.25).clamp(min=0), -uniform(-0.1, 0.15).clamp(min=0)
    for center, sigma, zoom in (
        ((-0.246, -0.063), 0.15, eye_zoom),
        ((0.246, -0.063), 0.15, eye_zoom),
        ((0, 0.45), 0.22, mouth_zoom),
    ):
        offset = grid - ops.make_channel_constant(images, center)
        falloff = (-offset.square().sum(1, keepdim=True) / (2 * sigma**2)).clamp(min=-20).exp()
        warped_grid = warped_grid - zoom * offset * falloff
    return ops.sample_grid(images, warped_grid)


def simulate_jpeg(images: Tensor, quantization_step: Tensor) -> Tensor:
    """Subsamples chroma and quantizes the 8 x 8 DCT. Height and width must be multiples of 8.

    `quantization_step` (N x 1 x 1 x 1) applies to the DC coefficient, and grows with frequency.
    """
    index = torch.arange(8.0, device=images.device)
    basis = torch.cos((2 * index + 1) * index[:, None] * math.pi / 16) / 2
    basis[0] /= math.sqrt(2)
    chroma = F.interpolate(F.avg_pool2d(get_chroma(images), 2), scale_factor=2.0, mode="bilinear")
    planes = torch.cat([get_luma(images), chroma], 1)
    blocks = planes.unfold(2, 8, 8).unfold(3, 8, 8)
    table = quantization_step[..., None, None] * (1 + 0.6 * (index + index[:, None]))
    blocks = basis.T @ ((basis @ blocks @ basis.T / table).round() * table) @ basis
    planes = blocks.transpose(3, 4).reshape(planes.shape)
    return (planes[:, :1] + planes[:, 1:]).clamp(0, 1)


def _apply_random_blur(images: Tensor, rng: Rng) -> Tensor:
    return ops.blur(images, 0.4 + 1.3 * rng.uniform_per_image(images, 0, 1) ** 2)


def _add_sensor_noise(images: Tensor, rng: Rng) -> Tensor:
    amplitude = rng.uniform_per_image(images, 0, 0.025)
    return images + amplitude * make_smooth_noise(images, rng.uniform(1, 2), rng, channels=rng.choice((1, 3)))


def _apply_random_jpeg(images: Tensor, rng: Rng) -> Tensor:
    return simulate_jpeg(images, rng.uniform_per_image(images, 0.005, 0.04))


def apply_camera_degradation(images: Tensor, rng: Rng, probability: float = 0.3) -> Tensor:
    """Applies blur, noise and JPEG compression, each independently with `probability` per image."""
    for degradation in (_apply_random_blur, _add_sensor_noise, _apply_random_jpeg):
        images = ops.random_apply(probability, degradation, images, rng)
    return images.clamp(0, 1)


def downsample_and_upsample(images: Tensor, rng: Rng) -> Tensor:
    """Simulates a low-resolution face that alignment had to upsample."""
    downsampled = F.interpolate(images, scale_factor=rng.uniform(0.28, 0.7), mode="bilinear", antialias=True)
    return F.interpolate(downsampled, images.shape[2:], mode="bicubic").clamp(0, 1)


def random_recrop(
    images: Tensor, rng: Rng, tight_probability: float = 0, elastic_amplitude: float = 0, max_stretch: float = 0
) -> Tensor:
    """Simulates another crop of the same face: a small similarity transform and a random horizontal flip.

    With `tight_probability`, an image is also cropped tightly and edge-padded. `elastic_amplitude` adds an elastic
    warp, in grid units (the image spans -1 to 1). `max_stretch` bounds the logarithm of a factor that scales one axis
    and divides the other.
    """
    uniform = partial(rng.uniform_per_image, images)
    grid = ops.rotate_grid(ops.make_grid(images), uniform(-0.12, 0.12)) * uniform(0.85, 1.12) + uniform(-0.07, 0.07, 2)
    if max_stretch:
        grid = grid * (uniform(-max_stretch, max_stretch) * ops.make_channel_constant(images, (1, -1))).exp()
    if elastic_amplitude:
        grid = grid + elastic_amplitude * make_smooth_noise(images, 48, rng, channels=2)
    radius, center = uniform(0.38, 0.75), ops.make_channel_constant(images, (0, 0.15))
    tight_grid = grid.clamp(center - radius - uniform(-0.08, 0.08, 2), center + radius + uniform(-0.08, 0.08, 2))
    grid = ops.random_select(tight_probability, tight_grid, grid, rng)
    warped = ops.sample_grid(images, grid, mode=rng.choice(("bilinear", "bicubic")))
    return ops.random_select(0.5, warped.flip(3), warped, rng).clamp(0, 1)
