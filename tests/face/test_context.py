import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fdnn.face.alignment import UNIT_SQUARE, estimate_similarity_transform, get_scale, transform_points
from fdnn.face.context import (
    CLASSIFIED_CENTER,
    CLASSIFIED_SIZE,
    CONTEXT_SCALE,
    CONTEXT_SIZE,
    compute_context_matrix,
    crop_context,
)
from fdnn.models.photo_classifier import EfficientNetPhotoClassifier
from tests.helpers import make_affine_matrix, mean_absolute_error

CLASSIFIED_CORNERS = CLASSIFIED_CENTER + CLASSIFIED_SIZE * (UNIT_SQUARE - 0.5)
IMAGE_SIZES, TRANSLATIONS = st.tuples(*[st.integers(1, 4000)] * 2), st.tuples(*[st.floats(-500, 4500)] * 2)


@given(st.floats(10, 5000), st.floats(-4, 4) | st.just(np.pi / 4), TRANSLATIONS, IMAGE_SIZES)
def test_classified_square_is_within_image(scale, angle, translation, image_size):
    matrix = compute_context_matrix(make_affine_matrix(scale, angle, translation), image_size)
    corners = transform_points(matrix, CLASSIFIED_CORNERS)
    assert (corners > -1e-6).all() and (corners < np.add(image_size, 1e-6)).all()
    assert np.isclose(get_scale(matrix), min(CONTEXT_SCALE * scale, min(image_size) / CLASSIFIED_SIZE))


def test_context_is_centered_on_face_far_from_edges():
    face_matrix = make_affine_matrix(50, 0.3, (900, 700))
    matrix = compute_context_matrix(face_matrix, (2000, 2000))
    assert np.allclose(matrix[:, :2], CONTEXT_SCALE * 50 * np.eye(2))
    assert np.allclose(*(transform_points(x, CLASSIFIED_CENTER) for x in (matrix, face_matrix)))


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_context_of_rotated_image_is_upright(fast_model, portrait, quarter_turns):
    image, landmarks = portrait, fast_model.detect_faces(portrait)[0].landmarks
    expected = crop_context(image, estimate_similarity_transform(landmarks))
    for _ in range(quarter_turns):
        landmarks = np.column_stack([landmarks[:, 1], image.width - landmarks[:, 0]])
        image = image.rotate(90, expand=True)
    assert mean_absolute_error(crop_context(image, estimate_similarity_transform(landmarks)), expected) < 0.5


def test_classified_square_is_what_classifier_reads():
    image = torch.rand(1, 3, CONTEXT_SIZE, CONTEXT_SIZE, requires_grad=True)
    EfficientNetPhotoClassifier().eval()(image).sum().backward()
    pixels = image.grad[0].any(0).nonzero().flip(1).numpy()
    assert np.array_equal([pixels.min(0), pixels.max(0) + 1], CONTEXT_SIZE * CLASSIFIED_CORNERS[::2])
