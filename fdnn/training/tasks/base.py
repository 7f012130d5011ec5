"""The interface between the trainer and a task."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate.utils import extract_model_from_parallel
from PIL import Image
from torch import Tensor, nn
from torch.optim import Optimizer

from ...styles.rng import Rng
from ..config import RunConfig
from ..context import TrainingContext

# The name of a network, and the named losses whose sum updates it.
Update = tuple[str, dict[str, Tensor]]
# Metrics by name, and an image grid.
Validation = tuple[dict[str, float], Image.Image]
RunMetadata = dict[str, Any]

BUNDLED_MODEL_NAME = "shipped"
LR_WARMUP_STEPS = 50


def resolve_model_name(source: str) -> str | None:
    """The argument of `from_pretrained` for a flag's value: None selects the bundled weights."""
    return None if source == BUNDLED_MODEL_NAME else source


def is_run_saved(directory: Path, run_metadata: RunMetadata) -> bool:
    """Whether `directory`, in the run's output directory, holds a network that was saved at the run's current step."""
    path = directory / "config.json"
    records = json.loads(path.read_text()).get("training") if path.exists() else []
    return bool(records) and records[-1]["steps"] == run_metadata["steps"]


class Task[Config: RunConfig](ABC):
    """Networks, optimizers, losses and validation. A step depends only on its number, so a run resumes anywhere.

    `__init__` sets `model`, `networks` and `optimizers`, on `context.device`. The trainer seeds torch's global RNG
    before it, for weight initialization, and before each step, for dropout. Everything else draws from an `Rng`.
    A task's `step` counts batches, of which gradient accumulation combines several into one update.
    """

    config_class: ClassVar[type[RunConfig]]

    model: Any  # the nn.Module that is averaged and saved; it contains those of `networks` that users get
    networks: dict[str, nn.Module]  # the trainer replaces them with their autocast and distributed wrappers
    optimizers: dict[str, list[Optimizer]]  # by network name
    progress = 0.0  # the fraction of the run that is done with the current step; the trainer sets it

    def __init__(self, config: Config, context: TrainingContext) -> None:
        self.config, self.context, self.device = config, context, context.device

    def get_network(self, name: str) -> nn.Module:
        """Without gradients, it bypasses the distributed wrapper, which must run once per backward pass.

        Each call of the wrapper overwrites the batch norm buffers, which an earlier call's backward pass needs.
        """
        return self.networks[name] if torch.is_grad_enabled() else extract_model_from_parallel(self.networks[name])

    def get_lr_multiplier(self, step: int, progress: float) -> float:
        """The factor on every learning rate: a short warm-up, a plateau, and a linear decay over the last 60%."""
        return min(1, (step + 1) / LR_WARMUP_STEPS) * max(0.02, min(1, (1 - progress) / 0.6))

    @abstractmethod
    def compute_losses(self, step: int, rng: Rng) -> Iterator[Update]:
        """Samples a batch and yields at least one update. The trainer applies each before it requests the next.

        `rng` is keyed by the seed, the rank and `step`.
        """

    @abstractmethod
    def validate(self, model: Any, rng: Rng) -> Validation:
        """Evaluates the EMA copy of `self.model`, without gradients. `rng` has the same key in every call."""

    def save_model(self, model: Any, output_directory: Path, run_metadata: RunMetadata) -> None:
        """Saves the EMA copy of `self.model`. Override this unless it is a `PretrainedModel`."""
        model.config.training = [*self.model.config.training, run_metadata]
        model.config.results = {}  # they were measured on other weights
        # Restarting a finished run does not rewrite its model, whose config may have gained evaluation results.
        if not is_run_saved(output_directory, run_metadata):
            model.save_pretrained(output_directory)
