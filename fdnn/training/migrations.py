"""Conversion of version-1 checkpoints (release 0.1.0). Both functions return newer checkpoints' values unchanged."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ..models.migrations import migrate_state_dict, split_destylizer_state
from ..models.pretrained import PretrainedModel
from .config import RunConfig

_PART_NAMES = {"averaged": "ema", "redraw": "generator", "gate": "photo_classifier", "finder": "detector"}
_MUON_KEYS = {"velocity": "momentum_buffer", "decay": "weight_decay"}


def migrate_config(checkpoint: Mapping[str, Any], config: RunConfig) -> dict[str, Any]:
    """The checkpoint's settings under the field names of `config`."""
    if checkpoint["format_version"] != 1:
        return checkpoint["config"]
    settings = dict(checkpoint["settings"])
    settings["art"] = (settings["art"],) if settings["art"] else ()
    # Version 1 named a directory of state dicts, which is now one file with another path.
    if settings["microast"] and (microast := getattr(config, "microast", None)):
        settings["microast"] = microast
    # Version 1 named each setting after its flag. Settings that the preset did not use have no field.
    setting_names = {name: config.get_flag(name).removeprefix("--").replace("-", "_") for name in config.get_options()}
    values = {name: settings[setting_name] for name, setting_name in setting_names.items() if setting_name in settings}
    return {"preset": settings["preset"], "world_size": settings["processes"]} | values


def migrate_state(checkpoint: Mapping[str, Any], parts: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint's state dicts under the names and keys of `parts`, the objects that will load them."""
    if checkpoint["format_version"] != 1:
        return checkpoint["parts"]
    states = {}
    for stored_name, state in checkpoint["parts"].items():
        network_name, separator, optimizer_name = stored_name.partition("/")
        name = _PART_NAMES.get(network_name, network_name) + separator + optimizer_name
        part = parts.get(name)
        if isinstance(part, Optimizer):
            state = _migrate_optimizer_state(state)
        elif isinstance(part, PretrainedModel):
            state = migrate_state_dict(part.model_type, state)
        elif isinstance(part, nn.ModuleDict):  # the EMA of a pipeline's components
            components = split_destylizer_state(state, checkpoint["settings"]["preset"])
            state = {f"{prefix}.{key}": value for prefix in components for key, value in components[prefix].items()}
        states[name] = state
    return states


def _migrate_optimizer_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Renames Muon's keys. Parameter indices are the same in both versions."""

    def rename_keys(values: Mapping[str, Any]) -> dict[str, Any]:
        return {_MUON_KEYS.get(key, key): value for key, value in values.items()}

    return {
        "state": {index: rename_keys(values) for index, values in state["state"].items()},
        "param_groups": [rename_keys(group) for group in state["param_groups"]],
    }
