import numpy as np
import pytest
import torch
from PIL import Image

from fdnn.data.art import Artwork
from fdnn.data.faces import FaceBatch
from fdnn.face.detection import estimate_roll
from fdnn.face.geometry import TEMPLATE, FaceGeometry
from fdnn.io.images import to_pil_images
from fdnn.styles.rng import Rng
from fdnn.training.scenes import (
    MAX_FACE_SIZE,
    MAX_STRETCH,
    MIN_FACE_SIZE,
    MIN_NEGATIVE_ROLL,
    Scene,
    compose_scene,
    crop_artwork,
    exaggerate_geometry,
)
from tests.helpers import make_affine_matrix

GEOMETRY = FaceGeometry.from_landmarks(128 * TEMPLATE)


def make_marked_face():
    """A black crop with a red disk on its first eye and a green disk on its nose."""
    centers = torch.arange(128) + 0.5
    image = torch.zeros(1, 3, 128, 128)
    for channel, (x, y) in enumerate(GEOMETRY.landmarks[[0, 2]]):
        image[0, channel] = torch.hypot(centers - x, centers[:, None] - y) < 11
    geometry = FaceGeometry.from_array(torch.tensor(GEOMETRY.to_array()[None], dtype=torch.float32))
    return FaceBatch(image, image, torch.ones(1, 1, 128, 128), geometry)


def assert_markers_at_landmarks(image, landmarks, eye_index=0):
    for channel, point in enumerate(np.asarray(landmarks)[[eye_index, 2]]):
        x, y = point.astype(int)
        assert image[0, :, y, x].tolist() == pytest.approx(np.eye(3)[channel], abs=0.3)


@pytest.mark.parametrize("seed", range(8))
def test_crop_artwork_transforms_labels_with_pixels(seed):
    (image,) = to_pil_images(make_marked_face().photo)
    scene = crop_artwork(Artwork(image.copy, GEOMETRY[None], np.array([0.9]), "portrait"), Rng(seed), 0)
    assert MIN_FACE_SIZE < scene.geometry.box_size.mean() < MAX_FACE_SIZE
    assert scene.is_fully_labeled and scene.scores.tolist() == [0.9]
    assert_markers_at_landmarks(scene.image, scene.geometry.landmarks[0])
    assert_markers_at_landmarks(scene.flip().image, scene.flip().geometry.landmarks[0], eye_index=1)


def test_crop_artwork_stretches_box_with_landmarks():
    artwork, aspect_ratios = Artwork(Image.new("RGB", (128, 128)).copy, GEOMETRY[None], np.ones(1), "portrait"), []
    for seed in range(20):
        face = crop_artwork(artwork, Rng(seed), 0).geometry[0]
        linear = np.linalg.lstsq(GEOMETRY.landmarks - GEOMETRY.box_center, face.landmarks - face.box_center)[0]
        scales = np.linalg.norm(linear, axis=0)
        assert face.box_size == pytest.approx(GEOMETRY.box_size * scales)
        aspect_ratios.append(scales[0] / scales[1])
    assert MAX_STRETCH**-2 < min(aspect_ratios) < 0.9 and 1.1 < max(aspect_ratios) < MAX_STRETCH**2


@pytest.mark.parametrize("seed", range(4))
def test_crop_artwork_sets_roll_of_rotated_label(seed):
    geometry = GEOMETRY.transform(make_affine_matrix(0.5, 2, (100, 100)))[None]
    artwork = Artwork(Image.new("RGB", (200, 200)).copy, geometry, np.zeros(1), "scene")
    upright, rotated = (crop_artwork(artwork, Rng(seed), 0, is_upright).geometry for is_upright in (True, False))
    assert abs(estimate_roll(upright.landmarks[0])) < 0.5
    assert abs(estimate_roll(rotated.landmarks[0])) > MIN_NEGATIVE_ROLL


@pytest.mark.parametrize(("kind", "expected"), [("scene", False), ("no_people", True)])
def test_crop_artwork_without_faces_is_fully_labeled_by_kind(kind, expected):
    artwork = Artwork(Image.new("RGB", (300, 200)).copy, GEOMETRY[None][:0], np.zeros(0), kind)
    scene = crop_artwork(artwork, Rng(0))
    assert (scene.image.shape, len(scene.geometry), scene.is_fully_labeled) == ((1, 3, 96, 96), 0, expected)


def test_exaggerate_geometry_moves_landmarks_with_pixels():
    faces = [exaggerate_geometry(make_marked_face(), Rng(seed)) for seed in range(8)]
    for face in faces:
        assert_markers_at_landmarks(face.stylized, face.geometry.landmarks[0])
    landmarks = torch.cat([face.geometry.landmarks for face in faces]).numpy()
    assert 2 < np.linalg.norm(landmarks - GEOMETRY.landmarks, axis=2).mean() < 10


def test_compose_scene_labels_pasted_faces_and_preserves_background():
    face, image, label_count = make_marked_face(), torch.full((1, 3, 96, 96), 0.5), 0
    hard_negative = GEOMETRY.transform(make_affine_matrix(0.2))
    background = Scene(image, hard_negative[None], np.zeros(1))
    for seed in range(8):
        scene = compose_scene(background, torch.ones_like(image), face, face.stylized, Rng(seed))
        assert scene.scores.tolist() == [0] + [1] * (len(scene.geometry) - 1)
        label_count += len(scene.geometry) - 1
        for landmarks in scene.geometry.landmarks[1:]:
            if ((landmarks < 0) | (landmarks >= 96)).any():
                continue
            assert_markers_at_landmarks(scene.image, landmarks)
    assert label_count >= 6 and (image == 0.5).all()
