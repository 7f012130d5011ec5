"""The discriminator on frozen backbone features. The baselines' discriminators are in `models.baselines`."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn


class HeadSpec(NamedTuple):
    in_channels: int
    hidden_channels: int
    stride: int


RESNET_HEADS = (HeadSpec(64, 48, 2), HeadSpec(64, 96, 2), HeadSpec(128, 128, 1), HeadSpec(256, 128, 1))
VGG_HEADS = (HeadSpec(128, 64, 2), HeadSpec(256, 128, 2), HeadSpec(512, 192, 1))  # relu1_2 is too large for a head


class FeatureDiscriminator(nn.Module):
    """One small head per feature map. On frozen features it trains in minutes.

    Each head outputs N x 2 x H x W logits: channel 0 for restored paired faces, channel 1 for restored paintings.
    With a shared channel, the more frequent and coarser artifacts of the paired faces dominate.
    """

    def __init__(self, heads: Sequence[HeadSpec]) -> None:
        super().__init__()
        self.heads = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(in_channels, hidden_channels, 3, stride, 1),
                nn.LeakyReLU(0.2),
                nn.Conv2d(hidden_channels, hidden_channels, 3, 1, 1),
                nn.LeakyReLU(0.2),
                nn.Conv2d(hidden_channels, 2, 1),
            )
            for in_channels, hidden_channels, stride in heads
        )

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [head(feature_map) for head, feature_map in zip(self.heads, features, strict=True)]
