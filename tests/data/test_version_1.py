"""Datasets and packs that release 0.1.0 wrote, from the example photos at 64 pixels."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors import safe_open

from fdnn.data.build import make_dataset, pack_dataset
from fdnn.data.datasets import load_training_faces
from fdnn.data.loading import decode_image, load_splits
from fdnn.face.detection import Detection
from tests.helpers import PHOTOS, ROOT, V1_FIXTURES, mean_absolute_error


@pytest.fixture(autouse=True)
def version_1_detections(monkeypatch):
    """The stored crops follow the landmarks of 0.1.0's detector, from which a retrained one differs slightly."""
    records = json.loads((V1_FIXTURES / "detections.json").read_text())

    def get_detections(image):
        record = records[f"{image.width}x{image.height}"]
        return [Detection(tuple(record["box"]), np.array(record["landmarks"]), record["score"])]

    monkeypatch.setattr("fdnn.data.faces.run_bundled_detector", get_detections)


@pytest.fixture(scope="module")
def expected_rows():
    return list(load_splits(V1_FIXTURES / "pairs")["train"])


def test_version_1_pairs_open_whole(expected_rows):
    assert [(row["style"], row["seen"]) for row in expected_rows] == [("pencil", True), ("oil", True)] * 2
    dataset = load_training_faces(V1_FIXTURES / "pairs", 64)[0]
    expected = load_training_faces(PHOTOS, 64)[0].take([0, 0, 1, 1])
    assert dataset.paired and (dataset.take(range(4)).photo - expected.photo).abs().mean() < 0.001


@pytest.mark.parametrize(("name", "source"), [("photos.pack", PHOTOS), ("pairs.pack", V1_FIXTURES / "pairs")])
def test_version_1_pack_opens_whole(name, source):
    packed, original = (load_training_faces(path, 64)[0] for path in (V1_FIXTURES / name, source))
    assert (len(packed), packed.paired) == (len(original), original.paired)
    actual, expected = packed.take(range(len(packed))), original.take(range(len(packed)))
    assert (actual.photo - expected.photo).abs().mean() < 0.02
    assert (actual.stylized - expected.stylized).abs().mean() < 0.02
    assert (actual.valid_mask != expected.valid_mask).sum() <= 2
    assert (actual.geometry.to_array() - expected.geometry.to_array()).abs().max() < 0.02


def test_pack_dataset_writes_the_version_1_layout(tmp_path):
    def read_layout(path):
        with safe_open(path, "np") as file:
            rows = json.loads(file.get_tensor("rows").tobytes())["train"]
            return file.metadata(), file.keys(), [[name for name in row if name != "style"] for row in rows]

    pack_dataset(V1_FIXTURES / "pairs", tmp_path / "pairs.pack", size=64)
    assert read_layout(tmp_path / "pairs.pack") == read_layout(V1_FIXTURES / "pairs.pack")
    assert len(load_training_faces(tmp_path / "pairs.pack", 64)[0].style_names) == 2  # an optional field


def test_make_dataset_resumes_a_version_1_directory_with_the_same_pixels(expected_rows, tmp_path, capsys):
    # The state file alone is what an interruption during the first shard leaves.
    directory = shutil.copytree(
        V1_FIXTURES / "pairs", tmp_path / "pairs", ignore=shutil.ignore_patterns("data", "*.md")
    )
    for row_count in (1, 2):
        make_dataset(PHOTOS, directory, ["pencil", "oil"], train_rows=row_count, size=64)
    assert capsys.readouterr().out.count("Resuming") == 2
    for actual, expected in zip(load_splits(directory)["train"], expected_rows, strict=True):
        assert list(actual) == list(expected) and actual["style"] == expected["style"]
        for column in ("photo", "stylized"):
            assert mean_absolute_error(decode_image(actual, column, ""), decode_image(expected, column, "")) < 0.1


def test_make_dataset_keeps_version_1_shards(expected_rows, tmp_path):
    directory = shutil.copytree(V1_FIXTURES / "pairs", tmp_path / "pairs")
    make_dataset(PHOTOS, directory, ["pencil", "oil"], size=64)
    assert list(load_splits(directory)["train"]) == expected_rows


def test_pack_loads_without_the_datasets_library():
    script = (
        "import sys; sys.modules['datasets'] = sys.modules['pyarrow'] = None\n"
        "from fdnn.data.datasets import load_training_faces\n"
        "assert load_training_faces(sys.argv[1], 64)[0].take([0]).photo.shape == (1, 3, 64, 64)"
    )
    subprocess.run([sys.executable, "-c", script, V1_FIXTURES / "photos.pack"], check=True, cwd=ROOT)
