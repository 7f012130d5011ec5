import numpy as np
import pytest
import torch
from PIL import Image

from fdnn.face.hints import correct_colors, stack_colors
from fdnn.io.images import to_float_tensor, to_pil_images
from fdnn.models.layers import get_chroma
from fdnn.noise import make_latent
from fdnn.stages import Controls, resize_images, suppress_pixel_artifacts
from tests.helpers import make_tiny_pipeline, max_absolute_error, record_calls

STRENGTH = torch.tensor([0.3])


def generate_faces(model, image, face_size=128, **controls):
    with torch.no_grad():
        return model.make_stage_runner().generate_faces(image, Controls(STRENGTH, **controls), face_size)


@pytest.mark.parametrize(
    ("removed", "face_size", "expected"),
    [
        ((), 128, [("refiner", 128)]),
        ((), 256, [("refiner", 128)]),
        ((), 512, [("refiner", 128), ("upscaler", 256)]),
        (("refiner",), 128, []),
        (("refiner",), 256, [("upscaler", 128)]),
        (("refiner",), 512, [("upscaler", 128), ("upscaler", 256)]),
        (("upscaler",), 512, [("refiner", 128)]),
        (("refiner", "upscaler"), 512, []),
    ],
)
def test_generate_faces_runs_only_required_stages(removed, face_size, expected):
    model = make_tiny_pipeline(**dict.fromkeys(removed))
    calls = record_calls(model)
    assert generate_faces(model, torch.rand(1, 3, 128, 128), face_size).shape == (1, 3, face_size, face_size)
    assert [(call.name, call.inputs["image"].shape[3]) for call in calls] == [("generator", 128), *expected]


def test_stages_receive_inputs_of_training():
    model, image = make_tiny_pipeline(), torch.rand(2, 3, 128, 128)
    model.generator.color_head.bias.data += 5  # part of the output exceeds 1
    calls = record_calls(model)
    colors = stack_colors({"skin_color": (141, 85, 36)})
    generate_faces(model, image, 512, seed=4, colors=colors)
    assert [call.name for call in calls] == ["generator", "face_parser", "generator", "refiner", "upscaler"]
    first_pass, parser, second_pass, refiner, upscaler = calls
    assert not first_pass.inputs["hints"].any()
    assert second_pass.inputs["hints"].any()
    assert second_pass.output.max() > 1
    for call in (first_pass, second_pass):
        assert torch.equal(call.inputs["latent"], make_latent(4).expand(2, -1))
    assert all(torch.equal(refiner.inputs[name], second_pass.inputs[name]) for name in ("image", "strength"))
    assert torch.equal(parser.inputs["image"], first_pass.output.clamp(0, 1))
    assert torch.equal(refiner.inputs["coarse"], correct_colors(second_pass.output.clamp(0, 1), parser.output, colors))
    assert torch.equal(upscaler.inputs["image"], suppress_pixel_artifacts(refiner.output).clamp(0, 1))


def test_seed_zero_has_empty_conditioning_and_nonzero_noise():
    calls = record_calls(model := make_tiny_pipeline())
    generate_faces(model, torch.rand(1, 3, 128, 128))
    inputs = calls[0].inputs | calls[-1].inputs
    assert not inputs["latent"].any()
    assert not inputs["hints"].any()
    assert inputs["noise"].std() == pytest.approx(1, abs=0.02)


def test_face_does_not_depend_on_batch_index_or_global_rng():
    model, image = make_tiny_pipeline(), torch.rand(3, 3, 128, 128)
    rng_state = torch.get_rng_state()
    expected = generate_faces(model, image, 512, seed=9)[2:]
    assert torch.equal(torch.get_rng_state(), rng_state)
    torch.manual_seed(1)
    torch.testing.assert_close(generate_faces(model, image[2:], 512, seed=9), expected, rtol=0, atol=1e-4)


def test_small_face_size_is_downsampled_output_of_refiner():
    model, image = make_tiny_pipeline(), torch.rand(1, 3, 128, 128)
    assert torch.equal(generate_faces(model, image), resize_images(generate_faces(model, image, 256), 128))


@pytest.mark.parametrize(("logit", "expected"), [(1.374, False), (1.375, True)])
def test_classify_photos_applies_threshold_of_config(logit, expected):
    model, image = make_tiny_pipeline(photo_logit=logit), torch.rand(1, 3, 128, 128)
    assert model.make_stage_runner().classify_photos(image).tolist() == [expected]
    model.photo_classifier.config.threshold = 2 if expected else 0
    assert model.make_stage_runner().classify_photos(image).tolist() == [not expected]


@pytest.mark.parametrize("size", [32, 128])
def test_resize_images_matches_pillow(size):
    image = Image.fromarray(np.random.default_rng(0).integers(80, 170, (64, 64, 3), np.uint8))
    (actual,) = to_pil_images(resize_images(to_float_tensor([image]), size))
    assert max_absolute_error(actual, image.resize((size, size), Image.Resampling.LANCZOS)) <= 1


def test_color_hints_are_finite_in_float16():
    model, colors = make_tiny_pipeline(refiner=None).half(), stack_colors({"eye_color": (0, 90, 0)})
    assert generate_faces(model, torch.rand(1, 3, 128, 128), colors=colors).isfinite().all()


def test_suppress_pixel_artifacts_damps_color_fringes_more_than_luma():
    pattern = torch.tensor([[0.1, -0.1], [-0.1, 0.1]]).repeat(1, 1, 16, 16)
    fringes = get_chroma(pattern * torch.tensor([1.0, 0, -1]).view(3, 1, 1))
    interior = (..., slice(8, 24), slice(8, 24))
    actual = suppress_pixel_artifacts(0.5 + pattern + fringes)
    torch.testing.assert_close(actual[interior], (0.5 + 0.5 * pattern).expand_as(actual)[interior], atol=0.002, rtol=0)
