"""The face refiner: redraws the generator's output at twice its size, with the portrait as a second reference."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import ResidualBlock, gaussian_blur, get_luma, make_conv_block, make_conv_relu_block
from .pretrained import ModelConfig, PretrainedModel, validate_image_size

NOISE_CHANNELS = 4
ATTENTION_HEAD_CHANNELS = 64
HEAD_CHANNELS = 16
MAX_BOTTLENECK_LEVEL = 0.4  # at strength 1. More blur and noise erase faint eyes and the texture of skin
INFERENCE_NOISE_SCALE = 0.4  # the noise floor of training would show as scratches on skin


@dataclass
class RefinerConfig(ModelConfig):
    image_size: int = 128  # of the inputs
    channels: Sequence[int] = (24, 48, 96, 192)  # at 1, 1/2, 1/4 and 1/8 of image_size
    depth: int = 2  # the number of transformer blocks

    def __post_init__(self) -> None:
        self.channels = tuple(self.channels)  # JSON returns a list


def apply_information_bottleneck(image: Tensor, sigma: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Standardizes `image` by its face region, blurs it and adds `noise`. Also returns that region's contrast.

    A network that sees brush strokes copies them. It can invert a blur, but not below a noise floor.
    """
    unit = image.shape[3] // 32
    face = image[:, :, 9 * unit : 29 * unit, 8 * unit : 24 * unit]
    mean = face.mean((2, 3), keepdim=True)
    std = get_luma(face - mean).square().mean((2, 3), keepdim=True).add(1e-3).sqrt()
    luma = get_luma(image - mean)
    chroma = gaussian_blur(image - mean - luma, 1.6 * sigma) * (0.5 / std + 3)
    filtered = gaussian_blur(luma, sigma) / std + chroma + noise
    return 0.6 * filtered, std


def _upsample(x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):  # autocast would promote it, and all that follows, to fp32
        return F.interpolate(x, scale_factor=2.0)


class TransformerBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.head_count = max(1, channels // ATTENTION_HEAD_CHANNELS)
        self.norm1, self.norm2 = nn.LayerNorm(channels), nn.LayerNorm(channels)
        self.qkv, self.projection = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)
        self.mlp = nn.Sequential(nn.Linear(channels, 4 * channels), nn.GELU(), nn.Linear(4 * channels, channels))

    def forward(self, x: Tensor) -> Tensor:  # N x tokens x channels
        query, key, value = self.qkv(self.norm1(x)).unflatten(2, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        # Normalized queries and keys bound the attention logits, which otherwise diverge under Muon.
        with torch.autocast(x.device.type, enabled=False):
            query, key = (F.layer_norm(part, part.shape[3:]) for part in (query, key))
        attended = F.scaled_dot_product_attention(query, key, value, scale=1.7 * query.shape[3] ** -0.5)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class DecoderStage(nn.Module):
    """Upsamples by 2 and adds the skip connection, gated per pixel and channel."""

    def __init__(self, in_channels: int, skip_channels: int, channels: int, depth: int) -> None:
        super().__init__()
        self.projection, self.gate = make_conv_block(in_channels, channels, 1), nn.Conv2d(in_channels, channels, 1)
        self.skip_projection = make_conv_block(skip_channels, channels, 1)
        self.body = make_conv_relu_block(channels, channels).extend(ResidualBlock(channels) for _ in range(depth))

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        gate = _upsample(self.gate(x).sigmoid())
        return self.body(_upsample(self.projection(x)) + gate * self.skip_projection(skip))


class Refiner(PretrainedModel):
    """A U-Net with a transformer as its bottleneck. It keeps the generator's low-frequency color."""

    model_type = "refiner"
    config_class = RefinerConfig
    input_names = ("image", "coarse", "strength", "noise")
    config: RefinerConfig

    def __init__(self, config: RefinerConfig | None = None) -> None:
        super().__init__(config)
        validate_image_size(self.config.image_size, 32)
        *decoder_channels, width = channels = self.config.channels
        encoder_channels = [2 * count // 3 for count in decoder_channels]
        self.stem = make_conv_relu_block(4 + NOISE_CHANNELS, encoder_channels[0])
        self.down = nn.ModuleList(
            make_conv_block(*pair, 3, 2) for pair in zip(encoder_channels, [*encoder_channels[1:], width], strict=True)
        )
        self.encoder = nn.ModuleList(ResidualBlock(count) for count in encoder_channels[1:])
        self.position_embedding = nn.Parameter(0.3 * _make_fourier_features(self.config.image_size // 8, width))
        self.strength_embedding = nn.Linear(1, width)
        self.bottleneck = nn.Sequential(
            *(TransformerBlock(width) for _ in range(self.config.depth)), nn.LayerNorm(width)
        )
        self.up = nn.ModuleList(
            DecoderStage(channels[level + 1], encoder_channels[level], channels[level], depth=2 if level else 1)
            for level in (2, 1, 0)
        )
        self.head = nn.Sequential(
            nn.Conv2d(channels[0], 4 * HEAD_CHANNELS, 1),
            nn.PixelShuffle(2),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(HEAD_CHANNELS, 3, 3, padding=1),
        )
        with torch.no_grad():  # equal weights for the four pixels of a block, or the output starts with a grid
            for parameter in self.head[0].parameters():
                parameter.copy_(parameter[::4].repeat_interleave(4, 0))
            for parameter in self.head[3].parameters():
                parameter.zero_()
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def make_example_inputs(self, batch_size: int) -> dict[str, Tensor]:
        image = super().make_example_inputs(batch_size)["image"]
        return {
            "image": image,
            "coarse": torch.rand_like(image),
            "strength": torch.rand(batch_size),
            "noise": torch.randn(batch_size, NOISE_CHANNELS, *image.shape[2:]),
        }

    def forward(self, image: Tensor, coarse: Tensor, strength: Tensor, noise: Tensor) -> Tensor:
        """Returns N x 3 x 2S x 2S, not clamped.

        `image` is the portrait and `coarse` the generator's output for it at `strength`, both N x 3 x S x S in [0, 1].
        `noise` is N x NOISE_CHANNELS x S x S, standard normal.
        """
        with torch.autocast(image.device.type, enabled=False):
            level, scale = MAX_BOTTLENECK_LEVEL * strength.reshape(-1, 1, 1, 1), image.shape[3] / 128
            noise_floor = (0.01 + 0.07 * level) * (1 if self.training else INFERENCE_NOISE_SCALE) * noise[:, :2]
            portrait, _ = apply_information_bottleneck(image, scale * (0.3 + 1.5 * level), noise_floor[:, :1])
            estimate, contrast = apply_information_bottleneck(coarse, scale * (0.4 + 0.8 * level), noise_floor[:, 1:])
            base = F.interpolate(gaussian_blur(coarse, 1.2 * scale), scale_factor=2.0, mode="bilinear")
        x = torch.cat([portrait, estimate, 0.1 * noise[:, 2:]], 1)
        skips = [self.stem(x.contiguous(memory_format=torch.channels_last))]  # S
        for down, block in zip(self.down, self.encoder, strict=False):  # S/2, S/4
            skips.append(block(down(skips[-1])))
        x = self.down[-1](skips[-1])  # S/8
        embedding = self.position_embedding + self.strength_embedding(level[:, 0] - 0.5)
        tokens = self.bottleneck(x.flatten(2).transpose(1, 2) + embedding)
        x = tokens.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)
        for stage in self.up:  # S/4, S/2, S
            x = stage(x, skips.pop())
        return base + 0.5 * contrast * self.head(x)  # 2S


def _make_fourier_features(size: int, channels: int) -> Tensor:
    """Random Fourier features of a size x size grid, so that neighboring tokens start with similar embeddings."""
    positions = torch.cartesian_prod(torch.arange(size), torch.arange(size)).float()
    return 2**0.5 * torch.cos(positions @ (0.5 * torch.randn(2, channels)) + 2 * torch.pi * torch.rand(channels))
