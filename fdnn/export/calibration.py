"""Export of the bundled weights' int8 graphs, calibrated on the example images."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends import (
    INT8_GRAPHS_DIRECTORY,
    LOW_PRECISION_COMPONENTS,
    Backend,
    create_session,
    get_graph_path,
    get_graph_weights,
    get_int8_graph_path,
)
from ..io.images import EXAMPLES_DIRECTORY, to_float_tensor
from ..models.pretrained import PretrainedModel
from ..pipeline import FDNN
from ..stages import Controls
from .graphs import replace_graph_files
from .quantization import Inputs, quantize_graph

MIN_PSNR = 40  # of one network on each input. The pipeline, in which errors add up, must reach 36 dB
CALIBRATION_OPTIONS: list[dict[str, Any]] = [  # the extremes of each option
    {"strength": 0.0, "seed": 1},
    {"strength": 1.0, "seed": 2, "skin_color": "#3b2219", "hair_color": "white"},
    {},
    {"strength": 1.0, "seed": 3},
    {"strength": 0.2, "skin_color": "#ffe0cc", "hair_color": "black", "eye_color": "green"},
]


class _RecordingBackend(Backend):
    def __init__(self) -> None:
        self.inputs: dict[PretrainedModel, list[Inputs]] = defaultdict(list)

    def prepare(self, network: PretrainedModel) -> Callable[..., Any]:
        def run_network(*inputs: Tensor) -> Any:
            self.inputs[network].append(dict(zip(network.input_names, inputs, strict=True)))
            return network(*inputs)

        return run_network


@torch.inference_mode()
def record_calibration_inputs(model: FDNN) -> dict[PretrainedModel, list[Inputs]]:
    """Returns what each network receives while `model` restores every example face with three sets of options."""
    fast_model, backend, option_sets = model.to_variant("fast"), _RecordingBackend(), cycle(CALIBRATION_OPTIONS)
    runner = model.make_stage_runner(backend)
    for path in sorted(EXAMPLES_DIRECTORY.glob("p*/*.jpg")):  # paintings, photos and portraits
        image = to_float_tensor([fast_model.destylize(path, face_size=model.image_size).faces[0].crop])
        for _ in range(3):
            controls = Controls.from_options(model.resolve_options(**next(option_sets)), 1)
            runner.generate_faces(image, controls, model.face_size)
    return backend.inputs


@torch.inference_mode()
def compute_lowest_psnr(graph: bytes, network: PretrainedModel, examples: Sequence[Inputs]) -> float:
    session, errors = create_session(graph, get_graph_weights(network)), []
    for inputs in examples:
        (actual,) = session.run(None, {name: np.ascontiguousarray(value) for name, value in inputs.items()})
        errors.append(np.square(actual - network(**inputs).numpy()).mean())
    return float(-10 * np.log10(np.max(errors)))


def write_int8_graphs(model: FDNN) -> list[Path]:
    """Replaces weights/graphs/int8 with graphs for `model`. A network below `MIN_PSNR` gets none, and stays float32."""
    graphs = {}
    for network, examples in record_calibration_inputs(model).items():
        if network.component_name in LOW_PRECISION_COMPONENTS:
            graph = quantize_graph(get_graph_path(network).read_bytes(), get_graph_weights(network), examples)
            psnr = compute_lowest_psnr(graph, network, examples)
            print(f"The {network.component_name} in int8: lowest PSNR {psnr:.1f} dB, required {MIN_PSNR}")
            if psnr >= MIN_PSNR:
                graphs[get_int8_graph_path(network)] = graph
    return replace_graph_files(INT8_GRAPHS_DIRECTORY, graphs)
