"""The face parser: a MobileNetV4 backbone under a feature pyramid that reaches stride 2."""

from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import make_conv_block, make_conv_relu_block, normalize_images
from .mobilenet import MobileNetV4Backbone
from .pretrained import ModelConfig, PretrainedModel, validate_image_size


class FaceClass(IntEnum):
    """The channels of the parser's logits."""

    BACKGROUND = 0
    SKIN = 1  # with the nose and ears
    BROWS = 2
    EYES = 3
    GLASSES = 4
    MOUTH = 5  # with the lips
    HAIR = 6
    HAT = 7
    NECK = 8
    CLOTHES = 9


FACE_CLASSES = (FaceClass.SKIN, FaceClass.BROWS, FaceClass.EYES, FaceClass.GLASSES, FaceClass.MOUTH)
HEAD_CLASSES = (*FACE_CLASSES, FaceClass.HAIR, FaceClass.NECK)

_ENCODER_CHANNELS = (*reversed(MobileNetV4Backbone.out_channels), 32, 32)  # at strides 32, 16, 8, 4 and 2
_DECODER_CHANNELS = (64, 64, 64, 48, 24)


@dataclass
class FaceParserConfig(ModelConfig):
    image_size: int = 128


class FaceParser(PretrainedModel):
    """Segments an aligned face, in a photograph or in any style."""

    model_type = "face_parser"
    config_class = FaceParserConfig
    config: FaceParserConfig

    def __init__(self, config: FaceParserConfig | None = None) -> None:
        super().__init__(config)
        validate_image_size(self.config.image_size, 32)
        self.backbone = MobileNetV4Backbone()
        self.lateral = nn.ModuleList(
            make_conv_block(*channels, 1) for channels in zip(_ENCODER_CHANNELS, _DECODER_CHANNELS, strict=True)
        )
        self.projection = nn.ModuleList(
            nn.Identity() if coarse == fine else nn.Conv2d(coarse, fine, 1, bias=False)
            for coarse, fine in pairwise(_DECODER_CHANNELS)
        )
        self.merge = nn.ModuleList(make_conv_relu_block(channels, channels) for channels in _DECODER_CHANNELS[1:])
        self.head = nn.Conv2d(_DECODER_CHANNELS[-1], len(FaceClass), 3, padding=1)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, image: Tensor) -> Tensor:
        """Maps aligned faces, N x 3 x S x S in [0, 1] with S = `config.image_size`, to N x 10 x S x S logits."""
        x = normalize_images(image)
        stem, *stages = self.backbone.stages
        stem_features = [x := block(x) for block in stem.children()]
        # The stem's last blocks at H/2, H/4 and H/8, then H/16 and H/32.
        features = [*stem_features[::2], *[x := stage(x) for stage in stages]]
        coarsest, *skips = (lateral(level) for lateral, level in zip(self.lateral, reversed(features), strict=True))
        x = coarsest
        for projection, merge, skip in zip(self.projection, self.merge, skips, strict=True):
            x = merge(skip + _upsample(projection(x)))
        return _upsample(self.head(x))


def make_class_mask(labels: Tensor, *classes: FaceClass) -> Tensor:
    """Returns booleans with the shape of `labels`: True where the label is one of `classes`."""
    return torch.stack([labels == int(face_class) for face_class in classes]).any(0)


def _upsample(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode="bilinear")
