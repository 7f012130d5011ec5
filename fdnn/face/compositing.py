"""Pasting restored faces into their image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageChops

from .alignment import (
    UNIT_SQUARE,
    ImageSize,
    compute_box_corners,
    convert_to_box,
    estimate_similarity_transform,
    get_scale,
    invert_affine,
    transform_points,
)
from .fields import convert_to_field, convert_to_image
from .lighting import apply_correction, compute_correction
from .masks import HeadMasks, compute_class_probabilities, compute_head_masks
from .padding import compute_padding_distance

NEAREST, BILINEAR, BICUBIC = Image.Resampling.NEAREST, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC


@dataclass(frozen=True, eq=False)
class FaceLayer:
    """A face to paste: its crop's transform to the image, its RGB pixels, and an "L" mask of the same size."""

    affine_matrix: np.ndarray
    pixels: Image.Image
    mask: Image.Image


def compute_blend_alpha(crop: Image.Image, restored: Image.Image) -> float:
    """Returns 0 for an unchanged face, so that the image keeps its own sharper pixels, and up to 1 otherwise."""
    sample_size = (min(crop.width, 128), min(crop.height, 128))
    samples = (image.resize(sample_size, NEAREST) for image in (crop, restored))
    return convert_difference_to_alpha(np.asarray(ImageChops.difference(*samples)))


def convert_difference_to_alpha(absolute_difference: np.ndarray) -> float:
    """`absolute_difference` is in levels of 255."""
    return ((absolute_difference.mean() - 1) / 3).clip(0, 1).item()


def compute_face_masks(
    landmarks: np.ndarray,
    image_size: ImageSize,
    crop_logits: np.ndarray,
    restored_logits: np.ndarray,
    neighbor_landmarks: Sequence[np.ndarray],
) -> tuple[np.ndarray, HeadMasks]:
    """Returns a face's affine matrix and its masks. See `make_face_layer`."""
    affine_matrix = estimate_similarity_transform(landmarks)
    inverse = invert_affine(affine_matrix)
    return affine_matrix, compute_head_masks(
        transform_points(inverse, landmarks),
        compute_class_probabilities(crop_logits),
        compute_class_probabilities(restored_logits),
        compute_padding_distance(affine_matrix, image_size),
        [transform_points(inverse, points) for points in neighbor_landmarks],
    )


def make_face_layer(
    landmarks: np.ndarray,
    image_size: tuple[int, int],
    crop: Image.Image,
    restored: Image.Image,
    crop_logits: np.ndarray,
    restored_logits: np.ndarray,
    *,
    neighbor_landmarks: Sequence[np.ndarray] = (),
    keep_skin_color: bool = False,
    keep_hair_color: bool = False,
) -> FaceLayer:
    """Returns the head in `restored`, matched to the light of its image of `image_size`, with its mask.

    `crop` and `restored` are aligned RGB crops of one size, and the logits are the face parser's for each of them.
    `neighbor_landmarks` are those of the image's other faces, which the mask excludes. `keep_skin_color` and
    `keep_hair_color` exempt a region's mean color from the matching.
    """
    affine_matrix, masks = compute_face_masks(landmarks, image_size, crop_logits, restored_logits, neighbor_landmarks)
    crop_field, restored_field = convert_to_field(crop), convert_to_field(restored)
    gain, offset = compute_correction(crop_field, restored_field, masks, keep_skin_color, keep_hair_color)
    mask = convert_to_image(255 * compute_blend_alpha(crop, restored) * masks.alpha, restored.width)
    return FaceLayer(affine_matrix, apply_correction(restored, gain, offset), mask)


def paste_faces(canvas: Image.Image, layers: Sequence[FaceLayer]) -> None:
    """Pastes `layers` into an RGB image in place, with the first on top."""
    for layer in reversed(layers):
        _paste_layer(canvas, layer)


def plan_paste(
    affine_matrix: np.ndarray, size: int, points: np.ndarray, image_size: ImageSize
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Returns the corners of the image's region around `points` of the unit square, for a crop of `size` pixels.

    Also returns the crop's side before the rotation, the region's size after it, and the matrix from the region to
    the crop, both taken as unit squares. Rotation is slow and has no antialiasing, so it runs at the lower of the two
    resolutions: a larger crop is downsampled before it, and a smaller one is upsampled after it.
    """
    scale, inverse = get_scale(affine_matrix), invert_affine(affine_matrix)
    corners = compute_box_corners(transform_points(affine_matrix, points), image_size)
    box_size = corners[1] - corners[0]
    source_size: Any = np.minimum(size, np.ceil(1.1 * scale))
    rotated_size = np.ceil(box_size * np.minimum(1, 1.15 * size / scale))
    matrix = np.column_stack([inverse[:, :2] * box_size, transform_points(inverse, corners[0])])
    return corners, source_size, rotated_size, matrix


def _paste_layer(canvas: Image.Image, layer: FaceLayer) -> None:
    if (mask_box := layer.mask.getbbox()) is None:
        return
    size = layer.mask.width
    points = (mask_box[:2] + UNIT_SQUARE * np.subtract(mask_box[2:], mask_box[:2])) / size
    corners, source_size, (width, height), matrix = plan_paste(layer.affine_matrix, size, points, canvas.size)
    box, coefficients = convert_to_box(corners), (source_size * matrix / (width, height, 1)).ravel().tolist()

    def warp_image(image: Image.Image, resample: Image.Resampling, rotation_resample: Image.Resampling) -> Image.Image:
        source = image.resize((int(source_size), int(source_size)), resample)
        rotated = source.transform((int(width), int(height)), Image.Transform.AFFINE, coefficients, rotation_resample)
        return rotated.resize((box[2] - box[0], box[3] - box[1]), resample)

    pixels = warp_image(layer.pixels, BICUBIC, BICUBIC)
    # A bicubic kernel would extend the mask by ringing. At a high resolution, it is smooth enough for NEAREST.
    mask = warp_image(layer.mask, BILINEAR, NEAREST if source_size > 384 else BILINEAR)
    canvas.paste(pixels, box, mask)
