import numpy as np
import pytest

from fdnn.backends import create_session
from fdnn.export.graph_builder import GraphBuilder


def run_graph(define_graph, **inputs):
    """Builds a graph with `define_graph(builder)`, and returns its outputs by name."""
    pytest.importorskip("onnxruntime")
    define_graph(builder := GraphBuilder())
    session = create_session(builder.build_model().SerializeToString(), {})
    arrays = {name: np.asarray(value, np.uint8 if name == "pixels" else np.float32) for name, value in inputs.items()}
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, arrays), strict=True))


def compute_psnr(actual, expected):
    """Of two images or arrays in [0, 255], in dB."""
    return 10 * np.log10(255**2 / (np.square(np.asarray(actual, float) - np.asarray(expected, float)).mean() + 1e-9))
