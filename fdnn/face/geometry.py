"""The position of a face: five landmarks and a bounding box."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .alignment import TEMPLATE, TEMPLATE_BOX, estimate_similarity_transform, get_scale, transform_points

__all__ = ["TEMPLATE", "TEMPLATE_BOX", "FaceGeometry"]

_FLIPPED_LANDMARK_ORDER = [1, 0, 2, 4, 3]


@dataclass(frozen=True, eq=False)
class FaceGeometry[ArrayT: (np.ndarray, Tensor)]:
    """NumPy arrays or tensors of (x, y) values, with the same leading dimensions."""

    landmarks: ArrayT  # ... x 5 x 2, in the order of TEMPLATE
    box_center: ArrayT  # ... x 2
    box_size: ArrayT  # ... x 2: the width and height that the box has when the face is upright

    @staticmethod
    def from_array(array: Any) -> "FaceGeometry[Any]":
        """Returns views of ... x 7 x 2 values, the layout of stored datasets and of the detector's output."""
        return FaceGeometry(array[..., :5, :], array[..., 5, :], array[..., 6, :])

    def to_array(self) -> ArrayT:
        """Returns ... x 7 x 2 values: five landmarks, the box center and the box size."""
        return _concatenate([self.landmarks, self.box_center[..., None, :], self.box_size[..., None, :]], -2)

    @staticmethod
    def from_landmarks(landmarks: Any, box: Any = None) -> "FaceGeometry[np.ndarray]":
        """Builds one face from five landmarks and a box (x0, y0, x1, y1), by default that of a typical face."""
        points = np.array(landmarks, float).reshape(5, 2)
        if box is None:
            affine_matrix = estimate_similarity_transform(points)
            center = transform_points(affine_matrix, TEMPLATE_BOX.mean(0))
            return FaceGeometry(points, center, get_scale(affine_matrix) * np.ptp(TEMPLATE_BOX, axis=0))
        corners = np.array(box, float).reshape(2, 2)
        return FaceGeometry(points, corners.mean(0), corners[1] - corners[0])

    @staticmethod
    def concatenate(geometries: Sequence["FaceGeometry[Any]"]) -> "FaceGeometry[Any]":
        """Concatenates along the first leading dimension."""
        return FaceGeometry.from_array(_concatenate([geometry.to_array() for geometry in geometries], 0))

    def __len__(self) -> int:
        if self.box_center.ndim == 1:
            raise TypeError("A FaceGeometry without leading dimensions has no length.")
        return len(self.box_center)

    def __bool__(self) -> bool:
        return self.box_center.ndim == 1 or len(self) > 0

    def __getitem__(self, index: Any) -> "FaceGeometry[ArrayT]":
        """Indexes the leading dimensions."""
        return FaceGeometry(self.landmarks[index], self.box_center[index], self.box_size[index])

    def flip(self, width: float) -> "FaceGeometry[ArrayT]":
        """Returns the geometry in the horizontally flipped image, where left and right landmarks are swapped."""
        # Slices, since indexing with a list would copy it to the device and synchronize.
        landmarks = _concatenate([self.landmarks[..., i : i + 1, :] for i in _FLIPPED_LANDMARK_ORDER], -2)
        landmarks, center = (
            _concatenate([width - xy[..., :1], xy[..., 1:]], -1) for xy in (landmarks, self.box_center)
        )
        return FaceGeometry(landmarks, center, self.box_size)

    def transform(self: "FaceGeometry[np.ndarray]", affine_matrix: np.ndarray) -> "FaceGeometry[np.ndarray]":
        """Applies one 2 x 3 similarity transform to NumPy geometry."""
        return FaceGeometry(
            transform_points(affine_matrix, self.landmarks),
            transform_points(affine_matrix, self.box_center),
            self.box_size * get_scale(affine_matrix),
        )


def _concatenate(arrays: list[Any], axis: int) -> Any:
    return torch.cat(arrays, axis) if isinstance(arrays[0], Tensor) else np.concatenate(arrays, axis)
