"""Conversion of format version 1 (release 0.1.0) to the current configs and state-dict keys.

Parameters are registered in the same order in both versions, so optimizer state needs no conversion.
"""

import json
import re
from typing import Any

from torch import Tensor

from ..errors import FDNNError

StateDict = dict[str, Tensor]
StoredNetwork = tuple[dict[str, Any], StateDict]  # the config with its model_type, and the weights

V1_STYLIZER_NAME = "stylizer.safetensors"
_GENERATOR_TYPES = {"default": "generator", "paper": "paper_generator", "pix2pix": "pix2pix_generator"}
# For each model_type, the regular expressions that match version-1 keys, and their replacements.
KEY_PATTERNS: dict[str, dict[str, str]] = {
    "generator": {
        r"^place$": "position_embedding",
        r"^strength\.": "strength_embedding.",
        r"^middle\.": "bottleneck.",
        r"^nearby\.": "bottleneck_conv.",
        r"^tint\.": "color_head.",
        r"\.positions\.": ".token_mlp.",
        r"\.channels\.": ".channel_mlp.",
        r"\.narrow\.": ".projection.",
        r"\.gate\.": ".global_gate.",
        r"\.local\.": ".spatial_gate.",
    },
    "paper_generator": {r"^middle\.": "bottleneck."},
    "detector": {r"^backbone\.": "backbone.stages."},
    "stylizer": {r"^codes$": "style_embeddings"},
}


def migrate_key(model_type: str, key: str) -> str:
    """Returns the current name of a version-1 key of one network, with or without its `net.` prefix."""
    key = key.removeprefix("net.")
    for pattern, replacement in KEY_PATTERNS.get(model_type, {}).items():
        key = re.sub(pattern, replacement, key)
    return key


def migrate_state_dict(model_type: str, state: StateDict) -> StateDict:
    return {migrate_key(model_type, key): value for key, value in state.items()}


def split_destylizer_state(state: StateDict, architecture: str = "default") -> dict[str, StateDict]:
    """Converts the state dict of a version-1 `FDNN` to one state dict for each component name."""
    if architecture != "default":
        return {"generator": migrate_state_dict(_GENERATOR_TYPES[architecture], state)}
    components: dict[str, StateDict] = {"generator": {}, "photo_classifier": {}}
    for key, value in state.items():
        name, prefix = (
            ("photo_classifier", "net.gate.") if key.startswith("net.gate.") else ("generator", "net.redraw.")
        )
        components[name][migrate_key(name, key.removeprefix(prefix))] = value
    return components


def migrate_training_record(record: dict[str, Any]) -> dict[str, Any]:
    return {"image_count" if key == "pictures" else key: value for key, value in record.items()}


def migrate_model(config: dict[str, Any], state: StateDict) -> tuple[dict[str, Any], dict[str, StoredNetwork]]:
    """Converts a version-1 destylizer or finder to the pipeline's config fields and its components."""
    fields = {key: value for key, value in config.items() if key not in ("kind", "format_version")}
    records = [migrate_training_record(record) for record in fields.pop("training", [])]
    if config["kind"] == "finder":
        detector_config = {**fields, "model_type": "detector", "training": records}
        return {}, {"detector": (detector_config, migrate_state_dict("detector", state))}

    architecture = fields.pop("architecture", "default")
    if architecture not in _GENERATOR_TYPES:
        raise FDNNError(f"Unknown architecture {architecture!r}. Version 1 has {', '.join(_GENERATOR_TYPES)}.")
    results, strength, layers = fields.pop("results", {}), fields.pop("strength", 0.5), dict(fields.pop("layers", {}))
    fields |= {"model_type": _GENERATOR_TYPES[architecture], "image_size": fields.pop("size", 128), "training": records}
    fields |= {"channels" if key == "widths" else key: value for key, value in layers.items()}
    states = split_destylizer_state(state, architecture)
    if architecture != "default":
        return {"results": results}, {"generator": (fields, states["generator"])}
    return {"results": results}, {
        "generator": (fields | {"default_strength": strength}, states["generator"]),
        # The same runs trained both networks.
        "photo_classifier": ({"model_type": "photo_classifier", "training": list(records)}, states["photo_classifier"]),
    }


def migrate_stylizer(metadata: dict[str, str], state: StateDict) -> StoredNetwork:
    """Converts a version-1 stylizer file, or a bare Johnson network, which has the same keys and no metadata."""
    records = [migrate_training_record(json.loads(metadata["training"]))] if "training" in metadata else []
    state = migrate_state_dict("stylizer", state)
    style_count = len(state["style_embeddings"]) if "style_embeddings" in state else 1
    return {"model_type": "stylizer", "style_count": style_count, "training": records}, state
