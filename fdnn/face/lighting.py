"""Matching a restored head to the light and colors of its image.

The correction is a smooth gain and a smooth offset, so the restoration's detail is kept. Colors are fields of three
channels in [0, 255]: RGB, or luma and two chroma channels (YCbCr, centered on 0).
"""

import numpy as np
from PIL import Image

from .fields import apply_smoothstep, blur_field, compute_local_mean, compute_mean, convert_to_image, may_be_true
from .masks import HeadMasks

RGB_TO_YCBCR = np.array([(0.299, 0.587, 0.114), (-0.1687, -0.3313, 0.5), (0.5, -0.4187, -0.0813)], np.float32)
YCBCR_TO_RGB = np.linalg.inv(RGB_TO_YCBCR)
MIN_GAIN, MAX_GAIN = 0.4, 1.12
MAX_SKIN_LUMA = 215  # above it, the red channel of skin clips
GAIN_EXPONENT = 0.8  # below 1, since varnish darkens a face more than its light does
# In YCbCr. A larger difference is the style's color, which should not be kept.
MAX_HAIR_CORRECTION = np.float32([12, 20, 20])[:, None, None]
SKIN_HUE = np.array([-0.62, 0.78], np.float32)[:, None, None]  # a unit vector of (Cb, Cr)
MAX_WARMTH_SHIFT = 0.045  # chroma divided by luma
MIN_SKIN_SATURATION = 0.12  # chroma divided by luma

Flag = bool | np.ndarray  # an array only while it is traced


def compute_correction(
    crop_field: np.ndarray, restored_field: np.ndarray, masks: HeadMasks, keep_skin_color: Flag, keep_hair_color: Flag
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the gain and RGB offset that give a restoration the crop's brightness, and its colors at the outline."""
    crop_colors, restored_colors = (_transform_colors(RGB_TO_YCBCR, x) for x in (crop_field, restored_field))
    monochrome = compute_monochrome_score(crop_colors, masks.valid)
    gain = _compute_gain(crop_colors[0], restored_colors[0], masks, monochrome, keep_skin_color, keep_hair_color)
    colors = gain * restored_colors
    difference = crop_colors - colors

    offset = np.zeros_like(colors)
    warmth = (1 - monochrome) * masks.skin * colors[0] * _compute_warmth_shift(crop_colors, colors, masks)
    skin_offset = _compute_skin_chroma_offset(colors, masks, monochrome * (1 - keep_skin_color))
    offset[1:] = skin_offset + (1 - keep_skin_color) * warmth
    # Hair often continues beyond the crop, in the image's color.
    hair_offset = compute_local_mean(difference, masks.hair * masks.valid, 0.05)
    cut_fraction = compute_mean(masks.transition, masks.hair * masks.valid)
    hair_offset[1:] *= (1 - monochrome) * (0.35 + 0.45 * apply_smoothstep(cut_fraction, 0.15, 0.45))
    offset += (1 - keep_hair_color) * masks.hair * hair_offset.clip(-MAX_HAIR_CORRECTION, MAX_HAIR_CORRECTION)
    # In a line drawing, the image's color is blank paper, so only the mask fades.
    transition = masks.transition * (1 - monochrome * _compute_paper_score(difference[0], masks))
    if may_be_true(keep_hair_color | keep_skin_color):  # a requested color reaches closer to the border
        transition **= 1 + 3 * (keep_hair_color * masks.hair + keep_skin_color * masks.skin)
    offset += transition * (compute_local_mean(difference, masks.head * masks.valid + 1e-3, 0.04) - offset)

    # The mask's soft edge includes some generated background, which would form a halo in any other color.
    background_weights = masks.background * masks.valid
    background_colors, background_offset = compute_local_mean(np.stack([colors, difference]), background_weights, 0.03)
    offset += _compute_background_weight(colors, background_colors, masks) * (background_offset - offset)
    return gain, _transform_colors(YCBCR_TO_RGB, offset)


def compute_monochrome_score(colors: np.ndarray, valid: np.ndarray) -> float:
    """Returns 1 if chroma is a linear function of luma, as in gray, sepia or ink on paper, and 0 for full color."""
    mean = compute_mean(colors, valid)
    centered = ((colors - mean) * np.sqrt(valid)).reshape(3, -1)
    covariance = centered @ centered.T / (valid.sum() + 1e-6)
    residual_variance = covariance[1, 1] + covariance[2, 2] - (covariance[0, 1:] ** 2).sum() / (covariance[0, 0] + 1)
    # Relative to luma, so that a dark painting does not count as monochrome.
    residual = np.sqrt(np.maximum(residual_variance, 0)) / (mean[0, 0, 0] + 10)
    return apply_smoothstep(residual, 0.035, 0.02).item()


def _compute_paper_score(luma_difference: np.ndarray, masks: HeadMasks) -> np.ndarray:
    """Returns 1 if the artwork's head is much brighter than the restored one."""
    return apply_smoothstep(compute_mean(luma_difference, masks.alpha * masks.valid), 15, 40)


def _compute_gain(
    crop_luma: np.ndarray,
    restored_luma: np.ndarray,
    masks: HeadMasks,
    monochrome: float,
    keep_skin_color: Flag,
    keep_hair_color: Flag,
) -> np.ndarray:
    """Returns the ratio of the two lumas at a scale that holds the light's direction, but no brushwork."""
    lumas = np.stack([crop_luma, restored_luma]) + 8
    # A drawing's face is as bright as the paper, which says nothing about the light. Highlights must not clip either.
    highlight = (restored_luma * masks.skin).max() + 1
    max_gain = 1 + (1 - monochrome) * ((MAX_SKIN_LUMA / highlight).clip(1, MAX_GAIN) - 1)
    regions = [(1 - masks.hair, keep_skin_color), (masks.hair, keep_hair_color)]
    gain = np.zeros_like(crop_luma)
    for region, keep_color in regions:  # a requested color keeps its mean, and takes only some of the shading
        weights = region * masks.alpha * masks.valid + 1e-6
        crop_mean, restored_mean = compute_local_mean(lumas, weights, 0.13)
        ratio = ((crop_mean / restored_mean) ** GAIN_EXPONENT).clip(MIN_GAIN, max_gain)
        if may_be_true(keep_color):
            ratio = np.where(keep_color, np.sqrt(ratio / compute_mean(ratio, weights)), ratio)
        gain += region * ratio
    return blur_field(gain, 0.012)


def _compute_warmth_shift(crop_colors: np.ndarray, colors: np.ndarray, masks: HeadMasks) -> np.ndarray:
    """Returns a small change of chroma per unit of luma toward the artwork's skin, if that has a natural hue.

    Neutral skin looks purple among warm colors. The limit is far below the cast of a yellowed varnish.
    """
    means = compute_mean(np.stack([crop_colors, colors]), masks.skin * masks.inner_face * masks.valid)
    crop_chroma, chroma = means[:, 1:] / (means[:, :1] + 1)
    cosine = (crop_chroma * SKIN_HUE).sum() / (np.hypot(*crop_chroma) + 1e-3)
    shift = 0.4 * apply_smoothstep(cosine, 0.65, 0.85) * (crop_chroma - chroma)
    shift -= np.minimum(0, (shift * SKIN_HUE).sum()) * SKIN_HUE  # never toward gray
    limit = MAX_WARMTH_SHIFT * apply_smoothstep(np.hypot(*chroma), 0.32, 0.2)  # saturated skin would turn orange
    return shift * np.minimum(1, limit / (np.hypot(*shift) + 1e-6))


def _compute_skin_chroma_offset(colors: np.ndarray, masks: HeadMasks, monochrome: float | np.ndarray) -> np.ndarray:
    """Gives the face's chroma to skin of another hue, such as a green ear, and to skin that a drawing left gray."""
    face = compute_mean(colors, masks.skin * masks.inner_face * masks.valid)
    face_chroma = face[1:] / (face[0] + 1)
    missing_chroma = monochrome * np.maximum(0, MIN_SKIN_SATURATION - (face_chroma * SKIN_HUE).sum()) * SKIN_HUE
    local = compute_local_mean(colors, masks.skin**2, 0.02)
    chroma = local[1:] / (local[0] + 1)
    face_saturation, saturation = np.hypot(*face_chroma) + 1e-3, np.hypot(*chroma) + 1e-3
    cosine = (chroma * face_chroma).sum(0) / (saturation * face_saturation)
    # In a painting, gray is left alone: it is usually a beard or a highlight. So is white in a drawing.
    has_other_hue = apply_smoothstep(cosine, 0.9, 0.7) * apply_smoothstep(saturation, 0.03, 0.08)
    is_gray = apply_smoothstep(saturation / face_saturation, 0.9, 0.4) * apply_smoothstep(local[0] - face[0], 50, 20)
    weight = np.maximum(has_other_hue, 0.8 * monochrome * is_gray)
    offset = (weight * (face_chroma - chroma) + missing_chroma) * np.minimum(local[0], colors[0])
    return apply_smoothstep(masks.skin, 0.3, 0.9) * offset


def _compute_background_weight(colors: np.ndarray, background_colors: np.ndarray, masks: HeadMasks) -> np.ndarray:
    """Returns 1 outside the restored head. Near its outline, which the parser only approximates, color decides."""
    is_near_outline = apply_smoothstep(blur_field(masks.head, 0.025), 0.98, 0.75) * (1 - masks.inner_face)
    distance = np.sqrt((np.square(colors - background_colors) * np.float32([1, 6, 6])[:, None, None]).sum(0))
    return np.maximum(1 - masks.head, is_near_outline * apply_smoothstep(distance, 45, 8))


def apply_correction(image: Image.Image, gain: np.ndarray, offset: np.ndarray) -> Image.Image:
    """Returns `gain * image + offset`. Both fields are upsampled as 8-bit images, which is several times faster."""
    gain_image = convert_to_image(128 * gain, image.width).convert("RGB")
    pixels = np.multiply(np.asarray(image), np.asarray(gain_image), dtype=np.uint16)
    pixels += 64
    pixels >>= 7
    bias = min(max(0, -int(offset.min())), 128)  # leaves the largest range for the offset to white paper
    pixels += np.asarray(convert_to_image(offset + bias, image.width))
    pixels.clip(bias, bias + 255, out=pixels)
    pixels -= bias
    return Image.fromarray(pixels.astype(np.uint8))


def _transform_colors(matrix: np.ndarray, colors: np.ndarray) -> np.ndarray:
    return (matrix @ colors.reshape(3, -1)).reshape(colors.shape)
