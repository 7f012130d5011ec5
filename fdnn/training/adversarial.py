"""Adversarial training on backbone features, for any task that restores faces.

A batch of restored faces holds the paired faces first, followed by any restored paintings.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..styles.rng import Rng
from .backbones import DEFAULT_RESNET
from .checkpoint import load_initial_state
from .config import RunConfig, option
from .context import TrainingContext
from .discriminators import FeatureDiscriminator, HeadSpec
from .losses import freeze_parameters, gan_fake_loss, gan_real_loss

PAIRED_CHANNEL, UNPAIRED_CHANNEL = 0, 1  # of a FeatureDiscriminator's logits
MAX_WARMUP_FRACTION = 0.25


@dataclass(frozen=True, kw_only=True)
class AdversarialConfig(RunConfig):
    """The fields of a task that restores faces against a discriminator."""

    adversarial_weight: float = option(
        0.15, "weight of the adversarial loss: the paper's lambda", flag="--adversarial", allow_zero=True
    )
    discriminator_warmup_steps: int = option(
        100,
        "batches that update only the discriminator, after --init-from; at most a quarter of the run",
        flag="--discriminator-warmup",
        allow_zero=True,
    )

    def is_discriminator_warmup(self, step: int, progress: float) -> bool:
        """An untrained discriminator's gradients are noise, which would degrade a trained generator."""
        is_early = step < self.discriminator_warmup_steps and progress <= MAX_WARMUP_FRACTION
        return self.init_from is not None and self.adversarial_weight > 0 and is_early


@dataclass(frozen=True, kw_only=True)
class FeatureLossConfig(AdversarialConfig):
    """The fields of a task whose perceptual loss and discriminator use `backbones.PerceptualFeatures`."""

    perceptual_weight: float = option(1.5, "weight of the perceptual loss", flag="--perceptual", allow_zero=True)
    backbone: str = option(DEFAULT_RESNET, "ResNet-18's weights: a Hub id or a safetensors file", is_path=True)
    texture_backbone: str | None = option(
        None, "VGG16's weights, for finer features in addition to --backbone's; suits a GPU", is_path=True
    )


def build_discriminator(heads: Sequence[HeadSpec], context: TrainingContext, init_from: str | None) -> nn.Module:
    return initialize_discriminator(FeatureDiscriminator(heads), context, init_from)


def initialize_discriminator(discriminator: nn.Module, context: TrainingContext, init_from: str | None) -> nn.Module:
    """`discriminator` on the device, with the weights of the run in `init_from` if they have the same shapes."""
    context.move_to_device(discriminator)
    state = load_initial_state(init_from, "discriminator") or {}
    if _get_shapes(state) == _get_shapes(discriminator.state_dict()):
        discriminator.load_state_dict(state)
    return discriminator


def _get_shapes(state: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in state.items()}


def sample_loss_crop(image_size: int, use_tight_crop: bool, rng: Rng) -> tuple[slice, ...]:
    """An index into N x C x S x S: brow to chin, or most of the head. The random offset prevents grid artifacts."""
    unit = image_size // 32
    corner, max_offset, extent = ((8, 7), 2, (20, 16)) if use_tight_crop else ((0, 0), 4, (28, 28))
    top, left = (int(unit * (start + rng.uniform(0, max_offset))) for start in corner)
    return slice(None), slice(None), slice(top, top + unit * extent[0]), slice(left, left + unit * extent[1])


def compute_adversarial_loss(discriminator: nn.Module, fake_features: Sequence[Tensor], paired_count: int) -> Tensor:
    """The generator's non-saturating loss, one value per image. It leaves no gradient on `discriminator`."""
    with freeze_parameters(discriminator) as frozen_discriminator:
        return average_heads([F.softplus(-head) for head in frozen_discriminator(fake_features)], paired_count)


def average_heads(losses: Sequence[Tensor], paired_count: int) -> Tensor:
    """Reduces N x 2 x H x W per head to N values, each from the channel of that image's kind."""
    means = torch.stack([head.mean((2, 3)) for head in losses]).mean(0)
    return torch.cat([means[:paired_count, PAIRED_CHANNEL], means[paired_count:, UNPAIRED_CHANNEL]])


def compute_discriminator_losses(
    discriminator: nn.Module,
    real_features: Sequence[Tensor],
    fake_features: Sequence[Tensor],
    reference_indices: Tensor | None = None,
) -> dict[str, Tensor]:
    """`reference_indices` selects the photos that are the real examples for the paintings; the default is all."""
    pairs = zip(real_features, fake_features, strict=True)
    logits = discriminator([torch.cat([real, fake.detach()]) for real, fake in pairs])
    paired_count = len(real_features[0])
    unpaired_count = len(fake_features[0]) - paired_count
    photos, restored_pairs, restored_paintings = zip(
        *(head.split([paired_count, paired_count, unpaired_count]) for head in logits), strict=True
    )

    def compute_loss(real: Sequence[Tensor], fake: Sequence[Tensor], channel: int) -> Tensor:
        return gan_real_loss([head[:, channel] for head in real]) + gan_fake_loss([head[:, channel] for head in fake])

    losses = {"paired": compute_loss(photos, restored_pairs, PAIRED_CHANNEL)}
    if unpaired_count:
        references = photos if reference_indices is None else [head[reference_indices] for head in photos]
        losses["unpaired"] = compute_loss(references, restored_paintings, UNPAIRED_CHANNEL)
    return losses
