import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from fdnn import FDNN, FDNNError
from fdnn.evaluation.metrics import compute_landmark_error
from fdnn.io.images import to_float_tensor, to_pil_images
from fdnn.models import PaperGenerator, Refiner
from fdnn.models.pretrained import ModelConfig, PretrainedModel
from fdnn.models.refiner import RefinerConfig
from fdnn.options import FACE_SIZES
from fdnn.stages import MIN_PHOTO_LOGIT
from tests.helpers import (
    V1_FIXTURES,
    concatenate_horizontally,
    make_blank_image,
    make_tiny_pipeline,
    max_absolute_error,
    mean_absolute_error,
    record_calls,
)


@dataclass
class UpscalingConfig(ModelConfig):
    image_size: int = 128
    output_size: int = 256


class UpscalingGenerator(PretrainedModel):
    """Returns the inverted input at twice its size."""

    component_name, config_class = "generator", UpscalingConfig

    def __init__(self):
        super().__init__()
        self.white_level = nn.Parameter(torch.ones(()))

    def forward(self, image):
        return self.white_level - nn.functional.interpolate(image, scale_factor=2)


@pytest.fixture
def tiny_model(seed_torch):
    return make_tiny_pipeline()


def test_to_moves_every_component(model, portrait):
    moved = FDNN.from_pretrained().to(torch.float64)
    assert {network.dtype for network in moved.get_components().values()} == {torch.float64}
    assert mean_absolute_error(moved.destylize(portrait).image, model.destylize(portrait).image) < 0.5  # int8 rounding
    assert moved.to("meta").detector.device.type == "meta"


def test_components_are_submodules(model):
    assert {key.split(".")[0] for key in model.state_dict()} == set(model.get_components())
    assert {"generator", "photo_classifier", "detector", "face_parser", "upscaler"} <= set(model.get_components())


def test_destylize_accepts_path_image_and_array_without_modifying_them(fast_model, portrait, tmp_path):
    portrait.save(path := tmp_path / "a.png")
    original, array = portrait.copy(), np.array(portrait)
    results = [fast_model.destylize(source).image for source in (path, str(path), portrait, array)]
    assert all(result == results[0] for result in results)
    assert results[0] != original
    assert portrait == original
    assert np.array_equal(array, original)


def test_destylize_aligned_uses_image_as_crop(fast_model, portrait):
    face = fast_model.destylize(portrait).faces[0]
    result = fast_model.destylize(face.crop, aligned=True)
    assert (result.faces[0].crop, result.image) == (face.crop, face.restored)


def test_destylize_eyes_replace_detection(fast_model):
    face = fast_model.destylize(make_blank_image(), eyes=((80, 90), (120, 95))).faces[0]
    assert np.allclose(face.landmarks[:2], [(80, 90), (120, 95)])
    assert face.crop.size == (fast_model.face_size, fast_model.face_size)


def test_destylize_restores_each_pair_of_eyes_largest_first(fast_model):
    pairs = [((20, 40), (40, 40)), ((110, 110), (150, 115))]
    faces = fast_model.destylize(make_blank_image(), eyes=pairs).faces
    assert np.allclose([face.landmarks[:2] for face in faces], pairs[::-1])
    (face,) = fast_model.destylize(make_blank_image(), eyes=np.array(pairs), face_indices=[1]).faces
    assert np.allclose(face.landmarks[:2], pairs[0])


@pytest.mark.parametrize(
    "options",
    [
        {"strength": 1.5},
        {"strength": float("nan")},
        {"strength": "high"},
        {"max_faces": 0},
        {"face_size": 300},
        {"face_size": 256.0},
        {"seed": -1},
        {"seed": 2**63},
        {"seed": 1.5},
        {"skin_color": "tanned"},
        {"hair_color": (0.1, 0.2, 0.3)},
        {"eye_color": 3},
        {"face_indices": []},
        {"face_indices": [1]},
        {"face_indices": [1], "aligned": True},
        {"force": "no"},
        {"eyes": ((5, 5), (5, 5))},
        {"eyes": ((5, 5), (900, 5))},
        {"eyes": (1, 2)},
        {"eyes": []},
        {"eyes": [((5, 5), (50, 5)), ((90, 90),)]},
        {"eyes": [((5, 5), (50, 5)), ((90, 90), (90, 90))]},
        {"eyes": [((5, 5), (50, 5)), ((6, 6), (50, 7))]},
        {"eyes": ((5, 5), (50, 5)), "aligned": True},
    ],
)
def test_destylize_names_invalid_option(fast_model, portrait, options):
    with pytest.raises(FDNNError, match=next(iter(options))):
        fast_model.destylize(portrait, **options)


def test_destylize_handles_sixty_megapixels(fast_model, portrait):
    expected = fast_model.destylize(portrait).faces[0]
    result = fast_model.destylize(large := portrait.resize((29 * 288, 29 * 256), Image.Resampling.BILINEAR))
    assert result.image.size == large.size
    assert compute_landmark_error(result.faces[0].landmarks / 29, expected.landmarks) < 0.1
    assert mean_absolute_error(*(image.crop(result.faces[0].box).reduce(29) for image in (large, result.image))) > 3


def test_destylize_is_thread_safe(fast_model, portrait):
    def restore(strength):
        return fast_model.destylize(portrait, strength=strength).image

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(restore, [0, 1] * 4)) == [restore(0), restore(1)] * 4


def test_restore_crops_keeps_order_across_batches(fast_model, portrait, photo):
    faces = [fast_model.destylize(image).faces[0] for image in (portrait, photo, portrait)] * 3
    for actual, face in zip(fast_model.restore_crops([face.crop for face in faces]), faces, strict=True):
        assert max_absolute_error(actual, face.restored) <= 1


@pytest.mark.parametrize(
    "batch", [torch.zeros(3, 128, 128), torch.zeros(1, 3, 64, 64), torch.ones(1, 3, 128, 128).byte(), "a.png"]
)
def test_forward_rejects_invalid_batch(fast_model, batch):
    with pytest.raises(FDNNError, match=r"N x 3 x S x S.*128, 256, 512"):
        fast_model(batch)


def test_forward_rejects_wrong_strength_count(fast_model):
    with pytest.raises(FDNNError, match="strength has 3 values for 2 faces"):
        fast_model(torch.rand(2, 3, 128, 128), torch.rand(3))


@pytest.mark.parametrize("shape", [(0, 3, 128, 128), (0, 3, 512, 512), *((2, 3, size, size) for size in FACE_SIZES)])
@torch.no_grad()
def test_forward_keeps_shape_and_range(tiny_model, shape):
    for model in (tiny_model, tiny_model.to_variant("fast")):
        output = model(torch.rand(shape))
        assert output.shape == shape
        assert ((output >= 0) & (output <= 1)).all()


@pytest.mark.parametrize("size", [128, 512])
@torch.no_grad()
def test_forward_returns_photo_unchanged(size):
    batch = torch.rand(1, 3, size, size)
    assert torch.equal(make_tiny_pipeline(photo_logit=1.4)(batch), batch)


@pytest.mark.parametrize("size", FACE_SIZES)
@torch.no_grad()
def test_forward_matches_restore_crops(tiny_model, portrait, size):
    crop = portrait.resize((size, size))
    (expected,) = to_pil_images(tiny_model(to_float_tensor([crop])))
    assert max_absolute_error(tiny_model.restore_crops([crop], face_size=size)[0], expected) <= 2


def test_forward_is_differentiable(tiny_model, portrait):
    batch = to_float_tensor([tiny_model.destylize(portrait).faces[0].crop]).requires_grad_()
    (gradient,) = torch.autograd.grad(tiny_model(batch).sum(), batch)
    assert gradient.abs().sum() > 0


def test_generator_without_strength_input_rejects_strength(portrait):
    model = FDNN(PaperGenerator()).eval()
    assert len(model.destylize(portrait).faces) == 1
    with pytest.raises(FDNNError, match="no strength"):
        model.destylize(portrait, strength=0.5)


def test_pipeline_supports_generator_with_larger_output(model, portrait, photo):
    upscaling = FDNN(UpscalingGenerator(), model.photo_classifier, model.detector).eval()
    result = upscaling.destylize(portrait)
    face = result.faces[0]
    assert face.crop.size == face.restored.size == (upscaling.face_size,) * 2 == (256, 256)
    assert mean_absolute_error(face.restored, 255 - np.asarray(face.crop)) < 8
    nose = tuple(face.landmarks[2].astype(int))
    assert np.allclose(result.image.getpixel(nose), 255 - np.array(portrait.getpixel(nose)), atol=30)
    assert upscaling.destylize(photo).image == photo
    assert upscaling(torch.rand(2, 3, 256, 256)).shape == (2, 3, 256, 256)


@pytest.mark.parametrize(
    ("removed", "expected"), [((), 512), (("refiner",), 512), (("upscaler",), 256), (("refiner", "upscaler"), 128)]
)
def test_default_face_size_follows_components(removed, expected):
    assert make_tiny_pipeline(**dict.fromkeys(removed)).face_size == expected


def test_fast_variant_reads_neither_refiner_nor_upscaler(tiny_model, tmp_path):
    tiny_model.save_pretrained(tmp_path)
    assert set(FDNN.from_pretrained(tmp_path).get_components()) == set(tiny_model.get_components())
    for name in ("refiner", "upscaler"):
        shutil.rmtree(tmp_path / name)
    model = FDNN.from_pretrained(tmp_path, variant="fast")
    assert (model.refiner, model.upscaler, model.face_size) == (None, None, 128)


def test_from_pretrained_rejects_unknown_variant():
    with pytest.raises(FDNNError, match="variant must be 'quality' or 'fast', not 'best'"):
        FDNN.from_pretrained(variant="best")


def test_to_variant_shares_components(model, fast_model):
    assert fast_model.generator is model.generator
    assert (fast_model.backend, fast_model.training, fast_model.face_size) == (model.backend, False, 128)
    assert model.face_size == 512


def test_constructor_rejects_refiner_of_other_size():
    with pytest.raises(FDNNError, match="refiner has image_size 64"):
        make_tiny_pipeline(refiner=Refiner(RefinerConfig(image_size=64, channels=(6, 6, 6, 8), depth=0)))


@pytest.mark.parametrize("face_size", [None, *FACE_SIZES])
def test_face_images_have_face_size(tiny_model, portrait, face_size):
    result = tiny_model.destylize(portrait, face_size=face_size)
    face = result.faces[0]
    assert face.crop.size == face.restored.size == face.mask.size == (face_size or 512,) * 2
    assert (face.mask.mode, face.mask.getextrema(), result.image.size) == ("L", (0, 255), portrait.size)


def test_small_face_is_pasted_without_aliasing(model, portrait):
    small = portrait.reduce(3)
    expected, actual = (model.destylize(small, face_size=size).image for size in (128, 512))
    assert mean_absolute_error(actual, expected) < 0.2 * mean_absolute_error(expected, small)


@pytest.mark.parametrize(
    "options",
    [{"seed": 1}, {"skin_color": "#8d5524"}, {"hair_color": "navy"}, {"eye_color": (0, 200, 0)}],
    ids=lambda options: next(iter(options)),
)
def test_option_changes_face_reproducibly(tiny_model, portrait, options):
    first, default, second = (tiny_model.destylize(portrait, face_size=256, **x) for x in (options, {}, options))
    assert first.faces[0].restored != default.faces[0].restored
    assert (first.image, first.faces[0].restored) == (second.image, second.faces[0].restored)
    canvas = portrait.copy()
    tiny_model.restore_faces(canvas, tiny_model.detect_faces(portrait), canvas, face_size=256, **options)
    assert canvas == first.image


@pytest.mark.parametrize("options", [{"seed": 1}, {"seed": 1, "face_size": 512}, {"hair_color": "red"}])
def test_v1_model_rejects_options_without_effect(options):
    model = FDNN.from_pretrained(V1_FIXTURES / "model")
    assert (model.face_size, model.upscaler) == (128, None)
    with pytest.raises(FDNNError, match=f"Omit {next(iter(options))}"):
        model.validate_options(**options)


def test_seed_requires_upscaler_to_run_without_conditioning():
    model = make_tiny_pipeline(generator=UpscalingGenerator(), refiner=None)
    model.validate_options(seed=1, face_size=512)
    with pytest.raises(FDNNError, match="seed=1 would have no effect"):
        model.validate_options(seed=1, face_size=256)


@pytest.mark.parametrize("aligned", [False, True])
def test_photo_is_unchanged_and_skips_later_stages(portrait, aligned):
    calls = record_calls(model := make_tiny_pipeline(photo_logit=1.4))
    result = model.destylize(portrait, aligned=aligned, skin_color="black")
    face = result.faces[0]
    assert (face.is_photo, face.mask.getbbox(), face.mask.size) == (True, None, (512, 512))
    assert (result.image, face.restored) == (portrait, face.crop)
    assert {call.name for call in calls} <= {"detector", "photo_classifier"}


@pytest.mark.parametrize(
    ("face_logit", "context_logit", "context_weight", "expected_sizes", "expected"),
    [
        (4, -2, 0.5, [128, 224], False),
        (0, 3, 0.5, [128, 224], True),
        (0, 3, 0.25, [128, 224], False),
        (MIN_PHOTO_LOGIT - 0.1, 50, 0.5, [128], False),
        (4, -50, 0, [128], True),
    ],
)
def test_context_takes_part_in_classification(
    portrait, face_logit, context_logit, context_weight, expected_sizes, expected
):
    model, sizes = make_tiny_pipeline(), []

    def replace_logits(network, inputs, output):
        sizes.append(inputs[0].shape[3])
        return torch.full_like(output, face_logit if sizes[-1] == 128 else context_logit)

    model.photo_classifier.config.context_weight = context_weight
    model.photo_classifier.register_forward_hook(replace_logits)
    assert model.destylize(portrait).faces[0].is_photo == expected
    assert sizes == expected_sizes


@pytest.mark.parametrize(("photo_logit", "expected"), [(2, [False, True]), (2.5, [True, True])])
def test_context_margin_applies_only_with_a_context(portrait, photo_logit, expected):
    model = make_tiny_pipeline(photo_logit)
    model.photo_classifier.config.context_weight, model.photo_classifier.config.context_margin = 0.5, 1
    assert [model.destylize(portrait, aligned=aligned).faces[0].is_photo for aligned in (False, True)] == expected


@pytest.mark.parametrize("options", [{"force": True}, {"eyes": ((123, 101), (166, 104))}], ids=["force", "eyes"])
def test_forced_photo_is_restored(portrait, options):
    results = [
        make_tiny_pipeline(photo_logit=logit, generator=UpscalingGenerator(), refiner=None, upscaler=None).destylize(
            portrait, **options
        )
        for logit in (1.4, 1.3)
    ]
    assert [result.faces[0].is_photo for result in results] == [True, False]
    assert results[0].image == results[1].image != portrait


def test_face_indices_leave_other_faces_unchanged(fast_model, portrait):
    image = concatenate_horizontally(portrait, portrait.resize((216, 192)))
    large, small = fast_model.destylize(image).faces
    result = fast_model.destylize(image, face_indices=[1])
    assert [face.box for face in result.faces] == [small.box]
    assert mean_absolute_error(result.faces[0].restored, small.restored) < 0.5  # int8 rounding
    assert result.image.crop(large.box) == image.crop(large.box)
    assert result.image.crop(small.box) != image.crop(small.box)


def test_restore_faces_bounds_batch_size(tiny_model, portrait):
    model = tiny_model.to_variant("fast")
    detections, calls = model.detect_faces(portrait) * 9, record_calls(model)
    assert len(model.restore_faces(portrait, detections, portrait.copy())) == 9
    assert [len(call.output) for call in calls if call.name == "generator"] == [8, 1]
