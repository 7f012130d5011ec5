"""The first stages of MobileNetV4-Conv-Small (Qin et al. 2024), implemented here so that inference needs no timm."""

from torch import Tensor, nn

from .layers import make_conv_block, make_conv_relu_block


class InvertedBottleneck(nn.Module):
    """The universal inverted bottleneck. A kernel size of 0 omits that depthwise convolution."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        start_kernel_size: int,
        middle_kernel_size: int,
        expansion: int,
        stride: int = 1,
    ) -> None:
        super().__init__()
        hidden = in_channels * expansion
        self.body = nn.Sequential()
        if start_kernel_size:
            self.body += make_conv_block(in_channels, in_channels, start_kernel_size, groups=in_channels)
        self.body += make_conv_relu_block(in_channels, hidden, 1)
        if middle_kernel_size:
            self.body += make_conv_relu_block(hidden, hidden, middle_kernel_size, stride, groups=hidden)
        self.body += make_conv_block(hidden, out_channels, 1)
        self.has_skip = stride == 1

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x) if self.has_skip else self.body(x)


class MobileNetV4Backbone(nn.Module):
    """Its tensors are in the order of timm's checkpoints, from which training starts."""

    timm_architecture = "mobilenetv4_conv_small"
    out_channels = (64, 96, 128)

    def __init__(self) -> None:
        super().__init__()
        stem = [(3, 32, 3, 2), (32, 32, 3, 2), (32, 32, 1, 1), (32, 96, 3, 2), (96, 64, 1, 1)]
        self.stages = nn.ModuleList(
            [
                nn.Sequential(*(make_conv_relu_block(*arguments) for arguments in stem)),
                nn.Sequential(
                    InvertedBottleneck(64, 96, 5, 5, 3, stride=2),
                    *(InvertedBottleneck(96, 96, 0, 3, 2) for _ in range(4)),
                    InvertedBottleneck(96, 96, 3, 0, 4),
                ),
                nn.Sequential(InvertedBottleneck(96, 128, 3, 3, 6, stride=2), InvertedBottleneck(128, 128, 5, 5, 4)),
            ]
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        """Maps normalized N x 3 x H x W to feature maps at strides 8, 16 and 32."""
        return [x := stage(x) for stage in self.stages]
