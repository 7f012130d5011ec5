import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fdnn.face.alignment import (
    TEMPLATE,
    compute_valid_mask,
    estimate_similarity_transform,
    get_scale,
    invert_affine,
    transform_points,
    warp_face,
)
from tests.helpers import make_affine_matrix, mean_absolute_error

SCALES, ANGLES, TRANSLATIONS = st.floats(10, 5000), st.floats(-4, 4), st.tuples(*[st.floats(-1000, 1000)] * 2)


@given(SCALES, ANGLES, TRANSLATIONS, st.sampled_from([2, 5]))
def test_estimate_similarity_transform_recovers_matrix(scale, angle, translation, point_count):
    expected = make_affine_matrix(scale, angle, translation)
    actual = estimate_similarity_transform(transform_points(expected, TEMPLATE[:point_count]))
    assert np.allclose(actual, expected, atol=1e-6)
    assert np.isclose(get_scale(actual), scale)


@given(SCALES, ANGLES, TRANSLATIONS)
def test_invert_affine_round_trips(scale, angle, translation):
    matrix = make_affine_matrix(scale, angle, translation)
    assert np.allclose(transform_points(invert_affine(matrix), transform_points(matrix, TEMPLATE)), TEMPLATE)


def test_warp_face_is_exact_for_integer_translation(photo):
    assert warp_face(photo, make_affine_matrix(128, 0, (160, 50)), 128) == photo.crop((160, 50, 288, 178))


def test_warp_face_antialiases_when_downsampling():
    stripes = Image.fromarray(np.tile(np.uint8([0, 255]), (900, 450))).convert("RGB")
    assert np.asarray(warp_face(stripes, make_affine_matrix(640, 0.1, (150, 50)), 128)).std() < 2


def test_warp_face_pads_with_edge_pixels(photo):
    matrix = make_affine_matrix(128, 0, (-40, 50))
    assert (np.asarray(warp_face(photo, matrix, 128))[:, :40] == np.asarray(photo)[50:178, :1]).all()
    assert compute_valid_mask(matrix, photo.size, 128).sum() == 88 * 128


def test_warp_face_is_consistent_across_sizes(photo):
    matrix = make_affine_matrix(120, 0.3, (180, 40))
    reduced = warp_face(photo, matrix, 512).resize((128, 128), Image.Resampling.LANCZOS)
    assert mean_absolute_error(reduced, warp_face(photo, matrix, 128)) < 1.5
