"""The complete state of a run, in one file that is replaced atomically."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import FDNNError
from ..io.files import atomic_write
from .config import RunConfig
from .migrations import migrate_config

FORMAT_VERSION = 2
CHECKPOINT_NAME = "checkpoint.pt"


def _get_run_identity(config: RunConfig, world_size: int) -> dict[str, Any]:
    """The values that must not change when a run resumes."""
    options = config.get_options()
    values = {name: value for name, value in config.get_values().items() if not options[name].resume_mutable}
    return {"preset": config.preset, "world_size": world_size} | values


def save_checkpoint(config: RunConfig, world_size: int, step: int, seconds: float, states: dict[str, Any]) -> None:
    """`states` holds the state dict of each network and optimizer, and of the EMA."""
    checkpoint = {
        "format_version": FORMAT_VERSION,
        "config": _get_run_identity(config, world_size),
        "step": step,
        "seconds": seconds,
        "parts": states,
    }
    with atomic_write(Path(config.output_directory) / CHECKPOINT_NAME) as path, path.open("wb") as file:
        torch.save(checkpoint, file)


def _read_checkpoint(directory: Path) -> dict[str, Any]:
    path = directory / CHECKPOINT_NAME
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        raise FDNNError(
            f"{path} is corrupt. Remove it, and continue in a new --output-dir with --init-from {directory}."
        ) from error
    version = checkpoint.get("format_version") if isinstance(checkpoint, dict) else None
    if version not in (1, FORMAT_VERSION):
        raise FDNNError(f"{path} has format version {version}, not {FORMAT_VERSION}. Upgrade fdnn.")
    return checkpoint


def load_checkpoint(config: RunConfig, world_size: int) -> dict[str, Any] | None:
    """The checkpoint of this same run, or None if the output directory holds no run."""
    directory = Path(config.output_directory)
    if not (directory / CHECKPOINT_NAME).exists():
        if (directory / "config.json").exists() or any(directory.glob("*.safetensors")):
            raise FDNNError(f"{directory} holds a model that training would overwrite. Choose another --output-dir.")
        return None
    checkpoint = _read_checkpoint(directory)
    if differences := _list_differences(migrate_config(checkpoint, config), config, world_size):
        raise FDNNError(
            f"{directory} holds a run with other settings ({'; '.join(differences)}). "
            f"Restore them, or choose another --output-dir and add --init-from {directory}."
        )
    return checkpoint


def _list_differences(stored: dict[str, Any], config: RunConfig, world_size: int) -> list[str]:
    if stored["preset"] != config.preset:
        return [f"--preset was {stored['preset']!r}"]
    stored = config.get_defaults() | stored  # a field that was added after the checkpoint had its default
    return [
        f"{'the number of processes' if name == 'world_size' else config.get_flag(name)} was {stored[name]!r}"
        for name, value in _get_run_identity(config, world_size).items()
        if stored[name] != value
    ]


def load_initial_state(init_from: str | None, network_name: str) -> dict[str, Tensor] | None:
    """The weights of a discriminator or other auxiliary network, if `init_from` is a run that trained one."""
    if init_from is None or not (Path(init_from) / CHECKPOINT_NAME).exists():
        return None
    return _read_checkpoint(Path(init_from))["parts"].get(network_name)
