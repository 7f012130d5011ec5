"""The perceptual and adversarial losses of the stages above 128 pixels, which have to synthesize texture."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .adversarial import average_heads, initialize_discriminator
from .backbones import DEFAULT_VGG, VGGFeatures
from .config import RunConfig, option
from .context import TrainingContext
from .discriminators import VGG_HEADS, FeatureDiscriminator, HeadSpec
from .losses import freeze_parameters, perceptual_loss

VGG_DEPTH = 3


@dataclass(frozen=True, kw_only=True)
class TextureConfig(RunConfig):
    perceptual_weight: float = option(1.5, "weight of the perceptual loss", flag="--perceptual")
    adversarial_weight: float = option(0.25, "weight of the adversarial loss on features", flag="--adversarial")
    pixel_adversarial_ratio: float = option(
        0.3, "norm of the pixel discriminator's gradient, relative to the feature losses'", allow_zero=True
    )
    texture_backbone: str = option(DEFAULT_VGG, "VGG16's weights: a Hub id or a safetensors file", is_path=True)


class PixelDiscriminator(nn.Module):
    """Scores raw pixels, where it detects the grid artifacts that frozen features ignore."""

    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(*pair, 4, 2, 1) for pair in ((8, 32), (32, 64), (64, 128), (128, 192)))
        self.heads = nn.ModuleList(nn.Conv2d(channels, 2, 1) for channels in (64, 192))

    def forward(self, images: Tensor) -> list[Tensor]:
        high_pass = images - F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
        x = F.pad(torch.cat([3 * images - 1.5, 16 * high_pass], 1), (0, 0, 0, 0, 0, 2))  # tensor cores need 8 channels
        x = x.contiguous(memory_format=torch.channels_last)
        features = [x := F.leaky_relu(conv(x), 0.2, inplace=True) for conv in self.convs]
        return [head(feature_map) for head, feature_map in zip(self.heads, features[1::2], strict=True)]


class TextureDiscriminator(nn.Module):
    """Maps images, followed by their feature maps, to N x 2 x H x W logits per head. See `FeatureDiscriminator`."""

    def __init__(self, heads: Sequence[HeadSpec]) -> None:
        super().__init__()
        self.pixels, self.features = PixelDiscriminator(), FeatureDiscriminator(heads)

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self.pixels(inputs[0]) + self.features(inputs[1:])


class BalanceGradients(torch.autograd.Function):
    """Returns `images` twice. For each image, the second gradient is scaled to `ratio` times the norm of the first.

    A pixel discriminator's gradient varies by orders of magnitude during training, so no fixed weight suits it.
    """

    @staticmethod
    def forward(context: Any, images: Tensor, ratio: float) -> tuple[Tensor, Tensor]:
        context.ratio = ratio
        return images.clone(), images.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        reference_norm, norm = (torch.linalg.vector_norm(part, dim=(1, 2, 3), keepdim=True) for part in gradients)
        return gradients[0] + gradients[1] * (context.ratio * reference_norm / (norm + 1e-12)), None


class TextureLoss:
    """The losses of one step. Construct it with the step's images, then update the network and the discriminator.

    `fake` and `real` have equal lengths. The first `paired_count` are outputs with their targets, and the others are
    restored paintings with unrelated photos.
    """

    def __init__(
        self,
        config: TextureConfig,
        extract_features: Callable[[Tensor], list[Tensor]],
        fake: Tensor,
        real: Tensor,
        paired_count: int,
    ) -> None:
        self.config, self.paired_count = config, paired_count
        feature_input, pixel_input = BalanceGradients.apply(fake, config.pixel_adversarial_ratio)
        self.fake, self.real = [pixel_input, *extract_features(feature_input)], [real, *extract_features(real)]

    def compute_network_losses(self, discriminator: nn.Module, adversarial_scale: Tensor | float) -> dict[str, Tensor]:
        """`adversarial_scale` is a factor on the adversarial loss: one value, or one for each image."""
        fake, real = ([part[: self.paired_count] for part in inputs[1:]] for inputs in (self.fake, self.real))
        with freeze_parameters(discriminator) as frozen_discriminator:
            adversarial = average_heads([F.softplus(-x) for x in frozen_discriminator(self.fake)], self.paired_count)
        return {
            "perceptual": self.config.perceptual_weight * perceptual_loss(fake, real).float(),
            "adversarial": self.config.adversarial_weight * (adversarial_scale * adversarial).mean(),
        }

    def compute_discriminator_losses(self, discriminator: nn.Module) -> dict[str, Tensor]:
        logits = discriminator(
            [torch.cat([real, fake.detach()]) for real, fake in zip(self.real, self.fake, strict=True)]
        )
        halves = (head.chunk(2) for head in logits)
        losses = average_heads([F.softplus(-real) + F.softplus(fake) for real, fake in halves], self.paired_count)
        groups = {"paired": losses[: self.paired_count], "unpaired": losses[self.paired_count :]}
        return {name: group.mean() for name, group in groups.items() if len(group)}


class TextureFeatures(nn.Module):
    """VGG16's relu2_2 and relu3_3."""

    def __init__(self, context: TrainingContext, source: str) -> None:
        super().__init__()
        self.autocast = context.autocast  # the outputs stay in reduced precision, which halves their memory traffic
        self.vgg = context.move_to_device(VGGFeatures(source, VGG_DEPTH))

    def forward(self, images: Tensor) -> list[Tensor]:
        with self.autocast():
            return self.vgg(images)[1:]


def build_texture_discriminator(context: TrainingContext, init_from: str | None) -> nn.Module:
    return initialize_discriminator(TextureDiscriminator(VGG_HEADS[: VGG_DEPTH - 1]), context, init_from)
