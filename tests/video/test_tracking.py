"""The faces are textured squares, and the detector is a fake that reads their true positions, with noise."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance

from fdnn.face.alignment import TEMPLATE, invert_affine, transform_points
from fdnn.face.detection import Detection
from fdnn.video.frames import Frame
from fdnn.video.registration import FaceTemplate
from fdnn.video.tracking import FaceTracker
from fdnn.video.tracks import assign_face_indices
from tests.helpers import make_affine_matrix
from tests.video.media import make_texture

FRAME_SIZE = (240, 160)
FACES = [make_texture((64, 64), seed) for seed in range(3)]
BACKGROUNDS = [make_texture(FRAME_SIZE, seed, 40) for seed in (3, 4)]
STILL = make_affine_matrix(60, 0, (30, 40))


def draw_frame(matrices, background=0, first_face=0):
    """A matrix of None hides its face."""
    image = BACKGROUNDS[background].copy()
    for face, matrix in zip(FACES[first_face:], matrices, strict=False):
        if matrix is not None:
            coefficients = (64 * invert_affine(matrix)).ravel().tolist()
            layer = face.convert("RGBA").transform(FRAME_SIZE, Image.AFFINE, coefficients, Image.BILINEAR)
            image.paste(layer, mask=layer)
    image.info["matrices"] = matrices
    return image


def find_tracks(images, get_score=lambda index: 0.99, classify_photo=lambda *_: False, frame_rate=25):
    """Returns the tracks by starting frame, and the number of detector calls. A score of 0 is a miss."""
    frame_indices = []

    def detect_faces(image):
        frame_indices.append(index := image.info["index"])
        matrices = [matrix for matrix in image.info["matrices"] if matrix is not None and get_score(index)]
        noise = np.random.default_rng(index).normal(0, 0.7, (5, 2))
        return [Detection((0, 0, 1, 1), transform_points(x, TEMPLATE) + noise, get_score(index)) for x in matrices]

    def make_frames():
        for index, image in enumerate(images):
            (image := image.copy()).info["index"] = index
            yield Frame(image, Fraction(index, frame_rate), Fraction(1, frame_rate))

    tracks = FaceTracker(detect_faces, classify_photo, 32).find_tracks(make_frames())
    return sorted(tracks, key=lambda track: track.first_frame_index), len(frame_indices)


def get_spans(tracks):
    return [(track.first_frame_index, track.end_frame_index) for track in tracks]


@given(st.floats(-4, 4), st.floats(-4, 4), st.floats(0.95, 1.05), st.floats(-0.06, 0.06), st.floats(0.3, 1))
def test_face_template_recovers_motion_at_any_exposure(x, y, zoom, angle, gain):
    pose, moved = np.vstack([STILL, (0, 0, 1)]), make_affine_matrix(60 * zoom, angle, (30 + x, 40 + y))
    luma = ImageEnhance.Brightness(draw_frame([moved])).enhance(gain).convert("L")
    actual, correlation = FaceTemplate(draw_frame([STILL]).convert("L"), pose).estimate_pose(luma, pose)
    assert correlation > 0.95
    assert np.allclose(transform_points(actual[:2], TEMPLATE), transform_points(moved, TEMPLATE), atol=0.3)


def test_find_tracks_follows_motion_without_jitter_and_with_few_detections():
    matrices = [make_affine_matrix(50 + index / 2, index / 200, (20 + 2.5 * index, 30)) for index in range(40)]
    (track,), detection_count = find_tracks([draw_frame([matrix]) for matrix in matrices])
    errors = track.landmarks - [transform_points(matrix, TEMPLATE) for matrix in matrices]
    assert np.abs(errors).max() < 1.5 and np.abs(np.diff(errors, axis=0)).mean() < 0.05
    assert detection_count <= 8 and (track.opacities == 1).all()


@pytest.mark.parametrize("get_score", [lambda index: 0.82 * (index % 16 < 3), lambda index: 0.99 * (index == 16)])
def test_find_tracks_rejects_intermittent_detections(get_score):
    assert find_tracks([draw_frame([STILL])] * 60, get_score)[0] == []


def test_find_tracks_keeps_consistent_face_with_low_score():
    assert get_spans(find_tracks([draw_frame([STILL])] * 20, lambda index: 0.82)[0]) == [(0, 20)]


def test_find_tracks_bridges_missed_detections_and_short_occlusion():
    images = [draw_frame([None if 20 <= index < 23 else STILL / 2]) for index in range(60)]
    assert get_spans(find_tracks(images, lambda index: 0.99 * (index < 30))[0]) == [(0, 60)]


def test_find_tracks_eases_face_in_and_out_within_scene():
    (track,), _ = find_tracks([draw_frame([STILL / 2 if 11 <= index < 30 else None]) for index in range(60)])
    assert get_spans([track]) == [(11, 30)]
    assert 0 < track.opacities[0] < track.opacities[1] < track.opacities[8] == 1 > 0.3 > track.opacities[-1]


def test_find_tracks_follows_face_back_through_fade_and_selects_bright_key_crop():
    image = draw_frame([STILL])
    images = [image.point(lambda value, index=index: round(value * min(1, index / 20))) for index in range(34)]
    (track,), _ = find_tracks(images, lambda index: 0.99 * (index > 12))
    assert track.first_frame_index <= 2 and np.mean(track.key_crop) > 110


def test_find_tracks_cuts_at_scene_change_without_easing():
    tracks, _ = find_tracks([draw_frame([STILL])] * 5 + [draw_frame([STILL], 1, first_face=1)] * 6)
    assert get_spans(tracks) == [(0, 5), (5, 11)] and all((track.opacities == 1).all() for track in tracks)


def test_find_tracks_accepts_slideshow_of_single_frames():
    tracks, _ = find_tracks([draw_frame([STILL], index % 2, index) for index in range(3)], frame_rate=1)
    assert get_spans(tracks) == [(0, 1), (1, 2), (2, 3)]


@pytest.mark.parametrize("majority", [False, True])
def test_find_tracks_makes_one_photo_decision(majority):
    votes = iter([not majority, majority, majority, not majority, majority, majority, majority])
    (track,), _ = find_tracks([draw_frame([STILL])] * 30, classify_photo=lambda *_: next(votes))
    assert track.is_photo == majority


def test_assign_face_indices_is_stable_when_sizes_swap():
    sizes = np.linspace(60, 50, 20)
    images = [
        draw_frame([make_affine_matrix(110 - x, 0, (20, 40)), make_affine_matrix(x, 0, (150, 40))]) for x in sizes
    ]
    face_indices = assign_face_indices(find_tracks(images)[0])
    assert {index: track.landmarks[-1, 0, 0] > 120 for track, index in face_indices.items()} == {0: True, 1: False}
