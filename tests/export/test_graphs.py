import pytest
import torch

from fdnn.backends import create_session, get_graph_weights
from fdnn.export.graphs import export_weightless_graph
from fdnn.models import PhotoClassifier


@torch.no_grad()
def test_weightless_graph_runs_with_other_weights():
    pytest.importorskip("onnxruntime")
    graph, network, image = (
        export_weightless_graph(PhotoClassifier()),
        PhotoClassifier().eval(),
        torch.rand(3, 3, 128, 128),
    )
    assert len(graph) < 20_000  # the weights have 190 kB
    (logits,) = create_session(graph, get_graph_weights(network)).run(None, {"image": image.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), network(image))
