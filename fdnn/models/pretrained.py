"""The stored model format, on disk or on the Hub.

A network is a directory with config.json and model.safetensors. A pipeline is a directory whose config.json lists its
components, each a network in a subdirectory. Loading is strict, verifies the checksum in a network's config, and never
unpickles; the Hub's `PyTorchModelHubMixin` guarantees none of these.
"""

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from ..errors import FDNNError
from ..io.files import atomic_write, compute_sha256
from .migrations import StateDict, StoredNetwork, migrate_model

FORMAT_VERSION = 2
CONFIG_NAME, WEIGHTS_NAME = "config.json", "model.safetensors"
CHECKSUM_KEY = "weights_sha256"  # in a network's config.json. Version 1 has none
PIPELINE_TYPE = "pipeline"
BUNDLED_WEIGHTS_DIRECTORY = Path(__file__).parent.parent / "weights"
HUB_OPTION_NAMES = ("revision", "token", "cache_dir", "local_files_only", "force_download")
MODEL_REGISTRY: dict[str, type["PretrainedModel"]] = {}

ModelSource = str | os.PathLike[str]  # a directory or a Hub id


@dataclass(kw_only=True)
class ModelConfig:
    """What every network records: the command and budget of each training run, and evaluation results."""

    training: list[dict[str, Any]] = field(default_factory=list)
    results: dict[str, Any] = field(default_factory=dict)


@dataclass
class PipelineConfig:
    """What a pipeline records beside its components' configs: evaluation results, by title."""

    results: dict[str, Any] = field(default_factory=dict)


class PretrainedModel(nn.Module):
    """A network that is constructed as `cls(config)` and can be saved, loaded and exported.

    Defining `model_type` registers a subclass. `input_names`, `dynamic_axes` and `make_example_inputs` describe
    `forward` to the backends and the exporter.
    """

    model_type: ClassVar[str]
    component_name: ClassVar[str]  # the pipeline attribute that holds such a network; by default `model_type`
    config_class: ClassVar[type[ModelConfig]] = ModelConfig
    input_names: tuple[str, ...] = ("image",)  # in the order of forward's parameters
    dynamic_axes: ClassVar[dict[str, tuple[int, ...]]] = {}  # by input name, besides the batch axis
    config: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "model_type" in vars(cls):
            MODEL_REGISTRY[cls.model_type] = cls
            cls.component_name = getattr(cls, "component_name", cls.model_type)

    def __init__(self, config: ModelConfig | None = None) -> None:
        super().__init__()
        self.config = config or self.config_class()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def make_example_inputs(self, batch_size: int) -> dict[str, Tensor]:
        """Returns valid random CPU inputs, in the order of `input_names`."""
        size = getattr(self.config, "image_size", 128)
        return {"image": torch.rand(batch_size, 3, size, size)}

    @classmethod
    def from_pretrained(
        cls, source: ModelSource | None = None, *, device: str | torch.device = "cpu", **hub_options: Any
    ) -> Self:
        """Loads a directory, a Hub id, or by default the bundled weights, in eval mode.

        From a pipeline it takes the component of this class. `hub_options` go to `hf_hub_download`.
        """
        source = BUNDLED_WEIGHTS_DIRECTORY if source is None else source
        _, components = load_components(source, hub_options, names=[cls.component_name])
        if not isinstance(model := components.get(cls.component_name), cls):
            raise FDNNError(f"{source} does not hold an fdnn {cls.model_type}. Pass one that fdnn saved.")
        return move_to_device(model, device)

    def save_pretrained(self, directory: str | os.PathLike[str]) -> None:
        """Writes the weights, and the config with their checksum.

        The weights are stored in float16 if that is lossless, as it is after `.half()` or `.half().float()`.
        """
        state = {key: value.clone(memory_format=torch.contiguous_format) for key, value in self.state_dict().items()}
        if all(
            torch.equal(value.half().to(value.dtype), value) for value in state.values() if value.is_floating_point()
        ):
            state = {key: value.half() if value.is_floating_point() else value for key, value in state.items()}
        content = save(state)
        fields = {CHECKSUM_KEY: hashlib.sha256(content).hexdigest(), **asdict(self.config)}
        # Both files are complete before either is renamed, so a failed write leaves the previous pair intact.
        with atomic_write(Path(directory) / WEIGHTS_NAME) as temporary_path:
            temporary_path.write_bytes(content)
            _write_config(Path(directory), self.model_type, fields)


def get_default_device() -> torch.device:
    """Returns CUDA or MPS if available, and otherwise the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def move_to_device[ModuleT: nn.Module](module: ModuleT, device: str | torch.device) -> ModuleT:
    try:
        return module.to(device)
    except (RuntimeError, AssertionError) as error:  # torch asserts if it was built without CUDA
        raise FDNNError(f"Cannot use the device {device!r}: {error}. Choose cpu, cuda or mps.") from error


def validate_image_size(image_size: int, multiple: int) -> None:
    if image_size <= 0 or image_size % multiple:
        raise FDNNError(f"This architecture needs an image size that is a multiple of {multiple}, not {image_size}.")


def build_model(stored_config: Mapping[str, Any], state: StateDict) -> PretrainedModel:
    """Constructs the registered class for `stored_config["model_type"]` with the given weights, in eval mode."""
    fields = dict(stored_config)
    if (model_type := fields.pop("model_type")) not in MODEL_REGISTRY:
        raise FDNNError(f"Unknown model_type {model_type!r}: expected {', '.join(MODEL_REGISTRY)}. Upgrade fdnn.")
    model_class = MODEL_REGISTRY[model_type]
    with torch.random.fork_rng([]):  # the initialization is discarded, so it must not advance the caller's RNG
        model = model_class(model_class.config_class(**fields))
    model.load_state_dict(state, strict=True)
    return model.eval()


def load_components(
    source: ModelSource,
    hub_options: Mapping[str, Any],
    names: Collection[str] | None = None,
    excluded_names: Collection[str] = (),
) -> tuple[PipelineConfig, dict[str, PretrainedModel]]:
    """Loads a pipeline, a single network or a version-1 model as components by name, on the CPU.

    A pipeline's component is not read if it is in `excluded_names`, or if `names` is given and lacks it.
    """
    if unknown := sorted(set(hub_options) - set(HUB_OPTION_NAMES)):
        raise FDNNError(f"Unknown option {unknown[0]!r}. The Hub options are {', '.join(HUB_OPTION_NAMES)}.")

    def read_config(prefix: str = "") -> dict[str, Any]:
        return _parse_config(source, _resolve_file(source, prefix + CONFIG_NAME, hub_options))

    def read_network(config: dict[str, Any], prefix: str = "") -> StoredNetwork:
        path = _resolve_file(source, prefix + WEIGHTS_NAME, hub_options)
        if (expected := config.pop(CHECKSUM_KEY, None)) is not None and (actual := compute_sha256(path)) != expected:
            raise FDNNError(
                f"{path} is corrupt: its SHA-256 checksum is {actual}, but {CHECKSUM_KEY} in its config is {expected}. "
                "Reinstall fdnn for bundled weights, pass force_download=True for a Hub model, or copy the file again."
            )
        return config, load_file(path)

    with _translate_load_errors(source):
        config = read_config()
        if "kind" in config:
            fields, networks = migrate_model(*read_network(config))
            return PipelineConfig(**fields), {name: build_model(*network) for name, network in networks.items()}
        if config["model_type"] != PIPELINE_TYPE:
            model = build_model(*read_network(config))
            return PipelineConfig(), {model.component_name: model}
        del config["model_type"]
        stored_names = config.pop("components")
        if not isinstance(stored_names, list) or not all(str(name).isidentifier() for name in stored_names):
            raise ValueError(f"components must be a list of identifiers, not {stored_names!r}")
        components = {
            name: build_model(*read_network(read_config(f"{name}/"), f"{name}/"))
            for name in stored_names
            if (names is None or name in names) and name not in excluded_names
        }
        for name, model in components.items():
            if model.component_name != name:
                raise ValueError(f"the component {name!r} has model_type {model.model_type!r}")
        return PipelineConfig(**config), components


def save_components(directory: Path, config: PipelineConfig, components: Mapping[str, PretrainedModel]) -> None:
    """Writes a pipeline. Its config comes last, so that it never lists a component that is missing."""
    for name, component in components.items():
        component.save_pretrained(directory / name)
    _write_config(directory, PIPELINE_TYPE, {"components": list(components), **asdict(config)})
    (directory / WEIGHTS_NAME).unlink(missing_ok=True)  # of a version-1 model that this one replaces


def _write_config(directory: Path, model_type: str, fields: dict[str, Any]) -> None:
    config = {"model_type": model_type, "format_version": FORMAT_VERSION, **fields}
    with atomic_write(directory / CONFIG_NAME) as temporary_path:
        temporary_path.write_text(json.dumps(config, indent=2) + "\n")


def _parse_config(source: ModelSource, path: Path) -> dict[str, Any]:
    """Returns the config without its format version. Version 1 has `kind` in place of `model_type`."""
    config = json.loads(path.read_bytes())
    is_fdnn_config = isinstance(config, dict) and "format_version" in config
    if not is_fdnn_config or not ("model_type" in config or config.get("kind") in ("destylizer", "finder")):
        raise FDNNError(f"{source} does not hold an fdnn model. Pass one that fdnn saved.")
    if (version := config.pop("format_version")) != (1 if "kind" in config else FORMAT_VERSION):
        raise FDNNError(f"{source} has format version {version}, which this release cannot read. Upgrade fdnn.")
    return config


@contextmanager
def _translate_load_errors(source: ModelSource) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, SafetensorError) as error:
        raise FDNNError(
            f"{source} is corrupt, or its weights do not match its config. Save or download it again.\n{error}"
        ) from error
    except OSError as error:
        raise FDNNError(f"Cannot read {source}: {error}. Check its permissions.") from error


def _resolve_file(source: ModelSource, filename: str, hub_options: Mapping[str, Any]) -> Path:
    directory = Path(source).expanduser()
    if (directory / filename).is_file():
        return directory / filename
    if directory.exists() or not isinstance(source, str) or source.startswith(("/", ".", "~")):
        raise FDNNError(f"There is no {filename} in {source}. Pass a directory that save_pretrained or training wrote.")
    from huggingface_hub import hf_hub_download  # slow to import, and not needed for a directory

    try:
        return Path(hf_hub_download(source, filename, **hub_options))
    except Exception as error:  # the client's errors have no common base class
        raise FDNNError(
            f"{source} is not a directory, and downloading its {filename} from the Hub failed ({type(error).__name__})."
            " Check the spelling and the connection; for a private model, run `hf auth login`."
        ) from error
