import numpy as np
import pytest
import torch

from fdnn import FDNNError
from fdnn.data.art import crop_paintings, load_artwork, load_training_artworks
from fdnn.data.build import pack_dataset
from fdnn.data.loading import decode_image, load_splits
from fdnn.face import alignment
from fdnn.face.geometry import TEMPLATE
from fdnn.io.images import to_uint8_tensor
from tests.data.rows import make_aligned_row, make_image_field, make_noise_image, make_numbered_rows, write_dataset
from tests.helpers import ASTRONAUT_EYES, make_blank_image


def make_scene_row():
    """One usable face, one with a low score and one that is too small."""
    return {
        "image": make_image_field(make_blank_image()),
        "kind": "scene",
        "landmarks": [(TEMPLATE * scale).tolist() for scale in (100, 100, 40)],
        "boxes": [[20.0, 20.0, 80.0, 90.0]] * 3,
        "scores": [0.9, 0.6, 0.9],
    }


def test_list_clear_faces_skips_small_and_low_scoring_faces():
    artwork = load_artwork(make_scene_row(), "row")
    assert len(artwork.geometry) == 3 and artwork.list_clear_faces() == [0]


@pytest.mark.parametrize("columns", [{}, {"boxes": [[0, 0, 9, 9]]}, {"boxes": None, "landmarks": None}])
def test_load_artwork_detects_missing_landmarks(columns, photo):
    artwork = load_artwork({"image": make_image_field(photo), **columns}, "row")
    assert np.allclose(artwork.geometry.landmarks[0, :2], ASTRONAUT_EYES, atol=4) and artwork.kind == "scene"


def test_load_artwork_accepts_an_empty_face_list(photo):
    row = {"image": make_image_field(photo), "kind": "no_people", "landmarks": [], "boxes": [], "scores": []}
    artwork = load_artwork(row, "row")
    assert artwork.kind == "no_people" and crop_paintings([artwork], 32).shape == (0, 3, 32, 32)


def test_load_artwork_rejects_labels_of_different_lengths():
    with pytest.raises(FDNNError, match="row 3 has 3 `landmarks`, 3 `boxes` and 1 `scores`"):
        load_artwork(make_scene_row() | {"scores": [0.9]}, "row 3")


def test_load_training_artworks_combines_sources_and_their_validation_splits(tmp_path):
    sources = [
        write_dataset(tmp_path / "a", train=make_numbered_rows(range(10)), test=make_numbered_rows([200])),
        write_dataset(tmp_path / "b", train=make_numbered_rows(range(50, 60)), validation=make_numbered_rows([99])),
    ]
    train, validation = (
        [art.load_image().getpixel((0, 0))[0] for art in split] for split in load_training_artworks(sources)
    )
    assert train == [*range(9), *range(50, 60)] and validation == [9, 99]


def test_aligned_artworks_and_their_pack_load_without_a_warp(tmp_path, monkeypatch):
    monkeypatch.delattr(alignment, "warp_face")
    images = [make_noise_image(128, seed) for seed in range(3)]
    source = write_dataset(tmp_path / "art", train=[make_aligned_row(image) for image in images])
    assert torch.equal(crop_paintings(load_training_artworks(source)[0], 128), to_uint8_tensor(images))
    pack_dataset(source, pack_path := tmp_path / "art.pack")
    expected = to_uint8_tensor(decode_image(row, "photo", "row") for row in load_splits(pack_path)["train"])
    assert torch.equal(crop_paintings(load_training_artworks(pack_path)[0], 128), expected)


def test_pack_dataset_keeps_labeled_art_uncropped(tmp_path):
    pack_dataset(write_dataset(tmp_path / "art", train=[make_scene_row()]), tmp_path / "art.pack")
    (artwork,), _ = load_training_artworks(tmp_path / "art.pack")
    assert artwork.load_image().size == (200, 200) and artwork.scores.tolist() == [0.9, 0.6, 0.9]
    assert np.array_equal(artwork.geometry.landmarks, make_scene_row()["landmarks"])
