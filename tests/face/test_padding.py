import numpy as np
import pytest
from PIL import Image

from fdnn.face.alignment import TEMPLATE, compute_valid_mask, transform_points, warp_face
from fdnn.face.fields import FIELD_SIZE
from fdnn.face.padding import compute_padding_distance, hide_padding
from tests.helpers import make_affine_matrix


def test_padding_distance_is_positive_outside_image():
    matrix = make_affine_matrix(100, 0.5, (10, -30))
    distance = compute_padding_distance(matrix, (70, 60))
    assert ((distance <= 0) == compute_valid_mask(matrix, (70, 60), FIELD_SIZE)).all()
    distance = compute_padding_distance(make_affine_matrix(64, 0, (-16, 100)), (300, 300))
    assert distance[32, 0] == pytest.approx(15.5 / 64)


def test_hide_padding_returns_crop_without_padding():
    crop = Image.new("RGB", (128, 128))
    assert hide_padding(crop, 128 * TEMPLATE, (128, 128)) is crop


@pytest.mark.parametrize("size", [128, 256, 512])
def test_hide_padding_removes_streaks_and_keeps_image(size):
    stripes = Image.fromarray(np.tile(np.uint8([40] * 4 + [200] * 4), (200, 25)).T).convert("RGB")
    matrix = make_affine_matrix(128, 0, (-48, 30))
    crop = warp_face(stripes, matrix, size)
    pixels = np.asarray(hide_padding(crop, transform_points(matrix, TEMPLATE), stripes.size), int)
    edge = 48 * size // 128
    assert np.asarray(crop)[:, : edge - 1].std() > 70
    assert pixels[:, : edge - 1].std() < 6
    assert pixels[:, 0].mean() == pytest.approx(120, abs=3)
    assert (pixels[:, edge + size // 32 :] == np.asarray(crop)[:, edge + size // 32 :]).all()
