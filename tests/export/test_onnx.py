import numpy as np
import pytest
import torch

from fdnn import FDNN, FDNNError
from fdnn.export.onnx import export_pipeline
from fdnn.io.images import to_float_tensor, to_pil_images
from tests.helpers import ROOT, V1_FIXTURES, make_tiny_pipeline, max_absolute_error


@pytest.fixture(scope="module")
def onnxruntime():
    return pytest.importorskip("onnxruntime")


@pytest.fixture(scope="module")
def tiny_model(model):
    torch.manual_seed(0)
    return make_tiny_pipeline(photo_classifier=model.photo_classifier)


@pytest.fixture(scope="module")
def paths(onnxruntime, tiny_model, tmp_path_factory):
    return export_pipeline(tiny_model, tmp_path_factory.mktemp("onnx"))


@pytest.fixture(scope="module")
def crops(model, portrait, photo):
    """An artwork and a photograph, at 512 pixels."""
    return [model.destylize(image).faces[0].crop for image in (portrait, photo)]


def test_export_pipeline_writes_self_contained_files(paths):
    assert [path.name for path in paths] == ["destylizer.onnx", "finder.onnx", "destylizer_options.onnx"]
    assert set(paths[0].parent.iterdir()) == set(paths)
    assert not any(str(ROOT).encode() in path.read_bytes() for path in paths)
    assert paths[1].stat().st_size < 4 * 2**20  # only the detector's weights


@torch.no_grad()
def test_destylizer_file_matches_forward(onnxruntime, paths, tiny_model, crops):
    batch, strength = to_float_tensor(crop.reduce(4) for crop in crops * 2), torch.tensor([0, 0.5, 1, 1])
    inputs = {"image": batch.numpy(), "strength": strength.numpy()}
    (restored,) = onnxruntime.InferenceSession(paths[0]).run(None, inputs)
    assert np.abs(restored - tiny_model(batch, strength).numpy()).max() < 1e-3


def test_finder_file_locates_face(onnxruntime, paths, model, portrait):
    inputs = {"image": to_float_tensor([portrait]).numpy()}
    scores, faces = onnxruntime.InferenceSession(paths[1]).run(["scores", "faces"], inputs)
    assert np.abs(faces[0, scores.argmax(), :5] - model.detect_faces(portrait)[0].landmarks).max() < 8


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"seed": 12345, "force": True},
        {"skin_color": (141, 85, 36)},
        {"seed": 2, "hair_color": (220, 200, 120), "eye_color": (40, 90, 200)},
    ],
    ids=lambda options: "-".join(options) or "defaults",
)
def test_options_file_matches_restore_crops(onnxruntime, paths, tiny_model, crops, options):
    inputs = {
        "image": to_float_tensor(crops).numpy(),
        "strength": np.float32([0.7, 0.7]),
        "seed": np.int64([options.get("seed", 0)]),
        "force": np.array([options.get("force", False)]),
    }
    for name in ("skin_color", "hair_color", "eye_color"):
        inputs[name] = np.float32(options[name]) / 255 if name in options else np.float32([-1, -1, -1])
    restored, is_photo = onnxruntime.InferenceSession(paths[2]).run(["restored", "is_photo"], inputs)
    assert is_photo.tolist() == [False, True]
    expected = tiny_model.restore_crops(crops, 0.7, **options)
    assert max_absolute_error(np.stack(to_pil_images(torch.from_numpy(restored))), np.stack(expected)) <= 2


def test_options_file_of_v1_model_has_only_supported_inputs(onnxruntime, tmp_path, monkeypatch):
    exports = []
    monkeypatch.setattr("fdnn.export.onnx._export_function", lambda *arguments: exports.append(arguments))  # it is slow
    export_pipeline(FDNN.from_pretrained(V1_FIXTURES / "model"), tmp_path, face_size=256)
    function, _, (inputs, *_), *_ = exports[2]
    assert list(inputs) == ["image", "strength", "force"]
    assert function(inputs)[0].shape == (2, 3, 256, 256)


def test_export_pipeline_rejects_invalid_face_size(model, tmp_path):
    with pytest.raises(FDNNError, match="face_size must be"):
        export_pipeline(model, tmp_path, face_size=100)


def test_export_pipeline_does_not_overwrite_by_default(model, tmp_path):
    (tmp_path / "finder.onnx").write_text("existing")
    with pytest.raises(FDNNError, match="--overwrite"):
        export_pipeline(model, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]
