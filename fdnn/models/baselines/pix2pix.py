"""pix2pix (Isola et al. 2017): the paper's strongest baseline, and the reference for speed."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..pretrained import ModelConfig, PretrainedModel, validate_image_size


@dataclass
class UNetGeneratorConfig(ModelConfig):
    image_size: int = 128


def _initialize_weights(module: nn.Module) -> None:
    if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
        nn.init.normal_(module.weight, 0, 0.02)


class UNetGenerator(PretrainedModel):
    """The 128-pixel U-Net: seven levels and 41.8M parameters."""

    model_type = "pix2pix_generator"
    component_name = "generator"
    config_class = UNetGeneratorConfig
    config: UNetGeneratorConfig

    def __init__(self, config: UNetGeneratorConfig | None = None) -> None:
        super().__init__(config)
        validate_image_size(self.config.image_size, 128)
        channels = (3, 64, 128, 256, 512, 512, 512, 512)
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        for level, (outer_channels, inner_channels) in enumerate(pairwise(channels)):
            outermost, innermost = level == 0, level == len(channels) - 2
            up_channels = inner_channels if innermost else 2 * inner_channels
            down = nn.Sequential(nn.Conv2d(outer_channels, inner_channels, 4, 2, 1, bias=False))
            up = nn.Sequential(nn.ConvTranspose2d(up_channels, outer_channels, 4, 2, 1, bias=outermost))
            if not outermost and not innermost:
                down.append(nn.BatchNorm2d(inner_channels))
            up.append(nn.Tanh() if outermost else nn.BatchNorm2d(outer_channels))
            if outer_channels == inner_channels and not innermost:
                up.append(nn.Dropout(0.5))
            self.down.append(down)
            self.up.insert(0, up)
        self.apply(_initialize_weights)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, image: Tensor) -> Tensor:
        """Maps N x 3 x S x S to the same shape, in [0, 1]."""
        skips = [self.down[0](2 * image - 1)]
        for down in self.down[1:]:
            skips.append(down(F.leaky_relu(skips[-1], 0.2)))
        x = self.up[0](skips.pop().relu())
        for up in self.up[1:]:
            x = up(torch.cat([skips.pop(), x], 1).relu())
        return (x + 1) / 2


class PatchDiscriminator(nn.Module):
    """PatchGAN: one logit for each 70-pixel patch."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(6, 64, 4, 2, 1), nn.LeakyReLU(0.2))
        for (in_channels, out_channels), stride in zip(pairwise((64, 128, 256, 512)), (2, 2, 1), strict=True):
            conv = nn.Conv2d(in_channels, out_channels, 4, stride, 1, bias=False)
            self.body += nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.LeakyReLU(0.2))
        self.body.append(nn.Conv2d(512, 1, 4, 1, 1))
        self.apply(_initialize_weights)

    def forward(self, pair: Tensor) -> Tensor:
        """`pair` is a stylized image and a photo in [0, 1], concatenated to N x 6 x S x S."""
        return self.body(2 * pair - 1)
