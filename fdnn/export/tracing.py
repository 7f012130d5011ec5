"""Tracing of tensor functions to ONNX graphs."""

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import FDNNError
from ..models.pretrained import PretrainedModel

TensorFunction = Callable[[dict[str, Tensor]], Any]  # maps named inputs to a tensor or a tuple of tensors


class _FunctionWrapper(nn.Module):
    def __init__(self, function: TensorFunction, module: nn.Module | None) -> None:
        super().__init__()
        self.function, self.module = function, module

    def forward(self, inputs: dict[str, Tensor]) -> Any:
        return self.function(inputs)


def check_export_extra() -> None:
    if not find_spec("onnxscript"):
        raise FDNNError("Exporting needs the export extra: pip install '.[export]'")


def trace_function(
    function: TensorFunction,
    inputs: dict[str, Tensor],
    dynamic_axes: Mapping[str, Sequence[int]],
    output_names: Sequence[str] | None = None,
    module: nn.Module | None = None,
) -> Any:
    """Returns an ONNX `ModelProto`. `module` holds the weights that `function` uses, which the graph embeds."""
    check_export_extra()
    from onnx_ir.passes.common import DeduplicateHashedInitializersPass

    dynamic_shapes = {name: dict.fromkeys(dynamic_axes.get(name, ()), torch.export.Dim.DYNAMIC) for name in inputs}
    program = torch.onnx.export(
        _FunctionWrapper(function, module).eval(),
        kwargs={"inputs": inputs},
        input_names=list(inputs),
        output_names=output_names,
        dynamic_shapes={"inputs": dynamic_shapes},
        verbose=False,
    )
    assert program is not None
    DeduplicateHashedInitializersPass()(program.model)  # every blur has its own copy of the same constant
    proto = program.model_proto
    for part in [proto.graph, *proto.graph.node, *proto.graph.input, *proto.graph.output, *proto.graph.value_info]:
        del part.metadata_props[:]  # stack traces, which contain local paths
    return proto


def get_dynamic_axes(network: PretrainedModel) -> dict[str, tuple[int, ...]]:
    """Returns the batch axis and the declared `dynamic_axes` of each input."""
    return {name: (0, *network.dynamic_axes.get(name, ())) for name in network.input_names}
