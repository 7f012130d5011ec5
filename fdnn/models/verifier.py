"""A classifier that decides whether one of the detector's uncertain candidates is a person's face."""

import torch
from torch import Tensor, nn

from .layers import normalize_images
from .mobilenet import MobileNetV4Backbone
from .pretrained import ModelConfig, PretrainedModel

CROP_SIZE = 96


class FaceVerifier(PretrainedModel):
    """Unlike the detector, it sees only centered, upright crops and predicts no geometry."""

    model_type = "verifier"

    def __init__(self, config: ModelConfig | None = None) -> None:
        super().__init__(config)
        self.backbone = MobileNetV4Backbone()
        feature_count = self.backbone.out_channels[-1] * (CROP_SIZE // 32) ** 2
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(feature_count, 128), nn.ReLU(), nn.Linear(128, 1))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def make_example_inputs(self, batch_size: int) -> dict[str, Tensor]:
        return {"image": torch.rand(batch_size, 3, CROP_SIZE, CROP_SIZE)}

    def forward(self, image: Tensor) -> Tensor:
        """Maps N x 3 x 96 x 96 in [0, 1] to N logits. In eval mode each is the mean over the crop and its flip."""
        views = [image] if self.training else [image, image.flip(3)]
        features = self.backbone(normalize_images(torch.cat(views)))
        return self.head(features[-1].flatten(1)).reshape(len(views), -1).mean(0)
