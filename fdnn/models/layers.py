"""Layers and tensor operations that several networks share."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def make_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    """Returns a convolution with batch norm that divides the spatial size by exactly `stride`."""
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


def make_conv_relu_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    return make_conv_block(in_channels, out_channels, kernel_size, stride, groups).append(nn.ReLU(inplace=True))


class ResidualBlock(nn.Module):
    """Two 3 x 3 convolutions with a skip connection. The branch starts at a scale of 0.2."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = make_conv_relu_block(channels, channels) + make_conv_block(channels, channels)
        nn.init.constant_(self.body.get_parameter("4.weight"), 0.2)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


def normalize_images(images: Tensor) -> Tensor:
    """Maps N x 3 x H x W in [0, 1] to the range and memory format of a backbone's input."""
    return ((images - 0.45) / 0.225).contiguous(memory_format=torch.channels_last)


def get_luma(x: Tensor) -> Tensor:
    """Converts N x 3 x H x W to N x 1 x H x W with the weights of Rec. 601."""
    return 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


def get_chroma(x: Tensor) -> Tensor:
    """Returns N x 3 x H x W minus its luma."""
    return x - get_luma(x)


def gaussian_blur(x: Tensor, sigma: Tensor | float) -> Tensor:
    """Blurs N x C x H x W. `sigma` is in pixels: one value, or one for each image.

    Two matrix products cost the same at any sigma and need no padding.
    """
    # Not as_tensor: copying a number to a GPU synchronizes it.
    sigmas = (sigma.to(x) if isinstance(sigma, Tensor) else x.new_full((), sigma)).reshape(-1, 1, 1, 1).clamp(min=0.05)

    def make_blur_matrix(length: int) -> Tensor:
        positions = torch.arange(length, dtype=x.dtype, device=x.device)
        # The clamp prevents denormal numbers, which are many times slower on a CPU.
        return (-0.5 * ((positions[:, None] - positions) / sigmas) ** 2).clamp(min=-25).softmax(-1)

    return make_blur_matrix(x.shape[2]) @ x @ make_blur_matrix(x.shape[3]).transpose(2, 3)


def sum_windows(x: Tensor) -> Tensor:
    """Sums each zero-padded 5 x 5 window. Pooling is much slower in ONNX Runtime, and autocast rounds a convolution."""
    x = F.pad(x, (2, 2, 2, 2))
    x = x[:, :, :-4] + x[:, :, 1:-3] + x[:, :, 2:-2] + x[:, :, 3:-1] + x[:, :, 4:]
    return x[..., :-4] + x[..., 1:-3] + x[..., 2:-2] + x[..., 3:-1] + x[..., 4:]
