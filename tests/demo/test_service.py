import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fdnn import FDNNError
from fdnn.demo.restore_tab import parse_edits, select_image_settings
from fdnn.demo.results import make_comparison
from fdnn.demo.service import DemoService, FaceEdits, restore_edited_faces
from tests.helpers import concatenate_horizontally, make_blank_image, make_tiny_pipeline, record_calls


def get_statuses(faces):
    return {face.index: face.status for face in faces}


def test_restore_edited_faces_without_edits_matches_library(fast_model, portrait):
    image = concatenate_horizontally(portrait, portrait).convert("RGBA")
    image.paste((255, 0, 0, 0), (0, 0, 90, 256))
    assert restore_edited_faces(fast_model, image, FaceEdits())[0] == fast_model.destylize(image).image


def test_restore_edited_faces_keeps_other_faces_when_one_is_added_or_disabled(fast_model, portrait):
    image = concatenate_horizontally(portrait, make_blank_image(portrait.size))
    expected = np.array(fast_model.destylize(image).image)
    added_eyes = ([(450, 100), (490, 100)],)
    restored, faces = restore_edited_faces(fast_model, image, FaceEdits(added_eyes=added_eyes))
    is_different = (np.array(restored) != expected).any(-1)
    assert get_statuses(faces) == {0: "restored", 1: "restored"}
    assert not is_different[:, :288].any() and is_different[:, 288:].any()
    restored, faces = restore_edited_faces(fast_model, image, FaceEdits((0,), added_eyes))
    assert get_statuses(faces) == {0: "disabled", 1: "restored"} and restored.crop((0, 0, 288, 256)) == portrait


def test_restore_edited_faces_replaces_detection_under_added_face(fast_model, photo):
    restored, (face,) = restore_edited_faces(fast_model, photo, FaceEdits())
    assert face.status == "photo" and restored == photo
    _, faces = restore_edited_faces(fast_model, photo, FaceEdits(added_eyes=(face.face.landmarks[:2],)))
    assert get_statuses(faces) == {1: "restored"}


@pytest.mark.parametrize(("disabled", "expected"), [((), ["restored", "skipped"]), ((0,), ["disabled", "restored"])])
def test_restore_edited_faces_limits_enabled_faces(fast_model, portrait, monkeypatch, disabled, expected):
    monkeypatch.setattr("fdnn.demo.service.MAX_FACES", 1)
    _, faces = restore_edited_faces(fast_model, concatenate_horizontally(portrait, portrait), FaceEdits(disabled))
    assert [face.status for face in faces] == expected


def test_live_frames_use_fast_variant_and_no_device_call(portrait):
    device_calls = []

    def decorate(function):
        def call_on_device(*args):  # ZeroGPU pickles the arguments and the result
            device_calls.append(args)
            return pickle.loads(pickle.dumps(function(*pickle.loads(pickle.dumps(args)))))

        return call_on_device

    calls = record_calls(model := make_tiny_pipeline())
    service = DemoService(model, decorate)
    assert service.process_live_frame(portrait, "pencil")[0].size == (768, 256)
    assert service.process_live_frame(portrait, "none")[0].size == portrait.size
    assert {call.name for call in calls} == {"detector", "photo_classifier", "generator", "face_parser"}
    assert not device_calls
    assert len(service.run_round_trip(portrait, "pencil")) == 3 and len(device_calls) == 1
    assert service.run_model(restore_edited_faces, "fast", portrait, FaceEdits())[1][0].status == "restored"
    with pytest.raises(FDNNError, match="strength"):
        service.destylize(portrait, strength=2)


def test_edits_of_another_image_are_discarded():
    value = {"imageId": "a", "disabled": [1], "eyes": [], "force": True}
    assert parse_edits(select_image_settings(value, "a")) == FaceEdits((1,), (), True)
    assert parse_edits(select_image_settings(value, "b")) == FaceEdits()


@given(st.integers(1, 700), st.integers(1, 700))
def test_make_comparison_holds_both_images_at_any_aspect_ratio(width, height):
    before = make_blank_image((width, height))
    comparison = make_comparison(before, before.point(lambda value: 0))
    assert comparison.getpixel((comparison.width - 1, comparison.height - 1)) == (0, 0, 0)
    assert comparison.getpixel((0, 0)) == before.getpixel((0, 0)) and max(comparison.size) >= 512
