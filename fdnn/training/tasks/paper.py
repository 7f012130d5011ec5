"""The recipe of "Face Destylization" (Shiri et al. 2017, Sec. III-C and III-D)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.nn import functional as F

from ...models.baselines.paper import PaperDiscriminator, PaperGenerator
from ...styles.rng import Rng
from ..context import TrainingContext
from ..losses import freeze_parameters, gan_fake_loss, gan_real_loss
from .base import Update
from .baseline import BaselineConfig, BaselineTask

PAPER_ROW_COUNT = 30_000  # the epoch of a stream whose length is unknown


@dataclass(frozen=True, kw_only=True)
class PaperTaskConfig(BaselineConfig):
    preset: ClassVar[str] = "paper"

    batch_size: int = 32
    learning_rate: float = 0.001


def get_adversarial_weight(initial_weight: float, epoch: int) -> float:
    return max(initial_weight * 0.995**epoch, initial_weight / 2)  # Eq. 6


class PaperTask(BaselineTask[PaperTaskConfig]):
    config_class = PaperTaskConfig

    def __init__(self, config: PaperTaskConfig, context: TrainingContext) -> None:
        super().__init__(config, context, PaperGenerator)
        if config.adversarial_weight:  # without it, this is the ablation of Fig. 3
            self.networks["discriminator"] = PaperDiscriminator(config.image_size).to(self.device)
        self.optimizers = {  # Eq. 4 and 5
            name: [torch.optim.RMSprop(network.parameters(), config.learning_rate, alpha=0.9, eps=1e-8)]
            for name, network in self.networks.items()
        }
        datasets = self.batches.photo_datasets + self.batches.paired_datasets
        self.row_count = sum(dataset.row_count or PAPER_ROW_COUNT for dataset in datasets)

    def get_epoch(self, step: int) -> int:
        """Counted in the images of one process, so that schedules do not depend on the world size."""
        return step * self.config.batch_size // self.row_count

    def get_lr_multiplier(self, step: int, progress: float) -> float:
        return 0.99 ** self.get_epoch(step)

    def compute_losses(self, step: int, rng: Rng) -> Iterator[Update]:
        config = self.config
        faces, output = self.restore_batch(step, rng)
        losses = {"pixel": F.mse_loss(output, faces.photo)}  # Eq. 1
        if config.adversarial_weight:
            logits = self.networks["discriminator"](torch.cat([faces.photo, output.detach()]))
            real_logits, fake_logits = logits.chunk(2)
            yield "discriminator", {"real": gan_real_loss([real_logits]), "fake": gan_fake_loss([fake_logits])}  # Eq. 2
            with freeze_parameters(self.networks["discriminator"]) as discriminator:
                weight = get_adversarial_weight(config.adversarial_weight, self.get_epoch(step))
                losses["adversarial"] = weight * gan_real_loss([discriminator(output)])  # Eq. 3
        if not config.is_discriminator_warmup(step, self.progress):
            yield "generator", losses
