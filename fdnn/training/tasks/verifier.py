"""Training the face verifier on the candidate crops that benchmarks/mine_candidates.py writes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.loading import Row, decode_image, get_split, load_splits, split_train_validation
from ...errors import FDNNError
from ...io.images import make_image_grid, to_uint8_tensor
from ...models.verifier import CROP_SIZE, FaceVerifier
from ...pipeline import FDNN
from ...styles import ops
from ...styles.rng import Rng
from ..config import RunConfig, option
from ..context import TrainingContext
from ..optim import make_optimizers
from .base import BUNDLED_MODEL_NAME, Update, Validation, resolve_model_name
from .pipeline import GRID_COLUMNS, ComponentTask

STORED_CROP_SIZE = 128  # the verifier's crop is its center. The rest is a margin for augmentation
COLUMNS = ("image", "probability", "weight")


class Candidates(NamedTuple):
    images: Tensor  # N x 3 x STORED_CROP_SIZE x STORED_CROP_SIZE uint8
    probabilities: Tensor  # N: of being a person's face
    weights: Tensor  # N: for sampling


def decode_candidates(rows: Sequence[tuple[Row, str]]) -> Candidates:
    """Decodes rows, each with the label that identifies it in error messages."""
    images = torch.empty(len(rows), 3, STORED_CROP_SIZE, STORED_CROP_SIZE, dtype=torch.uint8)
    for index, (row, row_label) in enumerate(rows):
        if not set(COLUMNS) <= row.keys():
            raise FDNNError(f"{row_label} needs the columns {', '.join(COLUMNS)}. See benchmarks/mine_candidates.py.")
        image = decode_image(row, "image", row_label).resize((STORED_CROP_SIZE, STORED_CROP_SIZE))
        images[index] = to_uint8_tensor([image])[0]
    return Candidates(images, *(torch.tensor([float(row[name]) for row, _ in rows]) for name in COLUMNS[1:]))


def load_candidates(sources: Sequence[str]) -> tuple[Candidates, Candidates]:
    """Returns the train and validation candidates. Both come from the train splits."""
    splits = [(source, get_split(load_splits(source), "train", source)) for source in sources]
    rows = [(row, f"{source}, row {index}") for source, split in splits for index, row in enumerate(split)]
    train, validation = (decode_candidates([rows[i] for i in indices]) for indices in split_train_validation(len(rows)))
    if not len(validation.images):
        raise FDNNError(f"--preset verifier needs at least 10 rows in --dataset, not {len(rows)}.")
    return train, validation


def crop_center(images: Tensor) -> Tensor:
    margin = (STORED_CROP_SIZE - CROP_SIZE) // 2
    return images[:, :, margin:-margin, margin:-margin]


def augment_candidates(images: Tensor, rng: Rng) -> Tensor:
    """Returns the verifier's crops with a random flip, affine transform and colors, some of them in grayscale."""
    grid = crop_center(ops.make_grid(images))
    grid = ops.rotate_grid(ops.random_select(0.5, grid.flip(3), grid, rng), rng.uniform_per_image(images, -0.25, 0.25))
    scale = (rng.uniform_per_image(images, -0.15, 0.15) + rng.uniform_per_image(images, -0.15, 0.15, 2)).exp()
    grid = grid * scale + rng.uniform_per_image(images, -0.08, 0.08, 2)
    crops = ops.color_jitter(ops.sample_grid(images, grid), rng, 0.7)
    return ops.random_apply(0.15, lambda selected, _: ops.adjust_saturation(selected, 0), crops, rng).clamp(0, 1)


@dataclass(frozen=True, kw_only=True)
class VerifierTaskConfig(RunConfig):
    preset: ClassVar[str] = "verifier"

    datasets: tuple[str, ...] = option((), "packs of labeled candidate crops", flag="--dataset", is_path=True)
    init_from: str = BUNDLED_MODEL_NAME
    batch_size: int = 64
    learning_rate: float = 0.001
    checkpoint_interval: int = 1000

    def get_data_sources(self) -> tuple[str, ...]:
        return self.datasets


class VerifierTask(ComponentTask[VerifierTaskConfig]):
    """Continues the verifier of the pipeline in --init-from, or starts one from its detector's backbone."""

    config_class = VerifierTaskConfig

    def __init__(self, config: VerifierTaskConfig, context: TrainingContext) -> None:
        pipeline = FDNN.from_pretrained(resolve_model_name(config.init_from), backend="torch")
        if pipeline.verifier is None:
            pipeline.verifier = FaceVerifier()
            pipeline.verifier.backbone.load_state_dict(pipeline.detector.backbone.state_dict())
        super().__init__(config, context, pipeline, ("verifier",))
        verifier = self.networks["verifier"]
        self.optimizers = {"verifier": make_optimizers(verifier, context, config.learning_rate, weight_decay=0.05)}
        self.train_candidates, self.validation_candidates = (
            Candidates(*(tensor.to(self.device) for tensor in candidates))
            for candidates in load_candidates(config.datasets)
        )
        self.row_cdf = self.train_candidates.weights.cumsum(0)

    def compute_losses(self, step: int, rng: Rng) -> Iterator[Update]:
        indices = torch.searchsorted(self.row_cdf, rng.rand(self.config.batch_size) * self.row_cdf[-1])
        images = augment_candidates(self.train_candidates.images[indices] / 255, rng)
        self.context.log_batch(images)
        logits, targets = self.networks["verifier"](images), self.train_candidates.probabilities[indices]
        yield "verifier", {"cross_entropy": F.binary_cross_entropy_with_logits(logits, targets)}

    def validate(self, model: nn.ModuleDict, rng: Rng) -> Validation:
        """The grid has the crops whose score is furthest above their label, and then furthest below it."""
        images, targets = crop_center(self.validation_candidates.images) / 255, self.validation_candidates.probabilities
        scores = model["verifier"](images).sigmoid()
        rows = [images[(sign * (targets - scores)).argsort()[:GRID_COLUMNS]] for sign in (1, -1)]
        return {"accuracy/candidates": ((scores > 0.5) == (targets > 0.5)).float().mean().item()}, make_image_grid(rows)
