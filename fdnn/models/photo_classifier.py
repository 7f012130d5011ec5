"""A classifier that distinguishes photographs from artwork by color and texture."""

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn

from .efficientnet import EfficientNetBackbone
from .layers import make_conv_relu_block, normalize_images
from .pretrained import ModelConfig, PretrainedModel


@dataclass
class PhotoClassifierConfig(ModelConfig):
    # The smallest logit of a photograph. It is above 0 because returning a painting unchanged is worse than restoring
    # a photograph.
    threshold: float = 1.375
    # The context crop's share of that logit. It is 0 unless the classifier was trained on context crops.
    context_weight: float = 0.0
    # Added to `threshold` when a context crop takes part, since that raises the logits of photographs.
    context_margin: float = 0.0


class PhotoClassifier(PretrainedModel):
    model_type = "photo_classifier"
    config_class = PhotoClassifierConfig
    config: PhotoClassifierConfig

    def __init__(self, config: PhotoClassifierConfig | None = None) -> None:
        super().__init__(config)
        self.body = make_conv_relu_block(3, 16, 4, 2)
        for in_channels, out_channels in pairwise((16, 32, 48, 64)):
            self.body += make_conv_relu_block(in_channels, out_channels, 3, 2)
        self.head = nn.Linear(64, 1)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, image: Tensor) -> Tensor:
        """Maps aligned faces, N x 3 x S x S in [0, 1], to N logits that are positive for photographs."""
        unit = image.shape[-1] // 32  # only the face is used, since the border is often edge-padded
        face = image[:, :, 9 * unit : 29 * unit, 6 * unit : 26 * unit].contiguous(memory_format=torch.channels_last)
        return self.head(self.body(4 * face - 2).mean((2, 3)))[:, 0]


class EfficientNetPhotoClassifier(PretrainedModel):
    """The same task as `PhotoClassifier`, on a backbone that training initializes from ImageNet weights."""

    model_type = "efficientnet_photo_classifier"
    component_name = "photo_classifier"
    config_class = PhotoClassifierConfig
    dynamic_axes: ClassVar = {"image": (2, 3)}  # a context crop is larger than a face
    config: PhotoClassifierConfig

    def __init__(self, config: PhotoClassifierConfig | None = None) -> None:
        super().__init__(config)
        self.backbone = EfficientNetBackbone()
        self.head = nn.Sequential(nn.Linear(sum(self.backbone.out_channels), 64), nn.ReLU(), nn.Linear(64, 1))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, image: Tensor) -> Tensor:
        """A face is flipped so that its right half is the brighter one, so a mirrored image gets the same logit."""
        unit = image.shape[-1] // 32
        face = image[:, :, 6 * unit : 30 * unit, 4 * unit : 28 * unit]
        halves = face[:, 1:2, :, : 12 * unit], face[:, 1:2, :, 12 * unit :]
        left, right = (half.mean((1, 2, 3), keepdim=True) for half in halves)
        feature_maps = self.backbone(normalize_images(torch.where(left > right, face.flip(3), face)))
        return self.head(torch.cat([feature_map.mean((2, 3)) for feature_map in feature_maps], 1))[:, 0]


AnyPhotoClassifier = PhotoClassifier | EfficientNetPhotoClassifier
