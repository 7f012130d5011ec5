import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from fdnn.evaluation.metrics import compute_cheek_rgb
from fdnn.face.hints import correct_colors, make_color_hints, stack_colors
from fdnn.models.face_parser import FaceClass

IRIS_CENTERS = ((51, 61), (83, 61))  # (x, y), 3 pixels to the right of the template's eyes
REGIONS = [  # (class, rows, columns, color), in drawing order
    (FaceClass.BACKGROUND, (0, 128), (0, 128), (0.2, 0.5, 0.3)),
    (FaceClass.HAIR, (0, 32), (20, 108), (0.1, 0.08, 0.06)),
    (FaceClass.SKIN, (32, 112), (32, 96), (0.8, 0.6, 0.5)),
    (FaceClass.NECK, (112, 128), (40, 88), (0.6, 0.45, 0.38)),
    (FaceClass.MOUTH, (88, 96), (48, 80), (0.7, 0.35, 0.35)),
    (FaceClass.MOUTH, (96, 104), (48, 80), (0.9, 0.88, 0.85)),  # teeth
    *((FaceClass.EYES, (58, 64), (x - 9, x + 7), (0.9, 0.9, 0.9)) for x, _ in IRIS_CENTERS),
    *((FaceClass.EYES, (58, 64), (x - 3, x + 3), (0.3, 0.2, 0.1)) for x, _ in IRIS_CENTERS),
]


@pytest.fixture(scope="module")
def face():
    """A schematic face with a brightness gradient, and its class logits."""
    pixels, labels = torch.zeros(1, 3, 128, 128), torch.zeros(1, 128, 128, dtype=torch.long)
    for face_class, rows, columns, color in REGIONS:
        pixels[:, :, slice(*rows), slice(*columns)] = torch.tensor(color).view(3, 1, 1)
        labels[:, slice(*rows), slice(*columns)] = face_class
    return pixels * torch.linspace(0.7, 1, 128), 10.0 * F.one_hot(labels, len(FaceClass)).permute(0, 3, 1, 2)


def get_hinted_colors(face, rows, columns, **colors):
    """Returns the hints in a box of the 128-pixel face, and the face's own colors there, both 3 x count."""
    box = (0, slice(None), slice(rows[0] // 2, rows[1] // 2), slice(columns[0] // 2, columns[1] // 2))
    hints, pixels = make_color_hints(*face, stack_colors(colors))[box], F.avg_pool2d(face[0], 2)[box]
    is_hinted = hints[3] == 1
    assert is_hinted.any()
    return hints[:3, is_hinted], pixels[:, is_hinted]


def test_hints_are_empty_without_colors(face):
    assert not make_color_hints(*face, stack_colors({})).any()


def test_hints_have_format_and_density_of_training(face):
    hints = make_color_hints(*face, stack_colors({"hair_color": (200, 180, 90)}))
    assert hints.shape == (1, 4, 64, 64)
    assert hints[:, 3].unique().tolist() == [0, 1]
    assert 0.07 < hints[:, 3].mean() < 0.1
    assert not (hints[:, :3] * (1 - hints[:, 3:])).any()


@pytest.mark.parametrize("color", [(141, 85, 36), (60, 40, 30), (225, 190, 170)])
def test_skin_color_sets_mean_of_cheeks(face, color):
    (pixels, logits), colors = face, stack_colors({"skin_color": color})
    for _ in range(2):  # the pipeline applies the gains to the hints, and again to the result
        pixels = correct_colors(pixels, logits, colors)
    assert (255 * compute_cheek_rgb(pixels)[0]).tolist() == pytest.approx(color, abs=1.5)


def test_light_skin_color_keeps_its_hue_in_highlights(face):
    pixels = face[0].clone()
    pixels[:, :, 32:56] *= 1.2  # a forehead that is brighter than the cheeks
    forehead = correct_colors(pixels, face[1], stack_colors({"skin_color": (245, 213, 192)}))[0, :, 34:54, 32:96]
    assert forehead.max() < 0.999 and (forehead[1] / forehead[0]).max() < 0.9


def test_hair_color_is_that_of_lit_hair(face):
    pixels = face[0].clone()
    pixels[:, :, :16] = torch.tensor([0.45, 0.35, 0.25]).view(3, 1, 1)  # the other half stays nearly black
    lit_hair = correct_colors(pixels, face[1], stack_colors({"hair_color": (160, 82, 45)}))[0, 0, :16, 20:108]
    assert 255 * lit_hair.max() < 180


def test_skin_color_keeps_shading(face):
    hints, pixels = get_hinted_colors(face, (34, 54), (32, 96), skin_color=(141, 85, 36))
    assert torch.corrcoef(torch.stack([hints[0], pixels[0]]))[0, 1] > 0.999
    actual_contrast, expected_contrast = ((x[0].max() / x[0].min()).item() for x in (hints, pixels))
    assert expected_contrast < actual_contrast < 1.15 * expected_contrast  # darkened skin keeps its highlights


@pytest.mark.parametrize(
    ("name", "expected"),
    [("skin_color", {"skin", "neck", "lips"}), ("hair_color", {"hair"}), ("eye_color", {"iris"})],
)
def test_color_changes_only_its_regions(face, name, expected):
    boxes = {
        "background": ((0, 128), (0, 20)),
        "hair": ((0, 32), (20, 108)),
        "skin": ((66, 88), (32, 96)),
        "neck": ((112, 128), (40, 88)),
        "lips": ((88, 96), (48, 80)),
        "teeth": ((96, 104), (48, 80)),
        "iris": ((58, 64), (48, 54)),
    }
    pairs = {region: get_hinted_colors(face, *box, **{name: (70, 90, 130)}) for region, box in boxes.items()}
    assert {region for region, pair in pairs.items() if not torch.allclose(*pair, atol=1e-3)} == expected


def test_hair_color_turns_black_hair_blond(face):
    hints, _ = get_hinted_colors(face, (0, 32), (20, 108), hair_color=(200, 170, 100))
    assert (255 * hints.mean(1)).tolist() == pytest.approx((200, 170, 100), abs=4)


@pytest.mark.parametrize(("x", "y"), IRIS_CENTERS)
def test_eye_color_covers_displaced_iris(face, x, y):
    hints, _ = get_hinted_colors(face, (y - 3, y + 3), (x - 3, x + 3), eye_color=(60, 110, 170))
    assert hints.shape[1] >= 7  # of 9 pixels
    assert (255 * hints.mean(1)).tolist() == pytest.approx((62, 82, 100), abs=15)  # 70% of the log gain


def test_hints_do_not_depend_on_other_faces(face):
    colors = stack_colors({"skin_color": (141, 85, 36), "eye_color": (0, 90, 0)})
    batch = [torch.cat([torch.rand_like(x), x]) for x in face]
    torch.testing.assert_close(make_color_hints(*batch, colors)[1:], make_color_hints(*face, colors))


@given(st.sampled_from(FaceClass), st.sampled_from([0.0, 0.5, 1.0]), st.tuples(*[st.integers(0, 255)] * 3))
def test_hints_stay_in_range_when_regions_are_missing(face_class, level, color):
    logits = torch.zeros(1, len(FaceClass), 64, 64)
    logits[:, face_class] = 100
    colors = stack_colors(dict.fromkeys(("skin_color", "hair_color", "eye_color"), color))
    hints = make_color_hints(torch.full((1, 3, 64, 64), level), logits, colors)
    assert ((hints >= 0) & (hints <= 1)).all()


def test_correct_colors_sets_cheek_color_and_keeps_other_regions(face):
    corrected = correct_colors(*face, stack_colors({"skin_color": (141, 85, 36)}))
    expected = torch.tensor([[141.0, 85, 36]]) / 255
    torch.testing.assert_close(compute_cheek_rgb(corrected).float(), expected, atol=0.005, rtol=0)
    torch.testing.assert_close(corrected[:, :, :32], face[0][:, :, :32], atol=1e-4, rtol=0)
