"""The reference photos of the kernel distance."""

from typing import Any

import numpy as np
from PIL import Image

from ..data.faces import align_row, has_landmarks, parse_geometry
from ..data.layouts import load_face_splits
from ..data.loading import Row, get_split
from ..errors import FDNNError, NoFaceError
from ..io.images import to_pil_images

REFERENCE_FACE_COUNT = 400
REFERENCE_IMAGE_SIZE = 256  # at this size the face region has the 168 pixels that DINOv2 receives


def _load_landmarks(row: Row, row_label: str) -> np.ndarray:
    """Reads the `landmarks` column without decoding the image, if the row has one."""
    if has_landmarks(row):
        return parse_geometry(row["landmarks"], None, row_label).landmarks
    return align_row(row, REFERENCE_IMAGE_SIZE, row_label).geometry.landmarks[0].numpy()


def select_reference_rows(rows: Any, name: str, count: int = REFERENCE_FACE_COUNT) -> list[int]:
    """The indices of the `count` rows with the smallest ratio of mouth width to eye distance.

    Portrait subjects rarely smile, so a reference of typical photos would reward a model for adding smiles.
    """
    ratios: dict[int, float] = {}
    for index, row in enumerate(rows):
        try:
            left_eye, right_eye, _, left_corner, right_corner = _load_landmarks(row, f"{name}, row {index}")
        except NoFaceError:
            continue
        ratios[index] = float(np.linalg.norm(right_corner - left_corner) / np.linalg.norm(right_eye - left_eye))
    return sorted(ratios, key=ratios.__getitem__)[:count]


def load_reference_faces(dataset: str) -> list[Image.Image]:
    """The aligned reference photos, from the train split of `dataset`."""
    rows = get_split(load_face_splits(dataset), "train", dataset)
    indices = select_reference_rows(rows, dataset)
    if len(indices) < 2:
        raise FDNNError(f"--reference needs at least 2 faces, and {dataset} has {len(indices)}. Pass more photos.")
    faces = (align_row(rows[index], REFERENCE_IMAGE_SIZE, f"{dataset}, row {index}") for index in indices)
    return [to_pil_images(face.photo / 255)[0] for face in faces]
