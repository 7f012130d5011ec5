"""Construction of an ONNX graph, node by node and from other graphs."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

OPSET_VERSION, IR_VERSION = 20, 10
CALL_DOMAIN = "fdnn"  # a node of this domain stands for the graph that its operator names

Operand = str | np.ndarray | None  # the name of a value, a constant, or an omitted optional input


class GraphBuilder:
    """Collects nodes, and refers to each value by a unique name. `callees` are the graphs that a node can stand for."""

    def __init__(self, callees: Mapping[str, onnx.GraphProto] | None = None) -> None:
        self._graph, self.callees, self._ids = onnx.GraphProto(name="graph"), callees or {}, count()
        self._constant_names: dict[bytes, str] = {}

    def add_input(self, name: str, dtype: DTypeLike, shape: Sequence[int | None]) -> str:
        """None in `shape` is a dynamic axis."""
        self._graph.input.append(helper.make_tensor_value_info(name, _get_element_type(dtype), shape))
        return name

    def add_output(self, name: str, value: str, dtype: DTypeLike = np.float32) -> None:
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(helper.make_tensor_value_info(name, _get_element_type(dtype), None))

    def add_node(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        """Returns the name of the node's output."""
        inputs = [self.add_constant(x) if isinstance(x, np.ndarray) else x or "" for x in operands]
        self._graph.node.append(helper.make_node(operator, inputs, [name := self._make_name()], **attributes))
        return name

    def add_cast(self, value: str, dtype: DTypeLike) -> str:
        return self.add_node("Cast", value, to=_get_element_type(dtype))

    def add_constant(self, value: np.ndarray) -> str:
        """Equal constants are stored once."""
        tensor = numpy_helper.from_array(value)
        if (key := tensor.SerializeToString()) not in self._constant_names:
            tensor.name = self._constant_names[key] = self._make_name()
            self._graph.initializer.append(tensor)
        return self._constant_names[key]

    def inline_graph(self, graph: onnx.GraphProto, *inputs: str) -> list[str]:
        """Adds a copy of `graph`, which has no subgraphs, and returns the names of its outputs."""
        prefix = self._make_name()
        names = {"": ""} | {value.name: name for value, name in zip(graph.input, inputs, strict=True)}

        def rename_values(values: Sequence[str]) -> list[str]:
            return [names.get(value, f"{prefix}/{value}") for value in values]

        for tensor in graph.initializer:
            self._graph.initializer.append(tensor)
            self._graph.initializer[-1].name = f"{prefix}/{tensor.name}"
        for node in graph.node:
            if node.domain == CALL_DOMAIN:
                outputs = self.inline_graph(self.callees[node.op_type], *rename_values(node.input))
                names |= zip(node.output, outputs, strict=True)
            else:
                renamed = {"input": rename_values(node.input), "output": rename_values(node.output)}
                self._graph.node.add(op_type=node.op_type, attribute=node.attribute, **renamed)
        return rename_values([value.name for value in graph.output])

    def build_model(self) -> onnx.ModelProto:
        opset = helper.make_opsetid("", OPSET_VERSION)
        return helper.make_model(self._graph, opset_imports=[opset], ir_version=IR_VERSION)

    def _make_name(self) -> str:
        return f"v{next(self._ids)}"


def _get_element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
