import numpy as np
import pytest
import torch

from fdnn.face.detection import detect_faces
from fdnn.face.geometry import TEMPLATE, FaceGeometry
from fdnn.io.images import EXAMPLES_DIRECTORY
from fdnn.models.detector import FaceDetector, make_anchor_points
from fdnn.styles.rng import Rng
from fdnn.training.scenes import Scene
from fdnn.training.tasks.detector import assign_targets
from tests.helpers import make_affine_matrix
from tests.training.helpers import run_training

ANCHOR_POINTS = make_anchor_points(16, 16, torch.device("cpu")).numpy()


def make_scene(*faces, is_fully_labeled=True, roll=0):
    """Each face is (center x, center y, size, score)."""
    values = np.array(faces, float).reshape(-1, 4)
    landmarks = np.tile(TEMPLATE @ make_affine_matrix(1, roll)[:, :2].T, (len(values), 1, 1))
    geometry = FaceGeometry(landmarks, values[:, :2], values[:, [2, 2]])
    return Scene(torch.zeros(1, 3, 128, 128), geometry, values[:, 3], is_fully_labeled)


def test_assign_targets_gives_each_face_unit_weight():
    targets = assign_targets(make_scene((20, 20, 20, 0.8), (72, 72, 64, 1)), ANCHOR_POINTS)
    is_positive, is_small = targets.positive_weight > 0, targets.geometry[:, 6, 0] == 20
    assert ANCHOR_POINTS[is_positive & is_small].tolist() == [[20, 20]]
    assert targets.positive_weight[is_positive & ~is_small] == pytest.approx([1 / 12] * 12)
    assert targets.landmark_weight[is_positive] == pytest.approx([0.55] + [1] * 12)
    assert not targets.negative_weight[is_positive].any()


@pytest.mark.parametrize("face", [(60, 60, 40, 0.6), (60, 60, 14, 1), (60, 60, 113, 1), (-1, 60, 40, 1)])
def test_assign_targets_ignores_uncertain_and_out_of_range_faces(face):
    targets = assign_targets(make_scene(face), ANCHOR_POINTS)
    nearest_index = np.linalg.norm(ANCHOR_POINTS - face[:2], axis=1).argmin()
    assert not targets.positive_weight.any()
    assert targets.negative_weight[[nearest_index, -1]].tolist() == [0, 1]


@pytest.mark.parametrize(("score", "roll", "expected"), [(0, 0, 1), (1, -1.5, 1), (1, np.pi, 1), (1, 1.2, 0)])
def test_assign_targets_weights_hard_negatives_and_rotated_faces(score, roll, expected):
    targets = assign_targets(make_scene((4, 4, 40, score), is_fully_labeled=False, roll=roll), ANCHOR_POINTS)
    assert not targets.positive_weight.any()
    assert targets.negative_weight[[0, -1]].tolist() == [expected, 0.3]


@pytest.mark.parametrize(("is_fully_labeled", "expected"), [(True, 1), (False, 0.3)])
def test_assign_targets_discounts_negatives_of_partly_labeled_scenes(is_fully_labeled, expected):
    targets = assign_targets(make_scene(is_fully_labeled=is_fully_labeled), ANCHOR_POINTS)
    assert (targets.negative_weight == expected).all() and not targets.positive_weight.any()


def test_detector_task_fine_tunes_bundled_detector(model, portrait, tmp_path):
    arguments = ["--preset", "finder", "--init-from", "shipped", "--art", EXAMPLES_DIRECTORY / "portraits"]
    trainer = run_training(tmp_path, *arguments, "--batch-size", 6, "--max-steps", 2, "--freeze-stem")
    detector = FaceDetector.from_pretrained(tmp_path)
    # Two warm-up steps of AdamW move a weight by at most about the sum of their learning rates.
    assert 1e-5 < (detector.head.weight - model.detector.head.weight).abs().max() < 2e-4
    assert torch.equal(next(detector.backbone.parameters()), next(model.detector.backbone.parameters()))
    assert detector.config.threshold == model.detector.config.threshold
    assert detector.config.training[:-1] == model.detector.config.training
    with torch.no_grad():
        (actual,), (expected,) = detect_faces(detector, portrait, 0.72), model.detect_faces(portrait)
        assert trainer.task.validate(detector, Rng(0))[0] == {"accuracy/procedural": 1}
    assert np.abs(actual.landmarks - expected.landmarks).max() < 3
