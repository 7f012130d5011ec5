"""Concealment of the edge padding in a crop that extends beyond its image."""

import numpy as np
from PIL import Image

from .alignment import (
    UNIT_SQUARE,
    ImageSize,
    estimate_similarity_transform,
    get_scale,
    transform_pixel_centers,
    transform_points,
)
from .fields import (
    FIELD_SIZE,
    apply_smoothstep,
    blur_field,
    compute_local_mean,
    compute_mean,
    convert_to_field,
    convert_to_image,
)


def compute_padding_distance(affine_matrix: np.ndarray, image_size: ImageSize) -> np.ndarray:
    """Returns a field of the distance beyond the image's nearest edge, which is negative inside the image."""
    x, y = transform_pixel_centers(affine_matrix, FIELD_SIZE)
    width, height = image_size
    return np.maximum(np.maximum(-x, x - width), np.maximum(-y, y - height)) / get_scale(affine_matrix)


def hide_padding(crop: Image.Image, landmarks: np.ndarray, image_size: tuple[int, int]) -> Image.Image:
    """Returns an aligned RGB crop whose padding is a blur that fades to one color, or `crop` if it has no padding."""
    affine_matrix = estimate_similarity_transform(landmarks)
    corners = transform_points(affine_matrix, UNIT_SQUARE)
    if ((corners > -0.5) & (corners < np.add(image_size, 0.5))).all():
        return crop
    distance, colors = compute_padding_distance(affine_matrix, image_size), convert_to_field(crop)
    weights = apply_smoothstep(distance, 0.01, 0) * apply_smoothstep(distance, -0.15, 0)
    fill = compute_local_mean(colors, weights, 0.025)
    fill += apply_smoothstep(distance, 0, 0.05) * (compute_local_mean(colors, weights, 0.1) - fill)
    fill += blur_field(apply_smoothstep(distance, 0, 0.3), 0.08) * (compute_mean(colors, weights) - fill)
    # Opaque from the image's edge outward, so that not even the start of a streak shows.
    mask = convert_to_image(255 * apply_smoothstep(distance, -1.2 / FIELD_SIZE, -0.2 / FIELD_SIZE), crop.width)
    return Image.composite(convert_to_image(fill, crop.width), crop, mask)
