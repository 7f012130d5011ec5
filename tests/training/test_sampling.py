import pytest
import torch

from fdnn.data.faces import FaceBatch
from fdnn.face.geometry import TEMPLATE, FaceGeometry
from fdnn.training.sampling import compute_face_weights

LIGHT_SKIN, DARK_SKIN = (0.85, 0.65, 0.55), (0.35, 0.22, 0.16)


def make_face(skin_color, has_teeth, nose_offset):
    photo = torch.tensor(skin_color).view(1, 3, 1, 1).repeat(1, 1, 128, 128)
    if has_teeth:
        photo[:, :, 89:97, 58:70] = 0.9
    landmarks = 128 * TEMPLATE
    landmarks[2, 0] += nose_offset
    geometry = torch.from_numpy(FaceGeometry.from_landmarks(landmarks).to_array()).float()[None]
    return FaceBatch(photo, photo, torch.ones(1, 1, 128, 128), FaceGeometry.from_array(geometry))


@pytest.mark.parametrize(
    ("skin_color", "has_teeth", "nose_offset", "expected"),
    [
        (LIGHT_SKIN, True, 0, 1),
        (LIGHT_SKIN, False, 0, 3),
        (LIGHT_SKIN, True, -14, 3),
        (DARK_SKIN, True, 0, 3),
        (DARK_SKIN, False, 14, 8),
    ],
)
def test_compute_face_weights_favors_closed_mouths_yaw_and_dark_skin(skin_color, has_teeth, nose_offset, expected):
    assert compute_face_weights(make_face(skin_color, has_teeth, nose_offset)).item() == pytest.approx(expected)
