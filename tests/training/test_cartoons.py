import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fdnn.face.detection import estimate_roll
from fdnn.styles.rng import Rng
from fdnn.training.cartoons import make_cartoon


@given(st.integers(0, 2**31))
def test_make_cartoon_is_deterministic_and_labels_an_upright_face(seed):
    cartoon = make_cartoon(Rng(seed))
    face = cartoon.geometry[0]
    assert cartoon.load_image() == make_cartoon(Rng(seed)).load_image() != make_cartoon(Rng(seed + 1)).load_image()
    assert abs(estimate_roll(face.landmarks)) < 0.1
    assert (np.abs(face.landmarks - face.box_center) < face.box_size / 2).all()


def test_make_cartoon_draws_dark_eyes_at_the_landmarks():
    cartoons = [make_cartoon(Rng(seed)) for seed in range(30)]
    lumas = np.array(
        [
            [art.load_image().convert("L").getpixel(tuple(eye)) for eye in art.geometry.landmarks[0, :2]]
            for art in cartoons
        ]
    )
    assert np.median(lumas.min(1)) < 70  # a profile shows one eye
