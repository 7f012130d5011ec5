"""The options of a restoration, and the validation that does not depend on a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, TypedDict, TypeGuard

import numpy as np
from PIL import ImageColor
from torch import Tensor

from .errors import FDNNError

_EXCLUDED_COMPONENTS = {"quality": (), "fast": ("refiner", "upscaler")}
VARIANTS = tuple(_EXCLUDED_COMPONENTS)
FACE_SIZES = (128, 256, 512)
MAX_SEED = 2**63 - 1  # the exported graph takes the seed as int64

Color = str | Sequence[int]  # anything that PIL.ImageColor reads, or three integers from 0 to 255
RGB = tuple[int, int, int]


class RestorationKeywords(TypedDict, total=False):
    """The keyword arguments that `FDNN.destylize` shares with the lower-level methods, besides `strength`."""

    face_size: int | None
    seed: int
    skin_color: Color | None
    hair_color: Color | None
    eye_color: Color | None
    force: bool


@dataclass(frozen=True)
class RestorationOptions:
    """Validated options, with the model's defaults filled in."""

    face_size: int
    strength: float | Tensor | None = None  # None if the generator has no such input
    seed: int = 0
    colors: dict[str, RGB] = field(default_factory=dict)  # the requested ones, by parameter name
    force: bool = False


def get_excluded_components(variant: str) -> tuple[str, ...]:
    if variant not in VARIANTS:
        raise FDNNError(f"variant must be {' or '.join(map(repr, VARIANTS))}, not {variant!r}.")
    return _EXCLUDED_COMPONENTS[variant]


def validate_strength(strength: float | Tensor) -> None:
    values = strength.flatten().tolist() if isinstance(strength, Tensor) else [strength]
    if not all(isinstance(value, Real) and 0 <= float(value) <= 1 for value in values):
        raise FDNNError(f"strength must be from 0 (faithful) to 1 (most photographic), not {strength!r}.")


def parse_face_size(face_size: int, supported_sizes: Sequence[int]) -> int:
    if not _is_integer(face_size) or face_size not in supported_sizes:
        raise FDNNError(f"face_size must be one of {', '.join(map(str, supported_sizes))}, not {face_size!r}.")
    return int(face_size)


def parse_seed(seed: int) -> int:
    if not _is_integer(seed) or not 0 <= int(seed) <= MAX_SEED:
        raise FDNNError(f"seed must be an integer from 0 to 2**63 - 1, not {seed!r}.")
    return int(seed)


def parse_force(force: bool) -> bool:
    if not isinstance(force, bool | np.bool_):
        raise FDNNError(f"force must be True or False, not {force!r}.")
    return bool(force)


def parse_color(name: str, color: Color) -> RGB:
    """Returns the value of the parameter `name` as RGB. The alpha of a color string is ignored."""
    try:
        channels = ImageColor.getrgb(color.strip())[:3] if isinstance(color, str) else tuple(color)
    except (TypeError, ValueError):
        channels = ()
    if len(channels) != 3 or not all(_is_integer(value) and 0 <= value <= 255 for value in channels):
        raise FDNNError(
            f"{name} must be a color such as '#8d5524' or 'brown', or three integers from 0 to 255, not {color!r}."
        )
    return int(channels[0]), int(channels[1]), int(channels[2])


def validate_selection(max_faces: int | None, face_indices: Sequence[int] | None) -> None:
    if max_faces is not None and (not isinstance(max_faces, Integral) or max_faces < 1):
        raise FDNNError(f"max_faces must be a positive integer, or None for all faces, not {max_faces!r}.")
    if face_indices is None:
        return
    indices = face_indices.tolist() if isinstance(face_indices, np.ndarray) else face_indices
    if not (isinstance(indices, Sequence | set) and indices and all(_is_integer(i) and i >= 0 for i in indices)):
        raise FDNNError(
            "face_indices must be a list of integers from 0 (the largest face), or None for all faces, "
            f"not {face_indices!r}."
        )


def select_faces[FaceT](
    faces: Sequence[FaceT], max_faces: int | None = None, face_indices: Sequence[int] | None = None
) -> list[FaceT]:
    """Returns the faces at `face_indices`, once each and in their original order, and at most `max_faces` of them."""
    if face_indices is None:
        return list(faces[:max_faces])
    indices = sorted(set(map(int, face_indices)))
    if indices[-1] >= len(faces):
        raise FDNNError(
            f"face_indices has {indices[-1]}, but the number of detected faces is {len(faces)}. "
            f"Use indices below {len(faces)}, where 0 is the largest face."
        )
    return [faces[index] for index in indices[:max_faces]]


def _is_integer(value: Any) -> TypeGuard[int]:
    return isinstance(value, Integral) and not isinstance(value, bool)
