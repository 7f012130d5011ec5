"""The primitives of styles: random selection, noise, warps, filters and color transforms.

Lengths (`sigma`, `radius`, `feature_size` and so on) are in pixels of a 128-pixel face, and scale with the image width.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ..image_pool import ImagePool
from ..models.layers import gaussian_blur, get_chroma, get_luma
from .rng import Rng, copy_to_device

type Style = Callable[[Tensor, Rng], Tensor]

REFERENCE_SIZE = 128


def make_channel_constant(images: Tensor, values: Sequence[float]) -> Tensor:
    """Returns `values` as C x 1 x 1, with the dtype and device of `images`. `new_tensor` would synchronize a GPU."""
    return copy_to_device(torch.tensor(values, dtype=images.dtype), images.device).view(-1, 1, 1)


def sample_images(images: ImagePool, count: int, rng: Rng) -> Tensor:
    """Samples `count` of the uint8 `images` with replacement, and scales them to [0, 1]."""
    return images[rng.randint(len(images), count)] / 255


def random_select(probability: float, first: Tensor, second: Tensor, rng: Rng) -> Tensor:
    """Takes each image from `first` with `probability`, and otherwise from `second`."""
    return torch.where(rng.uniform_per_image(second, 0, 1) < probability, first, second)


def random_apply(probability: float, transform: Style, images: Tensor, rng: Rng) -> Tensor:
    """Applies `transform` to each image with `probability`. It runs on the selected images only."""
    indices = rng.bernoulli_indices(len(images), probability)
    if not len(indices):
        return images
    return images.index_copy(0, indices, transform(images[indices], rng).to(images.dtype))


def apply_in_chunks(style: Style, images: Tensor, rng: Rng, chunk_count: int = 8) -> Tensor:
    """Calls `style` on up to `chunk_count` chunks, so that parameters sampled once per call vary within a batch."""
    return torch.cat([style(chunk, rng) for chunk in images.chunk(chunk_count)])


def get_pixel_scale(images: Tensor) -> float:
    """Returns the length, in pixels of `images`, of one pixel of a 128-pixel face."""
    return images.shape[-1] / REFERENCE_SIZE


def blur(images: Tensor, sigma: Tensor | float) -> Tensor:
    """Gaussian blur whose `sigma` scales with the image width."""
    return gaussian_blur(images, sigma * get_pixel_scale(images))


def make_smooth_noise(images: Tensor, feature_size: float, rng: Rng, channels: int = 1) -> Tensor:
    """Returns N x `channels` x H x W value noise with a standard deviation of about 1."""
    size = [math.ceil(length / (feature_size * get_pixel_scale(images))) + 1 for length in images.shape[2:]]
    return F.interpolate(rng.randn(len(images), channels, *size), images.shape[2:], mode="bicubic")


def make_directional_noise(images: Tensor, width: float, length: float, rng: Rng, curvature: float = 0.08) -> Tensor:
    """Returns N x 1 x H x W noise, elongated in a random, slowly varying direction: hatching, bristles or canvas."""
    field = rng.randn(len(images), 1, math.ceil(190 / length), math.ceil(190 / width))
    grid = make_grid(images) + curvature * make_smooth_noise(images, 48, rng, channels=2)
    grid = rotate_grid(grid, rng.uniform_per_image(images, 0, math.pi))
    return 1.5 * sample_grid(field, grid / 1.5, padding_mode="reflection")


def make_grid(images: Tensor) -> Tensor:
    """Returns the (x, y) of pixel centers in [-1, 1], as N x 2 x H x W."""
    height, width = images.shape[2:]
    grid_x, grid_y = ((2 * torch.arange(length, device=images.device) + 1) / length - 1 for length in (width, height))
    return torch.stack(torch.meshgrid(grid_x, grid_y, indexing="xy")).expand(len(images), -1, -1, -1)


def rotate_grid(grid: Tensor, angle: Tensor) -> Tensor:
    """Rotates an N x 2 x H x W grid about the origin by `angle`, in radians."""
    grid_x, grid_y = grid.chunk(2, 1)
    cos, sin = angle.cos(), angle.sin()
    return torch.cat([grid_x * cos - grid_y * sin, grid_x * sin + grid_y * cos], 1)


def sample_grid(images: Tensor, grid: Tensor, padding_mode: str = "border", mode: str = "bilinear") -> Tensor:
    """`grid_sample` for an N x 2 x H x W grid."""
    return F.grid_sample(images, grid.permute(0, 2, 3, 1), mode, padding_mode, align_corners=False)


def elastic_warp(images: Tensor, amplitude: Tensor | float, feature_size: float, rng: Rng) -> Tensor:
    """Displaces pixels by smooth noise with a standard deviation of about `amplitude`."""
    displacement = make_smooth_noise(images, feature_size, rng, channels=2) * amplitude / (REFERENCE_SIZE / 2)
    return sample_grid(images, make_grid(images) + displacement)


def kuwahara_filter(images: Tensor, radius: int) -> Tensor:
    """Edge-preserving smoothing: averages the four quadrants around each pixel, weighted by inverse variance."""
    radius = max(1, round(radius * get_pixel_scale(images)))
    height, width = images.shape[2:]
    moments = F.pad(torch.cat([images, images.square().sum(1, keepdim=True)], 1), [radius] * 4, mode="replicate")
    means = F.avg_pool2d(moments.contiguous(memory_format=torch.channels_last), radius + 1, 1)
    quadrants = torch.stack([means[:, :, y : y + height, x : x + width] for y in (0, radius) for x in (0, radius)])
    variance = (quadrants[:, :, 3:] - quadrants[:, :, :3].square().sum(2, keepdim=True)).clamp(min=0)
    weights = (variance + 1e-4) ** -2
    return (weights * quadrants[:, :, :3]).sum(0) / weights.sum(0)


def difference_of_gaussians(images: Tensor, sigma: Tensor | float) -> Tensor:
    """Returns N x 1 x H x W edges with unit standard deviation, positive where a pixel is darker than its surround."""
    luma = get_luma(images)
    edges = blur(luma, 1.8 * sigma) - blur(luma, sigma)
    return edges / (edges.std((2, 3), keepdim=True) + 1e-4)


def standardize_luma(images: Tensor) -> Tensor:
    """Returns luma with zero mean and unit standard deviation per image, which makes a style exposure-invariant."""
    luma = get_luma(images)
    std, mean = torch.std_mean(luma, (2, 3), keepdim=True)
    return (luma - mean) / (std + 1e-3)


def adjust_saturation(images: Tensor, factor: Tensor | float) -> Tensor:
    return get_luma(images) + factor * get_chroma(images)


def rotate_hue(images: Tensor, angle: Tensor) -> Tensor:
    """Rotates colors about the gray axis by `angle`, in radians, and preserves luma."""
    gray = images.mean(1, keepdim=True)
    cross_product = images.roll(1, 1) - images.roll(-1, 1)
    rotated = gray + angle.cos() * (images - gray) + angle.sin() * cross_product / math.sqrt(3)
    return (rotated - get_luma(rotated) + get_luma(images)).clamp(0, 1)


def color_jitter(images: Tensor, rng: Rng, strength: float = 1.0) -> Tensor:
    """Randomizes saturation, and gamma, black point and white point with a color cast each."""
    uniform = rng.uniform_per_image
    images = adjust_saturation(images, 1 + strength * uniform(images, -0.6, 0.4)).clamp(0, 1)
    images = images ** (strength * (uniform(images, -0.3, 0.3) + uniform(images, -0.1, 0.1, 3))).exp()
    black_point = strength * (uniform(images, -0.06, 0.12) + uniform(images, -0.04, 0.04, 3))
    white_point = 1 + strength * (uniform(images, -0.2, 0.1) + uniform(images, -0.07, 0.07, 3))
    return (black_point + (white_point - black_point) * images).clamp(0, 1)


def transfer_palette(images: Tensor, references: Tensor, rng: Rng) -> Tensor:
    """Gives each pixel its reference's color at the same luma quantile, and keeps a random part of the residual."""
    bin_count, (height, width) = 16, images.shape[2:]

    def compute_color_lut(source: Tensor) -> Tensor:  # the mean color per luma quantile, N x 3 x 1 x bin_count
        source_height, source_width = source.shape[2:]
        center = source[:, :, source_height // 8 :, source_width // 6 : -source_width // 6]
        pixels = F.adaptive_avg_pool2d(center, 32).flatten(2)
        order = get_luma(pixels).argsort(2).expand(-1, 3, -1)
        return pixels.gather(2, order).unflatten(2, (1, bin_count, -1)).mean(4)

    source_lut, reference_lut = compute_color_lut(images), compute_color_lut(references)
    bin_luma = get_luma(source_lut).flatten(1).contiguous()
    luma = get_luma(images).flatten(1).contiguous()
    upper_index = torch.searchsorted(bin_luma, luma).clamp(1, bin_count - 1)
    low, high = bin_luma.gather(1, upper_index - 1), bin_luma.gather(1, upper_index)
    lut_index = upper_index - 1 + ((luma - low) / (high - low + 1e-4)).clamp(0, 1)
    grid_x = ((2 * lut_index + 1) / bin_count - 1).view(-1, 1, height, width)
    grid = torch.cat([grid_x, torch.zeros_like(grid_x)], 1)
    residual = images - sample_grid(source_lut, grid)
    return (sample_grid(reference_lut, grid) + rng.uniform_per_image(images, 0.2, 1) * residual).clamp(0, 1)
