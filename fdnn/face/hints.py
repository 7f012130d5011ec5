"""Sparse color hints that give a generated face a requested skin, hair or eye color.

Everything here is a tensor operation without data-dependent control flow, so that the ONNX export shares it.
"""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..models.face_parser import FaceClass
from ..models.layers import get_chroma, get_luma
from .alignment import TEMPLATE, make_pixel_grid

COLOR_NAMES = ("skin_color", "hair_color", "eye_color")
UNSET_COLOR = (-1.0, -1.0, -1.0)

HINT_DENSITY = 0.08  # training samples densities from 0.0012 to 0.12
# Added to both terms of a ratio, so that the gain stays bounded and does not amplify the noise of black hair.
GAIN_OFFSET = 0.08
SPECULAR_FRACTION = 0.6  # of the luma above a region's mean
HIGHLIGHT_KNEE = 0.8
MAX_HUE_FRACTION = 0.75  # of a pixel's deviation from its region's hue, which is removed
PARSER_TEMPERATURE = 0.4  # below 1, so that the interior of a region receives its full gain
# The exponent of each region's gain, by class. Brows and glasses are partly skin at the resolution of the hints.
SKIN_EXPONENTS = {FaceClass.SKIN: 1.0, FaceClass.NECK: 1.0, FaceClass.BROWS: 0.7, FaceClass.GLASSES: 0.8}
IRIS_EXPONENT = 0.7  # below 1, since the measured disk includes the pupil, which is darker than the iris
LIP_EXPONENT = 0.8  # of the skin's gain
LIP_REDNESS_RANGE = (0.12, 0.24)  # of (R - G) / R. Teeth are below it, and keep their color
# The remaining lengths are fractions of the crop's side.
CHEEK_BOXES = np.array([(42, 72, 52, 84), (76, 72, 86, 84)]) / 128  # (x0, y0, x1, y1), as in the cheek color error
IRIS_RADIUS = 0.0235  # that of the hints in training
IRIS_SEARCH_SIGMA = 0.035  # around the template's eyes
IRIS_DARKNESS_POWER = 4  # the iris is the darkest part of the eye
EPSILON = 1e-3


def stack_colors(colors: Mapping[str, Sequence[int]]) -> Tensor:
    """Converts 8-bit RGB colors by name to the `colors` of `make_color_hints`."""
    return torch.tensor([[v / 255 for v in colors[name]] if name in colors else UNSET_COLOR for name in COLOR_NAMES])


def make_color_hints(faces: Tensor, class_logits: Tensor, colors: Tensor) -> Tensor:
    """Returns the generator's `hints`, N x 4 x S/2 x S/2, which are empty if no color is set.

    `faces` is its output without hints, N x 3 x S x S in [0, 1], and `class_logits` the face parser's output for them,
    at the same size. `colors` is 3 x 3: RGB in [0, 1] in the order of `COLOR_NAMES`, or negative if unset.

    Regions without a requested color are hinted with their own colors, which holds them in place.
    """
    pixels, probabilities = (F.avg_pool2d(x, 2) for x in (faces, _sharpen_classes(class_logits)))
    recolored, iris_disks = _apply_region_gains(pixels, probabilities, colors)
    mask = torch.maximum(iris_disks, pixels.new_tensor(_make_hint_pattern(pixels.shape[3])))
    mask = mask * (colors.amin(1) >= 0).to(pixels.dtype).amax(0)
    return torch.cat([recolored * mask, mask], 1)


def correct_colors(faces: Tensor, class_logits: Tensor, colors: Tensor) -> Tensor:
    """Removes the color error that remains after the generator has followed the hints. See `make_color_hints`."""
    return _apply_region_gains(faces, _sharpen_classes(class_logits), colors)[0]


def _sharpen_classes(class_logits: Tensor) -> Tensor:
    return (class_logits / PARSER_TEMPERATURE).softmax(1)


def _apply_region_gains(pixels: Tensor, probabilities: Tensor, colors: Tensor) -> tuple[Tensor, Tensor]:
    """Applies to each region the gain that takes its mean to the requested color, which keeps the shading.

    Darkened skin keeps its highlights, and lightened skin does not clip. Also returns the disks of `_locate_irises`.
    """
    size, classes = pixels.shape[3], probabilities.split(1, 1)
    iris_disks = _locate_irises(pixels, classes[FaceClass.EYES])
    irises = iris_disks * (classes[FaceClass.EYES] + classes[FaceClass.GLASSES])
    skin = sum(exponent * classes[index] for index, exponent in SKIN_EXPONENTS.items())
    skin = skin * (1 - irises) + LIP_EXPONENT * classes[FaceClass.MOUTH] * _estimate_lip_weight(pixels)
    cheeks = pixels.new_tensor(_make_cheek_mask(size)) * (classes[FaceClass.SKIN] + EPSILON)
    hair = classes[FaceClass.HAIR]

    luma, is_set = get_luma(pixels), (colors.amin(1) >= 0).to(pixels.dtype)
    # People name the color of lit hair. Its mean includes deep shadows, so matching that would make it glow.
    regions = [(skin, cheeks), (hair, hair * (luma + GAIN_OFFSET) ** 2), (IRIS_EXPONENT * irises, irises)]
    log_gain, highlights = torch.zeros_like(pixels), torch.zeros_like(luma)
    for index, (exponent, sample_weight) in enumerate(regions):
        requested, weight = colors[index].clamp(0, 1).reshape(1, 3, 1, 1), is_set[index] * exponent
        mean = _compute_weighted_mean(pixels, sample_weight)
        log_gain = log_gain + weight * _compute_log_gain(pixels, mean, requested)
        highlights = highlights + weight * (luma - get_luma(mean)).clamp(min=0)
    gain = log_gain.exp()
    recolored = (pixels + GAIN_OFFSET) * gain - GAIN_OFFSET
    # A highlight is reflected at the surface, so pigment does not darken it.
    recolored = recolored + SPECULAR_FRACTION * (1 - get_luma(gain)).clamp(min=0) * highlights
    white_level = (1 + GAIN_OFFSET) * gain.amax(1, keepdim=True) - GAIN_OFFSET
    return _compress_highlights(recolored, white_level.clamp(min=1)).clamp(0, 1), iris_disks


def _compute_log_gain(pixels: Tensor, mean: Tensor, requested: Tensor) -> Tensor:
    """Takes `mean` to `requested`.

    Under a large change, pixels that are bluer than the mean would turn green or purple, so they move toward its hue.
    Redder ones, such as shadows and lips, keep their difference.
    """
    log_gain, deviation = (((x + GAIN_OFFSET) / (mean + GAIN_OFFSET)).log() for x in (requested, pixels))
    hue_fraction = (2 * log_gain.abs().amax(1, keepdim=True)).clamp(max=MAX_HUE_FRACTION)
    is_bluer = (30 * (deviation[:, 2:] - deviation[:, :1])).sigmoid()
    return log_gain - is_bluer * hue_fraction * get_chroma(deviation)


def _compress_highlights(pixels: Tensor, white_level: Tensor) -> Tensor:
    """Maps a largest channel of `white_level` to 1 and keeps the hue. It changes nothing where that level is 1."""
    value = pixels.amax(1, keepdim=True).clamp(min=HIGHLIGHT_KNEE)
    excess, slope = value - HIGHLIGHT_KNEE, 1 / (1 - HIGHLIGHT_KNEE) - 1 / (white_level - HIGHLIGHT_KNEE)
    return pixels * (HIGHLIGHT_KNEE + excess / (1 + slope * excess)) / value


def _locate_irises(pixels: Tensor, eye_probability: Tensor) -> Tensor:
    """Returns N x 1 x H x W: 1 on a disk at each iris, which stays at the template's position if no eye is visible."""
    grid = pixels.new_tensor(make_pixel_grid(pixels.shape[3]).transpose(2, 0, 1)[None])
    evidence = eye_probability * (1 - get_luma(pixels)) ** IRIS_DARKNESS_POWER + EPSILON**2
    disks = []
    for eye in TEMPLATE[:2]:
        squared_distance = (grid - pixels.new_tensor(eye.reshape(1, 2, 1, 1))).square().sum(1, keepdim=True)
        prior = (-0.5 * squared_distance / IRIS_SEARCH_SIGMA**2).clamp(min=-25).exp()  # the clamp prevents denormals
        center = _compute_weighted_mean(grid, evidence * prior)
        disks.append((grid - center).square().sum(1, keepdim=True) < IRIS_RADIUS**2)
    return (disks[0] | disks[1]).to(pixels.dtype)


def _estimate_lip_weight(pixels: Tensor) -> Tensor:
    low, high = LIP_REDNESS_RANGE
    redness = (pixels[:, :1] - pixels[:, 1:2]) / (pixels[:, :1] + EPSILON)
    return ((redness - low) / (high - low)).clamp(0, 1)


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Returns N x C x 1 x 1, which is 0 for an empty region."""
    return (values * weights).sum((2, 3), keepdim=True) / weights.sum((2, 3), keepdim=True).clamp(min=EPSILON**3)


@cache
def _make_cheek_mask(size: int) -> np.ndarray:
    grid = make_pixel_grid(size)[:, :, None]
    return np.asarray(((grid > CHEEK_BOXES[:, :2]) & (grid < CHEEK_BOXES[:, 2:])).all(3).any(2), np.float32)


@cache
def _make_hint_pattern(size: int) -> np.ndarray:
    """Returns the hinted pixels, size x size. NumPy guarantees that `RandomState` never changes its sequence."""
    return (np.random.RandomState(0).random_sample((size, size)) < HINT_DENSITY).astype(np.float32)
