"""Publishing a paired dataset as Parquet shards in the Hub's layout."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from ..data import loading
from ..data.build import STATE_FILE_NAME
from ..data.layouts import MASK_COLUMNS, PairColumns, load_face_splits
from ..errors import FDNNError
from ..io.images import encode_image
from .cards import make_imported_dataset_card
from .publish import check_push_access, copy_files

SHARD_ROW_COUNT = 250


def stage_dataset(source: Path, columns: PairColumns, output_directory: Path) -> None:
    """Writes the shards and the card of any pairs that training reads, and no other file."""
    card_path = source / "README.md"
    if not source.exists():
        raise FDNNError(f"--source {source} does not exist. Pass a directory of pairs, or a pack.")
    if (source / STATE_FILE_NAME).is_file():
        if not card_path.is_file():
            raise FDNNError(f"{source} is incomplete. Run `fdnn make-dataset` again to finish it.")
        copy_files([card_path, *source.glob("data/[!.]*.parquet")], source, output_directory)
        return
    (output_directory / "data").mkdir(parents=True)
    splits = {split: rows for split, rows in load_face_splits(source, columns=columns).items() if len(rows)}
    for split, rows in splits.items():
        _write_split(rows, split, source, output_directory / "data")
    source_card = card_path.read_text("utf-8") if card_path.is_file() else None
    card = make_imported_dataset_card({split: len(rows) for split, rows in splits.items()}, source_card)
    (output_directory / "README.md").write_text(card, "utf-8")


def _write_split(rows: Any, split: str, source: Path, output_directory: Path) -> None:
    """Embeds each image as a PNG of the pixels that training sees, without its local path or its EXIF."""
    import datasets
    import pyarrow.parquet
    from datasets.table import embed_table_storage

    required_columns = [loading.find_column(rows[0], x) for x in (loading.PHOTO_COLUMNS, loading.STYLIZED_COLUMNS)]
    if None in required_columns:
        raise FDNNError(
            f"The {split} split of {source} has the columns {', '.join(rows[0])}, but pairs need `photo`, "
            "and `stylized` or `sketch`. Name them with --stylized-column and --photo-column, or make pairs from "
            "photos with `fdnn make-dataset`."
        )
    converted_rows, image_columns = [], set()
    with tempfile.TemporaryDirectory() as image_directory:
        for index, row in enumerate(map(dict, rows)):
            for column_index, column in enumerate(row):
                if column in required_columns or loading.is_image_field(row[column]):
                    path = Path(image_directory, f"{index}-{column_index}.png")
                    image = loading.decode_image(row, column, f"Row {index} of {source} ({split})")
                    if column in MASK_COLUMNS:  # converting to RGB would lose a palette's indices
                        image = Image.open(loading.open_image_field(row[column]))
                    encode_image(image, path, ".png")
                    row[column] = {"bytes": None, "path": str(path)}
                    image_columns.add(column)
            converted_rows.append(row)
        dataset = datasets.Dataset.from_list(converted_rows, getattr(rows, "features", None))  # a list has none
        for column in image_columns:
            dataset = dataset.cast_column(column, datasets.Image())
        for index, table in enumerate(dataset.with_format("arrow").iter(SHARD_ROW_COUNT)):
            pyarrow.parquet.write_table(embed_table_storage(table), output_directory / f"{split}-{index:05}.parquet")


def push_dataset(source: Path, columns: PairColumns, repo_id: str, *, public: bool = False) -> str:
    """Uploads what `stage_dataset` writes, and returns the repository's URL."""
    target = check_push_access("dataset", repo_id, public=public)
    return target.upload(partial(stage_dataset, source, columns), ["data/*"])
