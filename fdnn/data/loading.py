"""Rows from any source. Only this module uses the `datasets` library, and lazily, so that packs load without it."""

import copy
import hashlib
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import fsspec
from PIL import Image

from ..errors import FDNNError
from ..io.images import IMAGE_SUFFIXES, composite_on_white, load_image
from .packs import read_pack

type Row = dict[str, Any]

PHOTO_COLUMNS = ("photo", "image", "img")
STYLIZED_COLUMNS = ("stylized", "sketch")
MAX_VALIDATION_ROWS = 128
SPLIT_DIRECTORY_PATTERN = re.compile(r"(train|validation|valid|val|test)(?:_?(A|B))?")  # as in pix2pix's train_A
# A directory that has one of these is read by `datasets`.
TABLE_PATTERNS = ("*.parquet", "*.arrow", "metadata.jsonl", "metadata.csv")
# `datasets` fails to infer labels inside a zip archive, and its threads decode a remote stream despite `decode=False`.
BUILDER_OPTIONS = {"drop_labels": True, "decode_num_threads": 0}


def load_splits(source: str | Path, streaming: bool = False) -> dict[str, Any]:
    """Loads a Hub id, a `datasets` directory, a directory of images or a pack. Images stay encoded.

    `SOURCE:CONFIG` selects one of a dataset's configs.
    """
    config_name = None
    if not Path(source).exists() and (match := re.fullmatch(r"(.{2,}):([\w.-]+)", str(source))):
        source, config_name = match.groups()
    path = Path(source)
    if path.is_file():
        return read_pack(path)
    if path.is_dir() and not any(any(path.rglob(pattern)) for pattern in TABLE_PATTERNS):
        if splits := _list_image_files(path):
            return splits
        if not any(path.rglob("*.zip")):
            raise FDNNError(f"{source} has no images and no Parquet files. Pass a directory that does, or a Hub id.")
    import datasets

    try:
        if (path / "dataset_dict.json").exists():
            splits = datasets.load_from_disk(str(source))
        elif (path / "state.json").exists():
            splits = {"train": datasets.load_from_disk(str(source))}
        else:
            cache_root = Path(datasets.config.HF_DATASETS_CACHE, "fdnn")
            cache_directory = str(cache_root / _compute_cache_key(path)) if path.is_dir() else None
            options: dict[str, Any] = {"path": str(source), "name": config_name, "cache_dir": cache_directory}
            builder_config = datasets.load_dataset_builder(**options).config
            options |= {key: value for key, value in BUILDER_OPTIONS.items() if hasattr(builder_config, key)}
            splits = datasets.load_dataset(**options, streaming=streaming)
    except Exception as error:  # the library's exceptions have no common base class
        raise FDNNError(
            f"Cannot load the dataset {source}: {error}\nPass a directory, a Hub id or ID:CONFIG."
        ) from error
    for name, rows in splits.items():
        for column, feature in (rows.features or {}).items():
            if isinstance(feature, datasets.Image):
                splits[name] = splits[name].cast_column(column, datasets.Image(decode=False))
    return dict(splits)


def _list_image_files(directory: Path) -> dict[str, Any]:
    """The rows of each split. An image is in the train split unless a directory above it names another."""
    splits: dict[str, list[Row]] = {}
    for file in sorted(directory.rglob("[!.]*")):
        parents = file.relative_to(directory).parent.parts
        if file.suffix.lower() in IMAGE_SUFFIXES and not any(name.startswith(".") for name in parents):
            split = next((match[1] for name in parents if (match := SPLIT_DIRECTORY_PATTERN.fullmatch(name))), "train")
            row = {"image": {"bytes": None, "path": str(file)}}
            splits.setdefault("validation" if split.startswith("val") else split, []).append(row)
    return splits


def _compute_cache_key(directory: Path) -> str:
    """`datasets` caches a directory that has a card by its name alone, and would return stale or unrelated rows."""
    stats = [(file, file.stat()) for file in sorted(directory.resolve().rglob("[!.]*")) if file.is_file()]
    listing = [(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats]
    return hashlib.sha256(repr(listing).encode()).hexdigest()[:16]


def get_split(splits: Mapping[str, Any], name: str, source: str | Path) -> Any:
    if name not in splits:
        raise FDNNError(f"{source} has no {name} split, only {', '.join(splits)}. Add one or pass another dataset.")
    return splits[name]


def split_train_validation(row_count: int) -> tuple[list[int], list[int]]:
    """Returns train and validation indices. Validation gets at most a tenth, at most 128, and none of under 10 rows."""
    stride = max(10, -(-row_count // MAX_VALIDATION_ROWS))
    return [index for index in range(row_count) if index % stride != 9], list(range(9, row_count, stride))


def shuffle_and_shard(rows: Any, seed: int, rank: int, world_size: int) -> Any:
    """Returns one process's shard of a streamed split."""
    from datasets.distributed import split_dataset_by_node

    # With several input shards, `datasets` reads in threads and sleeps for seconds at the end of each epoch.
    return split_dataset_by_node(rows.shuffle(seed=seed, max_buffer_input_shards=1), rank, world_size)


def iterate_epoch(rows: Any, epoch: int) -> Iterator[Row]:
    """Yields one epoch of a streamed split, with the same rows in every DataLoader worker as in the main process."""
    rows = copy.deepcopy(rows)  # `set_epoch` writes to memory that forked workers share
    rows.set_epoch(epoch)
    for batch in rows.iter(batch_size=64):  # `iter(rows)` would yield only the current worker's files
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


def find_column(row: Mapping[str, Any], names: Sequence[str]) -> str | None:
    """Returns the first of `names` that `row` has."""
    return next((name for name in names if name in row), None)


def is_art_row(row: Row) -> bool:
    """Whether `row` has the real-art layout, with a list of faces per image."""
    return "boxes" in row


def decode_image(row: Row, column: str | None, row_label: str) -> Image.Image:
    """Decodes `row[column]` to RGB. `row_label` identifies the row in error messages."""
    if column is None:
        raise FDNNError(f"{row_label} has only the columns {', '.join(row)}. Put images in `image` or `photo`.")
    field = row[column] or {"bytes": None, "path": None}
    if not isinstance(field, dict):
        raise FDNNError(f"{row_label}, column {column}: expected a `datasets.Image`, not {type(field).__name__}.")
    try:
        image = composite_on_white(load_image(open_image_field(field)))
    except FDNNError as error:
        raise FDNNError(f"{row_label}, column {column} ({field['path'] or 'embedded'}): {error}") from error
    if "half" not in field:
        return image
    left = field["half"] * (image.width - image.width // 2)  # of a side-by-side pair
    return image.crop((left, 0, left + image.width // 2, image.height))


def is_image_field(field: Any) -> bool:
    return isinstance(field, dict) and {"bytes", "path"} <= field.keys()


def open_image_field(field: dict[str, Any]) -> Any:
    """A local path or an open file for Pillow. `datasets` gives a URL for a file on the Hub or in a zip archive."""
    if field["bytes"] is not None:
        return io.BytesIO(field["bytes"])
    if not (field["path"] or "").startswith(("hf://", "zip://")):
        return field["path"]
    try:
        with fsspec.open(field["path"]) as file:
            return io.BytesIO(file.read())
    except Exception as error:  # the file systems' errors have no common base class
        raise FDNNError(f"Cannot read {field['path']} ({type(error).__name__}). Check the connection.") from error


def write_parquet(rows: list[Row], path: Path, metadata: dict[str, str]) -> None:
    """Writes rows whose images are `{"bytes", "path"}` fields, with the features that the Hub's viewer needs."""
    import datasets
    import pyarrow.parquet

    features = datasets.Features.from_arrow_schema(pyarrow.Table.from_pylist(rows).schema)
    features.update({name: datasets.Image() for name in PHOTO_COLUMNS + STYLIZED_COLUMNS if name in features})
    schema = features.arrow_schema
    schema = schema.with_metadata(schema.metadata | metadata)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, schema), path, row_group_size=100)


def count_parquet_rows(files: Iterable[Path]) -> int:
    import pyarrow.parquet

    return sum(pyarrow.parquet.read_metadata(file).num_rows for file in files)
