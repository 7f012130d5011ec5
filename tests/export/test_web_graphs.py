from functools import partial

import numpy as np
import pytest
from PIL import Image

from fdnn.export.web_graphs import NEIGHBOR_COUNT, define_blend, define_resize, define_select
from fdnn.face.alignment import TEMPLATE, transform_points, warp_face
from fdnn.face.compositing import make_face_layer, paste_faces
from fdnn.face.detection import select_candidates
from fdnn.io.images import to_float_tensor
from fdnn.models.face_parser import FaceClass
from tests.export.helpers import compute_psnr, run_graph
from tests.face.synthetic import RESTORED_COLORS, make_labels, make_logits, render_labels
from tests.helpers import make_affine_matrix, max_absolute_error


def test_resize_graph_matches_pillow(portrait):
    (actual,) = run_graph(define_resize, pixels=portrait.convert("RGBA"), size=(120, 107))["resized"]
    assert max_absolute_error(actual[..., :3], portrait.resize((120, 107), Image.Resampling.BILINEAR)) <= 1


@pytest.mark.parametrize("scores", [[0.1], [0.65], [0.85], [0.99, 0.9, 0.88, 0.5], [0.9, 0.88, 0.87, 0.86]])
def test_select_graph_matches_python(scores):
    sizes = np.array([100, 30, 120, 90])[: len(scores)]
    actual = run_graph(partial(define_select, 0.6), scores=scores, sizes=sizes)["is_selected"]
    assert actual.tolist() == select_candidates(np.array(scores), sizes, 0.6).tolist()


@pytest.mark.parametrize(
    ("affine_matrix", "keep_skin_color", "keep_hair_color"),
    [
        (make_affine_matrix(90, 0.3, (100, 30)), False, False),
        (make_affine_matrix(140, -2, (120, 200)), True, False),
        (make_affine_matrix(300, 0, (-60, -30)), False, True),
    ],
)
def test_blend_graph_matches_python(fast_model, portrait, affine_matrix, keep_skin_color, keep_hair_color):
    labels = make_labels((FaceClass.SKIN, (0.7, 0.3, 1, 0.8)), (FaceClass.HAIR, (0, 0, 0.08, 0.08)))
    crop, restored, logits = (
        warp_face(portrait, affine_matrix, 128),
        render_labels(labels, RESTORED_COLORS),
        make_logits(labels),
    )
    landmarks, neighbor = (transform_points(affine_matrix, TEMPLATE + np.array([x, 0])) for x in (0, 0.5))
    options = {"keep_skin_color": keep_skin_color, "keep_hair_color": keep_hair_color}
    expected, actual = portrait.copy(), portrait.copy()
    layer = make_face_layer(
        landmarks, portrait.size, crop, restored, logits, logits, neighbor_landmarks=[neighbor], **options
    )
    paste_faces(expected, [layer])

    outputs = run_graph(
        partial(define_blend, fast_model),
        image_size=portrait.size,
        image=to_float_tensor([crop]).numpy(),
        restored=to_float_tensor([restored]).numpy(),
        crop_logits=logits[None],
        restored_logits=logits[None],
        landmarks=landmarks,
        neighbor_landmarks=[neighbor, *[landmarks + 5000] * (NEIGHBOR_COUNT - 1)],
        colors=[[0.5 if is_set else -1] * 3 for is_set in (keep_skin_color, keep_hair_color, False)],
    )
    x0, y0, x1, y1 = box = outputs["corners"].astype(int).ravel().tolist()
    head = Image.fromarray(outputs["layer"][0]).resize((x1 - x0, y1 - y0))
    actual.paste(head, box, head)
    assert compute_psnr(portrait.crop(box), expected.crop(box)) < 22
    assert compute_psnr(actual.crop(box), expected.crop(box)) > 42
