import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fdnn.face.compositing import FaceLayer, paste_faces
from fdnn.video.appearance import Exposure
from fdnn.video.pasting import OversampledLayer
from tests.helpers import make_affine_matrix, mean_absolute_error
from tests.video.media import make_texture


@given(st.floats(24, 150), st.floats(-3, 3), st.floats(-20, 120))
def test_paste_into_matches_paste_faces(scale, angle, offset):
    mask = Image.radial_gradient("L").resize((64, 64)).point(lambda value: min(255, max(0, 2 * (160 - value))))
    layer = FaceLayer(make_affine_matrix(scale, angle, (offset, 50)), make_texture((64, 64)), mask)
    expected, actual = (Image.new("RGB", (100, 100), "gray") for _ in range(2))
    paste_faces(expected, [layer])
    OversampledLayer(layer).paste_into(actual, layer.affine_matrix, Exposure(1, np.zeros(3)), 1)
    assert mean_absolute_error(actual, expected) < 1
