import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from fdnn import FDNN
from fdnn.face.geometry import TEMPLATE
from fdnn.models.generator import Generator, GeneratorConfig
from fdnn.styles import ops
from fdnn.styles.rng import Rng
from fdnn.training.tasks.refiner import content_loss, isolate_heads, register_to_photos, sample_loss_crops
from tests.training.helpers import assert_same_weights, load_saved_weights, run_training


def make_smooth_images(seed, size=64):
    return 0.5 + 0.1 * ops.make_smooth_noise(torch.empty(2, 3, size, size), 16, Rng(seed), 3)


def test_content_loss_permits_fine_texture_but_not_other_shapes():
    coarse, strength = make_smooth_images(0), torch.tensor([0.0, 1.0])
    output = F.interpolate(coarse, scale_factor=2.0)
    texture = 0.2 * torch.tensor([[1, -1], [-1, 1]]).repeat(64, 64)
    assert content_loss(output + texture, coarse, coarse, strength).max() < 0.004
    low_strength, high_strength = content_loss(output[:1].repeat(2, 1, 1, 1), coarse[:1], coarse[1:], strength) - 0.003
    assert low_strength > 0.05
    assert low_strength / high_strength == pytest.approx(5, rel=0.01)


def test_isolate_heads_removes_the_cues_of_background_and_lighting():
    photos = make_smooth_images(0)
    restored = photos - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)
    restored[:, :, :4, :4] = 1
    heads, reference_heads = isolate_heads(restored, photos)
    torch.testing.assert_close(heads, reference_heads)
    torch.testing.assert_close(reference_heads[:, :, 32, 32], photos[:, :, 32, 32])


def test_register_to_photos_drops_the_color_error_and_keeps_fine_artifacts():
    photos = make_smooth_images(0)
    artifacts = 0.1 * torch.tensor([[1, -1], [-1, 1]]).repeat(32, 32)
    gains = ((register_to_photos(photos + 0.1 + artifacts, photos, Rng(0)) - photos) / artifacts)[:, :, 8:-8, 8:-8]
    assert gains.std((1, 2, 3)).max() < 0.02
    assert gains.min() > 0.19 and gains.max() < 1.01


@given(st.integers(0, 1000))
def test_sample_loss_crops_cover_the_eyes_and_the_mouth(seed):
    crops = sample_loss_crops(256, 64, Rng(seed))
    assert [torch.empty(1, 1, 256, 256)[crop].shape[2:] for crop in crops] == [(64, 64)] * 4
    for (x, y), (_, _, rows, columns) in zip(256 * TEMPLATE[[0, 1]], crops[:2], strict=True):
        assert rows.start + 16 < y < rows.stop - 16 and columns.start + 16 < x < columns.stop - 16
    assert crops[2][2].start + 16 < 256 * TEMPLATE[3, 1] < crops[2][2].stop - 16


def test_refiner_task_adds_a_refiner_and_keeps_the_other_components(tmp_path, vgg16, style_arguments):
    torch.manual_seed(0)
    FDNN(Generator(GeneratorConfig(64, (16, 16, 24), 1, conditioning=True))).save_pretrained(tmp_path / "initial")
    arguments = ["--preset", "refiner", *style_arguments, "--init-from", tmp_path / "initial", "--batch-size", 4]
    arguments += ["--widths", 12, 12, 24, 32, "--texture-backbone", vgg16, "--crop-size", 32, "--max-steps", 2]
    run_training(tmp_path / "refined", *arguments)
    weights = load_saved_weights(tmp_path / "refined")
    refiner_weights = weights.pop("refiner")
    assert_same_weights(weights, load_saved_weights(tmp_path / "initial"))
    assert refiner_weights["head.3.weight"].any()  # it starts at zero
    assert FDNN.from_pretrained(tmp_path / "refined").refiner.config.training[-1]["image_count"] == 8
