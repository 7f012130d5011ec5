"""Export of the ONNX graphs without weights that the ONNX Runtime backend uses."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..backends import GRAPHS_DIRECTORY, get_graph_path, get_graph_weights
from ..io.files import atomic_write
from ..models import EfficientNetPhotoClassifier, Generator, PhotoClassifier, Refiner, Upscaler
from ..models.generator import GeneratorConfig
from ..models.pretrained import BUNDLED_WEIGHTS_DIRECTORY, PretrainedModel, load_components
from .tracing import get_dynamic_axes, trace_function


def export_weightless_graph(network: PretrainedModel) -> bytes:
    """Returns a graph for the architecture of `network`, with external initializers named by its state dict."""
    weights = get_graph_weights(network.eval())

    # The weights are traced as inputs, so that the exporter cannot fold them into the graph.
    def run_network(inputs: dict[str, Tensor]) -> Any:
        arguments = tuple(inputs[name] for name in network.input_names)
        return torch.func.functional_call(network, {name: inputs[name] for name in weights}, arguments)

    proto = trace_function(run_network, network.make_example_inputs(2) | weights, get_dynamic_axes(network))
    del proto.graph.input[len(network.input_names) :]
    del proto.graph.value_info[:]  # most of the file; ONNX Runtime infers the shapes again
    for name, weight in weights.items():
        initializer = proto.graph.initializer.add(name=name, dims=weight.shape)
        initializer.data_type, initializer.data_location = initializer.FLOAT, initializer.EXTERNAL
        initializer.external_data.add(key="location", value="none")
    return proto.SerializeToString()


def get_graph_networks() -> dict[Path, PretrainedModel]:
    """Returns a network for each graph: the bundled ones, and the default architectures that users train.

    `Generator()` and `PhotoClassifier()` are also those of version-1 models.
    """
    _, components = load_components(BUNDLED_WEIGHTS_DIRECTORY, {})
    generators = [Generator(GeneratorConfig(conditioning=conditioning)) for conditioning in (False, True)]
    defaults = [*generators, PhotoClassifier(), EfficientNetPhotoClassifier(), Refiner(), Upscaler()]
    return {get_graph_path(network): network.eval() for network in [*defaults, *components.values()]}


def write_bundled_graphs() -> list[Path]:
    """Replaces weights/graphs with the graphs of `get_graph_networks`."""
    graphs = {path: export_weightless_graph(network) for path, network in get_graph_networks().items()}
    return replace_graph_files(GRAPHS_DIRECTORY, graphs)


def replace_graph_files(directory: Path, graphs: Mapping[Path, bytes]) -> list[Path]:
    """Writes `graphs`, and deletes every other graph in `directory`."""
    for path, graph in graphs.items():
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(graph)
    for stale_path in set(directory.glob("*.onnx")) - set(graphs):
        stale_path.unlink()
    return list(graphs)
