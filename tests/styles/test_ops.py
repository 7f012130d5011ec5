import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fdnn.models.layers import get_luma
from fdnn.styles import degradations, ops
from fdnn.styles.rng import Rng


def test_random_apply_transforms_only_selected_images():
    batch_sizes = []

    def add_one(images, rng):
        batch_sizes.append(len(images))
        return images + 1

    result = ops.random_apply(0.25, add_one, torch.zeros(1000, 1, 1, 1), Rng(0))
    assert batch_sizes == [result.sum()] and result.mean() == pytest.approx(0.25, abs=0.04)
    ops.random_apply(0, add_one, result, Rng(0))
    assert len(batch_sizes) == 1


def test_random_select_takes_whole_images():
    result = ops.random_select(0.8, torch.ones(1000, 3, 2, 2), torch.zeros(1000, 3, 2, 2), Rng(0)).mean((1, 2, 3))
    assert set(result.tolist()) == {0, 1} and result.mean() == pytest.approx(0.8, abs=0.04)


def test_sample_grid_with_identity_grid_preserves_images():
    images = Rng(0).rand(2, 3, 12, 20)
    assert torch.allclose(ops.sample_grid(images, ops.make_grid(images)), images, atol=1e-5)


def test_kuwahara_filter_removes_noise_and_preserves_edges():
    edge = (torch.arange(128) >= 64).float().expand(1, 3, 128, 128)
    error = ops.kuwahara_filter(edge + 0.02 * Rng(0).randn(1, 3, 128, 128), 3) - edge
    assert error.std() < 0.006 and error.abs().max() < 0.05


@given(angle=st.floats(0, math.tau))
def test_rotate_hue_preserves_luma(angle):
    images = 0.4 + 0.2 * Rng(0).rand(1, 3, 4, 4)
    assert torch.allclose(get_luma(ops.rotate_hue(images, torch.tensor(angle))), get_luma(images), atol=1e-5)


@pytest.mark.parametrize("reference_size", [64, 128])
def test_transfer_palette_matches_reference_mean_color(reference_size):
    rng = Rng(0)
    blue = rng.rand(4, 1, reference_size, reference_size) * torch.tensor([0.1, 0.3, 1]).view(3, 1, 1)
    result = ops.transfer_palette(rng.rand(4, 1, 128, 128).expand(-1, 3, -1, -1), blue, rng)
    assert torch.allclose(result.mean((0, 2, 3)), blue.mean((0, 2, 3)), atol=0.04)


def test_simulate_jpeg_error_follows_quantization_step():
    gray = Rng(0).rand(1, 1, 32, 32).expand(2, 3, -1, -1)
    errors = (degradations.simulate_jpeg(gray, torch.tensor([1e-5, 0.04]).view(2, 1, 1, 1)) - gray).std((1, 2, 3))
    assert errors[0] < 1e-4 and errors[1] == pytest.approx(0.06, abs=0.01)
