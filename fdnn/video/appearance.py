"""One appearance for each track: the aligned face changes only where its input does, and keeps its colors.

`ChangeDetector` needs only inputs, so the networks can run on several frames at once. `Appearance` merges the results.
"""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageChops

from ..face.alignment import get_scale
from ..face.fields import FIELD_SIZE, apply_smoothstep, blur_field, compute_mean, convert_to_field, convert_to_image
from ..face.masks import compute_class_probabilities, make_head_mask
from ..face.padding import compute_padding_distance
from ..models.face_parser import FaceClass
from ..restoration import GeneratedFace

MIN_HIGHLIGHT = 96  # a darker key crop is brightened to this level for the networks
MIN_GAIN = 0.02
# A local difference, in levels above the noise, from which the face starts to update, and at which it is replaced.
CHANGE_RANGE = (2.0, 7.0)
NOISE_PEAK_RATIO, MAX_NOISE_PEAK = 3.0, 5.0
POSITION_TOLERANCE = 0.25  # in field pixels: a smaller shift of an edge is a registration error
MIN_UPDATE_WEIGHT = 0.15  # if no pixel's weight reaches it, the networks do not run
UPDATE_RATE = 0.02  # of the track's colors and hat margin, for each generated frame
COLOR_OFFSET = 20  # bounds the gain of dark colors
COLOR_REGIONS = ((FaceClass.SKIN, FaceClass.NECK), (FaceClass.HAIR,))


@dataclass(frozen=True, eq=False)
class Exposure:
    """The frame's levels are `gain` times the track's, plus an RGB `bias`, which a fade to white or a color needs."""

    gain: float
    bias: np.ndarray

    def apply(self, image: Image.Image) -> Image.Image:
        return _map_levels(image, self.gain, self.bias)

    def remove(self, image: Image.Image) -> Image.Image:
        return _map_levels(image, 1 / self.gain, -self.bias / self.gain)


class ChangeDetector:
    """Compares each aligned crop of a track with the input that the current face was generated from."""

    def __init__(self, key_crop: Image.Image) -> None:
        highlight = np.percentile(np.asarray(key_crop), 99)
        self.key_crop = _map_levels(key_crop, MIN_HIGHLIGHT / np.clip(highlight, 12, MIN_HIGHLIGHT), np.zeros(3))
        self._key_field = convert_to_field(self.key_crop)
        self._reference = self._key_field.copy()

    def compare_crop(
        self, crop: Image.Image, affine_matrix: np.ndarray, image_size: tuple[int, int]
    ) -> tuple[Exposure, np.ndarray | None]:
        """Returns the crop's exposure, and a field of update weights, or None if only noise has changed."""
        field = convert_to_field(crop)
        exposure = self._estimate_exposure(field)
        difference = (field - exposure.bias[:, None, None]) / exposure.gain - self._reference
        # A small face's noise spans several field pixels. Edge padding stretches noise into streaks.
        sigma = 0.012 * max(1, round(FIELD_SIZE * 1.5 / get_scale(affine_matrix)))
        is_valid = compute_padding_distance(affine_matrix, image_size) < 0
        slope = np.hypot(*np.gradient(blur_field(self._reference, sigma), axis=(1, 2)))
        magnitude = np.abs(blur_field(difference * is_valid, sigma))
        excess = (magnitude - POSITION_TOLERANCE * slope).clip(0)
        total_change, change = exposure.gain * blur_field(np.stack([magnitude, excess]).mean(1), 0.012)
        noise_level = np.percentile(np.where(is_valid, total_change, 255), 10)  # most of a moving face changes
        change -= min(NOISE_PEAK_RATIO * noise_level, MAX_NOISE_PEAK)
        weights = apply_smoothstep(change, *CHANGE_RANGE)
        if (weights * make_head_mask(FIELD_SIZE, 0.8, 1.0)).max() < MIN_UPDATE_WEIGHT:
            return exposure, None
        weights = np.minimum(2 * blur_field(weights, 0.02), weights.max())  # a feature is wider than its change
        self._reference += weights * difference
        return exposure, weights

    def _estimate_exposure(self, field: np.ndarray) -> Exposure:
        """Matches the mean and the contrast of the key crop, robustly, so that a moving mouth changes neither."""
        fields, prior = blur_field(np.stack([field, self._key_field]), 0.02), make_head_mask(FIELD_SIZE, 0.5, 0.9)
        weights = prior
        for _ in range(3):
            means = compute_mean(fields, weights)
            centered = fields - means
            variance, key_variance = compute_mean(np.square(centered), weights).reshape(2, 3).sum(1)
            gain = float(np.clip(np.sqrt(variance / (key_variance + 1e-3)), MIN_GAIN, 2))
            residual = np.abs(centered[0] - gain * centered[1]).sum(0)
            weights = prior / (1 + np.square(residual / (compute_mean(residual, weights) + 1)))
        gain = min(gain, 1)
        return Exposure(gain, (means[0] - gain * means[1]).ravel().clip(0, 255 * (1 - gain)))


class Appearance:
    """The current face of a track, at the exposure of its key crop."""

    def __init__(self, face: GeneratedFace) -> None:
        self.face = face
        self._region_colors = _measure_regions(face)[1]
        self._hat_margin = _measure_hat_margin(face)

    def merge_face(self, face: GeneratedFace, weights: np.ndarray) -> None:
        """Blends in `face` under the field `weights`, with the track's skin and hair colors."""
        regions, colors = _measure_regions(face)
        self._region_colors += UPDATE_RATE * (colors - self._region_colors)
        log_gain = np.einsum("rhw,rc->chw", regions, np.log(self._region_colors / colors))
        offset = (convert_to_field(face.restored) + COLOR_OFFSET) * np.expm1(log_gain)
        size = face.restored.width
        restored = ImageChops.add(face.restored, convert_to_image(128 + offset, size), offset=-128)

        # Hair that the parser may take for a hat would otherwise be pasted in some frames only.
        logits, hat_margin = face.logits.copy(), _measure_hat_margin(face)
        self._hat_margin += UPDATE_RATE * (hat_margin - self._hat_margin)
        logits[0, FaceClass.HAT] += (self._hat_margin - hat_margin) / 2
        logits[0, FaceClass.HAIR] -= (self._hat_margin - hat_margin) / 2

        crop_mask, logits_mask = (convert_to_image(255 * weights, x) for x in (face.crop.width, face.logits.shape[-1]))
        self.face = GeneratedFace(
            Image.composite(face.crop, self.face.crop, crop_mask),
            Image.composite(restored, self.face.restored, convert_to_image(255 * weights, size)),
            self.face.logits + np.asarray(logits_mask) / np.float32(255) * (logits - self.face.logits),
        )


def _measure_regions(face: GeneratedFace) -> tuple[np.ndarray, np.ndarray]:
    """Returns a field of probabilities and a mean RGB color, plus `COLOR_OFFSET`, for each of `COLOR_REGIONS`."""
    probabilities, field = compute_class_probabilities(face.logits[1]), convert_to_field(face.restored)
    regions = blur_field(np.stack([probabilities[list(classes)].sum(0) for classes in COLOR_REGIONS]), 0.012)
    return regions, np.stack([compute_mean(field, region**2 + 1e-4).ravel() for region in regions]) + COLOR_OFFSET


def _measure_hat_margin(face: GeneratedFace) -> float:
    """Returns the mean log odds of hat against hair, where the input has either."""
    hat, hair = compute_class_probabilities(face.logits[0])[[FaceClass.HAT, FaceClass.HAIR]]
    return compute_mean(np.log(hat / hair), np.square(hat + hair) + 1e-4).item()


def _map_levels(image: Image.Image, gain: float, bias: np.ndarray) -> Image.Image:
    return image.point((gain * np.arange(256) + bias[:, None]).round().clip(0, 255).astype(int).ravel().tolist())
