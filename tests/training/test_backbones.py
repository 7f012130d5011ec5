import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from fdnn import FDNNError
from fdnn.models.efficientnet import EfficientNetBackbone
from fdnn.models.mobilenet import MobileNetV4Backbone
from fdnn.training.backbones import (
    PerceptualFeatures,
    ResNetFeatures,
    VGGFeatures,
    load_imagenet_backbone,
    normalize_imagenet,
)
from fdnn.training.discriminators import FeatureDiscriminator


def test_load_imagenet_backbone_reproduces_mobilenet_features(tmp_path):
    reference = timm.create_model("mobilenetv4_conv_small").eval()
    save_file(reference.state_dict(), path := tmp_path / "mobilenet.safetensors")
    load_imagenet_backbone(backbone := MobileNetV4Backbone().eval(), str(path))
    images = torch.randn(1, 3, 64, 64)
    expected = reference.blocks[3][:2](reference.blocks[:3](reference.bn1(reference.conv_stem(images))))
    torch.testing.assert_close(backbone(images)[-1], expected)


@torch.no_grad()
def test_load_imagenet_backbone_reproduces_efficientnet_features(tmp_path):
    # Symmetric padding, as in the backbone. A momentum of 1 fits the statistics to one batch.
    reference, images = timm.create_model("tf_efficientnet_b0", pad_type="", bn_momentum=1), torch.randn(8, 3, 64, 64)
    reference(images)
    save_file(reference.eval().state_dict(), path := tmp_path / "efficientnet.safetensors")
    load_imagenet_backbone(backbone := EfficientNetBackbone().eval(), str(path))
    expected = reference.blocks[:6](reference.bn1(reference.conv_stem(images)))
    torch.testing.assert_close(backbone(images)[-1], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backbone_class", [EfficientNetBackbone, MobileNetV4Backbone])
def test_load_imagenet_backbone_rejects_other_architectures(backbone_class, resnet):
    with pytest.raises(FDNNError, match=f"timm's {backbone_class.timm_architecture}"):
        load_imagenet_backbone(backbone_class(), str(resnet))


@torch.no_grad()
def test_resnet_features_match_timm_after_batch_norm_folding(resnet):
    reference, images = timm.create_model("resnet18", features_only=True).eval(), torch.rand(2, 3, 32, 32)
    reference.load_state_dict(load_file(resnet), strict=False)
    expected = reference(normalize_imagenet(images))[:4]
    torch.testing.assert_close(ResNetFeatures(str(resnet))(images), expected, atol=1e-4, rtol=1e-4)


def test_vgg_features_load_a_truncated_file_and_are_scaled(vgg16, tmp_path):
    state = {key: value for key, value in load_file(vgg16).items() if int(key.split(".")[1]) < 4}
    save_file(state, path := str(tmp_path / "truncated.safetensors"))
    images = torch.rand(1, 3, 16, 16)
    expected = normalize_imagenet(images)
    for index in (0, 2):
        weight, bias = (state[f"features.{index}.{name}"].float() for name in ("weight", "bias"))
        expected = F.conv2d(expected, weight, bias, padding=1).relu()
    torch.testing.assert_close(VGGFeatures(path, depth=1)(images), [0.2 * expected])
    with pytest.raises(FDNNError, match="timm's vgg16"):
        VGGFeatures(path)


def test_perceptual_features_fit_their_discriminator_heads(resnet, vgg16):
    backbone = PerceptualFeatures(str(resnet), str(vgg16))
    logits = FeatureDiscriminator(backbone.discriminator_heads)(backbone(torch.rand(1, 3, 32, 32)))
    assert [head.shape[1:] for head in logits] == [(2, size, size) for size in (8, 4, 4, 2, 8, 4, 4)]
    assert not any(parameter.requires_grad for parameter in backbone.parameters())


def test_unreadable_backbone_is_rejected(tmp_path):
    (path := tmp_path / "empty.safetensors").touch()
    with pytest.raises(FDNNError, match="Cannot load the ImageNet weights"):
        ResNetFeatures(str(path))
