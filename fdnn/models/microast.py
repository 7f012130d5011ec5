"""MicroAST (Wang et al. 2023), for arbitrary style transfer. Submodules have the names of the authors' checkpoints."""

import os

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import FDNNError

CHANNELS = 64


def _make_conv(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    padding = kernel_size // 2
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, groups=groups, padding_mode="reflect")


def _make_separable_conv(in_channels: int, out_channels: int, stride: int = 1) -> list[nn.Module]:
    depthwise = _make_conv(in_channels, out_channels, 3, stride, groups=min(in_channels, out_channels))
    return [depthwise, nn.ReLU(), _make_conv(out_channels, out_channels, 1), nn.ReLU()]


class _ResidualBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = _make_conv(CHANNELS, CHANNELS, 3), _make_conv(CHANNELS, CHANNELS, 3)

    def forward(self, x: Tensor, modulation: tuple[Tensor, Tensor] | None = None) -> Tensor:
        if modulation is None:
            return x + self.conv2(self.conv1(x).relu())
        weight, bias = modulation
        hidden = (weight * self.conv1(x) + bias * x).relu()
        return x + weight * self.conv2(hidden) + bias * hidden


class _Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        downsampling = [*_make_separable_conv(16, 32, 2), *_make_separable_conv(32, CHANNELS, 2)]
        self.enc1 = nn.Sequential(_make_conv(3, 16, 9), nn.ReLU(), *downsampling, _ResidualBlock())
        self.enc2 = nn.Sequential(_ResidualBlock())

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        features = self.enc1(image)
        return features, self.enc2(features)


class MicroAST(nn.Module):
    """For inference only: fdnn does not train it."""

    def __init__(self) -> None:
        super().__init__()
        self.content_encoder, self.style_encoder = _Encoder(), _Encoder()
        self.modulator = nn.ModuleDict(
            {
                name: nn.Sequential(_make_conv(CHANNELS, CHANNELS, 3, groups=CHANNELS))
                for name in ("weight1", "bias1", "weight2", "bias2")
            }
        )
        upsampling = nn.Sequential(
            nn.Upsample(scale_factor=2, mode="bilinear"),
            *_make_separable_conv(CHANNELS, 32),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            *_make_separable_conv(32, 16),
            _make_conv(16, 3, 9),
        )
        self.decoder = nn.ModuleDict({"dec1": _ResidualBlock(), "dec2": _ResidualBlock(), "dec3": upsampling})

    def forward(self, content: Tensor, style: Tensor) -> Tensor:
        """Maps N content images and one style image (or N) to N images, all in [0, 1]."""
        x = self.content_encoder(content)[1]
        style_features = self.style_encoder(style)
        for level, block_name in ((2, "dec1"), (1, "dec2")):
            features = style_features[level - 1]
            std, mean = torch.std_mean(features, (2, 3), keepdim=True)
            weight, bias = (
                self.modulator[f"{name}{level}"](features).mean((2, 3), keepdim=True) for name in ("weight", "bias")
            )
            x = self.decoder[block_name](F.group_norm(x, CHANNELS) * std + mean, (weight, bias))
        return self.decoder["dec3"](x).clamp(0, 1)


def load_microast(path: str | os.PathLike[str]) -> MicroAST:
    """Loads a frozen network on the CPU from one safetensors file that holds the authors' four state dicts."""
    with torch.random.fork_rng([]):
        model = MicroAST()
    try:
        model.load_state_dict({key.replace(".conv_layer", ""): value for key, value in load_file(path).items()})
    except (OSError, SafetensorError, RuntimeError) as error:
        raise FDNNError(
            f"{path} is not a MicroAST safetensors file. Save the authors' four state dicts in one file, with the key "
            "prefixes content_encoder., style_encoder., modulator. and decoder."
        ) from error
    return model.eval().requires_grad_(False)
