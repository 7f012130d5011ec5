import numpy as np
import pytest

from fdnn.face.fields import FIELD_SIZE
from fdnn.face.geometry import TEMPLATE
from fdnn.face.masks import compute_class_probabilities, compute_face_radius, compute_head_masks, make_head_mask
from fdnn.models.face_parser import FaceClass
from tests.face.synthetic import BACKGROUND, CHEEK, CLOTHES, EAR, HAIR, NECK, get_value, make_labels, make_logits


def compute_alpha(crop_logits, restored_logits=None, neighbor_landmarks=(), padding_distance=-1):
    logits = (crop_logits, crop_logits if restored_logits is None else restored_logits)
    distance = np.full((FIELD_SIZE, FIELD_SIZE), padding_distance, np.float32)
    return compute_head_masks(TEMPLATE, *map(compute_class_probabilities, logits), distance, neighbor_landmarks).alpha


@pytest.mark.parametrize("size", [64, 128, 512])
def test_head_mask_is_one_at_center_and_zero_at_border(size):
    mask = make_head_mask(size, 0.78, 0.98)
    assert mask[size // 2, size // 2] == 1
    assert not np.any([mask[0], mask[-1], mask[:, 0], mask[:, -1]])


def test_face_radius_excludes_far_cheek_under_yaw():
    landmarks = TEMPLATE.copy()
    frontal = compute_face_radius(landmarks)
    landmarks[2, 0] += 0.07
    with_yaw = compute_face_radius(landmarks)
    assert get_value(frontal, (0.77, 0.57)) == pytest.approx(1, abs=0.03)
    assert get_value(with_yaw, (0.28, 0.57)) < get_value(frontal, (0.28, 0.57)) < 1 < get_value(with_yaw, (0.72, 0.57))


@pytest.mark.parametrize("size", [64, 128, 256])
def test_class_probabilities_are_softmax_of_large_logits(size):
    logits = np.zeros((10, size, size), np.float32) + 1000
    logits[3] += np.log(11)
    probabilities = compute_class_probabilities(logits)
    assert probabilities.shape == (10, FIELD_SIZE, FIELD_SIZE)
    assert np.allclose(probabilities[:, 5, 9], [0.05] * 3 + [0.55] + [0.05] * 6, atol=1e-3)


def test_alpha_covers_face_ears_hair_and_neck_only():
    alpha = compute_alpha(make_logits(make_labels()))
    assert min(get_value(alpha, point) for point in (CHEEK, EAR, HAIR, NECK)) > 0.97
    assert get_value(alpha, BACKGROUND) == get_value(alpha, CLOTHES) == 0


def test_alpha_excludes_hat_and_ruff_that_generator_replaced():
    crop_labels = make_labels(hair_class=FaceClass.HAT, neck_class=FaceClass.CLOTHES)
    for restored_labels in (crop_labels, make_labels()):
        alpha = compute_alpha(make_logits(crop_labels), make_logits(restored_labels))
        assert get_value(alpha, (0.5, 0.13)) == get_value(alpha, (0.5, 0.93)) == 0


def test_alpha_includes_neck_that_generator_left_unrestored():
    alpha = compute_alpha(make_logits(make_labels()), make_logits(make_labels(neck_class=FaceClass.CLOTHES)))
    assert get_value(alpha, NECK) > 0.97


def test_alpha_includes_hair_that_is_confused_with_hat():
    logits = make_logits(make_labels())
    logits[FaceClass.HAT] = logits[FaceClass.HAIR] + np.where(np.arange(128) < 64, 0.6, -0.6)
    alpha = compute_alpha(logits)
    assert min(get_value(alpha, (x, 0.17)) for x in (0.42, 0.58)) > 0.97


@pytest.mark.parametrize("confidence", [0, 1])
def test_alpha_covers_landmarks_if_parser_finds_no_face(confidence):
    alpha = compute_alpha(confidence * make_logits(np.zeros((128, 128), int)))
    assert min(get_value(alpha, point) for point in TEMPLATE) > 0.97


def test_alpha_excludes_detached_hand():
    alpha = compute_alpha(make_logits(make_labels((FaceClass.SKIN, (0.83, 0.62, 0.93, 0.8)))))
    assert get_value(alpha, (0.88, 0.7)) == 0


def test_alpha_excludes_adjacent_face():
    logits = make_logits(make_labels((FaceClass.SKIN, (0.7, 0.3, 1, 0.8))))
    assert get_value(compute_alpha(logits), (0.85, 0.55)) > 0.97
    alpha = compute_alpha(logits, neighbor_landmarks=[TEMPLATE + np.array([0.5, 0])])
    assert get_value(alpha, (0.85, 0.55)) == 0
    assert get_value(alpha, (0.66, 0.55)) > 0.97


def test_alpha_fades_at_crop_border_unless_image_ends_there():
    logits = make_logits(make_labels())
    neck_column = compute_alpha(logits)[-8:, FIELD_SIZE // 2]
    assert neck_column[-1] == pytest.approx(0, abs=1e-6)
    assert np.diff(neck_column).min() > -0.4
    assert compute_alpha(logits, padding_distance=0)[-1, FIELD_SIZE // 2] == pytest.approx(1, abs=1e-3)
