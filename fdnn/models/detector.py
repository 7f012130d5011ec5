"""The face detector: a MobileNetV4 backbone, a feature pyramid with one output level, and a dense head."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import make_conv_block, make_conv_relu_block, normalize_images
from .mobilenet import MobileNetV4Backbone
from .pretrained import ModelConfig, PretrainedModel

STRIDE = 8


@dataclass
class DetectorConfig(ModelConfig):
    threshold: float = 0.72  # the lowest score of a face. A detector with fewer false positives can store a lower one


class FaceDetector(PretrainedModel):
    """Detects faces of about 14 to 110 pixels in any style. `face.detection` scales all others into that range."""

    model_type = "detector"
    config_class = DetectorConfig
    dynamic_axes: ClassVar = {"image": (2, 3)}
    config: DetectorConfig

    def __init__(self, config: DetectorConfig | None = None) -> None:
        super().__init__(config)
        self.backbone = MobileNetV4Backbone()
        self.lateral = nn.ModuleList(make_conv_block(channels, 64, 1) for channels in self.backbone.out_channels)
        self.merge = nn.ModuleList(make_conv_relu_block(64, 64) for _ in range(2))
        self.head = nn.Conv2d(64, 15, 1)
        nn.init.normal_(self.head.weight, 0, 0.01)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Maps N x 3 x H x W in [0, 1], with H and W multiples of 32, to a prediction at each of C anchor points.

        Returns N x C logits, and N x C x 7 x 2 geometry in pixels with the layout of `FaceGeometry.to_array`.
        """
        features = self.backbone(normalize_images(image))
        levels = [lateral(x) for lateral, x in zip(self.lateral, features, strict=True)]  # H/8, H/16, H/32
        x = levels.pop()
        for merge in self.merge:
            x = merge(levels.pop() + F.interpolate(x, scale_factor=2.0, mode="bilinear"))
        output = self.head(x).float().flatten(2).transpose(1, 2)  # N x C x 15
        box_size = 40 * output[..., None, 13:].clamp(-4, 4).exp()
        radius = 0.5 * box_size.mean(-1, keepdim=True).detach()
        anchor_points = make_anchor_points(x.shape[2], x.shape[3], x.device)
        points = anchor_points[:, None] + radius * output[..., 1:13].unflatten(-1, (6, 2))  # landmarks and box center
        return output[..., 0] - 4, torch.cat([points, box_size], 2)


def make_anchor_points(row_count: int, column_count: int, device: torch.device) -> Tensor:
    """Returns the centers of the output cells in input pixels, C x 2."""
    y, x = torch.meshgrid(*(torch.arange(count, device=device) for count in (row_count, column_count)), indexing="ij")
    return STRIDE * (torch.stack([x, y], -1).flatten(0, 1) + 0.5)
