import inspect

import pytest
import torch
from safetensors.torch import save_file

from fdnn import FDNNError
from fdnn.models import EfficientNetPhotoClassifier, Generator, PaperGenerator, TransformerNet, UNetGenerator
from fdnn.models.detector import make_anchor_points
from fdnn.models.generator import GeneratorConfig
from fdnn.models.layers import gaussian_blur, get_chroma, get_luma
from fdnn.models.microast import MicroAST, load_microast
from fdnn.models.pretrained import MODEL_REGISTRY
from fdnn.models.stylizer import StylizerConfig


def test_photo_classifier_gives_a_mirrored_face_the_same_logit():
    classifier, faces = EfficientNetPhotoClassifier.from_pretrained().eval(), torch.rand(3, 3, 128, 128)
    logits = classifier(faces)
    torch.testing.assert_close(classifier(faces.flip(3)), logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(classifier(faces[1:2]), logits[1:2], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("model_class", "millions"), [(Generator, 2.6), (UNetGenerator, 41.8)])
def test_generator_has_documented_parameter_count(model_class, millions):
    with torch.device("meta"):
        network = model_class()
    assert round(sum(parameter.numel() for parameter in network.parameters()) / 1e6, 1) == millions


@pytest.mark.parametrize("model_type", sorted(MODEL_REGISTRY))
def test_input_names_match_forward_and_example_inputs(model_type):
    with torch.device("meta"):
        network = MODEL_REGISTRY[model_type]()
    assert tuple(network.make_example_inputs(2)) == network.input_names
    assert tuple(inspect.signature(network.forward).parameters)[: len(network.input_names)] == network.input_names


@pytest.mark.parametrize(("model_class", "multiple"), [(Generator, 32), (PaperGenerator, 128), (UNetGenerator, 128)])
def test_generator_rejects_invalid_image_size(model_class, multiple):
    with pytest.raises(FDNNError, match=f"multiple of {multiple}, not 100"):
        model_class(model_class.config_class(image_size=100))


def test_untrained_generator_outputs_mean_gray():
    generator = Generator(GeneratorConfig(image_size=64, channels=(8, 8, 16), depth=1))
    torch.testing.assert_close(generator(**generator.make_example_inputs(2)), torch.full((2, 3, 64, 64), 0.45))


def test_gaussian_blur_has_requested_sigma_per_image():
    impulses = torch.zeros(2, 1, 41, 41)
    impulses[..., 20, 20] = 1
    profiles = gaussian_blur(impulses, torch.tensor([1.0, 3.0])).sum((1, 2))
    variances = profiles @ (torch.arange(41.0) - 20).square()
    torch.testing.assert_close(variances, torch.tensor([1.0, 9.0]), rtol=0.01, atol=0)


def test_chroma_has_zero_luma():
    assert get_luma(get_chroma(torch.rand(2, 3, 4, 4))).abs().max() < 1e-6


def test_anchor_points_are_cell_centers_in_row_major_order():
    assert make_anchor_points(2, 2, torch.device("cpu")).tolist() == [[4, 4], [12, 4], [4, 12], [12, 12]]


def test_multi_style_network_requires_style_index():
    with pytest.raises(FDNNError, match="style_index"):
        TransformerNet(StylizerConfig(style_count=2))(torch.rand(1, 3, 48, 48))


def test_load_microast_reads_authors_key_names(tmp_path):
    expected, path = MicroAST(), tmp_path / "microast.safetensors"
    state = {".conv_layer.".join(key.rsplit(".", 1)): value for key, value in expected.state_dict().items()}
    assert state["decoder.dec3.1.conv_layer.weight"].shape == (32, 2, 3, 3)
    save_file(state, path)
    content, style = torch.rand(2, 3, 32, 48), torch.rand(1, 3, 24, 24)
    actual = load_microast(path)(content, style)
    assert actual.shape == content.shape
    torch.testing.assert_close(actual, expected(content, style))


@pytest.mark.parametrize("name", ["", "missing.safetensors", "other.safetensors"])
def test_load_microast_rejects_other_paths(tmp_path, name):
    save_file({"weight": torch.ones(1)}, tmp_path / "other.safetensors")
    with pytest.raises(FDNNError, match="not a MicroAST safetensors file"):
        load_microast(tmp_path / name)
