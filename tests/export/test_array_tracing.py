import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fdnn.export.array_tracing import TracedArray
from fdnn.export.graph_builder import GraphBuilder
from tests.export.helpers import run_graph

VALUES = np.random.default_rng(0).normal(size=(4, 3, 2)).astype(np.float32)


def assert_trace_matches_numpy(function, values=VALUES, shape=VALUES.shape):
    def define_graph(builder):
        builder.add_output("y", function(TracedArray.from_input(builder, "x", *shape)).astype(np.float32).name)

    np.testing.assert_allclose(
        run_graph(define_graph, x=values)["y"], np.float32(function(values.copy())), 1e-5, 1e-6, strict=True
    )


def update_in_place(x):
    alias = y = 2 * x
    y[1:3] *= x[0]
    np.exp(y.clip(-1, 1, out=y), out=y)
    total = np.ones(2)[None, None].repeat(4, 0).repeat(3, 1)
    total += alias
    return total


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.float32(2) - np.abs(x) ** 0.3 / np.hypot(*x[0].T)[:, None],
        lambda x: np.eye(3)[::-1] @ x @ (1, 2),
        lambda x: np.where((x > 0) & ~(x >= 1) ^ (x < -1), np.rint(3 * x), np.floor(x)) * (x <= 0.5),
        lambda x: x.mean(-1, keepdims=True) + x.max() - x.min(0) + x.sum((0, 2))[:, None] + np.ptp(x, axis=0),
        lambda x: np.stack([x, -x], -2).reshape(4, -1),
        lambda x: np.column_stack([x[0], np.linalg.norm(x[1], axis=1)]),
        lambda x: np.einsum("ncx,nc->nx", np.concatenate(np.split(x, 2), 1), x.reshape(2, -1)[:, :6]),
        lambda x: x[:, [2, 0]][..., None, 1] + np.zeros_like(x[0, 0]),
        update_in_place,
    ],
)
def test_trace_matches_numpy(function):
    assert_trace_matches_numpy(function)


@given(st.slices(4), st.one_of(st.integers(-3, 2), st.slices(3), st.none()), st.booleans())
def test_trace_matches_numpy_indexing(first, second, has_ellipsis):
    key = (..., second, slice(1, None)) if has_ellipsis else (first, second)
    if VALUES[key].size:
        assert_trace_matches_numpy(lambda x: x[key])


@pytest.mark.parametrize("values", [[-1], [3, -1, 0.5, 2, 7]])
def test_trace_keeps_dynamic_axis(values):
    assert_trace_matches_numpy(lambda x: (x[:, None] > x[x > 0]).any(1), np.float32(values), [None])


@pytest.mark.parametrize("function", [bool, float, np.asarray, np.sort, np.tan])
def test_trace_rejects_conversions_and_unknown_functions(function):
    with pytest.raises(TypeError, match="traced"):
        function(TracedArray.from_input(GraphBuilder(), "x", 1))
