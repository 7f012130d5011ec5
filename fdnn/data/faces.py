"""Conversion of a dataset row to an aligned face."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..errors import FDNNError, NoFaceError
from ..face import alignment
from ..face.detection import Detection, detect_faces
from ..face.geometry import TEMPLATE, FaceGeometry
from ..io.images import to_uint8_tensor
from ..models.detector import FaceDetector
from ..models.verifier import FaceVerifier
from .loading import PHOTO_COLUMNS, STYLIZED_COLUMNS, Row, decode_image, find_column

# The largest displacement of a corner, relative to the image size, at which an image counts as already aligned.
# It is 0.06 pixels at 128, which covers landmarks that were rounded for storage.
IDENTITY_TOLERANCE = 5e-4
# A square pair is used as stored up to this size, or if its landmarks are this close to the template on average.
MAX_PREALIGNED_SIZE, TEMPLATE_TOLERANCE = 128, 0.025
_DETECTOR_LOCK = threading.Lock()


@dataclass(frozen=True, eq=False)
class FaceBatch:
    """N aligned faces. Datasets return uint8 images and a boolean mask; `to_float` converts both to [0, 1]."""

    photo: Tensor  # N x 3 x S x S
    stylized: Tensor  # N x 3 x S x S; equal to `photo` if the dataset is unpaired
    valid_mask: Tensor  # N x 1 x S x S; 0 where the crop is edge-padded
    geometry: FaceGeometry[Tensor]  # in the crop's pixels

    def __len__(self) -> int:
        return len(self.photo)

    def __getitem__(self, index: slice | Tensor | list[int]) -> "FaceBatch":
        return self._map_tensors(lambda tensor: tensor[index])

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> "FaceBatch":
        photo = function(self.photo)
        stylized = photo if self.stylized is self.photo else function(self.stylized)
        geometry = FaceGeometry.from_array(function(self.geometry.to_array()))
        return FaceBatch(photo, stylized, function(self.valid_mask), geometry)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "FaceBatch":
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "FaceBatch":
        """Called by `DataLoader(pin_memory=True)`."""
        return self._map_tensors(Tensor.pin_memory)

    def to_float(self) -> "FaceBatch":
        """Converts uint8 images and the mask to float32 in [0, 1]."""
        photo = self.photo / 255
        stylized = photo if self.stylized is self.photo else self.stylized / 255
        return FaceBatch(photo, stylized, self.valid_mask.float(), self.geometry)

    def split(self) -> list["FaceBatch"]:
        """Returns one batch per face."""
        return [self[index : index + 1] for index in range(len(self))]

    @staticmethod
    def concatenate(batches: Iterable["FaceBatch"]) -> "FaceBatch":
        """Preserves dtypes, so as a `collate_fn` it gives uint8 batches. Unpaired faces keep one image tensor."""
        batches = list(batches)
        photo = torch.cat([batch.photo for batch in batches])
        is_unpaired = all(batch.stylized is batch.photo for batch in batches)
        return FaceBatch(
            photo,
            photo if is_unpaired else torch.cat([batch.stylized for batch in batches]),
            torch.cat([batch.valid_mask for batch in batches]),
            FaceGeometry.concatenate([batch.geometry for batch in batches]),
        )


def collate_faces(faces: Iterable[FaceBatch], device: torch.device | str = "cpu") -> FaceBatch:
    """Concatenates uint8 faces into one float batch on `device`. It is a `collate_fn` for the face datasets."""
    return FaceBatch.concatenate(faces).to(device).to_float()  # uint8 is a quarter of the bytes to transfer


@cache
def _load_bundled_networks() -> tuple[FaceDetector, FaceVerifier]:
    return FaceDetector.from_pretrained(), FaceVerifier.from_pretrained()


def run_bundled_detector(image: Image.Image) -> list[Detection]:
    """Detects faces with PyTorch on the CPU: an ONNX Runtime session is not usable in a forked DataLoader worker."""
    with _DETECTOR_LOCK:  # concurrent first calls would each load a copy
        detector, verifier = _load_bundled_networks()
    with torch.inference_mode(), torch.autocast("cpu", enabled=False):
        return detect_faces(detector, image, detector.config.threshold, verifier)


def has_landmarks(row: Row) -> bool:
    return row.get("landmarks") is not None and len(row["landmarks"]) > 0


def is_packed_crop(row: Row) -> bool:
    """Whether `row` is a pack's aligned crop: `shape` is its geometry in the unit square, and `valid` its mask."""
    return "valid" in row and "shape" in row


def parse_geometry(landmarks: Any, box: Any, row_label: str) -> FaceGeometry[np.ndarray]:
    """Validates the labels of one face. `box` may be None."""
    try:
        points = np.array(landmarks, float).reshape(5, 2)
        is_valid = bool(np.isfinite(points).all() and np.ptp(points, axis=0).any())
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise FDNNError(
            f"{row_label}: `landmarks` must be five distinct, finite (x, y) points. "
            "For paintings with a list of faces per row, use --art."
        )
    if box is not None and np.size(box) != 4:
        raise FDNNError(f"{row_label}: a box must be (x0, y0, x1, y1), not {box}.")
    return FaceGeometry.from_landmarks(points, box)


def _make_face(crops: list[Image.Image], valid_mask: np.ndarray, unit_geometry: FaceGeometry[np.ndarray]) -> FaceBatch:
    """`crops` holds the photo and, if paired, the stylized image. `unit_geometry` is in the unit square."""
    tensors = [to_uint8_tensor([crop]) for crop in crops]
    geometry = torch.from_numpy((unit_geometry.to_array() * len(valid_mask)).astype(np.float32)[None])
    return FaceBatch(
        tensors[0], tensors[-1], torch.from_numpy(valid_mask[None, None]), FaceGeometry.from_array(geometry)
    )


def _resize_crops(crops: Iterable[Image.Image | None], size: int) -> list[Image.Image]:
    """Pillow copies the pixels of a crop that has the requested size, without resampling."""
    return [crop.resize((size, size), Image.Resampling.LANCZOS) for crop in crops if crop is not None]


def _is_identity(affine_matrix: np.ndarray, image_size: tuple[int, int]) -> bool:
    """Whether the aligned crop coincides with the whole image."""
    corners = alignment.transform_points(affine_matrix, alignment.UNIT_SQUARE) / image_size
    return bool(np.abs(corners - alignment.UNIT_SQUARE).max() < IDENTITY_TOLERANCE)


def _is_side_by_side(faces: list[np.ndarray], image_width: int) -> bool:
    """Whether two faces' landmarks differ by half the image's width, to within 5% of the eye distance."""
    offsets = np.abs(faces[0] - faces[1]) - (image_width / 2, 0)
    return bool(np.abs(offsets).mean() < 0.05 * np.linalg.norm(faces[0][0] - faces[0][1]))


def crop_face(
    photo: Image.Image, stylized: Image.Image | None, geometry: FaceGeometry[np.ndarray], size: int
) -> FaceBatch:
    """Returns the uint8 aligned crop of one face, whose `geometry` is in the pixels of both images."""
    affine_matrix = alignment.estimate_similarity_transform(geometry.landmarks)
    unit_geometry = geometry.transform(alignment.invert_affine(affine_matrix))
    if _is_identity(affine_matrix, photo.size):
        return _make_face(_resize_crops((photo, stylized), size), np.ones((size, size), bool), unit_geometry)
    crops = [alignment.warp_face(image, affine_matrix, size) for image in (photo, stylized) if image is not None]
    return _make_face(crops, alignment.compute_valid_mask(affine_matrix, photo.size, size), unit_geometry)


def align_row(row: Row, size: int, row_label: str) -> FaceBatch:
    """Returns the face in `row` as a uint8 batch of one. Raises `NoFaceError` if it needs a detection and has none.

    A row without landmarks goes through the detector. A square pair that is already aligned is only resized.
    """
    photo = decode_image(row, find_column(row, PHOTO_COLUMNS), row_label)
    stylized_column = find_column(row, STYLIZED_COLUMNS)
    stylized = decode_image(row, stylized_column, row_label) if stylized_column else None
    if is_packed_crop(row):
        valid_mask = np.array(decode_image(row, "valid", row_label).convert("1").resize((size, size)))
        geometry = FaceGeometry.from_array(np.array(row["shape"]))
        return _make_face(_resize_crops((photo, stylized), size), valid_mask, geometry)
    may_be_aligned = stylized is not None and "landmarks" not in row and photo.width == photo.height
    if has_landmarks(row):
        geometry = parse_geometry(row["landmarks"], row.get("box"), row_label)
    else:
        is_aligned = may_be_aligned and ("seen" in row or photo.width <= MAX_PREALIGNED_SIZE)  # as from make-dataset
        faces = [] if is_aligned else [detection.landmarks for detection in run_bundled_detector(photo)]
        if may_be_aligned and (not faces or np.abs(faces[0] / photo.width - TEMPLATE).mean() < TEMPLATE_TOLERANCE):
            geometry = FaceGeometry.from_landmarks(TEMPLATE)
            return _make_face(_resize_crops((photo, stylized), size), np.ones((size, size), bool), geometry)
        if not faces:
            raise NoFaceError(f"{row_label}: no face detected.")
        if stylized is None and len(faces) == 2 and _is_side_by_side(faces, photo.width):
            raise FDNNError(
                f"{row_label} has a face at the same position in both halves, like a side-by-side pair. Pass "
                "--stylized-column A --photo-column B if the photo is the right half, or remove the image."
            )
        geometry = FaceGeometry.from_landmarks(faces[0])
    if stylized is not None:
        stylized = stylized.resize(photo.size, Image.Resampling.LANCZOS)
    return crop_face(photo, stylized, geometry, size)
