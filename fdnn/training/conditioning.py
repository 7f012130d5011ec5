"""Training values of the inputs in `models.conditioning`, derived from each target. Images are N x 3 x S x S."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from ..models.layers import get_chroma, get_luma
from ..styles import ops
from ..styles.rng import Rng

HINT_PROBABILITY = 0.4
LATENT_PROBABILITY = 0.4
MAX_HINT_DENSITY = 0.12


def sample_conditioning(target: Tensor, prediction: Tensor, landmarks: Tensor, rng: Rng) -> dict[str, Tensor]:
    """`prediction` is the generator's output without conditioning. `landmarks` are N x 5 x 2, in [0, 1]."""
    # The sign of the error is independent of the input, so it can be sampled at inference. The network has to infer
    # the magnitude, which is small where the input determines the attribute.
    signs = (measure_attributes(target, landmarks) - measure_attributes(prediction, landmarks)).sign()
    latent = signs * (rng.rand(len(target), 1) < LATENT_PROBABILITY)
    return {"hints": sample_hints(target, landmarks, rng), "latent": latent}


def sample_hints(target: Tensor, landmarks: Tensor, rng: Rng) -> Tensor:
    """True colors at random pixels, over the whole crop or random regions, and often on the irises."""
    colors = F.avg_pool2d(target, 2)
    density = MAX_HINT_DENSITY * rng.uniform_per_image(colors, -math.log(100), 0).exp()
    in_region = ops.make_smooth_noise(colors, 48, rng) > rng.uniform_per_image(colors, -4, 0.5)
    mask = (rng.rand(*in_region.shape) < density) & in_region
    on_iris = make_point_weights(colors, landmarks[:, :2], 0.02).amax(1, keepdim=True) > 0.5
    mask = mask | (on_iris & (rng.uniform_per_image(colors, 0, 1) < 0.6))
    mask = (mask & (rng.uniform_per_image(colors, 0, 1) < HINT_PROBABILITY)).float()
    return torch.cat([colors * mask, mask], 1)


def make_point_weights(images: Tensor, points: Tensor, sigma: float) -> Tensor:
    """N x P x S x S Gaussians that peak at 1. `points` (N x P x 2) and `sigma` are fractions of the image size."""
    centers = (torch.arange(images.shape[3], device=images.device) + 0.5) / images.shape[3]
    weights = (-0.5 * ((centers - points[..., None]) / sigma).square()).clamp(min=-20).exp()  # N x P x 2 x S
    return weights[:, :, 1, :, None] * weights[:, :, 0, None, :]


def pool_around_points(images: Tensor, points: Tensor, sigma: float) -> Tensor:
    """The N x P x C Gaussian-weighted means of `images`. See `make_point_weights`."""
    weights = make_point_weights(images, points, sigma).flatten(2)
    return (weights / weights.sum(2, keepdim=True)) @ images.flatten(2).mT


def measure_attributes(images: Tensor, landmarks: Tensor) -> Tensor:
    """N x LATENT_SIZE properties of a face that a portrait often leaves open."""
    luma, chroma = get_luma(images), get_chroma(images)
    redness, yellowness = chroma[:, :1] - chroma[:, 1:2], -chroma[:, 2:]
    texture = (luma - ops.blur(luma, 1.5)).abs()
    maps = torch.cat([luma, redness, yellowness, texture], 1)
    eyes, mouth = landmarks[:, :2], landmarks[:, 3:].mean(1, keepdim=True)
    down = mouth - eyes.mean(1, keepdim=True)
    cheeks = pool_around_points(maps, eyes + 0.5 * down, 0.035)
    skin = cheeks.mean(1)
    hair = pool_around_points(maps, eyes - 1.3 * down, 0.06).mean(1)
    iris = pool_around_points(maps, eyes, 0.012).mean(1)
    brows, lips, chin = (
        pool_around_points(maps, points, 0.025).mean(1) - skin
        for points in (eyes - 0.28 * down, mouth, mouth + 0.4 * down)
    )
    side_light = cheeks[:, :1, 0] - cheeks[:, 1:, 0]
    return torch.cat([skin, side_light, hair[:, :3], iris[:, 2:3], brows[:, :1], lips[:, 1:2], chin[:, :1]], 1)


def iris_color_loss(output: Tensor, target: Tensor, landmarks: Tensor) -> Tensor:
    """The chroma error at the eyes, which are too small to count in the other losses."""
    return pool_around_points(get_chroma(output - target).abs(), landmarks[:, :2], 0.014).mean()
