"""Inference backends: PyTorch, or ONNX Runtime, which runs networks of this size faster on a CPU.

Exporting takes many seconds, so weights/graphs holds the bundled architectures as ONNX graphs without weights, and a
session takes its weights from the network. The bundled weights also have faster graphs with int8 convolutions.
`python -m fdnn.export` writes both kinds.
"""

import os
import threading
import zlib
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from .errors import FDNNError
from .models.pretrained import BUNDLED_WEIGHTS_DIRECTORY, PretrainedModel

GRAPHS_DIRECTORY = BUNDLED_WEIGHTS_DIRECTORY / "graphs"
INT8_GRAPHS_DIRECTORY = GRAPHS_DIRECTORY / "int8"
MAX_PIXELS_PER_RUN = 8 * 128 * 128  # a session keeps the memory of its largest batch
# These may run in int8 or bfloat16. The others' outputs meet thresholds, where rounding would change a decision.
LOW_PRECISION_COMPONENTS = ("generator", "refiner", "upscaler")


class Backend:
    """Calls each network in its own dtype, as `FDNN.forward` and the exporters need."""

    name = "torch"

    def supports(self, network: PretrainedModel) -> bool:
        """Returns whether this backend runs `network` in its current state. If not, `prepare` uses PyTorch."""
        return True

    def prepare(self, network: PretrainedModel) -> Callable[..., Any]:
        """Returns a function that computes `network.forward` from positional tensors on any device.

        It is valid until the network changes, so call `prepare` again for each image.
        """
        device, dtype = network.device, network.dtype
        return lambda *inputs: network(*(x.to(device, dtype if x.is_floating_point() else x.dtype) for x in inputs))


class TorchBackend(Backend):
    """Runs float32 `LOW_PRECISION_COMPONENTS` in bfloat16 on a GPU that has it. It is the fallback of ONNX Runtime."""

    def prepare(self, network: PretrainedModel) -> Callable[..., Any]:
        run_network, device = super().prepare(network), network.device
        is_eligible = getattr(network, "component_name", None) in LOW_PRECISION_COMPONENTS
        if not (is_eligible and network.dtype == torch.float32 and has_bfloat16(device)):
            return run_network
        return lambda *inputs: torch.autocast(device.type, torch.bfloat16)(run_network)(*inputs).float()


class OnnxRuntimeBackend(TorchBackend):
    """Runs networks that have a bundled graph, if they are in eval mode and in float32 on the CPU."""

    name = "onnxruntime"

    def __init__(self) -> None:
        self._sessions: WeakKeyDictionary[PretrainedModel, _NetworkSession] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # sessions cannot be copied or pickled; a copy creates its own

    def supports(self, network: PretrainedModel) -> bool:
        return (
            not any(module.training for module in network.modules())
            # A storage that cannot be resized is shared with NumPy or a file, whose writes PyTorch does not see.
            and all(x.is_cpu and x.untyped_storage().resizable() and not x.is_shared() for x in _get_tensors(network))
            and all(weight.dtype == torch.float32 for weight in get_graph_weights(network).values())
            and get_graph_path(network).exists()
        )

    def prepare(self, network: PretrainedModel) -> Callable[..., Any]:
        fallback = super().prepare(network)
        with self._lock:
            session = self._sessions.get(network)
            if session is None or not session.is_current(network):
                self._sessions.pop(network, None)
                if not self.supports(network):
                    return fallback
                session = self._sessions[network] = _NetworkSession(network)
        return lambda *inputs: session.run(*inputs) if session.accepts(*inputs) else fallback(*inputs)


class _NetworkSession:
    """An ONNX Runtime session with a copy of a network's weights."""

    _leaked_sessions: ClassVar[list[Any]] = []

    def __init__(self, network: PretrainedModel) -> None:
        self._process_id = os.getpid()
        # While a copy-on-write clone exists, any write to a tensor first moves the tensor to a new address. Unlike
        # version counters, this also detects writes through `.data`, and it reads no weights.
        self._clones = [tensor.detach()._lazy_clone() for tensor in _get_tensors(network)]
        self._modules = list(network.modules())[1:]  # without `network`, which is a weak key
        self._fingerprint = _get_fingerprint([network, *self._modules])
        path = get_graph_path(network)
        if network.component_name in LOW_PRECISION_COMPONENTS and (int8_path := get_int8_graph_path(network)).exists():
            path = int8_path
        self._session = create_session(path.read_bytes(), get_graph_weights(network))
        self._input_shapes = {node.name: node.shape for node in self._session.get_inputs()}

    def __del__(self, get_process_id: Callable[[], int] = os.getpid) -> None:  # `os` may be gone at shutdown
        # Destroying a session joins its threads. A forked child does not have them, and would wait forever.
        if get_process_id() != self._process_id:
            self._leaked_sessions.append(self._session)

    def is_current(self, network: PretrainedModel) -> bool:
        return self._fingerprint == _get_fingerprint([network, *self._modules])

    def accepts(self, *inputs: Tensor) -> bool:
        """Returns whether the batch is not empty and has the sizes that the graph fixes."""
        return len(inputs[0]) > 0 and all(
            size == expected or not isinstance(expected, int)
            for tensor, shape in zip(inputs, self._input_shapes.values(), strict=True)
            for size, expected in zip(tensor.shape, shape, strict=True)
        )

    def run(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        arrays = dict(zip(self._input_shapes, (np.ascontiguousarray(x.numpy(force=True)) for x in inputs), strict=True))
        chunk_size = max(1, MAX_PIXELS_PER_RUN // inputs[0][0, 0].numel())
        chunks = (
            self._session.run(None, {name: array[start : start + chunk_size] for name, array in arrays.items()})
            for start in range(0, len(inputs[0]), chunk_size)
        )
        outputs = tuple(torch.from_numpy(np.concatenate(parts)) for parts in zip(*chunks, strict=True))
        return outputs[0] if len(outputs) == 1 else outputs


def _get_tensors(network: nn.Module) -> list[Tensor]:
    return [*network.parameters(), *network.buffers()]


def _get_fingerprint(modules: list[nn.Module]) -> list[Any]:
    """Returns values that change with a write to a cloned tensor, or with a new tensor, layer, mode or process."""
    fingerprint: list[Any] = [os.getpid(), torch.get_num_threads()]  # thread pools do not survive a fork
    for module in modules:
        # Several times faster than children(), parameters() and buffers(), which matters on every call.
        fingerprint += module.training, *module._modules.values()
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            fingerprint.append(None if tensor is None else tensor.const_data_ptr())
    return fingerprint


def has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def is_onnxruntime_available() -> bool:
    return find_spec("onnxruntime") is not None and hasattr(Tensor, "const_data_ptr")


def create_backend(name: str | None, device: str | torch.device) -> Backend:
    """Returns the named backend. None selects ONNX Runtime on a CPU if it is available, and otherwise PyTorch."""
    is_cpu = torch.device(device).type == "cpu"
    if name is None:
        return OnnxRuntimeBackend() if is_cpu and is_onnxruntime_available() else TorchBackend()
    if name == Backend.name:
        return TorchBackend()
    if name != OnnxRuntimeBackend.name:
        raise FDNNError(f"backend must be 'torch', 'onnxruntime' or None, not {name!r}.")
    if not is_onnxruntime_available():
        raise FDNNError("backend='onnxruntime' needs onnxruntime and a current torch. Install them, or use 'torch'.")
    if not is_cpu:
        raise FDNNError(f"backend='onnxruntime' runs on the CPU, not on {device}. Use 'torch', or device='cpu'.")
    return OnnxRuntimeBackend()


def get_graph_weights(network: nn.Module) -> dict[str, Tensor]:
    """Returns the tensors that a graph without weights refers to, by name."""
    return {name: value for name, value in network.state_dict().items() if value.is_floating_point()}


def get_graph_path(network: PretrainedModel) -> Path:
    """The name has a hash of the layer types and weight shapes, so that no other architecture matches it."""
    layer_types = [type(module).__name__ for module in network.modules()]
    shapes = {name: list(weight.shape) for name, weight in get_graph_weights(network).items()}
    checksum = zlib.crc32(repr((layer_types, shapes, network.input_names)).encode())
    return GRAPHS_DIRECTORY / f"{network.model_type}-{checksum:08x}.onnx"


def get_int8_graph_path(network: PretrainedModel) -> Path:
    """The name also has a hash of the weights, since an int8 graph's calibration holds for no others."""
    checksum = 0
    for weight in get_graph_weights(network).values():
        checksum = zlib.crc32(_copy_to_array(weight).data, checksum)
    return INT8_GRAPHS_DIRECTORY / f"{get_graph_path(network).stem}-{checksum:08x}.onnx"


def _copy_to_array(weight: Tensor) -> np.ndarray:
    return weight.clone(memory_format=torch.contiguous_format).numpy()


def create_session(graph: bytes, weights: Mapping[str, Tensor]) -> Any:
    """Returns an `InferenceSession` on as many threads as PyTorch uses, with copies of the `weights` `graph` lacks."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # otherwise the import itself sends telemetry
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.enable_mem_pattern = False  # it would cache a plan for every image size
    options.add_session_config_entry("session.force_spinning_stop", "1")  # frees the cores between runs
    arrays = [_copy_to_array(weight) for weight in weights.values()]
    initializers = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in arrays]
    options.add_external_initializers(list(weights), initializers)
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    session.initializers = initializers  # the session may read them throughout its lifetime
    return session
