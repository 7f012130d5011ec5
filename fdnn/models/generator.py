"""The default generator: the paper's encoder, global bottleneck and decoder, with gated skip connections."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .conditioning import ConditioningEmbedding, make_example_conditioning
from .layers import ResidualBlock, gaussian_blur, get_luma, make_conv_block, make_conv_relu_block
from .pretrained import ModelConfig, PretrainedModel, validate_image_size


@dataclass
class GeneratorConfig(ModelConfig):
    image_size: int = 128
    channels: Sequence[int] = (32, 64, 128, 192)  # after each downsampling stage
    depth: int = 4  # the number of mixer blocks
    default_strength: float = 0.5
    conditioning: bool = False  # whether it has the inputs of `models.conditioning`

    def __post_init__(self) -> None:
        self.channels = tuple(self.channels)  # JSON returns a list


def apply_low_pass_filter(image: Tensor, strength: Tensor) -> Tensor:
    """Blurs luma, and chroma more, in proportion to the square root of `strength` (N values in [0, 1]).

    A network that sees every brush stroke copies it; one that cannot has to synthesize skin. Much larger sigmas would
    blur the output too.
    """
    scale = image.shape[-1] / 128 * strength.sqrt()
    luma = get_luma(image)
    return gaussian_blur(luma, 1.1 * scale) + gaussian_blur(image - luma, 2.8 * scale)


class MixerBlock(nn.Module):
    """An MLP-Mixer block: an inexpensive replacement for the paper's fully connected layer."""

    def __init__(self, token_count: int, channels: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(channels), nn.LayerNorm(channels)
        self.token_mlp, self.channel_mlp = (
            nn.Sequential(nn.Linear(n, 2 * n), nn.GELU(), nn.Linear(2 * n, n)) for n in (token_count, channels)
        )

    def forward(self, x: Tensor) -> Tensor:  # N x tokens x channels
        x = x + self.token_mlp(self.norm1(x).transpose(1, 2)).transpose(1, 2)
        return x + self.channel_mlp(self.norm2(x))


class GatedUpsampleBlock(nn.Module):
    """Upsamples by 2 and adds the skip connection, weighted per pixel and by the global features."""

    def __init__(self, in_channels: int, out_channels: int, global_channels: int, body: nn.Module) -> None:
        super().__init__()
        self.projection = nn.Conv2d(in_channels, out_channels, 1)
        self.global_gate = nn.Linear(global_channels, 2 * out_channels)
        self.spatial_gate = nn.Conv2d(in_channels, out_channels, 1, bias=False)
        nn.init.zeros_(self.global_gate.weight)
        nn.init.zeros_(self.spatial_gate.weight)
        self.body = body

    def forward(self, x: Tensor, skip: Tensor, global_features: Tensor) -> Tensor:
        # As convolutions, so that ONNX Runtime keeps the whole block in its fast, channel-blocked layout.
        features, count = global_features[:, :, None, None], self.projection.out_channels
        weight, bias = self.global_gate.weight[:, :, None, None], self.global_gate.bias
        scale = F.conv2d(features, weight[:count], 0.5 + bias[:count])
        shift = F.conv2d(features, weight[count:], bias[count:])
        low_resolution = self.projection(x) + shift, self.spatial_gate(x) + scale
        x, skip_weight = (F.interpolate(part, scale_factor=2.0, mode="bilinear") for part in low_resolution)
        return self.body(torch.addcmul(x, skip, skip_weight))


class Generator(PretrainedModel):
    """Generates a photograph from a low-pass filtered portrait. No convolution runs at full resolution."""

    model_type = "generator"
    config_class = GeneratorConfig
    input_names: tuple[str, ...] = ("image", "strength")
    config: GeneratorConfig

    def __init__(self, config: GeneratorConfig | None = None) -> None:
        super().__init__(config)
        channels = self.config.channels
        validate_image_size(self.config.image_size, max(32, 2 ** len(channels)))
        width, token_count = channels[-1], (self.config.image_size >> len(channels)) ** 2
        self.stem = make_conv_relu_block(4, channels[0], 4, 2)
        stages = [make_conv_block(in_channels, out_channels, 3, 2) for in_channels, out_channels in pairwise(channels)]
        for stage, stage_channels in zip(stages[:-1], channels[1:-1], strict=True):
            stage.append(ResidualBlock(stage_channels))
        self.down = nn.ModuleList(stages)
        self.position_embedding = nn.Parameter(0.1 * torch.randn(token_count, width))
        self.strength_embedding = nn.Linear(1, width)
        self.bottleneck = nn.Sequential(
            *(MixerBlock(token_count, width) for _ in range(self.config.depth)), nn.LayerNorm(width)
        )
        self.bottleneck_conv = ResidualBlock(width)
        self.up = nn.ModuleList()
        for level, (out_channels, in_channels) in reversed(list(enumerate(pairwise(channels)))):
            body = make_conv_relu_block(out_channels, out_channels) if level == 0 else ResidualBlock(out_channels)
            self.up.append(GatedUpsampleBlock(in_channels, out_channels, width, body))
        self.head = nn.Conv2d(channels[0], 12, 3, padding=1)
        # Low-frequency color bypasses the decoder, whose batch norms would remove it.
        self.color_head = nn.Conv2d(width, 3, 1)
        for parameter in [*self.head.parameters(), *self.color_head.parameters()]:
            nn.init.zeros_(parameter)
        if self.config.conditioning:
            self.add_conditioning()
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def add_conditioning(self) -> None:
        """Adds the `hints` and `latent` inputs, which have no effect until they are trained."""
        channels = self.config.channels
        self.conditioning = ConditioningEmbedding(channels[0], channels[-1], token_stride=2 ** (len(channels) - 1))
        self.config.conditioning, self.input_names = True, ("image", "strength", "hints", "latent")

    def make_example_inputs(self, batch_size: int) -> dict[str, Tensor]:
        inputs = super().make_example_inputs(batch_size) | {"strength": torch.rand(batch_size)}
        return inputs | make_example_conditioning(inputs["image"]) if self.config.conditioning else inputs

    def forward(
        self, image: Tensor, strength: Tensor, hints: Tensor | None = None, latent: Tensor | None = None
    ) -> Tensor:
        """Maps N x 3 x S x S in [0, 1] and N strengths to N x 3 x S x S, not clamped.

        `hints` and `latent` come together. Omitting them equals `make_empty_conditioning`.
        """
        strength_map = strength.reshape(-1, 1, 1, 1)
        x = 4 * apply_low_pass_filter(image, strength) - 2
        x = torch.cat([x, (2 * strength_map - 1).expand_as(image[:, :1])], 1)
        skips = [self.stem(x.contiguous(memory_format=torch.channels_last))]  # S/2
        embedding = self.position_embedding + self.strength_embedding(strength_map[:, 0])
        if hints is not None:
            hint_features, token_features = self.conditioning(hints, latent)
            skips[0], embedding = skips[0] + hint_features, embedding + token_features
        for stage in self.down:  # S/4, S/8, S/16
            skips.append(stage(skips[-1]))
        x = skips.pop()
        tokens = self.bottleneck(x.flatten(2).transpose(1, 2) + embedding)
        x = self.bottleneck_conv(tokens.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2))
        color, global_features = self.color_head(x), tokens.mean(1)
        for stage in self.up:  # S/8, S/4, S/2
            x = stage(x, skips.pop(), global_features)
        x = F.pixel_shuffle(self.head(x), 2)  # S
        return 0.45 + 0.25 * x + F.interpolate(0.1 * color, x.shape[2:], mode="bilinear")
