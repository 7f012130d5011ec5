"""ImageNet backbones from timm: frozen ones for losses and discriminators, and the initial weights of trained ones.

A `source` is a Hub id or a safetensors file with timm's keys. A file may be fp16 and omit the unused layers.
"""

from functools import cache
from pathlib import Path
from typing import cast

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from ..errors import FDNNError
from ..models.efficientnet import EfficientNetBackbone
from ..models.mobilenet import MobileNetV4Backbone
from .discriminators import RESNET_HEADS, VGG_HEADS

DEFAULT_EFFICIENTNET = "timm/tf_efficientnet_b0.ns_jft_in1k"
DEFAULT_MOBILENET = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
DEFAULT_RESNET = "timm/resnet18.tv_in1k"
DEFAULT_VGG = "timm/vgg16.tv_in1k"


def load_backbone_state(source: str) -> dict[str, Tensor]:
    """The state dict in a safetensors file or in a Hub repository's model.safetensors, in fp32."""
    try:
        state = load_file(source if Path(source).is_file() else hf_hub_download(source, "model.safetensors"))
    except Exception as error:  # the Hub client's errors have no common base class
        raise FDNNError(
            f"Cannot load the ImageNet weights {source} ({type(error).__name__}). "
            "Connect to the Hub, or give a safetensors file with --backbone."
        ) from error
    return {key: value.float() if value.is_floating_point() else value for key, value in state.items()}


def _make_mismatch_error(source: str, architecture: str) -> FDNNError:
    return FDNNError(f"{source} does not hold the weights of timm's {architecture}. Omit the flag.")


def load_imagenet_backbone(backbone: EfficientNetBackbone | MobileNetV4Backbone, source: str) -> None:
    """timm's network starts with the same tensors in the same order, under other names."""
    with torch.device("meta"):
        reference = timm.create_model(architecture := backbone.timm_architecture)
    state, key_pairs = load_backbone_state(source), zip(backbone.state_dict(), reference.state_dict(), strict=False)
    try:
        backbone.load_state_dict({key: state[timm_key] for key, timm_key in key_pairs})
    except (KeyError, RuntimeError) as error:
        raise _make_mismatch_error(source, architecture) from error
    epsilon = cast(nn.BatchNorm2d, reference.bn1).eps  # it is larger for weights from TensorFlow
    for module in backbone.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.get_buffer("running_var").add_(epsilon - module.eps)


def load_frozen_weights(network: nn.Module, source: str, architecture: str) -> None:
    """Fills a network on the meta device with the keys of `source` that it uses."""
    state = load_backbone_state(source)
    try:
        keys = [key for key in network.state_dict() if not key.endswith("num_batches_tracked")]
        network.load_state_dict({key: state[key].clone() for key in keys}, assign=True)
    except (KeyError, RuntimeError) as error:
        raise _make_mismatch_error(source, architecture) from error
    network.eval().requires_grad_(False)


@cache
def _get_imagenet_statistics(device: torch.device) -> Tensor:
    return torch.tensor([IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD], device=device).view(2, 3, 1, 1)


def normalize_imagenet(images: Tensor) -> Tensor:
    mean, std = _get_imagenet_statistics(images.device)
    return ((images - mean) / std).contiguous(memory_format=torch.channels_last)


class ResNetFeatures(nn.Module):
    """ResNet-18's stem and first three stages. Images in [0, 1] to four feature maps."""

    def __init__(self, source: str) -> None:
        super().__init__()
        with torch.device("meta"):
            self.network = timm.create_model("resnet18", features_only=True, out_indices=(0, 1, 2, 3))
        load_frozen_weights(self.network, source, "resnet18")
        for parent in list(self.network.modules()):  # frozen batch norms fold into their convolutions
            for conv, norm in (("conv1", "bn1"), ("conv2", "bn2")):
                if hasattr(parent, norm):
                    setattr(parent, conv, fuse_conv_bn_eval(getattr(parent, conv), getattr(parent, norm)))
                    setattr(parent, norm, nn.Identity())

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.network(normalize_imagenet(images))


class VGGFeatures(nn.Module):
    """The first `depth` of VGG16's relu1_2, relu2_2, relu3_3 and relu4_3, for images in [0, 1]."""

    STAGES = ((0, 4), (4, 9), (9, 16), (16, 23))  # ranges of layer indices

    def __init__(self, source: str, depth: int = 4) -> None:
        super().__init__()
        self.stages = self.STAGES[:depth]
        with torch.device("meta"):  # the unused classifier has 120M parameters
            self.features = timm.create_model("vgg16").get_submodule("features")[: self.stages[-1][1]]  # type: ignore[index]
        load_frozen_weights(self, source, "vgg16")
        for name, parameter in self.features.named_parameters():  # scales every map by 0.2, to about ResNet's range
            parameter *= 0.2 if name == "0.weight" or name.endswith("bias") else 1

    def forward(self, images: Tensor, depth: int | None = None) -> list[Tensor]:
        """`depth` stops after that many feature maps."""
        x = normalize_imagenet(images)
        return [x := self.features[start:end](x) for start, end in self.stages[:depth]]


class PerceptualFeatures(nn.Module):
    """ResNet-18's feature maps, followed by VGG16's from relu2_2 on if `vgg_source` is given."""

    def __init__(self, resnet_source: str, vgg_source: str | None = None) -> None:
        super().__init__()
        self.resnet = ResNetFeatures(resnet_source)
        self.vgg = VGGFeatures(vgg_source) if vgg_source else None
        self.discriminator_heads = RESNET_HEADS + (VGG_HEADS if vgg_source else ())

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.resnet(images) + (self.vgg(images)[1:] if self.vgg else [])
