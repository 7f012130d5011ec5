"""Export of a pipeline as self-contained ONNX files, each verified against PyTorch before it is written."""

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..backends import Backend, create_session, is_onnxruntime_available
from ..errors import FDNNError
from ..face.hints import COLOR_NAMES, UNSET_COLOR
from ..io.files import atomic_write
from ..options import MAX_SEED
from ..pipeline import FDNN
from ..stages import Controls, StageRunner
from .tracing import TensorFunction, get_dynamic_axes, trace_function

FILE_NAMES = ("destylizer.onnx", "finder.onnx", "destylizer_options.onnx")
BATCHED_INPUT_AXES = {"image": (0,), "strength": (0,)}  # every other option applies to the whole batch


def export_pipeline(
    model: FDNN, output_directory: str | os.PathLike[str], overwrite: bool = False, face_size: int | None = None
) -> list[Path]:
    """Writes the files in `FILE_NAMES`. The batch size is dynamic in all, and the image size in the detector.

    destylizer.onnx computes `model(batch, strength)` at the generator's input size. destylizer_options.onnx works at
    `face_size`, by default the model's, and has an input for each further option that the model supports.
    """
    face_size = model.resolve_options(face_size=face_size).face_size
    destylizer_path, detector_path, options_path = paths = [Path(output_directory) / name for name in FILE_NAMES]
    if not overwrite and (existing := [path for path in paths if path.exists()]):
        raise FDNNError(f"{existing[0]} exists already. Add --overwrite, or choose another directory with -o.")
    if not is_onnxruntime_available():
        raise FDNNError("Exporting needs onnxruntime to verify the files. Install it, on a Python version it supports.")
    model = copy.deepcopy(model).to("cpu", torch.float32).eval()
    runner = model.make_stage_runner(Backend())

    def run_defaults(inputs: dict[str, Tensor]) -> Tensor:
        return runner.restore_batch(inputs["image"], Controls(inputs.get("strength")))[0]

    def run_detector(inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        logits, geometry = model.detector(inputs["image"])
        return logits.sigmoid(), geometry

    def run_options(inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        colors = torch.stack([inputs[name] for name in COLOR_NAMES]) if runner.accepts_colors else None
        controls = Controls(inputs.get("strength"), inputs.get("seed", 0), colors)
        return runner.restore_batch(inputs["image"], controls, inputs["force"])

    examples = [_make_example_batch(runner, batch_size, runner.image_size) for batch_size in (2, 1, 5)]
    _export_function(run_defaults, model, examples, BATCHED_INPUT_AXES, ["restored"], destylizer_path)
    examples = [{"image": torch.rand(shape)} for shape in ((2, 3, 96, 128), (1, 3, 384, 256), (3, 3, 64, 64))]
    _export_function(
        run_detector, model, examples, get_dynamic_axes(model.detector), ["scores", "faces"], detector_path
    )
    examples = _make_option_examples(runner, face_size)
    _export_function(run_options, model, examples, BATCHED_INPUT_AXES, ["restored", "is_photo"], options_path)
    return paths


def _make_example_batch(runner: StageRunner, batch_size: int, size: int) -> dict[str, Tensor]:
    """It is seeded, so that the verification does not depend on chance at a threshold."""
    random_generator = torch.Generator().manual_seed(batch_size)
    inputs = {"image": torch.rand(batch_size, 3, size, size, generator=random_generator)}
    if "strength" in runner.generator.input_names:
        inputs["strength"] = torch.rand(batch_size, generator=random_generator)
    return inputs


def _make_option_examples(runner: StageRunner, face_size: int) -> list[dict[str, Tensor]]:
    """Returns examples with all colors, none and one."""
    skin, hair, eye = (0.55, 0.33, 0.14), (0.8, 0.7, 0.4), (0.2, 0.4, 0.7)
    examples = []
    for batch_size, seed, colors, force in [
        (2, 7, (skin, hair, eye), True),
        (1, 0, (UNSET_COLOR,) * 3, False),
        (1, MAX_SEED, (UNSET_COLOR, hair, UNSET_COLOR), True),
    ]:
        inputs = _make_example_batch(runner, batch_size, face_size)
        if runner.accepts_seed(face_size):
            inputs["seed"] = torch.tensor([seed])
        if runner.accepts_colors:
            inputs |= {name: torch.tensor(color) for name, color in zip(COLOR_NAMES, colors, strict=True)}
        examples.append(inputs | {"force": torch.tensor([force])})
    return examples


@torch.no_grad()
def _export_function(
    function: TensorFunction,
    module: nn.Module,
    examples: Sequence[dict[str, Tensor]],
    dynamic_axes: Mapping[str, Sequence[int]],
    output_names: Sequence[str],
    path: Path,
) -> None:
    """Traces the first example and verifies all of them, which reveals an axis that was fixed by mistake."""
    graph = trace_function(function, examples[0], dynamic_axes, output_names, module).SerializeToString()
    session = create_session(graph, {})
    for inputs in examples:
        outputs = function(inputs)
        actual_outputs = session.run(None, {name: value.numpy() for name, value in inputs.items()})
        for expected, actual in zip(outputs if isinstance(outputs, tuple) else [outputs], actual_outputs, strict=True):
            if expected.shape != actual.shape or not np.allclose(expected.numpy(), actual, rtol=2e-3, atol=2e-3):
                raise FDNNError(
                    f"{path.name} does not match PyTorch and was not written. Upgrade onnxruntime and torch."
                )
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(graph)
