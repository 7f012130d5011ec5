from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fdnn.styles.rng import Rng


def test_rng_depends_only_on_its_key():
    expected = Rng(1, "a").rand(8)
    torch.manual_seed(99)
    assert torch.equal(Rng(1, "a").rand(8), expected)
    assert not torch.equal(Rng(1, "b").rand(8), expected)


def test_rng_instances_are_independent_across_threads():
    def sample_values(seed):
        rng = Rng(seed)
        return [rng.uniform() for _ in range(200)]

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(sample_values, range(4))) == [sample_values(seed) for seed in range(4)]


def test_rng_host_and_device_values_differ_on_cpu():
    rng = Rng(0)
    assert rng.uniform() != rng.rand(1).item()


def test_fork_ignores_earlier_samples():
    rng = Rng(0)
    expected = rng.fork("child").rand(4)
    assert not torch.equal(rng.rand(4), expected)
    assert torch.equal(rng.fork("child").rand(4), expected)


def test_uniform_per_image_covers_its_range():
    values = Rng(0).uniform_per_image(torch.empty(2000, 3, 1, 1), -1, 3, channels=2)
    assert values.shape == (2000, 2, 1, 1)
    assert -1 <= values.min() < -0.99 and 2.99 < values.max() < 3


@pytest.mark.parametrize("probability", [0, 0.3, 1])
def test_bernoulli_indices_selects_expected_fraction(probability):
    assert len(Rng(0).bernoulli_indices(5000, probability)) / 5000 == pytest.approx(probability, abs=0.02)


@given(seed=st.integers(), count=st.integers(1, 20))
def test_index_samplers_stay_in_range(seed, count):
    rng = Rng(seed)
    assert sorted(rng.permutation(count)) == sorted(rng.randperm(count).tolist()) == list(range(count))
    assert {*rng.integers(count, 10), *rng.randint(count, 10).tolist(), rng.choice(range(count))} <= set(range(count))
