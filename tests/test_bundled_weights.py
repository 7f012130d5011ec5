import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps

from fdnn.evaluation.metrics import compute_cheek_lab, compute_psnr
from fdnn.face.alignment import estimate_similarity_transform, get_scale
from fdnn.face.context import crop_context
from fdnn.io.images import load_image, to_float_tensor
from fdnn.models.pretrained import BUNDLED_WEIGHTS_DIRECTORY
from fdnn.styles import procedural
from fdnn.styles.rng import Rng
from tests.helpers import PAINTING, PAINTINGS, PHOTOS, PORTRAITS, crop_close_up, mean_absolute_error


@pytest.fixture(scope="module")
def crops(fast_model):
    return to_float_tensor(fast_model.destylize(path).faces[0].crop for path in sorted(PHOTOS.glob("*.jpg")))


# Each minimum is about 0.5 dB below the measured PSNR, and the comment has the input's.
@pytest.mark.parametrize(
    ("style", "min_psnr"),
    [
        ("pencil", 16.0),  # 12.4
        ("ink", 15.0),  # 11.7
        ("halftone", 19.8),  # 11.6
        ("watercolour", 18.1),  # 15.3
        ("tinted", 19.3),  # 16.5
    ],
)
@torch.no_grad()
def test_generator_reaches_expected_psnr(fast_model, crops, style, min_psnr):
    photos = crops.repeat(3, 1, 1, 1)
    stylized = procedural.STYLES[style](photos, Rng(style))
    # Not through the pipeline, whose classifier takes a merely monochrome face for a photograph.
    restored = fast_model.generator(stylized, torch.full((len(stylized),), fast_model.default_strength)).clamp(0, 1)
    assert compute_psnr(restored, photos).mean() > min_psnr > compute_psnr(stylized, photos).mean()


def test_destylize_reduces_error_of_sketch(fast_model):
    face = fast_model.destylize(PORTRAITS / "hopper-pencil.jpg").faces[0]
    target = fast_model.destylize(PHOTOS / "hopper.jpg").faces[0].crop
    assert mean_absolute_error(face.restored, target) < 0.8 * mean_absolute_error(face.crop, target)


def test_destylize_detects_and_restores_painting(fast_model):
    face = fast_model.destylize(PAINTING).faces[0]
    assert np.linalg.norm(face.landmarks[:2].mean(0) - (198, 122)) < 10
    assert mean_absolute_error(face.crop, face.restored) > 10


@pytest.mark.parametrize("name", ["tanguy", "hopper-pencil", "astronaut-watercolour", "astronaut-ink"])
@pytest.mark.parametrize("size", [40, 64])
def test_photo_classifier_rejects_low_resolution_artwork(fast_model, name, size):
    crop = fast_model.destylize(PORTRAITS / f"{name}.jpg").faces[0].crop
    (face,) = fast_model.destylize(crop.resize((size, size), Image.Resampling.LANCZOS), aligned=True).faces
    assert not face.is_photo


@pytest.mark.parametrize("name", ["astronaut", "hopper"])
def test_destylize_leaves_photograph_unchanged(model, name):
    image = load_image(PHOTOS / f"{name}.jpg")
    image = image.resize((2 * image.width, 2 * image.height), Image.Resampling.LANCZOS)
    result = model.destylize(image)
    assert (result.image, result.faces[0].is_photo) == (image, True)


def test_higher_strength_departs_further_from_input(fast_model):
    faithful, photographic = (fast_model.destylize(PAINTING, strength=value).faces[0] for value in (0, 1))
    errors = [mean_absolute_error(face.restored, face.crop) for face in (faithful, photographic)]
    assert errors[1] > errors[0] + 1


def test_quality_variant_is_sharper_than_resampling(model, fast_model):
    quality, fast = (x.destylize(PAINTING, face_size=512).faces[0].restored for x in (model, fast_model))
    assert mean_absolute_error(quality.reduce(16), fast.reduce(16)) < 8
    quality_detail, fast_detail = (mean_absolute_error(x, x.filter(ImageFilter.BoxBlur(1))) for x in (quality, fast))
    assert quality_detail > 1.2 * fast_detail


@pytest.fixture(scope="module")
def restore_sketch(model):
    """Maps options to the 128-pixel restoration of a pencil sketch, which leaves every color open."""
    return lambda **options: (
        model.destylize(PORTRAITS / "hopper-pencil.jpg", face_size=128, **options).faces[0].restored
    )


@pytest.mark.parametrize("color", ["#5c3a21", "#8d5524", "#e8beac"])
def test_skin_color_sets_cheek_color(restore_sketch, color):
    faces = to_float_tensor([restore_sketch(skin_color=color), Image.new("RGB", (128, 128), color)])
    assert torch.dist(*compute_cheek_lab(faces)) < 5


@pytest.mark.parametrize("name", ["hair_color", "eye_color"])
def test_color_leaves_cheeks_unchanged(restore_sketch, name):
    faces = to_float_tensor([restore_sketch(**{name: "#3a6ea5"}), restore_sketch()])
    assert (faces[0] - faces[1]).abs().max() > 0.04
    assert torch.dist(*compute_cheek_lab(faces)) < 3


def test_seeds_give_visibly_different_faces(restore_sketch):
    assert 3 < mean_absolute_error(restore_sketch(seed=1), restore_sketch(seed=2)) < 40


def test_weights_fit_size_budget(model):
    sizes = [path.stat().st_size for path in BUNDLED_WEIGHTS_DIRECTORY.rglob("*.safetensors")]
    assert len(sizes) == len(model.get_components())
    assert sum(path.stat().st_size for path in BUNDLED_WEIGHTS_DIRECTORY.rglob("*")) < 64 * 2**20


def test_configs_record_training_without_local_paths(model):
    for network in model.get_components().values():
        assert network.config.training
        assert all(run["image_count"] > 0 and " /" not in run["command"] for run in network.config.training)


@pytest.mark.parametrize("name", ["astronaut", "hopper"])
def test_photo_classifier_accepts_grayscale_photograph(fast_model, name):
    assert fast_model.destylize(load_image(PHOTOS / f"{name}.jpg").convert("L")).faces[0].is_photo


def test_photo_classifier_rejects_color_negatives(fast_model, crops):
    assert not fast_model.make_stage_runner().classify_photos(1 - crops).any()


@pytest.mark.parametrize("name", ["christus", "delacroix", "faiyum", "goya", "velazquez", "vermeer"])
def test_photo_classifier_rejects_close_up_of_painting(fast_model, name):
    image = crop_close_up(fast_model, load_image(PAINTINGS / f"{name}.jpg"))[0]
    assert not fast_model.destylize(image).faces[0].is_photo


@pytest.mark.parametrize("name", ["astronaut", "hopper"])
def test_photo_classifier_accepts_close_up_of_photograph(fast_model, name):
    image = crop_close_up(fast_model, load_image(PHOTOS / f"{name}.jpg"))[0]
    assert fast_model.destylize(image).faces[0].is_photo


@pytest.mark.parametrize("path", sorted([*PAINTINGS.glob("*.jpg"), *PHOTOS.glob("*.jpg")]), ids=lambda path: path.stem)
def test_photo_classifier_classifies_small_face_and_its_context(fast_model, path):
    image, expected = load_image(path), path.parent == PHOTOS
    matrix = estimate_similarity_transform(fast_model.detect_faces(image)[0].landmarks)
    image = ImageOps.scale(image, scale := 64 / get_scale(matrix))
    assert [fast_model.destylize(image.convert(mode)).faces[0].is_photo for mode in ("RGB", "L")] == [expected] * 2
    context = to_float_tensor([crop_context(image, scale * matrix)])
    assert (fast_model.make_stage_runner().compute_photo_logits(context) > 0) == expected
