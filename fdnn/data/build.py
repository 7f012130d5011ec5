"""`fdnn make-dataset` and `fdnn pack`: writing a face dataset as stylized pairs, or as one file."""

import hashlib
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from ..errors import FDNNError, NoFaceError
from ..hub.cards import make_dataset_card
from ..io.files import atomic_write, lock_directory, redact_local_path
from ..io.images import IMAGE_SUFFIXES, to_pil_images
from ..models.pretrained import get_default_device
from ..parallel import map_in_threads
from ..styles.ops import Style
from ..styles.registry import load_styles
from ..styles.rng import Rng
from . import loading
from .faces import FaceBatch, align_row
from .layouts import PairColumns, load_face_splits
from .loading import Row
from .packs import write_pack

FORMAT_VERSION = 1
STATE_FILE_NAME = ".make-dataset.json"
SHARD_FACE_COUNT = 250  # the most work that an interruption loses
MAX_WEBP_SIZE = 16383


class _SplitPlan(NamedTuple):
    rows: Iterable[Row]
    styles: dict[str, Style]
    row_limit: int | None


def make_dataset(
    source: str | Path,
    output_directory: Path,
    styles: Sequence[str],
    test_styles: Sequence[str] = (),
    train_rows: int | None = None,
    test_rows: int | None = None,
    size: int = 128,
    columns: PairColumns | None = None,
) -> None:
    """Writes each face in each of `styles`, and in the test split also in `test_styles`. The same call resumes."""
    device = get_default_device()
    train_styles, all_styles = load_styles(styles, device), load_styles([*styles, *test_styles], device)
    splits = load_face_splits(source, streaming=True, columns=columns)
    train = loading.get_split(splits, "train", source)
    plans = {"train": _SplitPlan(train, train_styles, train_rows)}
    if "validation" in splits:
        plans["validation"] = _SplitPlan(splits["validation"], train_styles, test_rows)
    if "test" in splits:
        plans["test"] = _SplitPlan(splits["test"], all_styles, test_rows)
    elif test_styles or test_rows:  # every tenth row moves to the test split
        plans["train"] = plans["train"]._replace(rows=(row for index, row in enumerate(train) if index % 10 != 9))
        plans["test"] = _SplitPlan(islice(train, 9, None, 10), all_styles, test_rows)
    settings = {
        "format_version": FORMAT_VERSION,
        "source": redact_local_path(source),
        "size": size,
        "styles": list(train_styles),
        "test_styles": list(all_styles),
        "splits": list(plans),
    }
    with lock_directory(output_directory):
        fingerprint = _compute_fingerprint(source, [*styles, *test_styles])
        _check_or_write_state(output_directory, settings | {"source or stylizer files": fingerprint})
        for split, plan in plans.items():
            _write_split(output_directory, split, plan, set(train_styles), size, device)
        row_counts = {
            split: row_count
            for split in plans
            if (row_count := loading.count_parquet_rows(_list_shards(output_directory, split)))
        }
        if "train" not in row_counts:
            raise FDNNError(f"No face was detected in {source}. Add a `landmarks` column, or use other images.")
        with atomic_write(output_directory / "README.md") as temporary_path:
            temporary_path.write_text(make_dataset_card(settings, row_counts), "utf-8")
    print(f"{output_directory}: " + ", ".join(f"{count} {split} pairs" for split, count in row_counts.items()))


def _compute_fingerprint(source: str | Path, styles: Sequence[str]) -> str:
    """Hashes the names and sizes of a local source's files, and the stylizers' weights. The value is stored."""
    path, digest = Path(source), hashlib.sha256()
    for file in sorted(path.rglob("[!.]*")) if path.is_dir() else []:
        if file.suffix.lower() in IMAGE_SUFFIXES | {".parquet", ".arrow"}:
            digest.update(repr((str(file.relative_to(path)), file.stat().st_size)).encode())
    for style in map(Path, styles):
        for file in filter(Path.is_file, [style, *style.glob("*.safetensors")]):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def _check_or_write_state(output_directory: Path, state: dict[str, Any]) -> None:
    """Records `state` in an empty directory, or checks that it matches that of the run being resumed."""
    state_path = output_directory / STATE_FILE_NAME
    if state_path.exists():
        stored_state = json.loads(state_path.read_text())
        if changed := [key for key in state if stored_state.get(key) != state[key]]:
            raise FDNNError(
                f"{output_directory} was made with different {', '.join(changed)}. "
                "Restore them, or choose another directory."
            )
        print(f"Resuming {output_directory}.")
    elif any(output_directory.glob("[!.]*")):
        raise FDNNError(f"{output_directory} is not empty. Choose a new directory.")
    else:
        with atomic_write(state_path) as temporary_path:
            temporary_path.write_text(json.dumps(state))


def _list_shards(output_directory: Path, split: str) -> list[Path]:
    return list(output_directory.glob(f"data/{split}-*.parquet"))


def _write_split(
    output_directory: Path, split: str, plan: _SplitPlan, seen_styles: set[str], size: int, device: torch.device
) -> None:
    # A shard's name ends with the index of the source row after its last, which is where a resumed run starts.
    start = max((int(shard.stem.split("-")[-1]) for shard in _list_shards(output_directory, split)), default=0)
    if plan.row_limit is not None and start > plan.row_limit:
        raise FDNNError(
            f"{output_directory} already has {start} {split} faces, more than the {plan.row_limit} requested. "
            "Request at least that many, or choose another directory."
        )
    indexed_rows = islice(enumerate(plan.rows), start, plan.row_limit)
    with tqdm(desc=split, total=plan.row_limit, initial=start, unit="face") as progress:
        for shard in batched(indexed_rows, SHARD_FACE_COUNT):
            pairs = []
            for index, row in shard:
                if (face := _align_or_skip(row, size, f"{split} row {index}")) is not None:
                    # Keyed by the row, so that a resumed run samples the same style parameters.
                    pairs += _make_pairs(row, face, plan.styles, seen_styles, Rng(split, index, device=device))
                progress.update()
            if pairs:
                shard_path = output_directory / "data" / f"{split}-{shard[-1][0] + 1:09}.parquet"
                with atomic_write(shard_path) as temporary_path:
                    loading.write_parquet(pairs, temporary_path, {"fdnn_format_version": str(FORMAT_VERSION)})


def _align_or_skip(row: Row, size: int, row_label: str) -> FaceBatch | None:
    try:
        return align_row(row, size, row_label)
    except NoFaceError as error:
        tqdm.write(f"Skipped {error}")
        return None


def encode_to_bytes(image: Image.Image, image_format: str, **options: int) -> bytes:
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def _make_png_field(images: Tensor) -> dict[str, Any]:
    return {"bytes": encode_to_bytes(to_pil_images(images)[0], "PNG", compress_level=2), "path": None}


@torch.inference_mode()
def _make_pairs(row: Row, face: FaceBatch, styles: dict[str, Style], seen_styles: set[str], rng: Rng) -> list[Row]:
    photo = face.photo.to(rng.device) / 255
    shared_fields = {"photo": _make_png_field(photo)} | ({"group": str(row["group"])} if "group" in row else {})
    return [
        {"stylized": _make_png_field(style(photo, rng)), **shared_fields, "style": name, "seen": name in seen_styles}
        for name, style in styles.items()
    ]


def pack_dataset(
    source: str | Path,
    output_path: Path,
    row_count: int | None = None,
    size: int = 128,
    quality: int = 85,
    columns: PairColumns | None = None,
) -> None:
    """Packs up to `row_count` rows each of the train and validation splits, as WebP of `quality`.

    Faces and pairs are stored as aligned crops of `size` pixels. Real art with `boxes` is stored uncropped.
    """
    if not 1 <= size <= MAX_WEBP_SIZE:
        raise FDNNError(f"size must be from 1 to {MAX_WEBP_SIZE} pixels, not {size}.")
    if not 0 <= quality <= 100:
        raise FDNNError(f"quality must be from 0 to 100, not {quality}.")
    if output_path.exists():
        raise FDNNError(f"{output_path} already exists. Choose another path.")
    splits = load_face_splits(source, streaming=True, columns=columns)
    loading.get_split(splits, "train", source)
    packed_splits = {
        split: list(_pack_split(islice(rows, row_count), split, size, quality))
        for split, rows in splits.items()
        if split in ("train", "validation")
    }
    if not packed_splits["train"]:
        raise FDNNError(f"No face was detected in {source}. Add a `landmarks` column, or use other images.")
    write_pack(packed_splits, output_path)
    print(f"{output_path}: {output_path.stat().st_size / 2**20:.1f} MiB")


def _pack_split(rows: Iterable[Row], split: str, size: int, quality: int) -> Iterator[Row]:
    packed_rows = map_in_threads(
        lambda item: _pack_row(item[1], f"{split} row {item[0]}", size, quality), enumerate(rows)
    )
    return (row for row in tqdm(packed_rows, split, unit="row") if row is not None)


def _pack_row(row: Row, row_label: str, size: int, quality: int) -> Row | None:
    if loading.is_art_row(row):
        image = loading.decode_image(row, loading.find_column(row, loading.PHOTO_COLUMNS), row_label)
        labels = {key: row[key] for key in ("kind", "boxes", "landmarks", "scores") if key in row}
        return labels | {"image": encode_to_bytes(image, "WEBP", quality=quality)}
    if (face := _align_or_skip(row, size, row_label)) is None:
        return None
    is_paired = loading.find_column(row, loading.STYLIZED_COLUMNS) is not None
    style = {"style": str(row["style"])} if is_paired and row.get("style") is not None else {}
    return pack_face(face, quality, is_paired) | style


def pack_face(face: FaceBatch, quality: int, is_paired: bool = False) -> Row:
    """Returns the row of a pack for a batch of one face in uint8."""
    crops = {"photo": face.photo} | ({"stylized": face.stylized} if is_paired else {})
    packed: Row = {
        name: encode_to_bytes(to_pil_images(crop / 255)[0], "WEBP", quality=quality) for name, crop in crops.items()
    }
    packed["shape"] = np.round(face.geometry.to_array()[0].double().numpy() / face.photo.shape[3], 4).tolist()
    packed["valid"] = encode_to_bytes(Image.fromarray(face.valid_mask[0, 0].numpy()), "PNG")
    return packed
