"""The default recipe: reconstruction, perceptual and adversarial losses, on pairs and on unpaired paintings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, cast

import torch
from torch import Tensor

from ...data.faces import FaceBatch
from ...errors import FDNNError
from ...face.geometry import TEMPLATE
from ...models.generator import Generator, GeneratorConfig
from ...models.photo_classifier import PhotoClassifier
from ...pipeline import FDNN
from ...styles import degradations, ops
from ...styles.rng import Rng
from .. import adversarial, unpaired
from ..backbones import PerceptualFeatures
from ..batches import BatchGenerator
from ..conditioning import iris_color_loss, sample_conditioning
from ..config import StyleConfig, option
from ..context import TrainingContext
from ..distillation import DistillationConfig, load_teacher, make_distillation_target
from ..fidelity import FidelityConfig, build_fidelity_loss
from ..losses import perceptual_loss
from ..optim import make_discriminator_optimizers, make_optimizers
from ..paired import ReconstructionConfig, compute_reconstruction_losses
from ..sampling import compute_row_weights, get_normalized_landmarks
from . import photo_classifier
from .base import Update
from .pipeline import PipelineTask, load_initial_pipeline


@dataclass(frozen=True, kw_only=True)
class GeneratorTaskConfig(
    FidelityConfig,
    DistillationConfig,
    unpaired.UnpairedConfig,
    ReconstructionConfig,
    adversarial.FeatureLossConfig,
    StyleConfig,
):
    preset: ClassVar[str] = "default"

    channels: tuple[int, ...] = option((32, 64, 128, 192), "channels of each downsampling stage", flag="--widths")
    depth: int = option(GeneratorConfig.depth, "mixer blocks in the bottleneck")
    conditioning: bool = option(False, "add the inputs behind skin_color, hair_color, eye_color and seed")
    balance: bool = option(False, "sample more closed mouths, turned heads and dark skin; reads every row first")
    photo_classifier_interval: int = option(
        3, "steps between updates of the photo classifier; 0 freezes it", flag="--gate-every", allow_zero=True
    )


@dataclass
class RestoredBatch:
    """One forward pass of the generator. `output` and `strength` cover `faces`, followed by `paintings`."""

    faces: FaceBatch
    paintings: Tensor
    strength: Tensor
    output: Tensor
    teacher_target: Tensor | None  # for `paintings`

    def split(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The paired and the unpaired part of `values`."""
        return values[: len(self.faces.photo)], values[len(self.faces.photo) :]

    def split_output(self) -> tuple[Tensor, Tensor]:
        """The restored pairs, with their photos' pixels in the edge padding, and the restored paintings."""
        restored_pairs, restored_paintings = self.split(self.output)
        return torch.lerp(self.faces.photo, restored_pairs, self.faces.valid_mask), restored_paintings


@dataclass
class BatchFeatures:
    """Backbone features of one crop of a `RestoredBatch`."""

    crop: tuple[slice, ...]
    real: list[Tensor]  # of the photos
    fake: list[Tensor]  # of the whole output


class GeneratorTask(PipelineTask[GeneratorTaskConfig]):
    config_class = GeneratorTaskConfig

    def __init__(self, config: GeneratorTaskConfig, context: TrainingContext) -> None:
        pipeline = load_initial_pipeline(config, Generator) or FDNN(
            Generator(GeneratorConfig(config.image_size, config.channels, config.depth))
        )
        has_trained_classifier = pipeline.photo_classifier is not None
        pipeline.photo_classifier = pipeline.photo_classifier or PhotoClassifier()
        generator = cast(Generator, pipeline.generator)
        if config.conditioning and not generator.config.conditioning:
            generator.add_conditioning()
        self.uses_conditioning = generator.config.conditioning
        batches = BatchGenerator(config, context, get_row_weights=compute_row_weights if config.balance else None)
        super().__init__(config, context, pipeline, ("generator", "photo_classifier"), batches)
        self.template = torch.from_numpy(TEMPLATE).float().to(self.device)
        self.optimizers = {
            "generator": make_optimizers(self.networks["generator"], context, config.learning_rate),
            "photo_classifier": photo_classifier.make_classifier_optimizers(self.networks["photo_classifier"], context),
        }
        # Without paintings among its negatives, a trained classifier would learn to take them for photographs.
        can_train_classifier = len(batches.painting_crops) or not has_trained_classifier
        self.classifier_interval = config.photo_classifier_interval if can_train_classifier else 0
        if not self.classifier_interval:
            self.updated_components = ("generator",)
        else:  # updates on faces alone invalidate the logits of context crops
            pipeline.photo_classifier.config.context_weight = 0.0
        if config.perceptual_weight or config.adversarial_weight:
            backbone = context.move_to_device(PerceptualFeatures(config.backbone, config.texture_backbone))
            self.extract_features = context.with_autocast(backbone)
        if config.adversarial_weight:
            discriminator = adversarial.build_discriminator(backbone.discriminator_heads, context, config.init_from)
            self.networks["discriminator"] = discriminator
            self.optimizers["discriminator"] = make_discriminator_optimizers(discriminator, context)
        self.fidelity_loss = build_fidelity_loss(config, context)
        self.sampler = self.batches.sampler
        # Paintings have no photo, so only a discriminator can say what they should become.
        self.uses_paintings = config.adversarial_weight > 0 and len(self.sampler.painting_crops) > 0
        if config.teacher and not self.uses_paintings:
            raise FDNNError(
                "--teacher provides targets for paintings: it needs --art with faces and --adversarial above 0."
            )
        self.teacher = load_teacher(config.teacher, config.image_size, self.device) if config.teacher else None

    def compute_losses(self, step: int, rng: Rng) -> Iterator[Update]:
        config = self.config
        # Painting crops appear only under the tight loss crop: a wider one would expose their edge padding.
        use_tight_crop = step % 3 > 0
        updates_generator = not config.is_discriminator_warmup(step, self.progress)
        with torch.set_grad_enabled(updates_generator):
            batch = self._restore_batch(step, self.uses_paintings and use_tight_crop, rng)
        features = None
        if config.perceptual_weight or config.adversarial_weight:
            features = self._extract_batch_features(batch, use_tight_crop, rng)
        if updates_generator:
            yield "generator", self._compute_generator_losses(batch, features, rng)
        if features and config.adversarial_weight:
            yield "discriminator", self._compute_discriminator_losses(batch, features)
        if self.classifier_interval and step % self.classifier_interval == 0:
            classifier = self.networks["photo_classifier"]
            yield (
                "photo_classifier",
                photo_classifier.compute_classifier_losses(classifier, batch.faces, self.sampler, rng),
            )

    def _restore_batch(self, step: int, include_paintings: bool, rng: Rng) -> RestoredBatch:
        config = self.config
        painting_count = int(config.unpaired_fraction * config.batch_size) if include_paintings else 0
        faces = self.batches.make_batch(config.batch_size - painting_count, step, rng)
        inputs, paintings = faces.stylized, faces.stylized[:0]
        if painting_count:
            degraded = paintings = unpaired.sample_painting_crops(self.sampler, painting_count, rng)
            if self.teacher:  # it sees the sharp painting, so the student learns to sharpen a downsampled one
                probability = config.teacher_downsample_probability
                degraded = ops.random_apply(probability, degradations.downsample_and_upsample, paintings, rng)
            inputs = torch.cat([inputs, ops.color_jitter(degraded, rng, strength=0.4)])
        strength = rng.rand(len(inputs))
        teacher_target = None
        if painting_count and self.teacher and torch.is_grad_enabled():
            prediction = unpaired.predict_restyled(self.teacher, self._restyle(paintings, rng))
            teacher_target = make_distillation_target(self.teacher, paintings, prediction, strength[-painting_count:])
        conditioning = {}
        if self.uses_conditioning:
            conditioning = self._sample_conditioning(inputs, strength, faces, teacher_target, rng)
        output = self.get_network("generator")(inputs, strength, **conditioning)
        return RestoredBatch(faces, paintings, strength, output, teacher_target)

    @torch.no_grad()
    def _sample_conditioning(
        self, inputs: Tensor, strength: Tensor, faces: FaceBatch, teacher_target: Tensor | None, rng: Rng
    ) -> dict[str, Tensor]:
        """A painting without a teacher's target is its own, so its hints ask for no change."""
        prediction = self.get_network("generator")(inputs, strength).clamp(0, 1)
        painting_target = prediction[len(faces.photo) :] if teacher_target is None else teacher_target
        landmarks = torch.cat([get_normalized_landmarks(faces), self.template.expand(len(painting_target), -1, -1)])
        return sample_conditioning(torch.cat([faces.photo, painting_target]), prediction, landmarks, rng)

    def _extract_batch_features(self, batch: RestoredBatch, use_tight_crop: bool, rng: Rng) -> BatchFeatures:
        crop = adversarial.sample_loss_crop(self.config.image_size, use_tight_crop, rng)
        restored_pairs, restored_paintings = batch.split_output()
        photos, restored = batch.faces.photo[crop], restored_pairs[crop]
        if len(restored_paintings):
            paintings = unpaired.detach_chroma(restored_paintings)[crop]
            restored = torch.cat([restored, unpaired.match_luma_statistics(paintings, photos[: len(paintings)])])
        return BatchFeatures(crop, self.extract_features(photos), self.extract_features(restored))

    def _compute_generator_losses(
        self, batch: RestoredBatch, features: BatchFeatures | None, rng: Rng
    ) -> dict[str, Tensor]:
        losses = self._compute_paired_losses(batch, features)
        if features and batch.teacher_target is not None:
            losses |= self._compute_teacher_losses(batch.teacher_target, batch, features)
        elif len(batch.paintings):
            losses |= self._compute_unpaired_losses(batch, rng)
        if features and self.config.adversarial_weight:
            losses |= self._compute_adversarial_losses(batch, features)
        if self.fidelity_loss:
            output, reference = torch.cat(batch.split_output()), torch.cat([batch.faces.photo, batch.paintings])
            losses |= self.fidelity_loss(output, reference, batch.split(batch.strength)[1])
        return losses

    def _compute_paired_losses(self, batch: RestoredBatch, features: BatchFeatures | None) -> dict[str, Tensor]:
        config, faces = self.config, batch.faces
        output = batch.split(batch.output)[0]
        losses = compute_reconstruction_losses(
            output, faces.photo, faces.valid_mask, config, config.perceptual_weight > 0
        )
        if self.uses_conditioning:
            losses["iris"] = 0.15 * iris_color_loss(output, faces.photo, get_normalized_landmarks(faces))
        if features:
            distance = perceptual_loss([batch.split(fake)[0] for fake in features.fake], features.real)
            losses["perceptual"] = config.perceptual_weight * distance
        return losses

    def _compute_unpaired_losses(self, batch: RestoredBatch, rng: Rng) -> dict[str, Tensor]:
        config, generator = self.config, self.model["generator"]  # unwrapped: see `get_network`
        output, strength = batch.split(batch.output)[1], batch.split(batch.strength)[1]
        # Evaluation mode, because the paintings are too few for batch statistics.
        prediction = unpaired.predict_restyled(generator.eval(), self._restyle(batch.paintings, rng))
        generator.train()
        pseudo_target = unpaired.make_pseudo_target(batch.paintings, prediction, strength)
        loss = unpaired.content_loss(output, batch.paintings, pseudo_target, strength, config).mean()
        return {"content": config.content_weight * config.unpaired_fraction * loss}

    def _compute_teacher_losses(
        self, target: Tensor, batch: RestoredBatch, features: BatchFeatures
    ) -> dict[str, Tensor]:
        config, output = self.config, batch.split(batch.output)[1]
        valid_mask = torch.ones_like(target[:, :1])
        losses = compute_reconstruction_losses(output, target, valid_mask, config, config.perceptual_weight > 0)
        photos = batch.faces.photo[features.crop][: len(target)]
        target_features = self.extract_features(unpaired.match_luma_statistics(target[features.crop], photos))
        distance = perceptual_loss([batch.split(fake)[1] for fake in features.fake], target_features)
        return {
            "teacher_reconstruction": config.teacher_weight * torch.stack(list(losses.values())).sum(),
            "teacher_perceptual": config.teacher_weight * config.perceptual_weight * distance,
        }

    def _compute_adversarial_losses(self, batch: RestoredBatch, features: BatchFeatures) -> dict[str, Tensor]:
        """Strength sets the weight of realism against fidelity, for each image."""
        config = self.config
        paired_strength, unpaired_strength = batch.split(batch.strength)
        unpaired_weight = config.teacher_adversarial_weight if self.teacher else config.unpaired_adversarial_weight
        adversarial_scale = torch.cat([0.4 + 1.2 * paired_strength, unpaired_weight * unpaired_strength])
        loss = adversarial.compute_adversarial_loss(self.networks["discriminator"], features.fake, len(paired_strength))
        return {"adversarial": config.adversarial_weight * (loss * adversarial_scale).mean()}

    def _compute_discriminator_losses(self, batch: RestoredBatch, features: BatchFeatures) -> dict[str, Tensor]:
        reference_indices = unpaired.select_narrowest_mouths(batch.faces.geometry.landmarks, len(batch.paintings))
        discriminator = self.networks["discriminator"]
        return adversarial.compute_discriminator_losses(discriminator, features.real, features.fake, reference_indices)

    @torch.no_grad()
    def _restyle(self, paintings: Tensor, rng: Rng) -> Tensor:
        """`paintings` under a style that the generator learns from pairs."""
        if networks := self.sampler.single_style_networks:
            return self.context.with_autocast(rng.choice(networks))(paintings)
        return self.sampler.apply_procedural(paintings, rng)
