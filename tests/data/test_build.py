import shutil

import datasets
import pytest
import torch

from fdnn import FDNNError
from fdnn.data import build, loading
from fdnn.data.build import make_dataset, pack_dataset
from fdnn.data.datasets import load_training_faces
from fdnn.io.files import lock_directory
from tests.data.rows import make_numbered_rows, write_dataset
from tests.helpers import PHOTOS, make_blank_image, mean_absolute_error


@pytest.fixture
def photo_directory(tmp_path):
    return shutil.copytree(PHOTOS, tmp_path / "photos")


@pytest.fixture
def numbered_source(tmp_path):
    return write_dataset(tmp_path / "numbered", train=make_numbered_rows(range(0, 200, 20)))


def load_rows(path, split="train"):
    return list(loading.load_splits(path)[split])


def test_make_dataset_output_loads_with_datasets(model, pairs):
    splits = datasets.load_dataset(str(pairs))
    assert list(splits["train"]["style"]) == ["pencil", "oil"] * 2
    assert list(splits["train"]["group"]) == ["a", "a", "b", "b"]
    assert list(splits["test"]["seen"]) == [True, True, False] * 2
    row = splits["train"][0]
    assert row["photo"].format == "PNG" and mean_absolute_error(row["photo"], row["stylized"]) > 10
    assert (
        mean_absolute_error(row["photo"], model.destylize(PHOTOS / "astronaut.jpg", face_size=128).faces[0].crop) < 0.1
    )
    assert str(pairs.parent) not in (pairs / "README.md").read_text()


def test_make_dataset_resumes_and_extends_with_the_same_pairs(numbered_source, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(build, "SHARD_FACE_COUNT", 4)
    make_dataset(numbered_source, tmp_path / "whole", ["pencil"], size=32)
    make_dataset(numbered_source, tmp_path / "resumed", ["pencil"], train_rows=1, size=32)

    def write_interrupted(rows, path, metadata):
        path.write_bytes(b"truncated")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loading, "write_parquet", write_interrupted)
        make_dataset(numbered_source, tmp_path / "resumed", ["pencil"], size=32)
    make_dataset(numbered_source, tmp_path / "resumed", ["pencil"], size=32)
    assert "Resuming" in capsys.readouterr().out
    expected = load_rows(tmp_path / "whole")
    assert load_rows(tmp_path / "resumed") == expected and len(expected) == 10


def test_make_dataset_moves_every_tenth_row_to_a_missing_test_split(numbered_source, tmp_path):
    make_dataset(numbered_source, tmp_path / "pairs", ["ink"], ["oil"], size=32)
    test_rows = load_rows(tmp_path / "pairs", "test")
    assert len(load_rows(tmp_path / "pairs")) == 9 and [row["style"] for row in test_rows] == ["ink", "oil"]
    assert loading.decode_image(test_rows[0], "photo", "row").getpixel((0, 0)) == (180, 180, 180)


def test_load_splits_never_returns_a_stale_cache(numbered_source, tmp_path):
    for parent, style, row_count in (("a", "pencil", 1), ("b", "ink", 1), ("b", "ink", 2)):
        make_dataset(numbered_source, tmp_path / parent / "pairs", [style], train_rows=row_count, size=32)
        assert [row["style"] for row in load_rows(tmp_path / parent / "pairs")] == [style] * row_count


def test_make_dataset_rejects_changed_settings_and_used_directories(photo_directory, tmp_path):
    output_directory = tmp_path / "pairs"
    make_dataset(photo_directory, output_directory, ["ink"], train_rows=2)
    for styles, row_count, message in ((["oil"], 2, "different styles"), (["ink"], 1, "already has 2 train faces")):
        with pytest.raises(FDNNError, match=message):
            make_dataset(photo_directory, output_directory, styles, train_rows=row_count)
    with pytest.raises(FDNNError, match="not empty"):
        make_dataset(photo_directory, photo_directory, ["ink"])
    with lock_directory(output_directory), pytest.raises(FDNNError, match="Another run"):
        make_dataset(photo_directory, output_directory, ["ink"], train_rows=2)
    make_blank_image().save(photo_directory / "blank.png")
    with pytest.raises(FDNNError, match="different source"):
        make_dataset(photo_directory, output_directory, ["ink"], train_rows=3)


def test_make_dataset_skips_rows_without_a_face(photo_directory, tmp_path, capsys):
    make_blank_image().save(photo_directory / "blank.png")
    make_dataset(photo_directory, tmp_path / "pairs", ["ink"])
    assert len(load_rows(tmp_path / "pairs")) == 2 and "row 1: no face" in capsys.readouterr().out


def test_builders_reject_a_source_without_faces(tmp_path):
    (source := tmp_path / "blank").mkdir()
    make_blank_image().save(source / "blank.png")
    with pytest.raises(FDNNError, match="No face was detected"):
        make_dataset(source, tmp_path / "pairs", ["ink"])
    with pytest.raises(FDNNError, match="No face was detected"):
        pack_dataset(source, tmp_path / "blank.pack")


@pytest.mark.parametrize(("paired", "size"), [(True, 128), (False, 128), (False, 256), (False, 512)])
def test_pack_dataset_stores_the_same_faces(paired, size, pairs, tmp_path):
    source = pairs if paired else PHOTOS
    pack_dataset(source, pack_path := tmp_path / "faces.pack", size=size)
    splits = loading.load_splits(pack_path)
    assert list(splits) == ["train"] and loading.decode_image(splits["train"][0], "photo", "row").size == (size, size)
    expected, actual = (load_training_faces(path, size)[0].take(range(2)) for path in (source, pack_path))
    assert torch.equal(actual.valid_mask, expected.valid_mask)
    assert torch.allclose(actual.geometry.to_array(), expected.geometry.to_array(), atol=1e-4 * size)
    assert (actual.photo - expected.photo).abs().mean() < 0.02
    assert (actual.stylized - expected.stylized).abs().mean() < 0.02


def test_pack_dataset_rejects_invalid_arguments(tmp_path):
    for options, message in (({"size": 0}, "size must be"), ({"quality": 101}, "quality must be")):
        with pytest.raises(FDNNError, match=message):
            pack_dataset(PHOTOS, tmp_path / "faces.pack", **options)
    with pytest.raises(FDNNError, match="already exists"):
        pack_dataset(PHOTOS, tmp_path)
