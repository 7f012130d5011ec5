"""Smooth fields over the aligned crop, as ... x FIELD_SIZE x FIELD_SIZE float32. Lengths are fractions of its side."""

from functools import cache

import numpy as np
from PIL import Image

FIELD_SIZE = 64  # the face parser's own resolution
PIXEL_CENTERS = (np.arange(FIELD_SIZE, dtype=np.float32) + 0.5) / FIELD_SIZE


def may_be_true(condition: object) -> bool:
    """Guards a computation that has no effect if `condition` is false. A traced condition is unknown, so it passes."""
    return bool(condition) if isinstance(condition, bool | np.bool_) else True


def apply_smoothstep(values: np.ndarray, start: float, end: float) -> np.ndarray:
    """Returns 0 at `start` and 1 at `end`, which may be the smaller of the two."""
    ramp = np.multiply(values - start, 1 / (end - start)).clip(0, 1)
    result: np.ndarray = -2 * ramp  # updated in place, since allocations dominate at this size
    result += 3
    result *= ramp
    result *= ramp
    return result


def blur_field(field: np.ndarray, sigma: float) -> np.ndarray:
    kernel, transposed_kernel = _make_gaussian_matrices(sigma)
    return kernel @ field @ transposed_kernel


def compute_mean(field: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns each channel's weighted mean, ... x 1 x 1. It is 0 if all `weights` are."""
    total = field.reshape(*field.shape[:-2], -1) @ weights.ravel()
    return (total / (weights.sum() + 1e-6))[..., None, None]


def compute_local_mean(field: np.ndarray, weights: np.ndarray, sigma: float) -> np.ndarray:
    """Normalized convolution. Far from any nonzero weight, the result tends to the weighted mean of the field."""
    epsilon = 1e-3
    total = blur_field(field * weights, sigma)
    total += epsilon * compute_mean(field, weights)
    total /= blur_field(weights, sigma) + epsilon
    return total


def convert_to_field(image: Image.Image) -> np.ndarray:
    """Returns an RGB crop as 3 x FIELD_SIZE x FIELD_SIZE in [0, 255]."""
    factor, remainder = divmod(image.width, FIELD_SIZE)
    reduced = image.resize((FIELD_SIZE, FIELD_SIZE), Image.Resampling.BOX) if remainder else image.reduce(factor)
    return np.asarray(reduced).transpose(2, 0, 1).astype(np.float32, order="C")


def convert_to_image(field: np.ndarray, size: int) -> Image.Image:
    """Returns values in [0, 255] as a size x size image: "RGB" for three channels, and "L" for a 2D field."""
    pixels = (field.clip(0, 255) + 0.5).astype(np.uint8)
    image = Image.fromarray(pixels.transpose(1, 2, 0) if field.ndim == 3 else pixels)
    return image.resize((size, size), Image.Resampling.BILINEAR)


@cache
def _make_gaussian_matrices(sigma: float) -> tuple[np.ndarray, np.ndarray]:
    distances = np.abs(PIXEL_CENTERS - PIXEL_CENTERS[:, None]) / sigma
    kernel = np.exp(-0.5 * np.minimum(distances, 4) ** 2) * (distances < 4)  # truncated, since subnormals are slow
    kernel /= kernel.sum(1, keepdims=True)
    return kernel, kernel.T.copy()
