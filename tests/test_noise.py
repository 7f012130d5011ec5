import pytest
import torch

from fdnn.noise import make_latent, make_normal_noise
from fdnn.options import MAX_SEED


@pytest.mark.parametrize("seed", [0, 1, MAX_SEED])
def test_noise_is_white_and_standard_normal(seed):
    noise = make_normal_noise(seed, 1, 4, 128)
    assert noise.shape == (1, 4, 128, 128)
    assert [(noise**power).mean().item() for power in (1, 2)] == pytest.approx([0, 1], abs=0.02)
    assert (noise**4).mean() == pytest.approx(3, abs=0.15)
    assert torch.fft.fft2(noise, norm="ortho").abs().max() < 4  # a periodic pattern would give a peak


def test_seeds_and_streams_are_uncorrelated():
    keys = [(0, 1), (1, 1), (2, 1), (2**31 - 1, 1), (0, 2), (1, 2)]
    noise = torch.stack([make_normal_noise(seed, stream, 1, 128).flatten() for seed, stream in keys])
    assert (torch.corrcoef(noise) - torch.eye(len(keys))).abs().max() < 0.03


def test_tensor_seed_equals_integer_seed():
    assert torch.equal(make_normal_noise(torch.tensor([5]), 1, 2, 16), make_normal_noise(5, 1, 2, 16))


def test_cached_noise_supports_autograd_after_inference_mode():
    with torch.inference_mode():
        make_normal_noise(11, 1, 1, 8)
    assert not make_normal_noise(11, 1, 1, 8).is_inference()


def test_latent_is_zero_for_seed_zero():
    assert make_latent(0).tolist() == [[0] * 12]


def test_latent_of_seed_is_stable():
    assert make_latent(1).tolist() == [[-1, 1, -1, -1, -1, 1, 1, 1, 1, 1, 1, 1]]


def test_latents_are_independent_random_signs():
    latents = torch.cat([make_latent(seed) for seed in range(1, 501)])
    assert latents.unique().tolist() == [-1, 1]
    assert latents.mean(0).abs().max() < 0.15
    assert (latents.T @ latents / 500 - torch.eye(12)).abs().max() < 0.16
