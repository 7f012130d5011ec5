from collections import Counter

import onnx
import pytest
import torch
from torch import nn

from fdnn.backends import create_session, get_graph_weights
from fdnn.export import calibration
from fdnn.export.calibration import compute_lowest_psnr
from fdnn.export.graphs import export_weightless_graph
from fdnn.export.quantization import quantize_graph
from fdnn.models.layers import ResidualBlock, make_conv_block
from fdnn.models.pretrained import PretrainedModel

pytest.importorskip("onnxruntime")


class SmallNetwork(PretrainedModel):
    """Between float32 convolutions are int8 ones with a stride, a batch norm, a ReLU and a bias."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 16, 3),
            nn.Conv2d(16, 16, 3),
            make_conv_block(16, 16, 3, 2),
            ResidualBlock(16),
            *(nn.Conv2d(16, 16, 3) for _ in range(2)),
        )

    def forward(self, image):
        return self.body(image)


@pytest.fixture(scope="module")
def graph():
    return export_weightless_graph(SmallNetwork())


@torch.no_grad()
@pytest.mark.parametrize("gain", [1.0, -1.0, 1e-9, 0.0])
def test_quantize_graph_folds_batch_norm(graph, gain):
    network = SmallNetwork().eval()
    inputs, weights, norm = network.make_example_inputs(2), get_graph_weights(network), network.body[2][1]
    norm.weight[:8] = gain
    for values in (norm.bias, norm.running_mean, norm.running_var):
        values.uniform_(0.2, 1)
    quantized = quantize_graph(graph, weights, [inputs])
    op_counts = Counter(node.op_type for node in onnx.load_from_string(quantized).graph.node)
    assert (op_counts["Conv"], op_counts["QLinearConv"], op_counts["BatchNormalization"]) == (3, 4, 0)
    (actual,) = create_session(quantized, weights).run(None, {"image": inputs["image"].numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), network(**inputs), rtol=0, atol=0.04)
    assert compute_lowest_psnr(quantized, network, [inputs]) > 40


@pytest.mark.parametrize("contrast, graph_count", [(1, 1), (1000, 0)])
def test_write_int8_graphs_omits_inaccurate_network(fast_model, monkeypatch, tmp_path, contrast, graph_count):
    generator = fast_model.generator
    inputs = generator.make_example_inputs(1)
    inputs["hints"].zero_()
    inputs["image"] *= contrast
    monkeypatch.setattr(calibration, "record_calibration_inputs", lambda model: {generator: [inputs]})
    for module_name in ("fdnn.backends", "fdnn.export.calibration"):
        monkeypatch.setattr(f"{module_name}.INT8_GRAPHS_DIRECTORY", tmp_path)
    (tmp_path / "stale.onnx").touch()
    assert calibration.write_int8_graphs(fast_model) == list(tmp_path.iterdir())
    assert len(list(tmp_path.iterdir())) == graph_count
