"""The image transformation network of "Perceptual Losses" (Johnson et al. 2016), for one or more styles."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import FDNNError
from .migrations import V1_STYLIZER_NAME, migrate_stylizer
from .pretrained import CONFIG_NAME, ModelConfig, ModelSource, PretrainedModel, build_model, move_to_device


@dataclass
class StylizerConfig(ModelConfig):
    style_count: int = 1


class TransformerNet(PretrainedModel):
    """With several styles, each has its own scale and shift after every instance norm (Dumoulin et al. 2017)."""

    model_type = "stylizer"
    config_class = StylizerConfig
    config: StylizerConfig
    mean: Tensor

    def __init__(self, config: StylizerConfig | None = None) -> None:
        super().__init__(config)
        convs: list[nn.Conv2d | nn.ConvTranspose2d] = [
            nn.Conv2d(3, 16, 9, padding=4),
            nn.Conv2d(16, 32, 3, 2, 1),
            nn.Conv2d(32, 64, 3, 2, 1),
            *(nn.Conv2d(64, 64, 3) for _ in range(10)),
            nn.ConvTranspose2d(64, 32, 3, 2, 1, 1),
            nn.ConvTranspose2d(32, 16, 3, 2, 1, 1),
            nn.Conv2d(16, 3, 9, padding=4),
        ]
        self.conv = nn.ModuleList(convs)
        self.norm_channels = [conv.out_channels for conv in convs[:-1]]
        # One group per channel is instance norm, with a faster kernel.
        self.norm = nn.ModuleList(nn.GroupNorm(channels, channels) for channels in self.norm_channels)
        self.style_embeddings: nn.Parameter | None = None
        if self.config.style_count > 1:
            self.style_embeddings = nn.Parameter(torch.zeros(self.config.style_count, 2, sum(self.norm_channels), 1, 1))
            self.input_names = ("image", "style_index")
        self.register_buffer("mean", torch.tensor([123.68, 116.779, 103.939]).view(3, 1, 1), persistent=False)

    @classmethod
    def from_pretrained(
        cls, source: ModelSource | None = None, *, device: str | torch.device = "cpu", **hub_options: Any
    ) -> Self:
        """Also loads a bare Johnson network's .safetensors file, and a version-1 stylizer file or run directory."""
        path = Path(source or "").expanduser()
        if (path / V1_STYLIZER_NAME).is_file() and not (path / CONFIG_NAME).exists():
            path /= V1_STYLIZER_NAME
        if source is None or not (path.is_file() or path.suffix == ".safetensors"):
            return super().from_pretrained(source, device=device, **hub_options)
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
            if (version := metadata.get("format_version", "1")) != "1":
                raise FDNNError(f"{source} has format version {version}, which this release cannot read. Upgrade fdnn.")
            model = build_model(*migrate_stylizer(metadata, load_file(path)))
        except (OSError, SafetensorError, RuntimeError, ValueError) as error:
            raise FDNNError(
                f"{source} is not a stylizer. Pass a Johnson network's .safetensors file, "
                "or the output directory of `--preset stylizer`."
            ) from error
        return cast(Self, move_to_device(model, device))

    def make_example_inputs(self, batch_size: int) -> dict[str, Tensor]:
        inputs = super().make_example_inputs(batch_size)
        if self.style_embeddings is not None:
            inputs["style_index"] = torch.randint(self.config.style_count, (batch_size,))
        return inputs

    def forward(self, image: Tensor, style_index: Tensor | None = None) -> Tensor:
        """Maps N x 3 x H x W to the same shape, in [0, 1]. `style_index` has N integers if there are several styles."""
        modulations = None
        if self.style_embeddings is not None:
            if style_index is None:
                raise FDNNError(f"This stylizer has {self.config.style_count} styles, so style_index is required.")
            # An embedding occurs in few batches, so it needs a higher effective learning rate than shared weights.
            scales, shifts = (4 * self.style_embeddings[style_index]).unbind(1)
            scales, shifts = (1 + scales).split(self.norm_channels, 1), shifts.split(self.norm_channels, 1)
            modulations = list(zip(scales, shifts, strict=True))

        def apply_layer(index: int, x: Tensor) -> Tensor:
            x = self.norm[index](self.conv[index](x))
            return torch.addcmul(modulations[index][1], x, modulations[index][0]) if modulations else x

        x = F.pad(255 * image - self.mean, [40] * 4, mode="reflect")  # the unpadded residual blocks remove exactly this
        x = x.contiguous(memory_format=torch.channels_last)
        for index in (0, 1, 2):
            x = apply_layer(index, x).relu()
        for index in range(3, 13, 2):
            x = x[:, :, 2:-2, 2:-2] + apply_layer(index + 1, apply_layer(index, x).relu())
        for index in (13, 14):
            x = apply_layer(index, x).relu()
        return ((150 * self.conv[15](x).tanh() + self.mean) / 255).clamp(0, 1)
