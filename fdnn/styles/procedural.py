"""Styles that need no weights. Each call samples new style parameters.

The order of the `rng` calls is part of a style: `make-dataset` resumes with the same pixels only while it is unchanged.
"""

import math
from functools import partial

import torch
from torch import Tensor

from ..models.layers import get_chroma, get_luma
from . import ops
from .ops import Style, blur, difference_of_gaussians, make_directional_noise, make_smooth_noise
from .rng import Rng


def _composite_on_paper(coverage: Tensor, rng: Rng) -> Tensor:
    """Renders N x 1 x H x W `coverage`, in [0, 1], as a dark pigment on white or toned paper."""
    uniform = partial(rng.uniform_per_image, coverage)
    warm_tone = ops.make_channel_constant(coverage, (0.0, 0.4, 1.0))
    paper = uniform(0.85, 1.03) - warm_tone * uniform(-0.2, 0.3).clamp(min=0)
    paper = paper + 0.012 * make_smooth_noise(coverage, 1.5, rng)
    pigment = uniform(0, 0.2) + (1 - warm_tone) * uniform(-0.3, 0.35).clamp(min=0)
    return torch.lerp(paper, pigment, coverage.clamp(0, 1).to(paper.dtype)).clamp(0, 1)


def apply_pencil(images: Tensor, rng: Rng) -> Tensor:
    """Soft outlines and hatched shading on paper."""
    uniform = partial(rng.uniform_per_image, images)
    images = ops.elastic_warp(images, uniform(0, 0.5), 8, rng)
    lines = (difference_of_gaussians(images, uniform(0.5, 1.1)) - 0.2).clamp(min=0) * uniform(0.12, 0.35)
    shading = (uniform(-1, 0.6) - 1.4 * ops.standardize_luma(blur(images, 0.8))).sigmoid() * uniform(0.25, 1)
    hatching = 1 + uniform(0.05, 0.45) * make_directional_noise(images, rng.uniform(1, 2), rng.uniform(8, 30), rng)
    hatching = hatching + 0.12 * make_smooth_noise(images, 1, rng)
    return _composite_on_paper(lines + shading * hatching, rng)


def apply_ink(images: Tensor, rng: Rng) -> Tensor:
    """Thresholded outlines, shadows and hatching on paper."""
    uniform = partial(rng.uniform_per_image, images)
    images = ops.elastic_warp(images, uniform(0, 0.7), 10, rng)
    shadows = (-ops.standardize_luma(blur(images, 1)) - uniform(0, 1)).clamp(min=0) * uniform(0, 3)
    hatching = uniform(0, 1) * shadows.clamp(max=1) * make_directional_noise(images, rng.uniform(1.2, 2.2), 30, rng)
    strokes = difference_of_gaussians(images, uniform(0.6, 1.3)) + shadows + hatching - uniform(0.4, 1.1)
    return _composite_on_paper((strokes * uniform(4, 9)).sigmoid(), rng)


def apply_cel(images: Tensor, rng: Rng) -> Tensor:
    """Cel shading: flat regions with quantized luma, and dark outlines."""
    uniform = partial(rng.uniform_per_image, images)
    smoothed = ops.kuwahara_filter(ops.kuwahara_filter(images, 2), rng.choice((2, 3, 4)))
    level_count = uniform(3, 7)
    level = get_luma(smoothed) * level_count
    quantized = (level.floor() + 0.5 + 0.5 * (8 * (level - level.floor() - 0.5)).tanh()) / level_count
    color = quantized.clamp(min=0) ** uniform(0.6, 1) + uniform(0.8, 1.7) * get_chroma(smoothed)
    lines = (5 * (difference_of_gaussians(images, uniform(0.6, 1.1)) - uniform(0.8, 1.8))).sigmoid()
    return (color * (1 - uniform(0.4, 1) * lines)).clamp(0, 1)


def _render_brush_strokes(images: Tensor, width: float, length: float, rng: Rng) -> Tensor:
    """Tiles the image with rotated, jittered cells of `width` x `length`, each of one color."""
    uniform = partial(rng.uniform_per_image, images)
    angle = uniform(0, math.pi)
    cell_size = ops.make_channel_constant(images, (width, length)) / 64
    grid = ops.rotate_grid(ops.make_grid(images), angle)
    jitter = 0.45 * cell_size * make_smooth_noise(images, 1.2 * length, rng, channels=2)
    cell_center = ((grid + jitter) / cell_size).round() * cell_size
    color_offset = torch.sin(913 * cell_center[:, :1] + 577 * cell_center[:, 1:] + uniform(0, 1.2, 3))  # a cell hash
    strokes = ops.sample_grid(images, ops.rotate_grid(cell_center - jitter / 2, -angle))
    return strokes + uniform(0, 0.06) * color_offset


def apply_brush(images: Tensor, rng: Rng) -> Tensor:
    """Coarse brush strokes, with finer ones near edges."""
    width = rng.uniform(2, 4.5)
    coarse = _render_brush_strokes(blur(images, 1), width, width * rng.uniform(2, 4), rng)
    fine = _render_brush_strokes(images, width / 2, width, rng)
    edge_density = blur(difference_of_gaussians(images, 1).abs(), 2)
    detail_mask = (edge_density + 0.4 * make_smooth_noise(images, 6, rng) - 0.7).mul(6).sigmoid()
    bristles = rng.uniform_per_image(images, 0, 0.04) * make_directional_noise(images, 1.2, 10, rng, curvature=0.2)
    return (blur(torch.lerp(coarse, fine, detail_mask), 0.45) + bristles).clamp(0, 1)


def apply_oil(images: Tensor, rng: Rng) -> Tensor:
    """A realistic oil portrait: smooth skin, simplified lighting, canvas texture, cracks and yellowed varnish."""
    uniform = partial(rng.uniform_per_image, images)
    blurred = blur(images, uniform(0.5, 1.4))
    smoothed = torch.lerp(blurred, ops.kuwahara_filter(images, rng.choice((2, 3))), uniform(0, 1))
    # Painters omit a photo's small specular highlights, and emphasize its dark edges.
    smoothed = smoothed - uniform(0, 0.7) * (get_luma(smoothed) - blur(get_luma(images), 3.5)).clamp(min=0)
    smoothed = smoothed * (1 - uniform(-0.03, 0.08) * difference_of_gaussians(images, 0.8).clamp(0, 3))
    blush = uniform(0, 0.03) * make_smooth_noise(images, rng.uniform(8, 24), rng)
    blush = blush * ops.make_channel_constant(images, (1.0, -0.5, -0.3))
    canvas = uniform(0, 0.025) * make_smooth_noise(images, rng.uniform(1, 2.5), rng)
    canvas = canvas + uniform(0, 0.02) * make_directional_noise(images, 2.5, 10, rng, curvature=0.2)
    crack_depth = uniform(-0.2, 0.2).clamp(min=0)
    cracks = crack_depth * (1 - 8 * make_smooth_noise(images, rng.uniform(4, 10), rng).abs()).clamp(min=0)
    varnish = 1 - uniform(-0.05, 0.45) * ops.make_channel_constant(images, (0.05, 0.3, 1.0))
    return (ops.adjust_saturation(smoothed + blush + canvas, uniform(0.5, 1.1)) * (1 - cracks) * varnish).clamp(0, 1)


def apply_watercolour(images: Tensor, rng: Rng) -> Tensor:
    """Flat washes with uneven pigment density."""
    uniform = partial(rng.uniform_per_image, images)
    wash = ops.elastic_warp(ops.kuwahara_filter(images, rng.choice((2, 3, 4))), uniform(0.3, 0.9), 5, rng)
    wash = ops.adjust_saturation(wash, uniform(0.7, 1.5))
    wash = wash + uniform(0, 0.06) * make_smooth_noise(images, 20, rng, channels=3)
    # Pigment density varies within a wash, and increases at its edges.
    density = uniform(0.4, 0.9) * (
        1 + 0.14 * make_smooth_noise(images, 12, rng) + 0.07 * make_smooth_noise(images, 1.6, rng)
    )
    density = density + 0.12 * difference_of_gaussians(wash, 0.7).clamp(0, 3)
    return wash.clamp(0.02, 1) ** density.clamp(min=0.1)


def apply_halftone(images: Tensor, rng: Rng) -> Tensor:
    """A dot or line screen, in monochrome or color."""
    uniform = partial(rng.uniform_per_image, images)
    grid = ops.rotate_grid(ops.make_grid(images), uniform(0, math.pi))
    wave_x, wave_y = (grid * 64 * math.tau / uniform(2.8, 5)).sin().chunk(2, 1)
    screen = 0.5 + 0.4 * ops.random_select(0.6, (wave_x + wave_y) / 2, wave_x, rng)
    intensity = ops.random_select(0.5, get_luma(images), images, rng).clamp(min=0) ** 0.8
    return ((intensity - screen) * uniform(5, 14)).sigmoid()


def apply_tinted(images: Tensor, rng: Rng) -> Tensor:
    """A photo filter: monochrome, sepia, duotone or false color."""
    uniform = partial(rng.uniform_per_image, images)
    luma = get_luma(images)
    duotone = torch.lerp(uniform(0, 0.35, 3), uniform(0.65, 1, 3), luma)
    toned = ops.random_select(0.4, _composite_on_paper(1 - luma, rng), duotone, rng)
    false_color = ops.rotate_hue(ops.adjust_saturation(images, 1.4), uniform(0.6, math.tau - 0.6))
    return ops.random_select(0.3, false_color, toned, rng)


STYLES: dict[str, Style] = {
    "pencil": apply_pencil,
    "ink": apply_ink,
    "cel": apply_cel,
    "brush": apply_brush,
    "oil": apply_oil,
    "watercolour": apply_watercolour,
    "halftone": apply_halftone,
    "tinted": apply_tinted,
}
