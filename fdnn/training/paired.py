"""The reconstruction losses between restored faces and their targets."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from ..face.masks import make_head_mask
from .config import RunConfig, option
from .losses import gradient_loss, root_mean_square


@dataclass(frozen=True, kw_only=True)
class ReconstructionConfig(RunConfig):
    pixel_weight: float = option(1.0, "weight of the RMS pixel error", allow_zero=True)
    color_weight: float = option(3.0, "weight of the RMS error at 32 x 32 pixels", allow_zero=True)
    gradient_weight: float = option(
        1.0, "weight of the image gradient error; halved if --perceptual is above 0", allow_zero=True
    )


@cache
def get_head_mask(size: int, inner_radius: float, outer_radius: float, device: torch.device) -> Tensor:
    """`make_head_mask` as a size x size tensor, copied to `device` once."""
    return torch.from_numpy(make_head_mask(size, inner_radius, outer_radius)).float().to(device)


def compute_reconstruction_losses(
    output: Tensor, target: Tensor, valid_mask: Tensor, config: ReconstructionConfig, has_perceptual_loss: bool
) -> dict[str, Tensor]:
    """Weighted losses between aligned crops, N x 3 x S x S. `valid_mask` is N x 1 x S x S."""
    size, error = target.shape[3], output - target
    # Only the head is pasted back, so the background has a lower weight.
    weight = valid_mask * (0.5 + 0.75 * get_head_mask(size, 0.6, 0.95, target.device))
    return {
        "pixel": config.pixel_weight * root_mean_square(error * weight.sqrt()).mean(),
        # Low-frequency luma and chroma can take a high weight without causing blur.
        "color": config.color_weight * root_mean_square(F.avg_pool2d(error * weight, size // 32)).mean(),
        # Global brightness is ambiguous, and its error would otherwise dominate that of the eyes and hair.
        "gradient": config.gradient_weight * gradient_loss(error, weight) / (2 if has_perceptual_loss else 1),
    }
