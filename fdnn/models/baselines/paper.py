"""The two networks of "Face Destylization" (Shiri et al. 2017). docs/paper.md lists the layer choices."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from ..pretrained import ModelConfig, PretrainedModel, validate_image_size

NEGATIVE_SLOPE = 0.2  # Sec. III-D


@dataclass
class PaperGeneratorConfig(ModelConfig):
    image_size: int = 128


def _make_block(conv: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), nn.LeakyReLU(NEGATIVE_SLOPE, inplace=True))


class PaperGenerator(PretrainedModel):
    """G of Eq. 1: convolutions, a fully connected layer and deconvolutions, without skip connections (Sec. III-A)."""

    model_type = "paper_generator"
    component_name = "generator"
    config_class = PaperGeneratorConfig
    config: PaperGeneratorConfig

    def __init__(self, config: PaperGeneratorConfig | None = None) -> None:
        super().__init__(config)
        validate_image_size(self.config.image_size, 128)
        channels = (3, 16, 32, 64, 128, 256, 512)
        shape = (channels[-1], self.config.image_size // 64, self.config.image_size // 64)
        feature_count = shape[0] * shape[1] * shape[2]
        self.encoder = nn.Sequential(
            *(_make_block(nn.Conv2d(*pair, 4, 2, 1, bias=False)) for pair in pairwise(channels))
        )
        self.bottleneck = nn.Sequential(
            nn.Flatten(), nn.Linear(feature_count, feature_count), nn.LeakyReLU(NEGATIVE_SLOPE), nn.Unflatten(1, shape)
        )
        self.decoder = nn.Sequential(
            *(_make_block(nn.ConvTranspose2d(*pair, 4, 2, 1, bias=False)) for pair in pairwise(channels[:0:-1])),
            nn.ConvTranspose2d(channels[1], 3, 4, 2, 1),
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, image: Tensor) -> Tensor:
        """Maps N x 3 x S x S in [0, 1] to the same shape, not clamped."""
        x = self.encoder(2 * image - 1)  # N x 512 x 2 x 2
        x = self.bottleneck(x)  # through N x 2048
        return (self.decoder(x) + 1) / 2


class PaperDiscriminator(nn.Module):
    """D of Eq. 2: convolutional and fully connected layers (Sec. III-B)."""

    def __init__(self, image_size: int = 128) -> None:
        super().__init__()
        self.body = nn.Sequential()
        for pair in pairwise((3, 32, 64, 128, 96)):
            self.body += nn.Sequential(nn.Conv2d(*pair, 4, 2, 1), nn.LeakyReLU(NEGATIVE_SLOPE, inplace=True))
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.Linear(96 * (image_size // 16) ** 2, 1024),
            nn.LeakyReLU(NEGATIVE_SLOPE),
            nn.Linear(1024, 1),
        )

    def forward(self, image: Tensor) -> Tensor:
        """Maps N x 3 x S x S in [0, 1] to N x 1 logits."""
        return self.head(self.body(2 * image - 1))
