"""Static int8 quantization of the convolutions in a graph without weights.

ONNX Runtime's own quantizer embeds a second copy of the weights. Here the graph holds only the activations' scales,
and nodes that quantize the network's weights, which ONNX Runtime evaluates once, as it creates a session.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx.helper import get_attribute_value, get_node_attr_value, make_empty_tensor_value_info, make_node
from torch import Tensor

from ..backends import create_session

MAX_WEIGHT = 64  # without VNNI, an x86 processor adds two products of uint8 and int8 in 16 bits
CHANNEL_MULTIPLE = 16  # ONNX Runtime's fast kernel needs it

Inputs = Mapping[str, Tensor]
Quantization = tuple[np.float32, np.uint8]  # a scale and a zero point


@dataclass(frozen=True)
class _ConvBlock:
    """A convolution, with the batch norm and the ReLU that follow it, if any."""

    conv: onnx.NodeProto
    norm: onnx.NodeProto | None
    channel_count: int
    output_name: str


class _NodeList(list[onnx.NodeProto]):
    def add_node(self, op_type: str, *inputs: str | np.ndarray | np.generic, **attributes: Any) -> str:
        """Appends a node whose inputs are names or constants, and returns the name of its output."""
        names = [
            x if isinstance(x, str) else self.add_node("Constant", value=onnx.numpy_helper.from_array(np.asarray(x)))
            for x in inputs
        ]
        self.append(make_node(op_type, names, [output_name := f"int8_{len(self)}"], **attributes))
        return output_name


def quantize_graph(graph: bytes, weights: Mapping[str, Tensor], calibration_inputs: Sequence[Inputs]) -> bytes:
    """Returns `graph` with its 3 x 3 convolutions in int8. Its calibration holds only for these `weights`."""
    model = onnx.load_from_string(graph)
    # Two blocks stay in float32: rounding would shift colors in the first, and add noise to the output in the last.
    blocks = {block.output_name: block for block in list(_find_conv_blocks(model.graph, weights))[1:-1]}
    names = sorted({*blocks, *(block.conv.input[0] for block in blocks.values())})
    quantizations = _calibrate_tensors(graph, weights, calibration_inputs, names)
    nodes, quantized_names = _NodeList(), dict[str, str]()
    for node in model.graph.node:
        if (block := blocks.get(node.output[0])) is None:
            nodes.append(node)
            continue
        source, target = block.conv.input[0], block.output_name
        if source not in quantized_names:
            quantized_names[source] = nodes.add_node("QuantizeLinear", source, *quantizations[source])
        *weight, bias = _quantize_parameters(nodes, block, quantizations[source][0])
        inputs: list[Any] = [quantized_names[source], *quantizations[source], *weight, *quantizations[target], bias]
        attributes = {attribute.name: get_attribute_value(attribute) for attribute in block.conv.attribute}
        quantized_names[target] = nodes.add_node("QLinearConv", *inputs, **attributes)
        nodes.add_node("DequantizeLinear", quantized_names[target], *quantizations[target])
        nodes[-1].output[0] = target

    result = onnx.load_from_string(graph)
    del result.graph.node[:]
    used_names = {output.name for output in model.graph.output}
    for node in reversed(nodes):  # drops the float32 nodes that were replaced
        if used_names.intersection(node.output):
            used_names.update(node.input)
            result.graph.node.insert(0, node)
    return result.SerializeToString()


def _find_conv_blocks(graph: onnx.GraphProto, weights: Mapping[str, Tensor]) -> Iterator[_ConvBlock]:
    use_counts = Counter(name for node in graph.node for name in node.input)
    sole_consumers = {(name, node.op_type): node for node in graph.node for name in node.input if use_counts[name] == 1}
    for conv in graph.node:
        if conv.op_type != "Conv" or (weight := weights.get(conv.input[1])) is None:
            continue
        if weight.shape[2:] == (3, 3) and not any(count % CHANNEL_MULTIPLE for count in weight.shape[:2]):
            norm = sole_consumers.get((conv.output[0], "BatchNormalization"))
            # A ReLU's output has a zero point of 0, so the saturation of uint8 applies it.
            relu = sole_consumers.get(((norm or conv).output[0], "Relu"))
            yield _ConvBlock(conv, norm, len(weight), (relu or norm or conv).output[0])


def _calibrate_tensors(
    graph: bytes, weights: Mapping[str, Tensor], calibration_inputs: Sequence[Inputs], names: Sequence[str]
) -> dict[str, Quantization]:
    """Maps the range of each named tensor to uint8. The range includes 0, which is the value of padding."""
    model = onnx.load_from_string(graph)
    model.graph.output.extend(map(make_empty_tensor_value_info, names))
    session = create_session(model.SerializeToString(), weights)
    low, high = np.zeros(len(names)), np.full(len(names), 1e-6)
    for inputs in calibration_inputs:
        outputs = session.run(names, {name: value.contiguous().numpy() for name, value in inputs.items()})
        low, high = np.minimum(low, [x.min() for x in outputs]), np.maximum(high, [x.max() for x in outputs])
    scales = ((high - low) / 255).astype(np.float32)
    zero_points = (255 * low / (low - high)).round().astype(np.uint8)
    return dict(zip(names, zip(scales, zero_points, strict=True), strict=True))


def _quantize_parameters(nodes: _NodeList, block: _ConvBlock, input_scale: np.float32) -> tuple[str, str, str, str]:
    """Folds the batch norm. Returns the int8 weight, its scale and zero point for each channel, and the int32 bias."""
    add_node, zeros = nodes.add_node, np.zeros(block.channel_count, np.float32)
    weight, bias = (*block.conv.input[1:], add_node("Identity", zeros))[:2]
    if block.norm is not None:
        gain, shift, mean, variance = block.norm.input[1:]
        epsilon = np.float32(get_node_attr_value(block.norm, "epsilon"))
        gain = add_node("Div", gain, add_node("Sqrt", add_node("Add", variance, epsilon)))
        weight = add_node("Mul", weight, add_node("Reshape", gain, np.array([-1, 1, 1, 1])))
        bias = add_node("Add", add_node("Mul", add_node("Sub", bias, mean), gain), shift)
    magnitude = add_node("ReduceMax", add_node("Abs", weight), np.array([1, 2, 3]), keepdims=0)
    # The lower bounds keep the bias of a channel with vanishing weights within int32.
    lower_bounds = add_node("Div", add_node("Abs", bias), input_scale * 2**24), np.float32(1e-12)
    scale = add_node("Max", add_node("Div", magnitude, np.float32(MAX_WEIGHT)), *lower_bounds)
    zero_point = add_node("Identity", zeros.astype(np.int8))
    bias = add_node("Round", add_node("Div", bias, add_node("Mul", scale, input_scale)))
    weight = add_node("QuantizeLinear", weight, scale, zero_point, axis=0)
    return weight, scale, zero_point, add_node("Cast", bias, to=onnx.TensorProto.INT32)
