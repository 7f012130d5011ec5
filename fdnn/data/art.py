"""Unpaired artworks: real paintings and drawings, which have no photo."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from ..errors import FDNNError
from ..face.geometry import FaceGeometry
from ..image_pool import ImageLoader, LazyImagePool
from ..io.files import redact_local_path
from ..io.images import to_uint8_tensor
from ..parallel import map_in_threads
from .faces import crop_face, has_landmarks, is_packed_crop, parse_geometry, run_bundled_detector
from .loading import (
    PHOTO_COLUMNS,
    Row,
    decode_image,
    find_column,
    get_split,
    is_art_row,
    load_splits,
    split_train_validation,
)

MIN_CROP_SCORE = 0.7
HARD_NEGATIVE_SCORE = 0.0  # labels a false detection, such as a sleeve
MAX_UNLABELED_SIZE = 512  # unlabeled images are downsampled to this size, which bounds memory


@dataclass(eq=False)
class Artwork:
    """An RGB image and its F labeled faces."""

    load_image: Callable[[], Image.Image]
    geometry: FaceGeometry[np.ndarray]  # F faces, in the image's pixels
    scores: np.ndarray  # F
    kind: str  # "no_people" guarantees that there is no face; in a "scene", some faces may lack a label

    def list_clear_faces(self, min_eye_distance: float = 18) -> list[int]:
        """Returns the indices of the confident faces that are large enough to show their brushwork."""
        landmarks = self.geometry.landmarks
        eye_distances = np.linalg.norm(landmarks[:, 0] - landmarks[:, 1], axis=1)
        return np.flatnonzero((self.scores >= MIN_CROP_SCORE) & (eye_distances >= min_eye_distance)).tolist()

    def crop_face(self, index: int, size: int) -> Tensor:
        """Returns the aligned crop of a face, 1 x 3 x `size` x `size` uint8."""
        return crop_face(self.load_image(), None, self.geometry[index], size).photo

    def crop_center(self, size: int) -> Tensor:
        """Returns the largest central square, 1 x 3 x `size` x `size` uint8."""
        return to_uint8_tensor([ImageOps.fit(self.load_image(), (size, size))])


def list_face_loaders(artworks: Iterable[Artwork], size: int) -> list[ImageLoader]:
    return [partial(artwork.crop_face, index, size) for artwork in artworks for index in artwork.list_clear_faces()]


def crop_paintings(artworks: Iterable[Artwork], size: int, max_count: int | None = None) -> Tensor:
    """Returns the first `max_count` clear faces, by default all, as N x 3 x `size` x `size` uint8. N may be 0."""
    return LazyImagePool(list_face_loaders(artworks, size), size)[:max_count]


def _parse_face_list(row: Row, row_label: str) -> tuple[list[FaceGeometry[np.ndarray]], list[float]]:
    landmarks = row["landmarks"]
    boxes = [None] * len(landmarks) if row["boxes"] is None else row["boxes"]
    scores = [1.0] * len(landmarks) if row.get("scores") is None else row["scores"]
    if not len(landmarks) == len(boxes) == len(scores):
        raise FDNNError(
            f"{row_label} has {len(landmarks)} `landmarks`, {len(boxes)} `boxes` and {len(scores)} `scores`. "
            "Give each column one entry per face."
        )
    return [parse_geometry(points, box, row_label) for points, box in zip(landmarks, boxes, strict=True)], scores


def load_artwork(row: Row, row_label: str) -> Artwork:
    """Decodes a row with a list of faces, one face, a pack's crop, or no labels, which the detector then supplies."""
    image = decode_image(row, find_column(row, PHOTO_COLUMNS), row_label)
    if is_packed_crop(row):
        faces, scores = [FaceGeometry.from_array(np.array(row["shape"]) * image.width)], [1.0]
    elif is_art_row(row) and row.get("landmarks") is not None:
        faces, scores = _parse_face_list(row, row_label)
    elif has_landmarks(row) and np.size(row["landmarks"][0]) <= 2:  # one face: 5 x 2 values, or 10
        faces, scores = [parse_geometry(row["landmarks"], row.get("box"), row_label)], [1.0]
    elif has_landmarks(row):
        faces, scores = _parse_face_list(row | {"boxes": None}, row_label)
    else:
        image.thumbnail((MAX_UNLABELED_SIZE, MAX_UNLABELED_SIZE), Image.Resampling.LANCZOS, reducing_gap=None)
        detections = run_bundled_detector(image)
        faces = [FaceGeometry.from_landmarks(detection.landmarks) for detection in detections]
        scores = [detection.score for detection in detections]
    geometry = FaceGeometry.from_array(np.array([face.to_array() for face in faces]).reshape(-1, 7, 2))
    return Artwork(lambda: image, geometry, np.array(scores), row.get("kind") or "scene")


def _reload_image(rows: Any, index: int, row_label: str, size: tuple[int, int]) -> Image.Image:
    row = rows[index]
    return decode_image(row, find_column(row, PHOTO_COLUMNS), row_label).resize(size, Image.Resampling.LANCZOS)


def load_artworks(
    rows: Any, name: str, indices: Sequence[int] | None = None, cache_bytes: float = math.inf
) -> list[Artwork]:
    """Decodes the rows at `indices`, by default all. `name` identifies the dataset in error messages.

    The images beyond the first `cache_bytes` are not kept, and are decoded again on each use.
    """
    indices, artworks = range(len(rows)) if indices is None else indices, []
    loaded = map_in_threads(lambda index: load_artwork(rows[index], f"{name}, row {index}"), indices)
    for index, artwork in zip(indices, loaded, strict=True):
        size = artwork.load_image().size
        cache_bytes -= 4 * math.prod(size)  # Pillow pads RGB to four bytes
        if cache_bytes < 0:
            artwork.load_image = partial(_reload_image, rows, index, f"{name}, row {index}", size)
        artworks.append(artwork)
    return artworks


def load_training_artworks(
    sources: str | Path | Sequence[str | Path], cache_bytes: float = math.inf
) -> tuple[list[Artwork], list[Artwork]]:
    """Returns the train and validation artworks of one or more sources, and never reads a test split.

    A source without a validation split gives up some of its train rows instead. `cache_bytes` applies to each split.
    """
    train: list[Artwork] = []
    validation: list[Artwork] = []
    for source in [sources] if isinstance(sources, str | Path) else sources:
        splits, name = load_splits(source), redact_local_path(source)
        rows = get_split(splits, "train", source)
        if "validation" in splits:
            train += load_artworks(rows, name, None, cache_bytes)
            validation += load_artworks(splits["validation"], f"{name} validation", None, cache_bytes)
        else:
            train_indices, validation_indices = split_train_validation(len(rows))
            train += load_artworks(rows, name, train_indices, cache_bytes)
            validation += load_artworks(rows, name, validation_indices, cache_bytes)
    return train, validation
