"""The pack format: a dataset in one safetensors file, for a training machine without a network or `datasets`.

The tensor `pictures` holds the concatenated image files. The tensor `rows` holds the splits as JSON, in which each
image is `{"span": [start, end]}`.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ..errors import FDNNError
from ..io.files import atomic_write

FORMAT_VERSION = "1"
type PackSplits = dict[str, list[dict[str, Any]]]


def write_pack(splits: PackSplits, path: Path) -> None:
    """Writes rows whose images are encoded `bytes` and whose other fields are JSON values."""
    image_data = bytearray()

    def append_image(encoded: bytes) -> dict[str, list[int]]:
        image_data.extend(encoded)
        return {"span": [len(image_data) - len(encoded), len(image_data)]}

    rows = json.dumps(splits, default=append_image, separators=(",", ":")).encode()
    tensors = {"rows": np.frombuffer(rows, np.uint8), "pictures": np.frombuffer(image_data, np.uint8)}
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, {"fdnn_pack": FORMAT_VERSION}))


def read_pack(path: Path) -> PackSplits:
    """Returns the splits, with each image as the `{"bytes", "path"}` field that `datasets` gives when not decoding."""
    try:
        with safe_open(path, "np") as file:
            if (file.metadata() or {}).get("fdnn_pack") != FORMAT_VERSION:
                raise FDNNError(f"{path} is not a pack of format version {FORMAT_VERSION}. Make one with `fdnn pack`.")
            rows, image_data = file.get_tensor("rows").tobytes(), file.get_tensor("pictures")
    except SafetensorError as error:
        raise FDNNError(f"{path} is not a dataset. Pass a Hub id, a directory, or a file from `fdnn pack`.") from error

    def resolve_span(field: dict[str, Any]) -> dict[str, Any]:
        if set(field) != {"span"}:
            return field
        return {"bytes": image_data[slice(*field["span"])].tobytes(), "path": None}

    return json.loads(rows, object_hook=resolve_span)
