"""Detection with the bundled detector."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fdnn import NoFaceError
from fdnn.data.faces import collate_faces, crop_face
from fdnn.evaluation.metrics import compute_landmark_error
from fdnn.face.detection import (
    MAX_VERIFIED_SCORE,
    MIN_RETRY_SCORE,
    TILE_OVERLAP,
    TILE_SIZE,
    build_pyramid,
    combine_scores,
    detect_faces,
    discount_small_faces,
    select_candidates,
    verify_candidates,
)
from fdnn.face.geometry import TEMPLATE, FaceGeometry
from fdnn.io.images import load_image, to_pil_images
from fdnn.styles.rng import Rng
from fdnn.training.scenes import exaggerate_geometry
from tests.helpers import (
    ASTRONAUT_EYES,
    CLIP_ART,
    LANDSCAPE,
    PAINTINGS,
    PORTRAITS,
    concatenate_horizontally,
    crop_close_up,
    make_blank_image,
)

PORTRAIT_EYES = ASTRONAUT_EYES - (80, 0)


def test_detect_faces_locates_eyes(model, photo):
    (face,) = model.detect_faces(photo)
    assert np.abs(face.landmarks[:2] - ASTRONAUT_EYES).max() < 5
    assert (face.landmarks > face.box[:2]).all()
    assert (face.landmarks < face.box[2:]).all()


@pytest.mark.parametrize("angle", [25, -35, 90, 180, 270])
def test_detect_faces_keeps_landmark_order_under_rotation(model, portrait, angle):
    upright = model.detect_faces(portrait)[0].landmarks
    rotated = portrait.rotate(angle, Image.Resampling.BICUBIC, expand=True)
    offsets = (upright - np.array(portrait.size) / 2) @ (1, 1j) * np.exp(-1j * np.radians(angle))
    expected = np.stack([offsets.real, offsets.imag], 1) + np.array(rotated.size) / 2
    (face,) = model.detect_faces(rotated)
    assert compute_landmark_error(face.landmarks, expected) < 0.15


def test_destylize_returns_each_face_once_largest_first(model, portrait):
    image = concatenate_horizontally(portrait.resize((144, 128)), portrait.resize((432, 384)), portrait)
    faces = model.destylize(image).faces
    assert [np.digitize(face.landmarks[2, 0], (144, 576)) for face in faces] == [1, 2, 0]
    assert [face.box for face in model.destylize(image, max_faces=1).faces] == [faces[0].box]


@pytest.mark.parametrize(("face_width", "image_width"), [(32, 640), (32, 2400), (150, 2400)])
def test_detect_faces_finds_small_face(model, portrait, face_width, image_width):
    image, scale = load_image(LANDSCAPE).resize((image_width, image_width * 3 // 4)), face_width / 92
    image.paste(portrait.resize((round(288 * scale), round(256 * scale)), Image.Resampling.LANCZOS), (100, 100))
    (face,) = model.detect_faces(image)
    assert np.abs(face.landmarks[:2] - 100 - PORTRAIT_EYES * scale).max() < 8 * scale


@pytest.fixture(scope="module")
def sketch():
    return load_image(PORTRAITS / "hopper-pencil.jpg")


def test_detect_faces_finds_every_face_of_crowd(model, sketch):
    crowd = Image.fromarray(np.tile(sketch.resize((200, 200), Image.Resampling.LANCZOS), (10, 10, 1)))
    cells = [tuple(face.landmarks[2] // 200) for face in model.detect_faces(crowd)]
    assert len(cells) == len(set(cells)) == 100


def test_detect_faces_finds_small_face_beside_large_one(model, portrait):
    image = concatenate_horizontally(portrait.resize((1440, 1280)), portrait.resize((100, 89)))
    assert [face.landmarks[2, 0] > 1440 for face in model.detect_faces(image)] == [False, True]


@pytest.mark.parametrize("angle", [0, 90, 180])
@pytest.mark.parametrize("grain", [0, 12, 25])
def test_detect_faces_ignores_badge_and_collar(model, sketch, angle, grain):
    noise = np.random.default_rng(0).normal(0, grain, (sketch.height, sketch.width, 1))
    image = Image.fromarray((sketch + noise).clip(0, 255).astype(np.uint8)).rotate(angle, expand=True)
    (face,) = model.detect_faces(image)
    assert face.box[2] - face.box[0] > sketch.width / 4


@pytest.mark.parametrize(
    ("scores", "sizes", "expected"),
    [
        ([0.75], [200], [True]),
        ([0.5], [200], [False]),
        ([0.76, 0.75], [200, 200], [True, False]),
        ([0.99, 0.85, 0.75, 0.75, 0.75], [200, 32, 150, 450, 80], [True, True, True, False, False]),
        ([], [], []),
    ],
)
def test_select_candidates_needs_context_for_unconfident_face(scores, sizes, expected):
    assert select_candidates(np.array(scores), np.array(sizes), 0.72).tolist() == expected


@given(st.floats(MIN_RETRY_SCORE, MAX_VERIFIED_SCORE), st.floats(-20, 20))
def test_combine_scores_increases_with_both_inputs(score, logit):
    scores, logits = np.array([score, score + 0.01, score]), np.array([logit, logit, logit + 1])
    combined, *increased = combine_scores(scores, logits)
    assert 0 < combined < min(increased) and max(increased) < 1


def test_verify_candidates_rescores_only_uncertain_candidates(portrait):
    scores = np.array([0.99, 0.9, 0.4, 0.1])
    faces = FaceGeometry.concatenate([FaceGeometry.from_landmarks(size * TEMPLATE)[None] for size in (50, 60, 70, 80)])

    def run_verifier(crops):
        assert crops.shape == (2, 3, 96, 96)
        return torch.tensor([-9.0, 4.0])

    verified_scores, verified = verify_candidates(run_verifier, build_pyramid(portrait), scores, faces, 0.2)
    assert verified_scores == pytest.approx([0.99, 0.96, 0.1, 0], abs=0.025)
    assert np.array_equal(verified.landmarks, faces.landmarks[[0, 2, 3, 1]])


@pytest.mark.parametrize(("verifier_logit", "face_count"), [(9.0, 1), (2.0, 0)])
def test_detect_faces_retries_with_lower_score_if_nothing_is_found(verifier_logit, face_count):
    def run_detector(batch):  # one central face, with a score of 0.15
        geometry = FaceGeometry.from_landmarks(TEMPLATE * batch.shape[3]).to_array()
        return torch.full((len(batch), 1), 0.15).logit(), torch.tensor(geometry).expand(len(batch), 1, 7, 2)

    def run_verifier(crops):
        return torch.full((len(crops),), verifier_logit)

    assert len(detect_faces(run_detector, make_blank_image((256, 256)), 0.5, run_verifier)) == face_count


def test_discount_small_faces_scales_complement_up_to_limit():
    scores = discount_small_faces(np.full(4, 0.9), np.array([800, 200, 128, 32]), (3200, 3200))
    assert scores == pytest.approx([0.9, 0.9, 0.875, 0.85])


@given(st.integers(1, 6000), st.integers(1, 40))
def test_build_pyramid_leaves_no_gap_between_face_sizes(width, height):
    widths = [max(level.size) for level in build_pyramid(Image.new("L", (width, height)))]
    assert widths[1] >= widths[0] // 2 and widths[-1] <= 64
    assert all(larger / smaller * 16 <= TILE_OVERLAP for larger, smaller in pairwise(widths[1:]))


def test_detect_faces_processes_pixels_in_proportion_to_area():
    def count_pixels(side):
        shapes = []

        def run_detector(batch):
            shapes.append(batch.shape[2:])
            return torch.full((1, 1), -9.0), torch.ones(1, 1, 7, 2)

        assert detect_faces(run_detector, make_blank_image((side, side)), 0.72) == []
        assert np.max(shapes) <= TILE_SIZE
        return np.prod(shapes, 1).sum()

    assert count_pixels(3200) / count_pixels(1600) == pytest.approx(4, rel=0.15)


@pytest.mark.parametrize("box", [(108, 82, 182, 162), (108, 0, 288, 256), (0, 80, 288, 256)])
def test_detect_faces_finds_truncated_face(model, portrait, box):
    region = portrait.crop(box)
    (face,) = model.detect_faces(region.resize((4 * region.width, 4 * region.height)))
    assert compute_landmark_error(face.landmarks[:2] / 4 + box[:2], PORTRAIT_EYES) < 0.25


@pytest.mark.parametrize("name", ["delacroix", "goya", "vermeer"])
def test_detect_faces_finds_close_up_without_outline(model, name):
    image, expected = crop_close_up(model, load_image(PAINTINGS / f"{name}.jpg"))
    (face,) = model.detect_faces(image)
    assert compute_landmark_error(face.landmarks, expected) < 0.15


@pytest.mark.parametrize("name", ["landscape", "blank", "noise", "pixel", "line"])
def test_destylize_raises_without_face(model, name):
    images = {
        "landscape": LANDSCAPE,
        "blank": make_blank_image(),
        "noise": np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8),
        "pixel": make_blank_image((1, 1)),
        "line": make_blank_image((5000, 2)),
    }
    with pytest.raises(NoFaceError, match=r"aligned.*eyes"):
        model.destylize(images[name])


@pytest.mark.parametrize(
    "name", ["bowling-ball", "concrete-mixer", "handball", "palette", "rugby-ball", "t-shirt", "teddy-bear"]
)
def test_destylize_raises_for_drawing_of_object(model, name):
    with pytest.raises(NoFaceError):
        model.destylize(CLIP_ART / f"{name}.png")


@pytest.mark.parametrize(("name", "nose"), [("girl", (112, 62)), ("carpenter", (172, 67)), ("scarecrow", (85, 48))])
def test_destylize_finds_cartoon_face(model, name, nose):
    (face,) = model.destylize(CLIP_ART / f"{name}.png").faces
    assert not face.is_photo
    assert np.abs(face.landmarks[2] - nose).max() < 15


def test_detect_faces_finds_nothing_in_large_landscape(model):
    assert model.detect_faces(load_image(LANDSCAPE).resize((4000, 3000))) == []


@pytest.mark.parametrize("seed", range(4))
def test_detect_faces_finds_caricature(model, portrait, seed):
    geometry = FaceGeometry.from_landmarks(model.detect_faces(portrait)[0].landmarks)
    caricature = exaggerate_geometry(collate_faces([crop_face(portrait, None, geometry, 128)]), Rng(seed))
    (face,) = model.detect_faces(to_pil_images(caricature.photo)[0])
    assert compute_landmark_error(face.landmarks, caricature.geometry.landmarks[0].numpy()) < 0.25
