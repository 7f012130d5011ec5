"""The upscaler: doubles the size of a photo-like face, and adds the fine texture of skin and hair."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import sum_windows
from .pretrained import ModelConfig, PretrainedModel


@dataclass
class UpscalerConfig(ModelConfig):
    channels: int = 48  # at half the input's size
    detail_channels: int = 16  # at the input's size
    depth: int = 2  # the number of residual blocks at half the size


class PlainResidualBlock(nn.Module):
    """It has no batch norm, whose statistics on training crops would not match those of a whole face."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(channels, channels, 3, padding=1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


class Upscaler(PretrainedModel):
    """Adds a learned residual to bilinear upsampling. It is fully convolutional and independent of the generator."""

    model_type = "upscaler"
    config_class = UpscalerConfig
    input_names = ("image", "noise")
    dynamic_axes: ClassVar[dict[str, tuple[int, ...]]] = {"image": (2, 3), "noise": (2, 3)}
    config: UpscalerConfig

    def __init__(self, config: UpscalerConfig | None = None) -> None:
        super().__init__(config)
        channels, detail_channels = self.config.channels, self.config.detail_channels
        self.stem = nn.Conv2d(4, detail_channels, 3, padding=1)
        self.context = nn.Sequential(
            nn.LeakyReLU(0.2),
            nn.Conv2d(detail_channels, channels, 3, 2, 1),
            *(PlainResidualBlock(channels) for _ in range(self.config.depth)),
            nn.Conv2d(channels, detail_channels, 1),
            nn.Upsample(scale_factor=2.0, mode="bilinear"),
        )
        self.body = PlainResidualBlock(detail_channels)
        self.head = nn.Conv2d(detail_channels, 12, 3, padding=1, bias=False)
        nn.init.zeros_(self.head.weight)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def make_example_inputs(self, batch_size: int) -> dict[str, Tensor]:
        return {"image": torch.rand(batch_size, 3, 64, 96), "noise": torch.randn(batch_size, 1, 64, 96)}

    def forward(self, image: Tensor, noise: Tensor) -> Tensor:
        """Maps N x 3 x H x W in [0, 1], with H and W even, to N x 3 x 2H x 2W, not clamped.

        `noise` is N x 1 x H x W, standard normal.
        """
        # Only high frequencies pass at full gain, so that flat regions give no response that could form a grid.
        local_mean = sum_windows(image) / sum_windows(torch.ones_like(image[:, :1]))
        x = torch.cat([16 * (image - local_mean) + local_mean - 0.5, 0.3 * noise], 1)
        x = self.stem(x.contiguous(memory_format=torch.channels_last))
        residual = F.pixel_shuffle(self.head(self.body(x + self.context(x))), 2)
        return F.interpolate(image, scale_factor=2.0, mode="bilinear") + 0.03 * residual
