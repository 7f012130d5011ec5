import numpy as np
import pytest

from fdnn import FDNNError
from fdnn.options import parse_color, select_faces, validate_selection


@pytest.mark.parametrize(
    "color", ["#a52a2a", " #A52A2A ", "#a52a2a80", "brown", "rgb(165, 42, 42)", (165, 42, 42), np.uint8([165, 42, 42])]
)
def test_parse_color_accepts_strings_and_triples(color):
    assert parse_color("hair_color", color) == (165, 42, 42)


@pytest.mark.parametrize("color", ["", "blond", "#12", "rgb(300, 0, 0)", (0.5, 0.2, 0.1), (1, 2), (-1, 0, 0), 7])
def test_parse_color_names_parameter_and_value(color):
    with pytest.raises(FDNNError, match="hair_color must be") as error:
        parse_color("hair_color", color)
    assert repr(color) in str(error.value)


@pytest.mark.parametrize(
    ("max_faces", "face_indices", "expected"),
    [(None, None, "abcd"), (2, None, "ab"), (None, [2, 0, 2], "ac"), (1, np.array([3, 1]), "b"), (9, range(2), "ab")],
)
def test_select_faces_keeps_order(max_faces, face_indices, expected):
    validate_selection(max_faces, face_indices)
    assert select_faces("abcd", max_faces, face_indices) == list(expected)


def test_select_faces_rejects_index_out_of_range():
    with pytest.raises(FDNNError, match="face_indices has 4, but the number of detected faces is 4"):
        select_faces("abcd", 1, [0, 4])


@pytest.mark.parametrize("face_indices", [[], [-1], [0.5], [True], 0, "0", np.zeros((1, 1), int)])
def test_validate_selection_rejects_invalid_indices(face_indices):
    with pytest.raises(FDNNError, match="face_indices must be"):
        validate_selection(None, face_indices)
