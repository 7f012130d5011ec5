import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fdnn.training.context import TrainingContext
from fdnn.training.optim import Muon, make_optimizers, orthogonalize


@given(rows=st.integers(1, 8), columns=st.integers(24, 48), scale=st.floats(1e-3, 1e3), transpose=st.booleans())
def test_orthogonalize_brings_singular_values_near_one(rows, columns, scale, transpose):
    matrices = scale * torch.randn(2, rows, columns, generator=torch.Generator().manual_seed(0))
    singular_values = torch.linalg.svdvals(orthogonalize(matrices.mT if transpose else matrices))
    assert singular_values.min() > 0.65 and singular_values.max() < 1.25


def test_muon_matches_torch_on_a_matrix():
    actual, expected = (nn.Parameter(torch.ones(16, 32)) for _ in range(2))
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    optimizers = [
        Muon([actual], TrainingContext(), **options),
        torch.optim.Muon([expected], adjust_lr_fn="match_rms_adamw", **options),
    ]
    for _ in range(3):
        actual.grad = torch.randn(16, 32)
        expected.grad = actual.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (actual - expected).norm().item() == pytest.approx(0, abs=0.03 * (expected - 1).norm().item())  # bf16


def test_make_optimizers_gives_only_hidden_matrices_to_muon():
    network = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3), nn.Conv2d(16, 16, 3, groups=16))
    muon, adamw = make_optimizers(network, TrainingContext(), 0.1)
    assert muon.param_groups[0]["params"] == [network[1].weight] and len(adamw.param_groups[0]["params"]) == 5
