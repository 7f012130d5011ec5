import torch

from fdnn.models.layers import get_luma
from fdnn.styles import ops
from fdnn.styles.painterly import distort_proportions, transfer_band_statistics
from fdnn.styles.rng import Rng


def test_transfer_band_statistics_takes_the_contrast_and_keeps_most_of_the_luma():
    texture = Rng(0).randn(8, 1, 128, 128).expand(-1, 3, -1, -1)
    photos, paintings = 0.3 + 0.02 * texture, 0.7 + 0.08 * texture.flip(0)
    std, mean = torch.std_mean(get_luma(transfer_band_statistics(photos, paintings, Rng(1))), (1, 2, 3))
    assert ((std > 0.02) & (std < 0.065)).all()  # the gain is at most 2.5, times a jitter of 20%
    assert ((mean > 0.29) & (mean < 0.43)).all()  # at most 30% of the way to the painting


def test_distort_proportions_moves_pixels_by_a_few_at_most():
    grid = ops.make_grid(torch.empty(32, 2, 128, 128)) / 2 + 0.5
    displacement = 128 * (distort_proportions(grid, Rng(0)) - grid).abs().amax((1, 2, 3))
    assert 1.5 < displacement.max() < 6
