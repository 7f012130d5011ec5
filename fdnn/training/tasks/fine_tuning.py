"""Teaching a trained generator the style of a few pairs, while it keeps its outputs for other styles."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from ...data.transforms import random_flip_affine
from ...errors import FDNNError
from ...models.generator import Generator
from ...styles import ops
from ...styles.rng import Rng
from ..backbones import DEFAULT_RESNET, ResNetFeatures
from ..batches import PAIRS_SOURCE, SOURCE_WEIGHTS, BatchGenerator
from ..conditioning import sample_conditioning
from ..config import StyleConfig, option
from ..context import TrainingContext
from ..distillation import load_teacher
from ..losses import perceptual_loss
from ..optim import make_optimizers
from ..paired import ReconstructionConfig, compute_reconstruction_losses
from ..sampling import get_normalized_landmarks
from .base import BUNDLED_MODEL_NAME, Update
from .pipeline import PipelineTask, load_pipeline


@dataclass(frozen=True, kw_only=True)
class FineTuningTaskConfig(ReconstructionConfig, StyleConfig):
    preset: ClassVar[str] = "fine-tune"

    init_from: str = BUNDLED_MODEL_NAME
    batch_size: int = 12
    learning_rate: float = 0.0004
    ema_decay: float = 0.98
    perceptual_weight: float = option(1.5, "weight of the perceptual loss", flag="--perceptual", allow_zero=True)
    backbone: str = option(DEFAULT_RESNET, "ResNet-18's weights: a Hub id or a safetensors file", is_path=True)
    replay_weight: float = option(2.0, "weight of the distance from the initial model's outputs for other styles")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size < 2:
            raise FDNNError(f"--batch-size cannot be {self.batch_size}: half of it is other styles. Give at least 2.")


class FineTuningTask(PipelineTask[FineTuningTaskConfig]):
    """Half of a batch is pairs. The other half replays other styles, with the initial model's outputs as targets.

    True photos as the targets of that half would make the generator memorize the few subjects.
    """

    config_class = FineTuningTaskConfig

    def __init__(self, config: FineTuningTaskConfig, context: TrainingContext) -> None:
        pipeline = load_pipeline(config.init_from, Generator, config.image_size)
        batches = BatchGenerator(config, context, SOURCE_WEIGHTS | {PAIRS_SOURCE: 0}, include_paired_photos=True)
        if not batches.paired_datasets:
            raise FDNNError(
                f"--preset fine-tune needs pairs, but --dataset {' '.join(config.datasets)} has only photos."
            )
        super().__init__(config, context, pipeline, ("generator",), batches)
        self.teacher = load_teacher(config.init_from, config.image_size, self.device)
        self.optimizers = {"generator": make_optimizers(self.model["generator"], context, config.learning_rate)}
        if config.perceptual_weight:
            self.extract_features = context.with_autocast(context.move_to_device(ResNetFeatures(config.backbone)))

    def compute_losses(self, step: int, rng: Rng) -> Iterator[Update]:
        config, pair_count = self.config, self.config.batch_size // 2
        for module in self.model.modules():  # the statistics of one style would replace those of all the others
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        pairs = random_flip_affine(self.batches.load_faces(pair_count, step, paired=True), rng)
        replay = self.batches.make_batch(config.batch_size - pair_count, step, rng)
        inputs = torch.cat([pairs.stylized, self._diversify_styles(replay.stylized, rng)])
        strength, conditioning = rng.rand(len(inputs)), {}
        if self.teacher.config.conditioning:
            landmarks = torch.cat([get_normalized_landmarks(faces) for faces in (pairs, replay)])
            photos = torch.cat([pairs.photo, replay.photo])
            conditioning = sample_conditioning(photos, photos.roll(1, 0), landmarks, rng)
            conditioning["latent"][:pair_count] = 0  # it is a random one, which only the teacher's targets reflect
        output, replay_output = self.networks["generator"](inputs, strength, **conditioning).tensor_split([pair_count])
        replay_conditioning = {name: values[pair_count:] for name, values in conditioning.items()}
        target = self.context.with_autocast(self.teacher)(
            inputs[pair_count:], strength[pair_count:], **replay_conditioning
        )
        replay_losses = compute_reconstruction_losses(
            replay_output, target, torch.ones_like(target[:, :1]), config, False
        )
        losses = compute_reconstruction_losses(
            output, pairs.photo, pairs.valid_mask, config, config.perceptual_weight > 0
        )
        losses["replay"] = config.replay_weight * torch.stack(list(replay_losses.values())).sum()
        if config.perceptual_weight:
            features = self.extract_features(torch.lerp(pairs.photo, output, pairs.valid_mask))
            losses["perceptual"] = config.perceptual_weight * perceptual_loss(
                features, self.extract_features(pairs.photo)
            )
        yield "generator", losses

    @torch.no_grad()
    def _diversify_styles(self, images: Tensor, rng: Rng) -> Tensor:
        """Strong augmentation stands in for neural styles, and `--art` supplies real paintings."""
        sampler = self.batches.sampler
        images = ops.random_apply(0.5, sampler.augment_strongly, images, rng)
        if not len(sampler.painting_crops):
            return images
        return ops.random_select(0.3, ops.sample_images(sampler.painting_crops, len(images), rng), images, rng)
