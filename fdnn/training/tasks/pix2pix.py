"""The recipe of pix2pix (Isola et al. 2017), the paper's strongest baseline."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from accelerate.utils import extract_model_from_parallel
from torch.nn import functional as F

from ...models.baselines.pix2pix import PatchDiscriminator, UNetGenerator
from ...styles.rng import Rng
from ..config import option
from ..context import TrainingContext
from ..losses import freeze_parameters, gan_fake_loss, gan_real_loss
from .base import Update
from .baseline import BaselineConfig, BaselineTask


@dataclass(frozen=True, kw_only=True)
class Pix2PixTaskConfig(BaselineConfig):
    preset: ClassVar[str] = "pix2pix"

    batch_size: int = 4
    learning_rate: float = 0.0002
    # With adversarial_weight 0.01, this equals pix2pix's L1 weight of 100 on images in [-1, 1].
    l1_weight: float = option(2.0, "weight of the L1 pixel error")


class Pix2PixTask(BaselineTask[Pix2PixTaskConfig]):
    config_class = Pix2PixTaskConfig

    def __init__(self, config: Pix2PixTaskConfig, context: TrainingContext) -> None:
        super().__init__(config, context, UNetGenerator)
        if config.adversarial_weight:
            self.networks["discriminator"] = context.move_to_device(PatchDiscriminator())
        self.optimizers = {
            name: [torch.optim.Adam(network.parameters(), config.learning_rate, (0.5, 0.999), fused=True)]
            for name, network in self.networks.items()
        }

    def get_lr_multiplier(self, step: int, progress: float) -> float:
        return min(1, 2 * (1 - progress))  # constant, then a linear decay to 0 over the second half

    def compute_losses(self, step: int, rng: Rng) -> Iterator[Update]:
        config = self.config
        faces, output = self.restore_batch(step, rng)
        losses = {"pixel": config.l1_weight * F.l1_loss(output, faces.photo)}
        if config.adversarial_weight:
            discriminator = self.networks["discriminator"]
            real_pair, fake_pair = (torch.cat([faces.stylized, images], 1) for images in (faces.photo, output))
            real_logits = discriminator(real_pair)
            fake_logits = extract_model_from_parallel(discriminator)(fake_pair.detach())  # see `get_network`
            yield "discriminator", {"real": gan_real_loss([real_logits]) / 2, "fake": gan_fake_loss([fake_logits]) / 2}
            with freeze_parameters(discriminator) as frozen_discriminator:
                losses["adversarial"] = config.adversarial_weight * gan_real_loss([frozen_discriminator(fake_pair)])
        if not config.is_discriminator_warmup(step, self.progress):
            yield "generator", losses
