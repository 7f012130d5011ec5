import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from fdnn.face.alignment import TEMPLATE, invert_affine, make_pixel_grid, transform_points, warp_face
from fdnn.face.compositing import FaceLayer, compute_blend_alpha, make_face_layer, paste_faces
from fdnn.models.face_parser import FaceClass
from tests.face.synthetic import (
    BACKGROUND,
    CHEEK,
    CLOTHES,
    EAR,
    PAINTED_COLORS,
    RESTORED_COLORS,
    composite_crop,
    get_value,
    make_labels,
    make_logits,
    render_labels,
)
from tests.helpers import make_affine_matrix, make_blank_image, mean_absolute_error

SKIN_COLOR = RESTORED_COLORS[FaceClass.SKIN]


def make_square_mask(size):
    return ImageOps.expand(Image.new("L", (size * 3 // 4,) * 2, 255), size // 8)


def make_flat_layer(affine_matrix, image_size, color, labels, **options):
    crop, restored = make_blank_image((128, 128)), Image.new("RGB", (128, 128), color)
    landmarks, logits = transform_points(affine_matrix, TEMPLATE), make_logits(labels)
    return make_face_layer(landmarks, image_size, crop, restored, logits, logits, keep_skin_color=True, **options)


@pytest.mark.parametrize("size", [128, 256, 512])
def test_compositing_replaces_head_and_keeps_pixels_outside_mask_exact(size):
    crop, restored = (render_labels(make_labels(), colors, size) for colors in (PAINTED_COLORS, RESTORED_COLORS))
    result, layer = composite_crop(crop, restored)
    assert (layer.mask.mode, layer.mask.size, layer.pixels.size) == ("L", (size, size), (size, size))
    assert np.allclose([get_value(result, CHEEK), get_value(result, EAR)], SKIN_COLOR, atol=4)
    assert [get_value(layer.mask, point) for point in (CHEEK, EAR, BACKGROUND, CLOTHES)] == [255, 255, 0, 0]
    is_outside = np.asarray(layer.mask) == 0
    assert (np.asarray(result)[is_outside] == np.asarray(crop)[is_outside]).all()
    assert mean_absolute_error(result, Image.composite(layer.pixels, crop, layer.mask)) < 0.1


def test_compositing_leaves_unchanged_face_exact():
    crop = render_labels(make_labels(), PAINTED_COLORS)
    result, layer = composite_crop(crop, crop)
    assert layer.mask.getbbox() is None
    assert result == crop


@pytest.mark.parametrize(("size", "scale"), [(128, 40), (128, 128), (128, 700), (512, 40), (512, 450), (256, 700)])
def test_paste_faces_is_limited_to_mask(size, scale):
    image, matrix = Image.new("RGB", (1000, 1000), (200,) * 3), make_affine_matrix(scale, 0.4, (300, 50))
    paste_faces(image, [FaceLayer(matrix, Image.new("RGB", (size, size), (240,) * 3), make_square_mask(size))])
    pixels = np.asarray(image)[..., 0]
    distance = np.abs(transform_points(invert_affine(matrix), make_pixel_grid(1000) * 1000) - 0.5).max(-1) - 0.375
    margin = 2 / min(size, scale)
    assert (pixels[distance > margin] == 200).all()
    assert (pixels[distance < -margin] == 240).all()


@pytest.mark.parametrize("size", [128, 256, 512])
def test_paste_faces_inverts_warp_face(photo, size):
    image, matrix = make_blank_image(photo.size), make_affine_matrix(150, 0.3, (180, 20))
    paste_faces(image, [FaceLayer(matrix, warp_face(photo, matrix, size), make_square_mask(size))])
    assert mean_absolute_error(image.crop((190, 80, 260, 160)), photo.crop((190, 80, 260, 160))) < 3


@pytest.mark.parametrize(("scale", "expected_deviation"), [(100, 0), (512, 70), (900, 70)])
def test_paste_faces_keeps_detail_only_if_image_resolves_it(scale, expected_deviation):
    sine_wave = np.tile(np.uint8([128, 228, 128, 28]), (512, 128))
    image, matrix = make_blank_image((1200, 1200)), make_affine_matrix(scale, 0.2, (200, 0))
    paste_faces(image, [FaceLayer(matrix, Image.fromarray(sine_wave).convert("RGB"), make_square_mask(512))])
    x, y = transform_points(matrix, np.array([0.5, 0.5])).astype(int)
    assert np.asarray(image)[y - 20 : y + 20, x - 20 : x + 20].std() == pytest.approx(expected_deviation, abs=6)


def test_compositing_takes_each_face_from_its_own_layer_where_heads_overlap():
    image, labels = make_blank_image((400, 200)), np.full((128, 128), FaceClass.SKIN)
    matrices = [make_affine_matrix(200, 0, (x, 0)) for x in (0, 70)]
    colors = [(200, 110, 80), (80, 130, 250)]
    layers = [
        make_flat_layer(matrix, image.size, color, labels, neighbor_landmarks=[transform_points(other, TEMPLATE)])
        for matrix, other, color in zip(matrices, matrices[::-1], colors, strict=True)
    ]
    paste_faces(image, layers)
    assert np.allclose([image.getpixel((x, 110)) for x in (100, 170)], colors, atol=1)
    assert get_value(layers[0].mask, (170 / 200, 110 / 200)) == 0


def test_compositing_reaches_image_edge_in_close_up():
    image, matrix = make_blank_image((60, 60)), make_affine_matrix(200, 0.2, (-50, -100))
    paste_faces(image, [make_flat_layer(matrix, image.size, SKIN_COLOR, make_labels())])
    assert np.allclose(np.asarray(image), SKIN_COLOR, atol=1)


@pytest.mark.parametrize("size", [8, 512])
@pytest.mark.parametrize(("difference", "expected"), [(0, 0), (1, 0), (2, 1 / 3), (4, 1), (100, 1)])
def test_blend_alpha_increases_with_difference(size, difference, expected):
    crop, restored = (Image.new("RGB", (size, size), (level,) * 3) for level in (100, 100 + difference))
    assert compute_blend_alpha(crop, restored) == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
@given(
    st.floats(4, 2000),
    st.floats(-4, 4),
    st.tuples(*[st.floats(-300, 300)] * 2),
    st.sampled_from(FaceClass),
    st.sampled_from(["black", "white", "red"]),
)
def test_compositing_stays_inside_crop_for_any_position_and_parse(scale, angle, translation, face_class, color):
    image, matrix = make_blank_image((100, 100)), make_affine_matrix(scale, angle, translation)
    paste_faces(image, [make_flat_layer(matrix, image.size, color, np.full((128, 128), face_class))])
    distance = np.abs(transform_points(invert_affine(matrix), make_pixel_grid(100) * 100) - 0.5).max(-1) - 0.5
    assert (np.asarray(image)[distance > 2 / min(scale, 128)] == make_blank_image().getpixel((0, 0))).all()
