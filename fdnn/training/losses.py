"""Losses that several tasks use. Images are N x 3 x H x W in [0, 1]."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from torch.nn import functional as F


def root_mean_square(error: Tensor) -> Tensor:
    """One value per image, so that the images whose style removed the most do not dominate the batch."""
    return (error.square().mean((1, 2, 3)) + 1e-6).sqrt()


def gradient_loss(error: Tensor, weight: Tensor) -> Tensor:
    """The weighted L1 norm of the vertical finite differences of `error`, plus that of the horizontal ones."""
    vertical, horizontal = (
        (error.diff(dim=dim).abs() * weight.narrow(dim, 1, weight.shape[dim] - 1)).mean() for dim in (2, 3)
    )
    return vertical + horizontal


def perceptual_loss(features: Sequence[Tensor], target_features: Sequence[Tensor]) -> Tensor:
    """L1 distance relative to each target map's magnitude, so that all maps have equal weight."""
    pairs = zip(features, target_features, strict=True)
    return torch.stack([(actual - target).abs().mean() / target.abs().mean() for actual, target in pairs]).mean()


def gan_real_loss(logits: Sequence[Tensor]) -> Tensor:
    """-log D, averaged over a discriminator's heads. For a generator this is the non-saturating loss."""
    return torch.stack([F.softplus(-head_logits).mean() for head_logits in logits]).mean()


def gan_fake_loss(logits: Sequence[Tensor]) -> Tensor:
    """-log(1 - D)."""
    return gan_real_loss([-head_logits for head_logits in logits])


@contextmanager
def freeze_parameters(network: nn.Module) -> Iterator[nn.Module]:
    """Yields `network` unwrapped and frozen: no parameter gradients, and no all-reduce between processes."""
    unwrapped = extract_model_from_parallel(network).requires_grad_(False)
    try:
        yield unwrapped
    finally:
        unwrapped.requires_grad_(True)
