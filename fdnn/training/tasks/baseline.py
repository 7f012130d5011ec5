"""What the recipes of the paper and of pix2pix share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...data.faces import FaceBatch
from ...models.pretrained import PretrainedModel
from ...pipeline import FDNN
from ...styles.rng import Rng
from ..adversarial import AdversarialConfig
from ..config import StyleConfig
from ..context import TrainingContext
from .pipeline import PipelineTask, load_initial_pipeline


@dataclass(frozen=True, kw_only=True)
class BaselineConfig(AdversarialConfig, StyleConfig):
    adversarial_weight: float = 0.01
    ema_decay: float = 0.0


class BaselineTask[Config: BaselineConfig](PipelineTask[Config]):
    """Trains a generator whose only input is the image."""

    def __init__(self, config: Config, context: TrainingContext, generator_class: type[PretrainedModel]) -> None:
        pipeline = load_initial_pipeline(config, generator_class) or FDNN(
            generator_class(generator_class.config_class(image_size=config.image_size))  # type: ignore[call-arg]
        )
        super().__init__(config, context, pipeline, ("generator",))

    def restore_batch(self, step: int, rng: Rng) -> tuple[FaceBatch, Tensor]:
        """A batch, and the generator's output for it. That has no gradient during the discriminator's warm-up."""
        faces = self.batches.make_batch(self.config.batch_size, step, rng)
        with torch.set_grad_enabled(not self.config.is_discriminator_warmup(step, self.progress)):
            return faces, torch.lerp(faces.photo, self.get_network("generator")(faces.stylized), faces.valid_mask)
