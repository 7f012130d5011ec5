"""Choosing validation rows among pairs, in which one photo can appear in several styles."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from itertools import zip_longest
from pathlib import Path

from .loading import PHOTO_COLUMNS, Row, decode_image, find_column, is_image_field, split_train_validation

MIN_STYLE_PHOTO_COUNT = 5  # a style with fewer photos needs them all for training


def list_styles(rows: Iterable[Row]) -> list[str]:
    return sorted({str(row["style"]) for row in rows if row.get("style") is not None})


def compute_photo_key(row: Row) -> bytes:
    """A digest that is equal for copies of one photo. A remote file is identified by its URL."""
    column = find_column(row, PHOTO_COLUMNS)
    field = row[column] if column else None
    if not isinstance(field, dict) or not is_image_field(field):
        return b""  # `decode_image` reports the row
    if "half" in field:  # in a JPEG file, the other half affects the border's pixels
        photo = decode_image(row, column, "A side-by-side pair")
        content = photo.crop((photo.width // 4, 0, photo.width * 3 // 4, photo.height)).tobytes()
    elif (content := field["bytes"]) is None:
        path = str(field["path"])
        content = Path(path).read_bytes() if "://" not in path and Path(path).is_file() else path.encode()
    return hashlib.sha256(content + repr(row.get("landmarks")).encode()).digest()


def split_pairs(rows: Iterable[Row]) -> tuple[list[int], list[int]]:
    """Returns train and validation indices that share no photo. The validation indices cycle through the styles."""
    labels = [(compute_photo_key(row), row.get("style")) for row in rows]
    photos_by_style: dict[object, dict[bytes, None]] = defaultdict(dict)  # ordered sets
    for photo, style in labels:
        photos_by_style[style][photo] = None
    held_out: set[bytes] = set()
    assigned: set[bytes] = set()
    for photos in photos_by_style.values():
        unassigned = [photo for photo in photos if photo not in assigned]
        held_out.update(unassigned[index] for index in split_train_validation(len(unassigned))[1])
        assigned.update(photos)
        if held_out.isdisjoint(photos) and len(photos) >= MIN_STYLE_PHOTO_COUNT:
            held_out.add(next(reversed(photos)))
    train: list[int] = []
    validation_by_style: defaultdict[object, list[int]] = defaultdict(list)
    for index, (photo, style) in enumerate(labels):
        (validation_by_style[style] if photo in held_out else train).append(index)
    return train, [
        index for group in zip_longest(*validation_by_style.values()) for index in group if index is not None
    ]
