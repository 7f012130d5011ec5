import numpy as np
import pytest
from PIL import Image

from fdnn.face.fields import FIELD_SIZE
from fdnn.models.face_parser import FaceClass
from fdnn.restoration import GeneratedFace
from fdnn.video.appearance import Appearance, ChangeDetector
from tests.helpers import make_affine_matrix, mean_absolute_error
from tests.video.media import make_texture

CROP = make_texture((128, 128), cell_size=16)
GEOMETRY = (make_affine_matrix(128), CROP.size)


def make_face(color, hat_logit=0):
    """Its upper half is hair or a hat, and its lower half is skin."""
    logits = np.zeros((2, len(FaceClass), 128, 128), np.float32)
    logits[:, FaceClass.HAIR, :64] = logits[:, FaceClass.SKIN, 64:] = 12
    logits[0, FaceClass.HAT, :64] = hat_logit
    return GeneratedFace(CROP, Image.new("RGB", CROP.size, color), logits)


def test_change_detector_ignores_grain():
    noisy = np.asarray(CROP) + np.random.default_rng(0).normal(0, 10, (128, 128, 1))
    assert ChangeDetector(CROP).compare_crop(Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), *GEOMETRY)[1] is None


@pytest.mark.parametrize("color", ["black", "white", "navy"])
@pytest.mark.parametrize("gain", [0.05, 0.5])
def test_change_detector_explains_fade_by_exposure(color, gain):
    faded = Image.blend(Image.new("RGB", CROP.size, color), CROP, gain)
    exposure, weights = ChangeDetector(CROP).compare_crop(faded, *GEOMETRY)
    assert weights is None and mean_absolute_error(exposure.apply(CROP), faded) < 1.5


def test_change_detector_updates_only_changed_region_once():
    detector, crop = ChangeDetector(CROP), CROP.copy()
    crop.paste("black", (52, 88, 76, 98))
    exposure, weights = detector.compare_crop(crop, *GEOMETRY)
    assert exposure.gain == pytest.approx(1, abs=0.02)
    assert weights[46, 32] == 1 and weights[:32].max() == 0
    assert detector.compare_crop(crop, *GEOMETRY)[1] is None


def test_appearance_keeps_colors_and_hair_class_of_track():
    appearance = Appearance(make_face((200, 150, 120), hat_logit=10))
    appearance.merge_face(make_face((170, 140, 140), hat_logit=14), np.ones((FIELD_SIZE, FIELD_SIZE), np.float32))
    assert np.allclose(appearance.face.restored, (200, 150, 120), atol=3)
    assert appearance.face.logits[0, :, 10, 10].argmax() == FaceClass.HAIR
