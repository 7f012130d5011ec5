import numpy as np
import pytest
from PIL import Image

from fdnn.face.lighting import MAX_WARMTH_SHIFT, RGB_TO_YCBCR
from fdnn.models.face_parser import FaceClass
from tests.face.synthetic import (
    CHEEK,
    EAR,
    HAIR,
    NECK,
    PAINTED_COLORS,
    RESTORED_COLORS,
    composite_crop,
    get_value,
    make_labels,
    render_labels,
)

LABELS = make_labels()
PAINTED, RESTORED = render_labels(LABELS, PAINTED_COLORS), render_labels(LABELS, RESTORED_COLORS)
SKIN_COLOR, HAIR_COLOR = RESTORED_COLORS[FaceClass.SKIN], RESTORED_COLORS[FaceClass.HAIR]


def scale_image(image, gain):
    return Image.fromarray((np.asarray(image) * gain).round().clip(0, 255).astype(np.uint8))


def get_luma(color):
    return RGB_TO_YCBCR[0] @ color


def get_relative_chroma(color):
    return RGB_TO_YCBCR[1:] @ color / get_luma(color)


def test_lighting_darkens_face_in_dark_painting_without_its_color():
    cheek = get_value(composite_crop(scale_image(PAINTED, 0.4), RESTORED)[0], CHEEK)
    assert get_luma(cheek) / get_luma(SKIN_COLOR) == pytest.approx(0.5, abs=0.03)
    assert np.allclose(get_relative_chroma(cheek), get_relative_chroma(SKIN_COLOR), atol=0.01)


def test_lighting_follows_direction_of_light():
    result, _ = composite_crop(scale_image(PAINTED, np.linspace(1.2, 0.2, 128)[:, None]), RESTORED)
    assert get_luma(get_value(result, (0.33, 0.6))) > 1.25 * get_luma(get_value(result, (0.67, 0.6)))


def test_lighting_keeps_most_of_varnish_cast_off_skin():
    varnished_skin = (205, 155, 50)
    crop = render_labels(LABELS, PAINTED_COLORS | {FaceClass.SKIN: varnished_skin})
    cheek = get_value(composite_crop(crop, RESTORED)[0], CHEEK)
    shift, cast = (np.hypot(*get_relative_chroma(x) - get_relative_chroma(SKIN_COLOR)) for x in (cheek, varnished_skin))
    assert shift == pytest.approx(MAX_WARMTH_SHIFT, abs=0.01)
    assert shift < cast / 4


def test_lighting_does_not_clip_highlights():
    restored = render_labels(LABELS, RESTORED_COLORS | {FaceClass.SKIN: (245, 205, 190)})
    crop = render_labels(LABELS, PAINTED_COLORS | {FaceClass.SKIN: (240, 255, 255)})
    assert np.allclose(get_value(composite_crop(crop, restored)[0], CHEEK), (245, 205, 190), atol=2)


def test_lighting_recolors_green_ear():
    pixels = np.array(RESTORED)
    pixels[:, :34][LABELS[:, :34] == FaceClass.SKIN] = PAINTED_COLORS[FaceClass.SKIN]
    result, _ = composite_crop(PAINTED, Image.fromarray(pixels))
    assert np.allclose(get_value(result, EAR), SKIN_COLOR, atol=8)


def test_lighting_blends_neck_into_image_color():
    result, _ = composite_crop(PAINTED, RESTORED)
    red = np.asarray(result, int)[108:, 64, 0]
    assert (red[0], red[-1]) == (pytest.approx(200, abs=4), 120)
    assert -13 < np.diff(red).min() <= np.diff(red).max() <= 1


@pytest.mark.parametrize("paper_color", [(250, 250, 250), (235, 215, 180)])
def test_lighting_returns_whole_head_in_color_on_paper(paper_color):
    restored = render_labels(LABELS, RESTORED_COLORS | {FaceClass.NECK: (162, 162, 162)})
    result, _ = composite_crop(Image.new("RGB", (128, 128), paper_color), restored)
    assert np.allclose([get_value(result, CHEEK), get_value(result, EAR)], SKIN_COLOR, atol=4)
    assert np.allclose(get_value(result, HAIR), np.add(HAIR_COLOR, 12), atol=4)
    red, _, blue = get_value(result, NECK)
    assert red - blue > 0.6 * (SKIN_COLOR[0] - SKIN_COLOR[2])


def test_lighting_colors_face_that_generator_left_gray():
    gray = RESTORED.convert("L").convert("RGB")
    red, green, blue = get_value(composite_crop(scale_image(gray, 1.2), gray)[0], CHEEK)
    assert (red - green, green - blue) == (pytest.approx(28, abs=4), pytest.approx(15, abs=4))


@pytest.mark.parametrize("generated_level", [70, 190])
def test_lighting_leaves_no_halo_of_generated_background(generated_level):
    restored = render_labels(LABELS, RESTORED_COLORS | {FaceClass.BACKGROUND: (generated_level,) * 3})
    crop_labels = make_labels((FaceClass.HAIR, (0.75, 0.3, 0.9, 0.7)))  # the mask is too wide here
    result, layer = composite_crop(Image.new("RGB", (128, 128), (240,) * 3), restored, crop_labels, LABELS)
    assert get_value(layer.mask, (0.85, 0.55)) > 240
    assert np.allclose(get_value(result, (0.85, 0.55)), 240, atol=3)


@pytest.mark.parametrize(
    ("option", "point", "color"), [("keep_skin_color", CHEEK, SKIN_COLOR), ("keep_hair_color", HAIR, HAIR_COLOR)]
)
def test_lighting_keeps_requested_color(option, point, color):
    crop = scale_image(render_labels(LABELS, PAINTED_COLORS | {FaceClass.HAIR: (20, 20, 90)}), 0.5)
    assert np.abs(get_value(composite_crop(crop, RESTORED)[0], point) - color).max() > 25
    assert np.allclose(get_value(composite_crop(crop, RESTORED, **{option: True})[0], point), color, atol=3)
