"""Alignment of faces to the FFHQ template.

An `affine_matrix` is a 2 x 3 similarity transform from the aligned crop, taken as the unit square, to image pixels.
Coordinates are continuous: the first pixel covers 0 to 1.
"""

import math
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from ..io.images import quantize_to_uint8

# FFHQ's landmarks in the unit square: both eyes, the nose tip and both mouth corners.
TEMPLATE = np.array([(192.98, 239.95), (318.90, 240.19), (256.63, 314.02), (201.26, 371.41), (313.09, 371.15)]) / 512
# The corners of a typical face's bounding box in the same coordinates.
TEMPLATE_BOX = np.array([(0.235, 0.18), (0.765, 0.18), (0.765, 0.91), (0.235, 0.91)])
UNIT_SQUARE = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
MIN_ROTATION_SIZE = 128  # crops up to this size, such as the networks' inputs, are resampled directly
_COFACTOR_SIGNS = np.array([(1.0, -1.0), (-1.0, 1.0)])

ImageSize = tuple[int, int] | np.ndarray  # width and height


def estimate_similarity_transform(landmarks: np.ndarray) -> np.ndarray:
    """Returns the affine matrix whose inverse maps five landmarks, or two eyes, to `TEMPLATE` by least squares."""
    target = TEMPLATE[: len(landmarks)]
    source_mean, target_mean = np.mean(landmarks, 0, dtype=float), target.mean(0)
    centered = landmarks - source_mean
    covariance = centered.T @ (target - target_mean)
    rotation = covariance + covariance[::-1, ::-1] * _COFACTOR_SIGNS  # not normalized
    linear = rotation * (np.square(centered).sum() / np.square(rotation[0]).sum())
    return np.column_stack([linear, source_mean - linear @ target_mean])


def transform_points(affine_matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Applies `affine_matrix` to ... x 2 points."""
    return points @ affine_matrix[:, :2].T + affine_matrix[:, 2]


def transform_pixel_centers(affine_matrix: np.ndarray, size: int) -> list[np.ndarray]:
    """Applies `affine_matrix` to the pixel centers of the unit square. Returns x and y, each size x size float32."""
    centers = (np.arange(size, dtype=np.float32) + 0.5) / size
    return [a * centers + (b * centers[:, None] + c) for a, b, c in affine_matrix.tolist()]


def invert_affine(affine_matrix: np.ndarray) -> np.ndarray:
    cofactors = affine_matrix[::-1, 1::-1] * _COFACTOR_SIGNS
    linear = cofactors.T / (affine_matrix[0, :2] @ cofactors[0])
    return np.column_stack([linear, -linear @ affine_matrix[:, 2]])


def get_scale(affine_matrix: np.ndarray) -> float:
    """Returns the side length of the aligned crop in image pixels."""
    return np.hypot(affine_matrix[0, 0], affine_matrix[1, 0]).item()


def compute_box_corners(points: np.ndarray, image_size: ImageSize, margin: float = 0) -> np.ndarray:
    """Returns two corners of the whole pixels around `points`, clipped to the image and at least one pixel apart."""
    start = np.floor(points.min(0) - margin).clip(0, np.subtract(image_size, 1))
    return np.stack([start, np.ceil(points.max(0) + margin).clip(start + 1, image_size)])


def convert_to_box(corners: np.ndarray) -> tuple[int, int, int, int]:
    x0, y0, x1, y1 = map(int, corners.flat)
    return x0, y0, x1, y1


def compute_bounding_box(points: np.ndarray, image_size: ImageSize, margin: float = 0) -> tuple[int, int, int, int]:
    """Returns `compute_box_corners` as Pillow's (x0, y0, x1, y1)."""
    return convert_to_box(compute_box_corners(points, image_size, margin))


@cache
def make_pixel_grid(size: int) -> np.ndarray:
    """Returns the pixel centers of a crop in the unit square, size x size x 2. It is cached: do not modify it."""
    centers = (np.arange(size) + 0.5) / size
    return np.stack(np.meshgrid(centers, centers), -1)


def compute_valid_mask(affine_matrix: np.ndarray, image_size: ImageSize, size: int) -> np.ndarray:
    """Returns size x size booleans: False where `warp_face` pads the crop."""
    (x, y), (width, height) = transform_pixel_centers(affine_matrix, size), image_size
    is_valid: np.ndarray = (x >= 0) & (x <= width) & (y >= 0) & (y <= height)
    return is_valid


def warp_face(image: Image.Image, affine_matrix: np.ndarray, size: int) -> Image.Image:
    """Returns the size x size aligned crop of an RGB image, antialiased and edge-padded."""
    scale = get_scale(affine_matrix)
    # Rotation is slow and resizing is fast, so a large crop of a small face is rotated at a lower resolution.
    if size > MIN_ROTATION_SIZE and (rotation_size := max(MIN_ROTATION_SIZE, math.ceil(1.25 * scale))) < 0.8 * size:
        return warp_face(image, affine_matrix, rotation_size).resize((size, size), Image.Resampling.BICUBIC)
    corners, (width, height), matrix = plan_warp(affine_matrix, image.size, size)
    region = image.resize((int(width), int(height)), Image.Resampling.LANCZOS, convert_to_box(corners), 3.0)
    return Image.fromarray(sample_bicubic(np.asarray(region), np.stack(transform_pixel_centers(matrix, size), -1)))


def plan_warp(affine_matrix: np.ndarray, image_size: ImageSize, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the corners of the region that a crop of `size` reads, and the size to downsample that region to.

    Also returns the matrix from the crop to the region, both taken as unit squares.
    """
    downsampling = np.maximum(get_scale(affine_matrix) / size, 1)
    corners = compute_box_corners(transform_points(affine_matrix, UNIT_SQUARE), image_size, 3 * downsampling)
    box_size = corners[1] - corners[0]
    matrix = np.column_stack([affine_matrix[:, :2], affine_matrix[:, 2] - corners[0]]) / box_size[:, None]
    return corners, np.maximum(np.rint(box_size / downsampling), 1), matrix


def sample_bicubic(pixels: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Samples H x W x C values in [0, 255] at h x w x 2 points of the unit square, edge-padded. Returns uint8."""
    source, points = (torch.from_numpy(array.astype(np.float32, copy=False))[None] for array in (pixels, 2 * grid - 1))
    sampled = F.grid_sample(source.permute(0, 3, 1, 2), points, "bicubic", "border", align_corners=False)
    return quantize_to_uint8(sampled.numpy())[0]
