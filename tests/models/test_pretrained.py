import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from fdnn import FDNN, FDNNError
from fdnn.models import FaceDetector, Generator, PaperGenerator, PhotoClassifier, TransformerNet
from fdnn.models.generator import GeneratorConfig
from fdnn.models.pretrained import BUNDLED_WEIGHTS_DIRECTORY
from fdnn.models.stylizer import StylizerConfig


@pytest.fixture
def saved_directory(tmp_path):
    FDNN(Generator(GeneratorConfig(channels=(8, 8, 16, 16), depth=1)), PhotoClassifier()).save_pretrained(tmp_path)
    return tmp_path


def update_config(path, changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("generator_class", [Generator, PaperGenerator])
def test_pipeline_round_trips(generator_class, tmp_path):
    expected, batch = FDNN(generator_class(), PhotoClassifier()).eval(), torch.rand(2, 3, 128, 128)
    expected.config.results["test"] = {"psnr": 20.0}
    expected.generator.config.training.append({"steps": 1})
    expected.save_pretrained(tmp_path)
    actual = FDNN.from_pretrained(tmp_path)
    assert (actual.config, actual.generator.config) == (expected.config, expected.generator.config)
    assert_same_weights(actual, expected)
    output = actual(batch)
    assert torch.equal(output, expected(batch))
    assert output.shape == batch.shape
    assert 0 <= output.min() <= output.max() <= 1


def test_network_round_trips(tmp_path):
    expected = TransformerNet(StylizerConfig(style_count=3))
    expected.save_pretrained(tmp_path)
    actual = TransformerNet.from_pretrained(tmp_path)
    assert actual.config == expected.config
    assert not actual.training
    assert_same_weights(actual, expected)


@pytest.mark.parametrize(
    ("directory", "changes", "message"),
    [
        (".", {"format_version": 3}, "format version 3.*Upgrade"),
        (".", {"components": ["detector"]}, "does not hold"),
        (".", {"components": ["../generator"]}, "list of identifiers"),
        (".", {"components": ["generator", "other"]}, "no other/config.json"),
        (".", {"unexpected": 1}, "corrupt"),
        ("generator", {"model_type": "other"}, "Unknown model_type 'other'"),
        ("generator", {"model_type": "paper_generator"}, "do not match"),
        ("generator", {"depth": 5}, "Missing key"),
        ("generator", {"channels": []}, "corrupt"),
        ("generator", {"unexpected": 1}, "corrupt"),
    ],
)
def test_from_pretrained_rejects_invalid_config(saved_directory, directory, changes, message):
    update_config(saved_directory / directory / "config.json", changes)
    with pytest.raises(FDNNError, match=message):
        FDNN.from_pretrained(saved_directory)


@pytest.mark.parametrize("content", ["[]", '{"model_type": "bert"}'])
def test_from_pretrained_rejects_config_of_other_library(tmp_path, content):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(FDNNError, match="does not hold an fdnn model"):
        FDNN.from_pretrained(tmp_path)


def test_from_pretrained_rejects_truncated_weights(saved_directory):
    path = saved_directory / "generator" / "model.safetensors"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(FDNNError, match="corrupt"):
        FDNN.from_pretrained(saved_directory)


@pytest.mark.parametrize(("component", "subdirectory"), [("generator", "."), ("detector", "detector")])
def test_from_pretrained_rejects_weights_with_zeroed_bytes(saved_directory, component, subdirectory):
    with (saved_directory / component / "model.safetensors").open("r+b") as file:
        file.seek(-2000, 2)
        file.write(bytes(1000))
    with pytest.raises(FDNNError, match=f"{component}/model.safetensors is corrupt: its SHA-256"):
        FDNN.from_pretrained(saved_directory / subdirectory)


def test_float16_weights_load_as_float32_and_are_saved_unchanged(tmp_path):
    expected = PhotoClassifier().half()
    expected.save_pretrained(tmp_path / "first")
    actual = PhotoClassifier.from_pretrained(tmp_path / "first")
    assert_same_weights(actual, expected.float())
    actual.save_pretrained(tmp_path / "second")
    assert load_file(tmp_path / "second" / "model.safetensors")["head.weight"].dtype == torch.float16
    assert (tmp_path / "second" / "config.json").read_text() == (tmp_path / "first" / "config.json").read_text()


def test_from_pretrained_never_loads_pickle(saved_directory):
    directory = saved_directory / "generator"
    torch.save(Generator.from_pretrained(directory).state_dict(), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    with pytest.raises(FDNNError, match=r"no generator/model\.safetensors"):
        FDNN.from_pretrained(saved_directory)


@pytest.mark.parametrize("name", ["me/mistyped", "./no/such/path", "no/such/path", ""])
def test_from_pretrained_rejects_unknown_name(hub, name):
    with pytest.raises(FDNNError, match="directory"):
        FDNN.from_pretrained(name)


@pytest.mark.parametrize("options", [{"device": "abacus"}, {"backend": "abacus"}, {"abacus": 1}])
def test_from_pretrained_names_invalid_option(options):
    with pytest.raises(FDNNError, match="abacus"):
        FDNN.from_pretrained(**options)


def test_from_pretrained_does_not_advance_global_rng():
    state = torch.get_rng_state()
    FDNN.from_pretrained()
    assert torch.equal(torch.get_rng_state(), state)


def test_missing_detector_defaults_to_bundled(model, saved_directory):
    shutil.rmtree(saved_directory / "detector")
    update_config(saved_directory / "config.json", {"components": ["generator", "photo_classifier"]})
    loaded = FDNN.from_pretrained(saved_directory)
    assert_same_weights(loaded.detector, model.detector)
    assert_same_weights(loaded.verifier, model.verifier)


def test_finder_option_replaces_verifier_together_with_detector(model):
    assert FDNN.from_pretrained(finder=BUNDLED_WEIGHTS_DIRECTORY / "detector").verifier is None
    assert_same_weights(FDNN.from_pretrained(finder=BUNDLED_WEIGHTS_DIRECTORY).verifier, model.verifier)


@pytest.mark.parametrize("subdirectory", [".", "detector"])
def test_finder_option_accepts_pipeline_or_detector(saved_directory, subdirectory):
    expected = FaceDetector()
    expected.save_pretrained(saved_directory / "detector")
    assert_same_weights(FDNN.from_pretrained(finder=saved_directory / subdirectory).detector, expected)


def test_finder_option_rejects_other_network():
    with pytest.raises(FDNNError, match="does not hold an fdnn detector"):
        FDNN.from_pretrained(finder=BUNDLED_WEIGHTS_DIRECTORY / "generator")


def test_stylizer_loads_bare_safetensors_file(tmp_path):
    expected = TransformerNet()
    save_file(expected.state_dict(), tmp_path / "candy.safetensors")
    assert_same_weights(TransformerNet.from_pretrained(tmp_path / "candy.safetensors"), expected)


@pytest.mark.parametrize(("metadata", "message"), [(None, "not a stylizer"), ({"format_version": "7"}, "Upgrade")])
def test_stylizer_rejects_other_safetensors_file(tmp_path, metadata, message):
    save_file({"weight": torch.ones(1)}, tmp_path / "other.safetensors", metadata)
    with pytest.raises(FDNNError, match=message):
        TransformerNet.from_pretrained(tmp_path / "other.safetensors")
