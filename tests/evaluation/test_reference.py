import shutil

import pytest

from fdnn.errors import FDNNError
from fdnn.evaluation.reference import load_reference_faces, select_reference_rows
from tests.helpers import LANDSCAPE, PHOTOS


def test_select_reference_rows_ranks_by_mouth_width_relative_to_eye_distance():
    distances = [(10, 9), (100, 60), (10, 7), (20, 16)]
    rows = [{"landmarks": [(0, 0), (eyes, 0), (5, 5), (0, 9), (mouth, 9)]} for eyes, mouth in distances]
    assert select_reference_rows(rows, "faces", count=3) == [1, 2, 3]


def test_load_reference_faces_skips_faceless_images_and_requires_two_faces(tmp_path):
    shutil.copy(LANDSCAPE, tmp_path)
    shutil.copy(PHOTOS / "astronaut.jpg", tmp_path)
    with pytest.raises(FDNNError, match=r"at least 2 faces, and .* has 1"):
        load_reference_faces(str(tmp_path))
    shutil.copy(PHOTOS / "hopper.jpg", tmp_path)
    assert [face.size for face in load_reference_faces(str(tmp_path))] == [(256, 256)] * 2
