"""Targets for painting crops from a frozen teacher, in place of `unpaired.make_pseudo_target`."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..errors import FDNNError
from ..models.generator import Generator
from ..pipeline import FDNN
from .config import RunConfig, option
from .tasks.base import resolve_model_name


@dataclass(frozen=True, kw_only=True)
class DistillationConfig(RunConfig):
    teacher: str | None = option(None, "a model, named like --init-from, that provides targets for --art", is_path=True)
    teacher_weight: float = option(0.6, "weight of the teacher's targets, relative to true photos", allow_zero=True)
    # Lower than unpaired_adversarial_weight, because the teacher was itself trained adversarially.
    teacher_adversarial_weight: float = option(
        3.0, "factor on --adversarial for paintings at strength 1, with --teacher", allow_zero=True
    )
    teacher_downsample_probability: float = option(
        0.3, "probability that the student's input is downsampled and the teacher's is not", allow_zero=True, maximum=1
    )


def load_teacher(source: str, image_size: int, device: torch.device) -> Generator:
    teacher = FDNN.from_pretrained(resolve_model_name(source), backend="torch").generator
    if not isinstance(teacher, Generator) or teacher.config.image_size != image_size:
        raise FDNNError(f"--teacher {source} must be a model of --preset default and of --size {image_size}.")
    return teacher.to(device).eval().requires_grad_(False)


@torch.no_grad()
def make_distillation_target(
    teacher: nn.Module, paintings: Tensor, restyled_prediction: Tensor, strength: Tensor
) -> Tensor:
    """A more photographic result than one pass of `teacher` gives, for the student to learn in one pass.

    The teacher's input is interpolated toward its own `restyled_prediction` (see `unpaired.predict_restyled`), and
    averaging with the horizontally flipped pass cancels asymmetric errors.
    """
    inputs = torch.lerp(paintings, restyled_prediction, 0.8 * strength.sqrt().view(-1, 1, 1, 1))
    return ((teacher(inputs, strength) + teacher(inputs.flip(3), strength).flip(3)) / 2).clamp(0, 1)
