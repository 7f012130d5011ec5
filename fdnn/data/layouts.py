"""Recognizing pairs in a dataset: in two columns, in two directories, or in the halves of one image."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from ..errors import FDNNError
from .loading import (
    PHOTO_COLUMNS,
    SPLIT_DIRECTORY_PATTERN,
    STYLIZED_COLUMNS,
    Row,
    decode_image,
    find_column,
    is_art_row,
    is_image_field,
    load_splits,
)

HALVES = ("A", "B")  # pix2pix's names for its input and its target, which are the left and the right half
MASK_COLUMNS = ("mask", "valid")
SAMPLED_ROW_COUNT = 8
COLUMNS_REMEDY = "Name the pair with --stylized-column and --photo-column, or only the photos with --photo-column."


class PairColumns(NamedTuple):
    """The user's names for the two columns, directories or halves. None stands for the default names."""

    stylized: str | None = None
    photo: str | None = None


@dataclass(frozen=True)
class MappedRows:
    """A lazy `map` with random access."""

    rows: Any
    function: Callable[[Row], Row]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row:
        return self.function(self.rows[index])

    def __iter__(self) -> Iterator[Row]:
        return map(self.function, self.rows)


def load_face_splits(source: str | Path, streaming: bool = False, columns: PairColumns | None = None) -> dict[str, Any]:
    """`load_splits`, with every layout of pairs converted to the columns that `align_row` reads."""
    splits, columns = load_splits(source, streaming), columns or PairColumns()
    for name, rows in splits.items():
        head = list(islice(rows, SAMPLED_ROW_COUNT))
        if not head or is_art_row(head[0]):
            continue
        # Matching files needs the whole listing, even of a stream.
        if _is_file_list(head[0]) and (paired_rows := _pair_directories(list(rows), columns, source)):
            splits[name] = paired_rows
        elif convert_row := _choose_row_conversion(head, columns, source):
            is_stream = not hasattr(rows, "__len__")
            splits[name] = _map_stream(rows, convert_row, head[0]) if is_stream else MappedRows(rows, convert_row)
    return splits


def _map_stream(rows: Any, function: Callable[[Row], Row], first_row: Row) -> Any:
    return rows.map(function, remove_columns=list(first_row.keys() - function(first_row).keys()))


def _is_file_list(row: Row) -> bool:
    return row.keys() == {"image"} and is_image_field(row["image"]) and row["image"]["bytes"] is None


def _split_file_path(path: PurePath, role_names: set[str]) -> tuple[str, PurePath]:
    """Returns the nearest directory in `role_names`, or else the parent, and the rest of the path without a suffix."""
    directories = path.parent.parts
    names = [(match[2] if (match := SPLIT_DIRECTORY_PATTERN.fullmatch(name)) else None) or name for name in directories]
    index = max((index for index, name in enumerate(names) if name in role_names), default=len(names) - 1)
    return (names.pop(index) if names else ""), PurePath(*names, path.stem)


def _pair_directories(rows: Sequence[Row], columns: PairColumns, source: str | Path) -> list[Row]:
    """Matches the files of two directories by name. Returns no rows if the directories are not those of pairs."""
    stylized_names = [columns.stylized] if columns.stylized else [HALVES[0], *STYLIZED_COLUMNS, "sketches"]
    photo_names = [columns.photo] if columns.photo else [HALVES[1], "photo", "photos"]
    role_names = {*stylized_names, *photo_names}
    # A directory above the dataset has no role, nor has the location of a zip archive.
    paths = [PurePath(row["image"]["path"].partition("::")[0].removeprefix(str(Path(source)))) for row in rows]
    if all(path.stem.rpartition("_")[2] in role_names for path in paths):  # such as 1_A.png beside 1_B.png
        paths = [path.parent / path.stem.rpartition("_")[2] / f"{path.stem.rpartition('_')[0]}.png" for path in paths]
    directories: dict[str, dict[PurePath, Any]] = defaultdict(dict)
    for row, path in zip(rows, paths, strict=True):
        name, key = _split_file_path(path, role_names)
        directories[name][key if key not in directories[name] else PurePath(row["image"]["path"])] = row["image"]
    stylized, photo = find_column(directories, stylized_names), find_column(directories, photo_names)
    if columns.photo and not columns.stylized and not (photo and stylized not in (None, photo)):
        return [{"image": field} for field in directories[photo].values()] if photo else []
    if len(directories) < 2:
        return []
    is_alphabetical = {"A", "B", "C"} <= directories.keys() and not columns.stylized  # such as people by initial
    if stylized and photo and not is_alphabetical:
        if unmatched := sorted(directories[stylized].keys() ^ directories[photo].keys()):
            raise FDNNError(
                f"{source} has the directories {stylized} and {photo}, but {len(unmatched)} files are in only one of "
                f"them, such as {unmatched[0].name}. Give both files of a pair the same name."
            )
        return [{"stylized": directories[stylized][key], "photo": field} for key, field in directories[photo].items()]
    first, *others = (files.keys() for files in (directories.get(photo or ""), *directories.values()) if files)
    copy_count = sum(2 * len(first & keys) > len(first | keys) for keys in others) - bool(photo)
    if (stylized and not is_alphabetical) or (copy_count and (photo or len(directories) == 2)):
        raise FDNNError(
            f"{source} is ambiguous: its directories {', '.join(sorted(directories)[:8])} may hold pairs. "
            f"{COLUMNS_REMEDY} `--photo-column image` reads every file as a photo."
        )
    return []


def _choose_row_conversion(
    head: Sequence[Row], columns: PairColumns, source: str | Path
) -> Callable[[Row], Row] | None:
    """Returns None if the rows need no conversion."""
    row = head[0]
    images = [name for name, field in row.items() if is_image_field(field) and name not in MASK_COLUMNS]
    if len(images) == 1 and set(columns) == set(HALVES):
        return partial(_split_halves, images[0], HALVES.index(str(columns.stylized)))
    if missing := [name for name in columns if name and name not in images]:
        raise FDNNError(f"{source} has no image column or directory {missing[0]}. Its columns are {', '.join(images)}.")
    if any(columns):
        others = [name for name in images if name != columns.stylized]
        photo = columns.photo or (others[0] if len(others) == 1 else find_column(dict.fromkeys(others), PHOTO_COLUMNS))
        if photo is None or photo == columns.stylized:
            raise FDNNError(f"{source} needs a --photo-column other than --stylized-column {columns.stylized}.")
        stylized = columns.stylized or next(
            (name for name in STYLIZED_COLUMNS if name in images and name != photo), None
        )
        return partial(_select_columns, PairColumns(stylized, photo))
    if set(images) == set(HALVES):
        return partial(_select_columns, PairColumns(*HALVES))
    if len(images) > 1 and not (find_column(row, STYLIZED_COLUMNS) and find_column(row, PHOTO_COLUMNS)):
        raise FDNNError(f"{source} is ambiguous: it has the image columns {', '.join(images)}. {COLUMNS_REMEDY}")
    if len(images) == 1 and "landmarks" not in row and all(_has_square_halves(each, images[0]) for each in head):
        return partial(_split_halves, images[0], 0)
    return None


def _has_square_halves(row: Row, column: str) -> bool:
    try:
        image = decode_image(row, column, "")
    except FDNNError:
        return False  # `align_row` reports it, with the row's index
    return image.width == 2 * image.height


def _drop_image_columns(row: Row) -> Row:
    return {name: field for name, field in row.items() if name in MASK_COLUMNS or not is_image_field(field)}


def _select_columns(columns: PairColumns, row: Row) -> Row:
    return _drop_image_columns(row) | {role: row[name] for role, name in columns._asdict().items() if name}


def _split_halves(column: str, stylized_half: int, row: Row) -> Row:
    halves = {"stylized": stylized_half, "photo": 1 - stylized_half}
    return _drop_image_columns(row) | {role: row[column] | {"half": half} for role, half in halves.items()}
