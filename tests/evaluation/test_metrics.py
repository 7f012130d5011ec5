import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fdnn.evaluation import metrics

BLACK = torch.zeros(1, 3, 128, 128)
LANDMARKS = np.array([(0, 0), (10, 0), (5, 5), (1, 9), (9, 9)])


def test_compute_psnr_returns_one_value_per_image_capped_at_60_db():
    outputs = torch.cat([BLACK + 0.1, BLACK + 0.01, BLACK])
    assert metrics.compute_psnr(outputs, BLACK).tolist() == pytest.approx([20, 40, 60], abs=1e-3)


def test_compute_ssim_is_one_for_a_copy_and_negative_for_an_inverted_image():
    faces = torch.rand(1, 3, 128, 128, generator=torch.Generator().manual_seed(0))
    assert metrics.compute_ssim(faces, faces).item() == pytest.approx(1)
    assert metrics.compute_ssim(faces, 1 - faces).item() < -0.9


def test_compute_cheek_lab_reads_only_the_cheek_regions():
    faces = BLACK.repeat(2, 1, 1, 1)
    faces[0, :, 72:84, 42:52] = faces[0, :, 72:84, 76:86] = 1
    faces[1, 0] = 1
    white, red = metrics.compute_cheek_lab(faces).tolist()
    assert white == pytest.approx([100, 0, 0], abs=0.01)
    assert red == pytest.approx([53.24, 80.09, 67.20], abs=0.01)


@pytest.mark.parametrize(("top_k", "expected"), [(1, [1, 0]), (2, [1, 0]), (3, [1, 1])])
def test_compute_retrieval_hits_searches_the_nearest_k(top_k, expected):
    gallery, queries = torch.tensor([[0.0], [1.0], [2.0]]), torch.tensor([[0.1], [0.2]])
    hits = metrics.compute_retrieval_hits(queries, np.array([7, 9]), gallery, np.array([7, 8, 9]), top_k)
    assert hits.tolist() == expected


@given(scale=st.floats(0.1, 100), offset=st.floats(-1000, 1000))
def test_compute_landmark_error_is_invariant_to_scale_and_translation(scale, offset):
    error = metrics.compute_landmark_error((LANDMARKS + 1) * scale + offset, LANDMARKS * scale + offset)
    assert error == pytest.approx(2**0.5 / 10)


def test_compute_kernel_distance_matches_its_closed_form():
    x, y = torch.eye(2)  # their squared distance is 2
    separate = metrics.compute_kernel_distance(torch.stack([x, 3 * x]), torch.stack([y, y, 5 * y]))
    assert separate == pytest.approx(100 * (2 - 2 * math.exp(-2)))
    # A biased estimate, which includes each vector's kernel with itself, would be 0 here.
    assert metrics.compute_kernel_distance(torch.eye(2), torch.eye(2)) == pytest.approx(100 * (math.exp(-2) - 1))
