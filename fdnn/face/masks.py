"""Soft masks in the aligned crop, as float32 in [0, 1]."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from ..models.face_parser import FACE_CLASSES, FaceClass
from .alignment import (
    TEMPLATE,
    estimate_similarity_transform,
    invert_affine,
    make_pixel_grid,
    transform_pixel_centers,
    transform_points,
)
from .fields import FIELD_SIZE, PIXEL_CENTERS, apply_smoothstep, blur_field, compute_mean, may_be_true

ALPHA_RAMP_WIDTH = 0.05  # the mask fades out over this distance from the crop's border
COLOR_RAMP_WIDTH = 0.2  # and the color of hair and neck approaches the image's over this one
VIGNETTE_RADII = (0.82, 1.06)
MAX_DILATION_COUNT = 48  # of two pixels each, which is more than a path along the hair takes
_DILATION_MATRIX = (np.abs(PIXEL_CENTERS - PIXEL_CENTERS[:, None]) < 2.5 / FIELD_SIZE).astype(np.float32)


@dataclass(frozen=True, eq=False)
class HeadMasks:
    """The regions of one restored head, each FIELD_SIZE x FIELD_SIZE."""

    alpha: np.ndarray  # what is pasted
    valid: np.ndarray  # 0 in the edge padding
    inner_face: np.ndarray  # from brow to chin, by the landmarks alone
    skin: np.ndarray  # with the ears and neck, without the eyes, brows, glasses and mouth
    hair: np.ndarray
    head: np.ndarray  # face, neck and hair in the restored crop
    background: np.ndarray  # not part of the head in either crop: also hats and clothes
    transition: np.ndarray  # rises to 1 where the crop's border cuts through the head


@cache
def make_head_mask(size: int, inner_radius: float, outer_radius: float) -> np.ndarray:
    """Returns a fixed mask of the head; a radius of 1 reaches the crop's border. It is cached: do not modify it."""
    offsets = (make_pixel_grid(size)[0, :, 0] - 0.5).astype(np.float32)
    radius = (np.abs(offsets / 0.46) ** 2.6 + np.abs(offsets[:, None] / 0.5) ** 2.6) ** (1 / 2.6)
    return apply_smoothstep(radius, outer_radius, inner_radius)


def make_border_ramp(width: float, padding_distance: np.ndarray) -> np.ndarray:
    """Returns 0 in the crop's outermost pixels and 1 from `width` inward, except where the image ends there too."""
    falloff = apply_smoothstep(PIXEL_CENTERS, width, 0.5 / FIELD_SIZE)
    edges = np.stack([padding_distance[0], padding_distance[-1], padding_distance[:, 0], padding_distance[:, -1]])
    top, bottom, left, right = apply_smoothstep(edges, -0.5 / FIELD_SIZE, -2 / FIELD_SIZE)
    vertical = 1 - falloff[:, None] * top - falloff[::-1, None] * bottom
    return vertical * (1 - left[:, None] * falloff - right[:, None] * falloff[::-1])


def compute_face_radius(landmarks: np.ndarray) -> np.ndarray:
    """Returns each pixel's distance from a face's center, 1 on a typical outline, given landmarks in the unit square.

    Yaw narrows the side that the nose points to, and widens the other.
    """
    inverse = invert_affine(estimate_similarity_transform(landmarks))
    yaw = (transform_points(inverse, landmarks[2])[0] - TEMPLATE[2, 0]).clip(-0.06, 0.06).item()
    x, y = transform_pixel_centers(inverse, FIELD_SIZE)
    half_width = 0.27 - 1.4 * yaw * np.sign(x - 0.5)
    x_squared, y_squared = np.square((x - 0.5) / half_width), np.square((y - 0.57) / 0.36)
    # A superellipse with an exponent of about 2.6, without the slow fractional powers.
    return np.sqrt(np.sqrt(np.square(x_squared + y_squared) - 1.1 * x_squared * y_squared))


def compute_class_probabilities(logits: np.ndarray) -> np.ndarray:
    """Maps the parser's 10 x S x S logits to 10 x FIELD_SIZE x FIELD_SIZE probabilities."""
    if logits.shape[-1] == 2 * FIELD_SIZE:  # the diagonal of each 2 x 2 block has the block's center
        values = np.add(logits[:, ::2, ::2], logits[:, 1::2, 1::2], dtype=np.float32, order="C")
        values *= 0.5
    else:
        indices = (PIXEL_CENTERS * logits.shape[-1]).astype(int)
        values = logits[:, indices][:, :, indices].astype(np.float32, order="C")
    values -= values.max(0)
    np.exp(values.clip(-20, 0, out=values), out=values)
    values /= values.sum(0)
    return values


def compute_head_masks(
    landmarks: np.ndarray,
    crop_probabilities: np.ndarray,
    restored_probabilities: np.ndarray,
    padding_distance: np.ndarray,
    neighbor_landmarks: Sequence[np.ndarray] = (),
) -> HeadMasks:
    """Combines the parses of a crop and of its restoration. All landmarks are in the crop's unit square."""
    radius = compute_face_radius(landmarks)
    inner_face = apply_smoothstep(radius, 0.95, 0.6)
    probabilities = np.stack([crop_probabilities, restored_probabilities], 1)  # class x 2 x H x W
    # Skin beyond the ears is a hand or another person.
    face = probabilities[list(FACE_CLASSES)].sum(0) * apply_smoothstep(radius, 1.9, 1.6)
    hair, neck = _disambiguate_hair(probabilities), probabilities[FaceClass.NECK]
    # The prior decides where the parser is unsure, and overrules it between the eyes and the mouth.
    prior = 0.3 * inner_face + apply_smoothstep(radius, 0.7, 0.5)
    crop_head, restored_head = np.minimum(face + hair + neck + prior, 1)

    # The crop has the larger weight, so a collar that the generator turned into a neck is not pasted.
    mean_hair = (hair[0] + hair[1]) / 2
    head = apply_smoothstep(0.65 * crop_head + 0.35 * restored_head, 0.38, 0.62)
    for points in neighbor_landmarks:
        if may_be_true(np.abs(points.mean(0) - 0.5).max() < 0.5 + 2 * np.ptp(points, axis=0).max()):
            head *= apply_smoothstep(compute_face_radius(points) - radius, -0.15, 0.05)
    head *= _select_connected_region(head > 0.3, (head > 0.3) & (radius < 1))

    border_ramp = make_border_ramp(ALPHA_RAMP_WIDTH, padding_distance)
    is_cut = apply_smoothstep(blur_field(head * (1 - border_ramp), 0.08), 0.002, 0.025)
    is_cut *= 1 - blur_field(face.sum(0) / 2, 0.015)  # an ear or a chin near the border keeps its color
    # Hair and neck that continue beyond the crop fade out along a curve, since a straight line is conspicuous.
    vignette = 1 - is_cut * (1 - make_head_mask(FIELD_SIZE, *VIGNETTE_RADII))
    hair_transition = 1 - make_border_ramp(COLOR_RAMP_WIDTH, padding_distance)
    neck_transition = hair_transition**2  # steeper, since the chin is only 0.1 from the border
    transition = neck_transition + blur_field(mean_hair, 0.02) * (hair_transition - neck_transition)
    return HeadMasks(
        alpha=blur_field(head, 0.011) * border_ramp * vignette,
        valid=apply_smoothstep(padding_distance, 0.01, -0.01),
        inner_face=inner_face,
        skin=(probabilities[FaceClass.SKIN] + neck).sum(0) / 2 * head,
        hair=mean_hair,
        head=apply_smoothstep(restored_head, 0.25, 0.75),
        background=apply_smoothstep(np.maximum(crop_head, restored_head), 0.4, 0.1),
        transition=is_cut * transition,
    )


def _disambiguate_hair(probabilities: np.ndarray) -> np.ndarray:
    """Returns the probability of hair, which includes that of a hat if the parser is unsure about the hat as a whole.

    Stylized hair often looks like a hat, and a decision for each pixel would paste it in fragments.
    """
    hair, hat = probabilities[FaceClass.HAIR], probabilities[FaceClass.HAT]
    hat_share = hat[0] / (hat[0] + hair[0]).clip(0.05)  # in the artwork
    hat_confidence = compute_mean(hat_share, hat[0] * apply_smoothstep(hat_share, 0.3, 0.5))
    return hair + hat * apply_smoothstep(hat_confidence, 0.74, 0.67)


def _select_connected_region(region: np.ndarray, seed: np.ndarray) -> np.ndarray:
    """Returns the pixels in or next to the part of the boolean `region` that is connected to its subset `seed`."""
    selected = seed
    for _ in range(MAX_DILATION_COUNT):
        dilated = _DILATION_MATRIX @ selected.astype(np.float32) @ _DILATION_MATRIX > 0
        previous, selected = selected, dilated & region
        if not may_be_true((selected ^ previous).any()):
            break
    return dilated
