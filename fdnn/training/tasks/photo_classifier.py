"""Training the photo classifier: photos against subtle styles and painting crops.

`--preset default` uses the same loss and optimizers to update the classifier together with the generator.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from ...data.faces import FaceBatch
from ...errors import FDNNError
from ...io.images import make_image_grid
from ...models.generator import Generator
from ...models.layers import get_luma
from ...models.photo_classifier import EfficientNetPhotoClassifier
from ...styles import degradations, ops
from ...styles.rng import Rng
from ...styles.sampler import StyleSampler
from ..backbones import DEFAULT_EFFICIENTNET, load_imagenet_backbone
from ..config import StyleConfig, option
from ..context import TrainingContext
from ..context_crops import load_context_crops, sample_context_crops
from ..losses import gan_fake_loss, gan_real_loss
from ..optim import make_optimizers
from .base import BUNDLED_MODEL_NAME, Update, Validation
from .pipeline import GRID_COLUMNS, PipelineTask, load_pipeline

LEARNING_RATE = 0.002
STYLIZED_FRACTION = 0.09  # of the negatives, if there are painting crops
INVERTED_PROBABILITY = 0.02  # that a negative is replaced by a photo with inverted colors
PHOTO_TIGHT_PROBABILITY, ARTWORK_TIGHT_PROBABILITY = 0.3, 0.55  # many photos are tight crops already
MAX_STRETCH = 0.1  # some collections of paintings are resized to squares
CONTEXT_WEIGHT = 0.5


def make_classifier_optimizers(
    classifier: nn.Module, context: TrainingContext, lr: float = LEARNING_RATE
) -> list[Optimizer]:
    """Also freezes the early layers. The weight decay prevents overfitting a few hundred painting crops."""
    if isinstance(classifier, EfficientNetPhotoClassifier):
        classifier.backbone.get_early_layers().requires_grad_(False)
    return make_optimizers(classifier, context, lr, weight_decay=0.1)


def _convert_to_monochrome(images: Tensor, rng: Rng) -> Tensor:
    """Grayscale, or for a third of the images sepia."""
    warmth = rng.uniform_per_image(images, -0.4, 0.2).clamp(min=0) * ops.make_channel_constant(images, (-1, 0.2, 1.8))
    return get_luma(images).clamp(min=0) ** (1 + warmth)


def _simulate_small_jpeg(images: Tensor, rng: Rng) -> Tensor:
    """A small face in a JPEG file, whose artifacts alignment upsamples."""
    size = 8 * round(images.shape[3] * rng.uniform(0.35, 0.9) / 8)
    small = F.interpolate(images, size, mode="bilinear", antialias=True)
    small = degradations.simulate_jpeg(small, rng.uniform_per_image(images, 0.002, 0.03))
    return F.interpolate(small, images.shape[2:], mode="bicubic").clamp(0, 1)


def compute_classifier_losses(
    classifier: nn.Module, faces: FaceBatch, sampler: StyleSampler, rng: Rng, photos: Tensor | None = None
) -> dict[str, Tensor]:
    """Binary cross-entropy on `photos`, by default those of `faces`, and an equal number of artworks."""
    photos = faces.photo if photos is None else photos
    count = len(photos)
    # Strong styles are easy to classify, so most negatives are subtle styles and paintings.
    subtle_count = count // 8
    painting_count = count - subtle_count - math.ceil(STYLIZED_FRACTION * count) if len(sampler.painting_crops) else 0
    negatives = [faces.stylized[rng.randperm(len(faces))[: count - subtle_count - painting_count]]]
    if subtle_count:
        negatives.append(sampler.apply_subtle_style(photos[:subtle_count], rng))
    if painting_count:
        negatives.append(ops.sample_images(sampler.painting_crops, painting_count, rng))
    artworks = ops.random_select(INVERTED_PROBABILITY, 1 - photos, torch.cat(negatives), rng)
    # Both classes need the same padding, resolutions and camera degradations, or the classifier would learn those.
    recrop = partial(degradations.random_recrop, rng=rng, max_stretch=MAX_STRETCH)
    photos = recrop(photos, tight_probability=PHOTO_TIGHT_PROBABILITY)
    inputs = torch.cat([photos, recrop(artworks, tight_probability=ARTWORK_TIGHT_PROBABILITY)])
    return {"cross_entropy": _compute_cross_entropy(classifier, inputs, rng)}


def _compute_cross_entropy(classifier: nn.Module, inputs: Tensor, rng: Rng) -> Tensor:
    """The first half of `inputs` is photos, and the second is artworks."""
    inputs = ops.random_apply(0.35, _convert_to_monochrome, inputs, rng)
    inputs = ops.random_apply(0.35, _simulate_small_jpeg, inputs, rng)
    inputs = ops.random_apply(0.5, partial(ops.color_jitter, strength=0.4), inputs, rng)
    photo_logits, artwork_logits = classifier(degradations.apply_camera_degradation(inputs, rng, 0.15)).chunk(2)
    return (gan_real_loss([photo_logits]) + gan_fake_loss([artwork_logits])) / 2


@dataclass(frozen=True, kw_only=True)
class PhotoClassifierTaskConfig(StyleConfig):
    preset: ClassVar[str] = "photo-classifier"

    init_from: str = BUNDLED_MODEL_NAME
    learning_rate: float = LEARNING_RATE
    backbone: str | None = option(
        None, "start a new classifier from these ImageNet weights: a Hub id or a safetensors file", is_path=True
    )
    context_datasets: tuple[str, ...] = option(
        (), "packs of labeled context crops, which take every second step", flag="--contexts", is_path=True
    )

    def get_data_sources(self) -> tuple[str, ...]:
        return *super().get_data_sources(), *self.context_datasets


class PhotoClassifierTask(PipelineTask[PhotoClassifierTaskConfig]):
    """Continues the classifier of the pipeline in --init-from, and keeps its other components."""

    config_class = PhotoClassifierTaskConfig

    def __init__(self, config: PhotoClassifierTaskConfig, context: TrainingContext) -> None:
        pipeline = load_pipeline(config.init_from, Generator, config.image_size)
        if config.backbone or pipeline.photo_classifier is None:
            pipeline.photo_classifier = new_classifier = EfficientNetPhotoClassifier()
            load_imagenet_backbone(new_classifier.backbone, config.backbone or DEFAULT_EFFICIENTNET)
        if config.context_datasets and not isinstance(pipeline.photo_classifier, EfficientNetPhotoClassifier):
            raise FDNNError(f"The classifier of --init-from {config.init_from} cannot use --contexts. Add --backbone.")
        self.context_crops = None
        if config.context_datasets:
            cache_bytes = 1e9 * config.cache_gigabytes
            self.context_crops = load_context_crops(config.context_datasets, context.device, cache_bytes)
        pipeline.photo_classifier.config.context_weight = CONTEXT_WEIGHT if self.context_crops else 0.0
        super().__init__(config, context, pipeline, ("photo_classifier",))
        classifier = self.networks["photo_classifier"]
        self.optimizers = {"photo_classifier": make_classifier_optimizers(classifier, context, config.learning_rate)}

    def compute_losses(self, step: int, rng: Rng) -> Iterator[Update]:
        count, sampler = self.config.batch_size, self.batches.sampler
        classifier = self.networks["photo_classifier"]
        if self.context_crops and step % 2:
            crops = sample_context_crops(self.context_crops, math.ceil(count / 2), sampler, rng)
            crops = degradations.random_recrop(crops, rng, max_stretch=MAX_STRETCH)
            # Inference has one set of batch norm statistics for both kinds of crop: that of the faces.
            loss = _compute_cross_entropy(classifier.eval(), crops, rng)
            classifier.train()
            yield "photo_classifier", {"context_cross_entropy": loss}
            return
        # Stylizing costs more than the update, so only the negatives that the loss uses are stylized.
        stylized_count = math.ceil(STYLIZED_FRACTION * count) if len(sampler.painting_crops) else count
        faces = self.batches.make_batch(stylized_count, step, rng)
        photos = self.batches.load_faces(count, step, paired=not self.batches.photo_datasets).photo
        yield "photo_classifier", compute_classifier_losses(classifier, faces, sampler, rng, photos)

    def validate(self, model: nn.ModuleDict, rng: Rng) -> Validation:
        """The accuracy on each validation set, and a row of its most misclassified images."""
        image_sets = {name: faces.stylized for name, faces in self.validation_batches.items()}
        image_sets["photos"] = next(iter(self.validation_batches.values())).photo
        if len(self.validation_paintings):
            image_sets["paintings"] = self.validation_paintings
        metrics, rows = {}, []
        for name, images in image_sets.items():
            margins = model["photo_classifier"](images) * (1 if name == "photos" else -1)
            metrics[f"accuracy/{name}"] = (margins > 0).float().mean().item()
            rows.append(images[margins.argsort()[:GRID_COLUMNS]])
        return metrics, make_image_grid(rows)
