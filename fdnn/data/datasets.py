"""PyTorch datasets of aligned faces. An item is a uint8 `FaceBatch` of one face.

train, validation = load_training_faces(source, image_size=128)
loader = DataLoader(train, batch_size=32, shuffle=True, num_workers=4, collate_fn=collate_faces)
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from ..errors import FDNNError, NoFaceError
from ..io.files import redact_local_path
from ..parallel import map_in_threads
from .art import Artwork, load_training_artworks
from .face_cache import FaceCache
from .faces import FaceBatch, align_row, collate_faces
from .holdout import compute_photo_key, list_styles, split_pairs
from .layouts import PairColumns, load_face_splits
from .loading import (
    STYLIZED_COLUMNS,
    Row,
    find_column,
    get_split,
    iterate_epoch,
    shuffle_and_shard,
    split_train_validation,
)

__all__ = [
    "Artwork",
    "FaceBatch",
    "FaceDataset",
    "StreamingFaceDataset",
    "collate_faces",
    "load_training_artworks",
    "load_training_faces",
]

CACHE_BYTES = 3_500_000_000  # enough for the paper's 30,000 pairs at 128 pixels
STREAM_HEAD_ROWS = 320  # a stream without a validation split gives up a tenth of this many rows
STREAM_VALIDATION_ROWS = 48


class FaceDataset(Dataset[FaceBatch]):
    """Faces or pairs with random access, aligned on first use and then cached.

    `indices` selects a subset of `rows`. `name` and `row_offset` identify a row in error messages. Only the first
    rows that fit in `cache_bytes` are cached: under uniform sampling, eviction would not raise the hit rate.
    """

    def __init__(
        self,
        rows: Any,
        image_size: int,
        name: str,
        indices: Sequence[int] | None = None,
        *,
        row_offset: int = 0,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        self.rows, self.image_size, self.name, self.row_offset = rows, image_size, name, row_offset
        self.indices = range(len(rows)) if indices is None else indices
        if not len(self.indices):
            raise FDNNError(f"{name} has no rows. Pass a dataset that contains faces.")
        self.row_count = self.sampling_weight = len(self.indices)
        self.paired = find_column(rows[0], STYLIZED_COLUMNS) is not None
        self.cache_bytes = cache_bytes
        self._is_checked, self._is_dropped = np.zeros((2, len(self.indices)), bool)  # a dropped row has no face

    @cached_property
    def _cache(self) -> FaceCache:
        worker = get_worker_info()  # each DataLoader worker creates its own cache, unless it inherits one
        max_bytes = self.cache_bytes // (worker.num_workers if worker else 1)
        return FaceCache(max_bytes, len(self), self.image_size, self.paired)

    @cached_property
    def style_names(self) -> list[str]:
        """The distinct values of the `style` column."""
        return list_styles(self.rows[index] for index in self.indices) if "style" in self.rows[0] else []

    def count_dropped_rows(self) -> tuple[int, int]:
        """The number of rows that had no face, and the number of rows that were checked."""
        return int(self._is_dropped.sum()), int(self._is_checked.sum())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cache"}

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> FaceBatch:
        """Returns the face at `index`, or the next one if that row has none. It may be cached: do not modify it."""
        if not -len(self) <= index < len(self):
            raise IndexError(f"Index {index} is out of range for {self.name}, which has {len(self)} rows.")
        for offset in range(len(self)):
            if (face := self._load_face((int(index) + offset) % len(self))) is not None:
                return face
        raise FDNNError(f"No face was detected in {self.name}. Add a `landmarks` column, or use other images.")

    def _load_face(self, index: int) -> FaceBatch | None:
        if index in self._cache:
            return self._cache[index]
        if self._is_dropped[index]:
            return None
        row_index = int(self.indices[index])
        try:
            face = align_row(self.rows[row_index], self.image_size, f"{self.name}, row {self.row_offset + row_index}")
        except NoFaceError:
            face = None
        self._is_checked[index], self._is_dropped[index] = True, face is None
        if face is not None and index < self._cache.capacity:
            self._cache[index] = face
        return face

    def preload(self, row_limit: int | None = None) -> None:
        """Fills the cache in a thread pool. DataLoader workers that fork afterward share it."""
        for _ in map_in_threads(self._load_face, range(min(row_limit or len(self), self._cache.capacity))):
            pass

    def take(self, indices: Iterable[int], device: torch.device | str = "cpu") -> FaceBatch:
        """Returns the faces at `indices` as one float batch on `device`."""
        return collate_faces((self[index] for index in indices), device)


class StreamingFaceDataset(IterableDataset[FaceBatch]):
    """One rank's shard of a dataset that is too large for the disk.

    Iteration yields one epoch, divided among DataLoader workers. Training uses `get_block` instead: each range of
    `BLOCK_STEPS` steps samples from its own block of the stream, so a resumed run sees the same rows.
    """

    BLOCK_STEPS = 64
    CACHED_BLOCK_COUNT = 12  # they span more steps than a stylized crop is reused for

    def __init__(
        self,
        rows: Any,
        image_size: int,
        name: str,
        batch_size: int,
        seed: int,
        rank: int = 0,
        world_size: int = 1,
        *,
        row_count: int | None = None,
        style_names: Sequence[str] = (),
    ) -> None:
        self.image_size, self.name = image_size, name
        self.block_size, self.cache_bytes = self.BLOCK_STEPS * batch_size, CACHE_BYTES
        self.row_count, self.style_names = row_count, list(style_names)  # as far as they are known
        self.sampling_weight = row_count or self.block_size
        if (first_row := next(iter(rows), None)) is None:
            raise FDNNError(f"{name} has no rows. Pass a dataset that contains faces.")
        self.paired = find_column(first_row, STYLIZED_COLUMNS) is not None
        self.rows = shuffle_and_shard(rows, seed, rank, world_size)
        self._blocks: dict[int, FaceDataset] = {}
        # By process id: a forked worker must neither read from nor finalize its parent's open files.
        self._row_iterators: dict[int, Iterator[Row]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_blocks": {}, "_row_iterators": {}}

    def __iter__(self) -> Iterator[FaceBatch]:
        worker = get_worker_info()
        start, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        for index, row in islice(enumerate(iterate_epoch(self.rows, 0)), start, None, stride):
            try:
                yield align_row(row, self.image_size, f"{self.name} as streamed, row {index}")
            except NoFaceError:
                continue

    def _cycle_rows(self) -> Iterator[Row]:
        for epoch in count():
            rows = iterate_epoch(self.rows, epoch)
            if (first_row := next(rows, None)) is None:
                raise FDNNError(f"{self.name} has too few rows to stream. Omit --streaming.")
            yield first_row
            yield from rows

    def get_block(self, step: int) -> FaceDataset:
        """Returns the rows that `step` samples from, or the oldest cached block if those have been evicted."""
        target_index = max(step, 0) // self.BLOCK_STEPS
        for index in range(max(self._blocks, default=-1) + 1, target_index + 1):
            row_offset = index * self.block_size
            if os.getpid() not in self._row_iterators:
                self._row_iterators[os.getpid()] = islice(self._cycle_rows(), row_offset, None)
            rows = list(islice(self._row_iterators[os.getpid()], self.block_size))
            self._blocks[index] = FaceDataset(
                rows,
                self.image_size,
                f"{self.name} as streamed",
                row_offset=row_offset,
                cache_bytes=self.cache_bytes // self.CACHED_BLOCK_COUNT,
            )
            self._blocks.pop(index - self.CACHED_BLOCK_COUNT, None)
        return self._blocks[max(target_index, min(self._blocks))]


def load_training_faces(
    source: str | Path,
    image_size: int,
    stream_options: Mapping[str, int] | None = None,
    columns: PairColumns | None = None,
) -> tuple[FaceDataset | StreamingFaceDataset, FaceDataset]:
    """Returns the train and validation datasets, and never reads the test split.

    `stream_options` are the `batch_size`, `seed`, `rank` and `world_size` of a `StreamingFaceDataset`. They are ignored
    for a source that cannot be streamed, such as a pack.
    """
    splits, name = load_face_splits(source, stream_options is not None, columns), redact_local_path(source)
    rows = get_split(splits, "train", source)
    if stream_options is not None and not hasattr(rows, "__len__"):
        return _load_stream(splits, image_size, name, stream_options)
    if "validation" in splits:
        return FaceDataset(rows, image_size, name), FaceDataset(splits["validation"], image_size, f"{name} validation")
    train_indices, validation_indices = _split_rows(rows)
    return (
        FaceDataset(rows, image_size, name, train_indices),
        FaceDataset(rows, image_size, name, validation_indices or train_indices),
    )


def _split_rows(rows: Any) -> tuple[list[int], list[int]]:
    is_paired = len(rows) and find_column(rows[0], STYLIZED_COLUMNS)
    return split_pairs(rows) if is_paired else split_train_validation(len(rows))


def _has_other_photo(excluded_keys: set[bytes], row: Row) -> bool:
    return compute_photo_key(row) not in excluded_keys


def _load_stream(
    splits: Mapping[str, Any], image_size: int, name: str, stream_options: Mapping[str, int]
) -> tuple[StreamingFaceDataset, FaceDataset]:
    rows = splits["train"]
    head, split_info = list(rows.take(STREAM_HEAD_ROWS)), (rows.info.splits or {}).get("train")
    row_count = len(head) if len(head) < STREAM_HEAD_ROWS else split_info and split_info.num_examples
    if "validation" in splits:
        validation_rows = list(splits["validation"].take(STREAM_VALIDATION_ROWS))
    else:
        validation_rows = [head[index] for index in _split_rows(head)[1]]
        # By content, since a photo can recur anywhere in another style, and `skip` is divided among the ranks.
        rows = rows.filter(partial(_has_other_photo, set(map(compute_photo_key, validation_rows))))
    train = StreamingFaceDataset(
        rows, image_size, name, **stream_options, row_count=row_count or None, style_names=list_styles(head)
    )
    return train, FaceDataset(validation_rows or head, image_size, name)


def describe_splits(train: FaceDataset | StreamingFaceDataset, validation: FaceDataset) -> str:
    """One line about the result of `load_training_faces`."""
    kind = "pairs" if train.paired else "photos"
    parts = [f"{train.row_count:,} {kind}" if train.row_count else f"a stream of {kind}"]
    if train.style_names:
        parts[0] += f" in {len(train.style_names)} styles ({', '.join(train.style_names[:10])})"
    if isinstance(train, FaceDataset) and validation.indices is train.indices:
        parts.append("too few to hold out, so validation uses the same rows")
    else:
        parts.append(f"{len(validation):,} for validation")
    if isinstance(train, FaceDataset):
        parts.append("{:,} of {:,} checked rows dropped for having no face".format(*train.count_dropped_rows()))
    return f"{train.name}: {'; '.join(parts)}."
