"""Training the face parser on labeled photos, most of them stylized. The whole dataset stays on the device."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...errors import FDNNError
from ...io.images import make_image_grid
from ...models.detector import FaceDetector
from ...models.face_parser import HEAD_CLASSES, FaceClass, FaceParser, FaceParserConfig
from ...styles import ops, procedural
from ...styles.rng import Rng
from ..batches import BatchGenerator
from ..config import StyleConfig
from ..context import TrainingContext
from ..optim import make_optimizers
from ..parsing_augmentation import PortraitAugmentation, augment_crops, warp_faces
from ..parsing_data import LabeledFaces, compute_sampling_weights, load_labeled_faces
from .base import Task, Update, Validation, resolve_model_name

PHOTO_FRACTION = 0.25
# Small regions have more weight in the loss. The others have 1.
CLASS_WEIGHTS = {FaceClass.BROWS: 2, FaceClass.EYES: 3, FaceClass.MOUTH: 2}
GRID_COLUMNS, GRID_PAINTING_ROWS = 12, 3
CLASS_COLORS = {
    FaceClass.BACKGROUND: (0, 0, 0),
    FaceClass.SKIN: (255, 170, 120),
    FaceClass.BROWS: (130, 70, 0),
    FaceClass.EYES: (0, 255, 255),
    FaceClass.GLASSES: (255, 255, 255),
    FaceClass.MOUTH: (255, 0, 0),
    FaceClass.HAIR: (255, 235, 0),
    FaceClass.HAT: (0, 190, 0),
    FaceClass.NECK: (255, 0, 255),
    FaceClass.CLOTHES: (0, 60, 255),
}


def compute_iou_metrics(predictions: Tensor, targets: Tensor) -> dict[str, float]:
    """The mean IoU over the classes in `targets`, and the IoU of the union of `HEAD_CLASSES`, over all pixels."""
    class_count = len(FaceClass)
    pairs = class_count * targets.flatten().long() + predictions.flatten()
    confusion = pairs.bincount(minlength=class_count**2).view(class_count, class_count).cpu().double()
    intersection, target_area = confusion.diagonal(), confusion.sum(1)
    iou = intersection / (target_area + confusion.sum(0) - intersection)
    is_head = torch.tensor([face_class in HEAD_CLASSES for face_class in FaceClass])
    head_union = confusion.sum() - confusion[~is_head][:, ~is_head].sum()
    return {
        "mean_iou": iou[target_area > 0].mean().item(),
        "head_iou": (confusion[is_head][:, is_head].sum() / head_union.clamp(min=1)).item(),
    }


def overlay_labels(images: Tensor, labels: Tensor) -> Tensor:
    """Blends the colors of N x 1 x H x W `labels` into `images`."""
    colors = images.new_tensor([CLASS_COLORS[face_class] for face_class in FaceClass]) / 255
    return torch.lerp(images, colors[labels[:, 0].long()].permute(0, 3, 1, 2), 0.5)


def _apply_sketch_style(images: Tensor, rng: Rng) -> Tensor:
    styles = procedural.apply_pencil, procedural.apply_pencil, procedural.apply_ink
    return ops.apply_in_chunks(lambda chunk, rng: rng.choice(styles)(chunk, rng), images, rng, chunk_count=3)


@dataclass(frozen=True, kw_only=True)
class FaceParserTaskConfig(StyleConfig):
    preset: ClassVar[str] = "parser"

    batch_size: int = 128
    learning_rate: float = 0.004
    prefetch_steps: int = 8
    checkpoint_interval: int = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.streaming or self.num_workers:
            flag = "--streaming" if self.streaming else "--num-workers"
            raise FDNNError(f"--preset parser keeps its whole dataset on the device. Omit {flag}.")


class FaceParserTask(Task[FaceParserTaskConfig]):
    config_class = FaceParserTaskConfig

    def __init__(self, config: FaceParserTaskConfig, context: TrainingContext) -> None:
        super().__init__(config, context)
        self.model = self._load_initial_model()
        # Training photos are larger than the input, so that warps do not blur them.
        splits = [
            load_labeled_faces(source, config.image_size * 5 // 4, config.image_size) for source in config.datasets
        ]
        self.networks = {"face_parser": context.move_to_device(self.model)}
        self.optimizers = {"face_parser": make_optimizers(self.model, context, config.learning_rate)}
        self.train_faces, self.validation_faces = (
            LabeledFaces.concatenate(parts).to(self.device) for parts in zip(*splits, strict=True)
        )
        train_count, validation_count = len(self.train_faces.images), len(self.validation_faces.images)
        context.log_message(f"{train_count:,} labeled photos; {validation_count:,} for validation.")
        self.row_cdf = compute_sampling_weights(self.train_faces).cumsum(0)
        self.class_weights = torch.tensor([float(CLASS_WEIGHTS.get(c, 1)) for c in FaceClass], device=self.device)
        self.art = BatchGenerator(replace(config, datasets=()), context)  # loads only the artwork and the stylizers
        self.augment_portraits = PortraitAugmentation(self.art.artwork_images)
        self.weighted_styles = self._list_styles()
        self._block: tuple[int, LabeledFaces] | None = None  # the first of `prefetch_steps` steps, and their faces

    def _load_initial_model(self) -> FaceParser:
        if self.config.init_from is not None:
            model = FaceParser.from_pretrained(resolve_model_name(self.config.init_from))
            model.config.image_size = self.config.image_size
            return model
        # The detector's backbone has learned faces in all of these styles.
        model = FaceParser(FaceParserConfig(self.config.image_size))
        model.backbone.load_state_dict(FaceDetector.from_pretrained().backbone.state_dict())
        return model

    def _list_styles(self) -> list[tuple[float, ops.Style]]:
        """The available styles, with their relative frequencies. Their warps move outlines by about a pixel."""
        sampler = self.art.sampler

        def chain(neural_style: ops.Style, augmentation: ops.Style) -> ops.Style:
            stylize = self.context.with_autocast(neural_style)
            return lambda images, rng: augmentation(stylize(images, rng), rng)

        styles: list[tuple[float, ops.Style]] = [
            (5, sampler.apply_procedural),
            (2, sampler.apply_subtle_style),
            (2, _apply_sketch_style),
        ]
        if sampler.single_style_networks:
            styles.append((1, chain(sampler.apply_single_style, sampler.augment_lightly)))
        if sampler.multi_style_networks:
            styles.append((6, chain(sampler.apply_multi_style, sampler.augment_lightly)))
        if self.config.stylizers or sampler.microast:
            styles.append((3, chain(sampler.apply_randomized_neural, sampler.augment_lightly)))
        return styles

    def _stylize(self, photos: Tensor, rng: Rng) -> Tensor:
        """Applies each style to a consecutive chunk of `photos`, in proportion to its frequency."""
        boundaries = np.cumsum([0, *(weight for weight, _ in self.weighted_styles)])
        counts = np.diff(np.round(boundaries * len(photos) / boundaries[-1])).astype(int).tolist()
        chunks = zip(self.weighted_styles, photos.split(counts), strict=True)
        return torch.cat([style(chunk, rng) for (_, style), chunk in chunks if len(chunk)])

    def _make_block(self, rng: Rng) -> LabeledFaces:
        """The faces that `prefetch_steps` steps share. A style is thousands of kernels, whatever the batch size."""
        config = self.config
        count = max(config.batch_size, config.batch_size * config.prefetch_steps // config.stylized_reuse_count)
        indices = torch.searchsorted(self.row_cdf, rng.rand(count) * self.row_cdf[-1])
        images, labels = self.train_faces.select(indices)
        faces = warp_faces(LabeledFaces(images / 255, labels), config.image_size, rng)
        images, labels = self.augment_portraits(faces, rng)
        photo_count = round(PHOTO_FRACTION * count)
        return LabeledFaces(torch.cat([images[:photo_count], self._stylize(images[photo_count:], rng)]), labels)

    @torch.no_grad()
    def make_batch(self, step: int, rng: Rng) -> LabeledFaces:
        config = self.config
        first_step = step - step % config.prefetch_steps
        if self._block is None or self._block[0] != first_step:
            block_rng = Rng(config.seed, self.context.rank, "block", first_step, device=self.device)
            self._block = first_step, self._make_block(block_rng)
        faces = self._block[1]
        return augment_crops(faces.select(rng.rand(len(faces.images)).argsort()[: config.batch_size]), rng)

    def compute_losses(self, step: int, rng: Rng) -> Iterator[Update]:
        images, labels = self.make_batch(step, rng)
        if step == 0:
            self.context.log_batch(overlay_labels(images, labels))
        logits = self.networks["face_parser"](images)
        yield "face_parser", {"cross_entropy": F.cross_entropy(logits, labels[:, 0].long(), self.class_weights)}

    @cached_property
    def validation_images(self) -> dict[str, Tensor]:
        photos = self.validation_faces.images / 255
        return {"photos": photos, "stylized": self._stylize(photos, Rng("validation", device=self.device))}

    @cached_property
    def validation_paintings(self) -> Tensor:
        return self.art.crop_validation_paintings(GRID_COLUMNS * GRID_PAINTING_ROWS)

    def validate(self, model: FaceParser, rng: Rng) -> Validation:
        """The grid alternates inputs and predictions: stylized photos, then the held-out painted faces of --art."""

        def predict_labels(images: Tensor) -> Tensor:
            return torch.cat([model(batch).argmax(1, keepdim=True) for batch in images.split(self.config.batch_size)])

        metrics: dict[str, float] = {}
        for name, images in self.validation_images.items():
            iou_metrics = compute_iou_metrics(predict_labels(images), self.validation_faces.labels)
            metrics |= {f"{metric}/{name}": value for metric, value in iou_metrics.items()}
        stylized = self.validation_images["stylized"]
        inputs = [stylized[:: max(1, len(stylized) // GRID_COLUMNS)][:GRID_COLUMNS]]
        if len(self.validation_paintings):
            inputs += self.validation_paintings.split(GRID_COLUMNS)
        rows = [row for images in inputs for row in (images, overlay_labels(images, predict_labels(images)))]
        return metrics, make_image_grid(rows)
