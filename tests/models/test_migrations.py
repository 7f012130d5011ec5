"""Files that release 0.1.0 wrote give the outputs that it recorded. See tests/fixtures/v1/README.md."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from fdnn import FDNN, FDNNError
from fdnn.io.images import load_image, to_float_tensor, to_pil_images
from fdnn.models import PaperGenerator, TransformerNet, UNetGenerator
from fdnn.models.migrations import migrate_key
from tests.helpers import PAINTING, V1_FIXTURES, max_absolute_error


@pytest.fixture(scope="module")
def expected():
    with np.load(V1_FIXTURES / "expected.npz") as arrays:
        return dict(arrays)


@pytest.fixture(scope="module")
def batch(expected):
    return to_float_tensor([Image.fromarray(expected["crop"])])


def test_v1_model_gives_recorded_output(expected, batch):
    model = FDNN.from_pretrained(V1_FIXTURES / "model")
    assert model.photo_classifier(batch).item() == pytest.approx(1.3, abs=1e-4)
    # At this logit, release 0.1.0 blended in 20% of the input. The face now counts as artwork.
    for output in (to_pil_images(model(batch))[0], model.destylize(expected["crop"], aligned=True).image):
        assert max_absolute_error(0.8 * np.asarray(output) + 0.2 * expected["crop"], expected["model"]) <= 1


def test_v1_model_keeps_config_and_records():
    model = FDNN.from_pretrained(V1_FIXTURES / "model")
    assert (model.image_size, model.default_strength, model.generator.config.channels) == (128, 0.6, (8, 8, 16, 16))
    assert model.config.results == {"Example": {"seen": {"faces": 1, "psnr": 10.0}}}
    for network in (model.generator, model.photo_classifier):
        assert [record["image_count"] for record in network.config.training] == [62368]


def test_save_pretrained_upgrades_v1_directory_in_place(batch, tmp_path):
    model = FDNN.from_pretrained(directory := shutil.copytree(V1_FIXTURES / "model", tmp_path / "model"))
    model.save_pretrained(directory)
    expected_names = {"config.json", "generator", "photo_classifier", "detector", "face_parser", "verifier"}
    assert {path.name for path in directory.iterdir()} == expected_names
    assert torch.equal(FDNN.from_pretrained(directory)(batch), model(batch))


def test_v1_finder_keeps_default_threshold(v1_directory):
    """The bundled detector's lower threshold would add false faces to another detector's results."""
    assert FDNN.from_pretrained(finder=v1_directory / "finder").detector.config.threshold == 0.72


def test_v1_finder_gives_recorded_detection(v1_directory, expected):
    face = FDNN.from_pretrained(finder=v1_directory / "finder").detect_faces(load_image(PAINTING))[0]
    assert max_absolute_error(face.landmarks, expected["finder_landmarks"]) < 0.02
    assert max_absolute_error(face.box, expected["finder_box"]) < 0.02
    assert face.score == pytest.approx(expected["finder_score"], abs=1e-3)


@pytest.mark.parametrize("path", ["stylizer", "stylizer/stylizer.safetensors"])
def test_v1_stylizer_gives_recorded_output(v1_directory, expected, batch, path):
    stylizer = TransformerNet.from_pretrained(v1_directory / path)
    assert (stylizer.config.style_count, stylizer.config.training[0]["steps"]) == (2, 3898)
    (actual,) = to_pil_images(stylizer(batch[..., 32:96, 32:96], torch.tensor([1])))
    assert max_absolute_error(actual, expected["stylizer"]) <= 1


@pytest.mark.parametrize(("architecture", "generator_class"), [("paper", PaperGenerator), ("pix2pix", UNetGenerator)])
@torch.no_grad()
def test_v1_baseline_gives_same_output(architecture, generator_class, batch, tmp_path):
    generator = generator_class().eval()
    state = {f"net.{key}".replace("bottleneck", "middle"): x.contiguous() for key, x in generator.state_dict().items()}
    save_file(state, tmp_path / "model.safetensors")
    config = json.loads((V1_FIXTURES / "model" / "config.json").read_text())
    config |= {"architecture": architecture, "strength": None, "layers": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = FDNN.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()  # up to 167 MB
    assert (model.photo_classifier, model.default_strength) == (None, None)
    torch.testing.assert_close(model(batch), generator(batch).clamp(0, 1))


@pytest.mark.parametrize(("v1_name", "name"), [("redraw", "generator"), ("gate", "photo_classifier")])
def test_tensor_order_matches_v1_checkpoint(v1_name, name):
    state = torch.load(V1_FIXTURES / "run" / "checkpoint.pt", weights_only=True)["parts"][v1_name]
    network = FDNN.from_pretrained(V1_FIXTURES / "run").get_components()[name]
    assert [migrate_key(name, key) for key in state] == list(network.state_dict())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 7}, "Upgrade"),
        ({"kind": "other"}, "does not hold"),
        ({"architecture": "other"}, "Unknown architecture"),
        ({"architecture": "paper", "layers": {}}, "do not match"),
        ({"unexpected": 1}, "corrupt"),
    ],
)
def test_invalid_v1_config_is_rejected(tmp_path, changes, message):
    path = shutil.copytree(V1_FIXTURES / "model", tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(FDNNError, match=message):
        FDNN.from_pretrained(path.parent)
