import numpy as np
import pytest
import torch

from fdnn.face.geometry import TEMPLATE, FaceGeometry
from tests.helpers import make_affine_matrix

VALUES = np.arange(2 * 3 * 14, dtype=np.float32).reshape(2, 3, 7, 2)
with_numpy_and_torch = pytest.mark.parametrize("values", [VALUES, torch.from_numpy(VALUES)], ids=["numpy", "torch"])


@with_numpy_and_torch
def test_geometry_indexes_and_concatenates_leading_dimensions(values):
    geometry = FaceGeometry.from_array(values)
    assert geometry[1, 2].box_size.tolist() == [82, 83]
    swapped = FaceGeometry.concatenate([geometry[1:], geometry[:1]]).to_array()
    assert type(swapped) is type(values)
    assert swapped.tolist() == VALUES[::-1].tolist()


@with_numpy_and_torch
def test_flip_swaps_left_and_right_landmarks(values):
    geometry = FaceGeometry.from_array(values)
    expected = [[98, 3], [100, 1], [96, 5], [92, 9], [94, 7], [90, 11], [12, 13]]
    assert geometry.flip(100)[0, 0].to_array().tolist() == expected
    assert geometry.flip(100).flip(100).to_array().tolist() == VALUES.tolist()


@pytest.mark.parametrize(
    ("box", "center", "size"), [(None, (50, 54.5), (53, 73)), ((10, 20, 50, 80), (30, 50), (40, 60))]
)
def test_from_landmarks_computes_box(box, center, size):
    geometry = FaceGeometry.from_landmarks(100 * TEMPLATE, box)
    assert np.allclose([geometry.box_center, geometry.box_size], [center, size])


def test_transform_scales_box_size_without_rotating_it():
    geometry = FaceGeometry.from_landmarks(TEMPLATE, (0, 0, 2, 4)).transform(make_affine_matrix(10, np.pi / 2, (50, 0)))
    assert np.allclose([geometry.box_center, geometry.box_size], [(30, 10), (20, 40)])
