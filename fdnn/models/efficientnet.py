"""The first stages of EfficientNet-B0 (Tan and Le 2019), implemented here so that inference needs no timm."""

from typing import Self

from torch import Tensor, nn

from .layers import make_conv_block

# Of each stage: output channels, kernel size, stride and number of blocks.
STAGES = (16, 3, 1, 1), (24, 3, 2, 2), (40, 5, 2, 2), (80, 3, 2, 3), (112, 5, 1, 3), (192, 5, 2, 4)
STEM_CHANNELS, EXPANSION = 32, 6
OUTPUT_STAGES = 2, 4, 5  # the last ones at strides 8, 16 and 32


def make_conv_silu_block(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    return make_conv_block(in_channels, out_channels, kernel_size, stride, groups).append(nn.SiLU(inplace=True))


class SqueezeExcitationBottleneck(nn.Module):
    """An inverted bottleneck whose hidden channels are scaled by a function of their means."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int, expansion: int) -> None:
        super().__init__()
        hidden, squeezed = in_channels * expansion, in_channels // 4
        self.body = make_conv_silu_block(in_channels, hidden, 1) if expansion > 1 else nn.Sequential()
        self.body += make_conv_silu_block(hidden, hidden, kernel_size, stride, groups=hidden)
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(hidden, squeezed, 1),
            nn.SiLU(),
            nn.Conv2d(squeezed, hidden, 1),
            nn.Sigmoid(),
        )
        self.projection = make_conv_block(hidden, out_channels, 1)
        self.has_skip = stride == 1 and in_channels == out_channels

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.body(x)
        output = self.projection(hidden * self.gate(hidden))
        return x + output if self.has_skip else output


class EfficientNetBackbone(nn.Module):
    """Its tensors are in the order of timm's checkpoints, from which training starts."""

    timm_architecture = "tf_efficientnet_b0"
    out_channels = tuple(STAGES[index][0] for index in OUTPUT_STAGES)

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.stages, channels = make_conv_silu_block(3, STEM_CHANNELS, 3, 2), nn.ModuleList(), STEM_CHANNELS
        for out_channels, kernel_size, stride, block_count in STAGES:
            expansion = EXPANSION if self.stages else 1
            stage = nn.Sequential(SqueezeExcitationBottleneck(channels, out_channels, kernel_size, stride, expansion))
            channels = out_channels
            stage.extend(
                SqueezeExcitationBottleneck(channels, channels, kernel_size, 1, expansion)
                for _ in range(block_count - 1)
            )
            self.stages.append(stage)

    def get_early_layers(self) -> nn.ModuleList:
        """The layers up to stride 4. Training keeps their ImageNet weights, which saves a third of its time."""
        return nn.ModuleList([self.stem, *self.stages[:2]])

    def train(self, mode: bool = True) -> Self:
        """The early layers also keep their batch norm statistics."""
        super().train(mode).get_early_layers().eval()
        return self

    def forward(self, x: Tensor) -> list[Tensor]:
        """Maps normalized N x 3 x H x W to feature maps at strides 8, 16 and 32."""
        x = self.stem(x)
        feature_maps = [x := stage(x) for stage in self.stages]
        return [feature_maps[index] for index in OUTPUT_STAGES]
