"""The context crop: a face with its surroundings, which show the medium better than a small face does."""

import numpy as np
from PIL import Image

from .alignment import ImageSize, get_scale, warp_face

CONTEXT_SIZE = 224  # in pixels
CONTEXT_SCALE = 5  # relative to the aligned crop
# The square of a crop that the photo classifier reads, in the unit square.
CLASSIFIED_CENTER, CLASSIFIED_SIZE = np.array([0.5, 0.5625]), 0.75


def compute_context_matrix(affine_matrix: np.ndarray, image_size: ImageSize) -> np.ndarray:
    """Returns the matrix of a face's context crop, which is rotated by the quarter turn nearest to the face's roll.

    The crop shrinks and moves until its classified square is within the image, so the classifier reads no padding.
    """
    linear, size = affine_matrix[:, :2], np.zeros(2) + image_size
    scale = np.minimum(CONTEXT_SCALE * get_scale(affine_matrix), size.min() / CLASSIFIED_SIZE)
    is_upright = np.abs(linear[0, 0]) >= np.abs(linear[1, 0])  # or inverted
    rotation = np.sign(linear) * np.where(is_upright, np.eye(2), 1 - np.eye(2))
    radius = scale * CLASSIFIED_SIZE / 2
    center = (linear @ CLASSIFIED_CENTER + affine_matrix[:, 2]).clip(radius, size - radius)
    return np.column_stack([scale * rotation, center - scale * rotation @ CLASSIFIED_CENTER])


def crop_context(image: Image.Image, affine_matrix: np.ndarray) -> Image.Image:
    """Returns the context crop of the face whose aligned crop has `affine_matrix`."""
    return warp_face(image, compute_context_matrix(affine_matrix, image.size), CONTEXT_SIZE)
