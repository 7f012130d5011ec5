from collections import OrderedDict

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from fdnn.io.images import EXAMPLES_DIRECTORY
from fdnn.models.stylizer import StylizerConfig, TransformerNet


def save_backbone(state, path):
    save_file({key: value.half() if value.is_floating_point() else value for key, value in state.items()}, path)
    return path


@pytest.fixture(scope="session")
def efficientnet(tmp_path_factory):
    torch.manual_seed(0)
    state = timm.create_model("tf_efficientnet_b0").state_dict()
    return save_backbone(state, tmp_path_factory.mktemp("backbone") / "efficientnet.safetensors")


@pytest.fixture(scope="session")
def resnet(tmp_path_factory):
    """A file of random fp16 weights for the used layers of timm's ResNet-18, so that tests download nothing."""
    torch.manual_seed(0)
    state = timm.create_model("resnet18", zero_init_last=False).state_dict()
    used = {key: value for key, value in state.items() if not key.startswith(("layer4", "fc"))}
    return save_backbone(used, tmp_path_factory.mktemp("backbone") / "resnet.safetensors")


@pytest.fixture(scope="session")
def vgg16(tmp_path_factory):
    """The same for VGG16, up to relu4_3."""
    torch.manual_seed(0)
    with torch.device("meta"):
        layers = timm.create_model("vgg16").features[:23]
    state = {
        f"features.{key}": torch.randn(value.shape) * ((2 / value[0].numel()) ** 0.5 if value.ndim > 1 else 0.01)
        for key, value in layers.state_dict().items()
    }
    return save_backbone(state, tmp_path_factory.mktemp("backbone") / "vgg.safetensors")


@pytest.fixture(scope="session")
def edgeface(tmp_path_factory):
    """Random weights in EdgeFace's layout, which factors every linear layer but the head."""
    torch.manual_seed(0)
    network = timm.create_model("edgenext_small", num_classes=512)
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.Linear) and not name.startswith("head"):
            factors = OrderedDict(
                linear1=nn.Linear(layer.in_features, 4, bias=False), linear2=nn.Linear(4, layer.out_features)
            )
            network.set_submodule(name, nn.Sequential(factors))
    torch.save(network.state_dict(prefix="model."), path := tmp_path_factory.mktemp("backbone") / "edgeface.pt")
    return path


@pytest.fixture(scope="session")
def style_arguments(tmp_path_factory):
    """Artwork, a single-style network and a multi-style network, at 64 pixels."""
    torch.manual_seed(0)
    directories = [tmp_path_factory.mktemp("stylizer") for _ in range(2)]
    for directory, style_count in zip(directories, (1, 3), strict=True):
        TransformerNet(StylizerConfig(style_count=style_count)).save_pretrained(directory)
    return ["--size", 64, "--batch-size", 8, "--art", EXAMPLES_DIRECTORY / "portraits", "--stylizers", *directories]


@pytest.fixture(scope="session")
def tiny_model_arguments(resnet, style_arguments):
    """The whole default recipe, on a very small generator."""
    return [*style_arguments, "--widths", 16, 16, 24, "--backbone", resnet]
