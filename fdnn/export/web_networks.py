"""A pipeline's networks for the browser: one graph and one weight file each, which all of the page's graphs share."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from ..backends import LOW_PRECISION_COMPONENTS, Backend, get_graph_path, get_graph_weights
from ..models.pretrained import PretrainedModel
from .graph_builder import CALL_DOMAIN
from .graphs import export_weightless_graph
from .tracing import TensorFunction, trace_function


def export_network(network: PretrainedModel, file_name: str) -> tuple[onnx.GraphProto, bytes]:
    """Returns a graph whose weights are in the external file `file_name`, and that file's content.

    For a smaller download, a matrix is stored in float16 if that is lossless or the network is one of
    `LOW_PRECISION_COMPONENTS`. All networks compute in float32.
    """
    path = get_graph_path(network)
    graph = onnx.load_from_string(path.read_bytes() if path.exists() else export_weightless_graph(network)).graph
    weights, content, casts = get_graph_weights(network), bytearray(), []
    for tensor in graph.initializer:
        if tensor.name not in weights:
            continue
        values = weights[tensor.name].clone().numpy()  # NumPy would otherwise pin the network's own storage
        is_lossless = np.array_equal(values.astype(np.float16), values)
        if values.ndim > 1 and (is_lossless or network.component_name in LOW_PRECISION_COMPONENTS):
            casts.append(onnx.helper.make_node("Cast", [f"{tensor.name}/float16"], [tensor.name], to=tensor.FLOAT))
            tensor.name, tensor.data_type, values = casts[-1].input[0], tensor.FLOAT16, values.astype(np.float16)
        del tensor.external_data[:]
        for key, value in {"location": file_name, "offset": len(content), "length": values.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        content += values.tobytes()
    graph = onnx.helper.make_graph([*casts, *graph.node], graph.name, graph.input, graph.output, graph.initializer)
    return graph, bytes(content)


class CallTracer(Backend):
    """A backend under which a trace has one node for each call of a network. Tracing the layers would take minutes."""

    def __init__(self) -> None:
        self._output_shapes: dict[tuple[str, torch.Size], torch.Size] = {}

    def prepare(self, network: PretrainedModel) -> Callable[..., Any]:
        def call_network(*inputs: Tensor) -> Tensor:
            name = network.component_name
            if torch.compiler.is_exporting():
                shape = self._output_shapes[name, inputs[0].shape]
                return torch.onnx.ops.symbolic(f"{CALL_DOMAIN}::{name}", inputs, dtype=torch.float32, shape=shape)
            output = network(*inputs)
            self._output_shapes[name, inputs[0].shape] = output.shape
            return output

        return call_network

    @torch.no_grad()
    def trace_calls(self, function: TensorFunction, inputs: Mapping[str, np.ndarray]) -> onnx.GraphProto:
        """Returns the graph of a function that runs networks on this backend, for example `inputs`."""
        tensors = {name: torch.from_numpy(value) for name, value in inputs.items()}
        function(tensors)  # records the shapes
        return trace_function(function, tensors, {}).graph
