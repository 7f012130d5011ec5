"""Training the face detector, from an ImageNet backbone or from an earlier detector."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor
from torch.nn import functional as F

from ...data.art import HARD_NEGATIVE_SCORE
from ...evaluation.metrics import MAX_LANDMARK_ERROR, compute_landmark_error
from ...face.detection import detect_faces, estimate_roll
from ...face.geometry import FaceGeometry
from ...io.images import make_image_grid, to_float_tensor, to_pil_images
from ...models.detector import STRIDE, FaceDetector, make_anchor_points
from ...styles.rng import Rng
from ..backbones import DEFAULT_MOBILENET, load_imagenet_backbone
from ..batches import BatchGenerator
from ..config import StyleConfig, option
from ..context import TrainingContext
from ..optim import make_optimizers
from ..scenes import (
    MAX_FACE_SIZE,
    MAX_POSITIVE_ROLL,
    MIN_FACE_SIZE,
    MIN_LABEL_SCORE,
    MIN_NEGATIVE_ROLL,
    SCENE_SIZE,
    Scene,
    SceneGenerator,
)
from .base import Task, Update, Validation, resolve_model_name

SOURCE_WEIGHTS = {"single_style": 4, "multi_style": 6, "randomized_neural": 8, "procedural": 6}

# An image, and the landmarks of its highest-scoring face, or None if it has no face.
ValidationSample = tuple[Image.Image, np.ndarray | None]


class AnchorTargets(NamedTuple):
    """The training targets of C anchor points."""

    positive_weight: np.ndarray  # C
    negative_weight: np.ndarray  # C
    geometry: np.ndarray  # C x 7 x 2: the nearest face
    landmark_weight: np.ndarray  # C


def assign_targets(scene: Scene, anchor_points: np.ndarray) -> AnchorTargets:
    """Anchors near a face's center are positive, those far from every face are negative, and the rest are ignored."""
    negative_weight = np.full(len(anchor_points), 1.0 if scene.is_fully_labeled else 0.3)
    if not len(scene.geometry):
        zeros = np.zeros(len(anchor_points))
        return AnchorTargets(zeros, negative_weight, np.ones((len(anchor_points), 7, 2)), zeros)
    sizes, centers = scene.geometry.box_size.mean(1), scene.geometry.box_center
    roll = np.abs(estimate_roll(scene.geometry.landmarks))
    is_face = scene.scores >= MIN_LABEL_SCORE
    is_negative = (scene.scores == HARD_NEGATIVE_SCORE) | (is_face & (roll >= MIN_NEGATIVE_ROLL))
    is_target = is_face & (roll <= MAX_POSITIVE_ROLL) & (sizes >= MIN_FACE_SIZE) & (sizes <= MAX_FACE_SIZE)
    is_target &= ((centers > 0) & (centers < SCENE_SIZE)).all(1)
    distance = np.linalg.norm(anchor_points[:, None] - centers, axis=2)  # anchors x labels
    nearest = (distance / sizes + 10 * is_negative).argmin(1)
    is_nearest = nearest[:, None] == np.arange(len(sizes))
    is_positive = (distance < np.maximum(0.2 * sizes, 0.75 * STRIDE)) & is_target & is_nearest
    is_near = distance < np.maximum(0.4 * sizes, 1.3 * STRIDE)
    negative_weight[is_near[:, is_negative].any(1)] = 1
    negative_weight[is_near[:, ~is_negative].any(1)] = 0
    # Every face has the same total weight, however many anchors it covers.
    positive_weight = (is_positive / np.maximum(is_positive.sum(0), 1)).sum(1)
    # A label whose score suffices for a face may still have inaccurate landmarks.
    landmark_weight = np.interp(scene.scores, (0.7, 0.9), (0.1, 1))
    return AnchorTargets(positive_weight, negative_weight, scene.geometry.to_array()[nearest], landmark_weight[nearest])


@dataclass(frozen=True, kw_only=True)
class DetectorTaskConfig(StyleConfig):
    preset: ClassVar[str] = "finder"

    batch_size: int = 30
    learning_rate: float = 0.003
    stylized_reuse_count: int = 10
    checkpoint_interval: int = 500
    backbone: str = option(
        DEFAULT_MOBILENET,
        "ImageNet weights, used without --init-from: a Hub id or a safetensors file",
        is_path=True,
    )
    freeze_stem: bool = option(False, "do not update the backbone's first stage, which saves a third of the time")


class DetectorTask(Task[DetectorTaskConfig]):
    config_class = DetectorTaskConfig

    def __init__(self, config: DetectorTaskConfig, context: TrainingContext) -> None:
        super().__init__(config, context)
        if config.init_from is None:
            self.model = FaceDetector()
            load_imagenet_backbone(self.model.backbone, config.backbone)
        else:
            self.model = FaceDetector.from_pretrained(resolve_model_name(config.init_from))
        self.model.backbone.stages[0].requires_grad_(not config.freeze_stem)
        self.networks = {"detector": context.move_to_device(self.model)}
        self.optimizers = {"detector": make_optimizers(self.model, context, config.learning_rate)}
        self.batches = BatchGenerator(config, context, SOURCE_WEIGHTS)
        self.scenes = SceneGenerator(self.batches)
        self.anchor_points = make_anchor_points(SCENE_SIZE // STRIDE, SCENE_SIZE // STRIDE, torch.device("cpu")).numpy()

    def compute_losses(self, step: int, rng: Rng) -> Iterator[Update]:
        scenes = self.scenes.make_batch(self.config.batch_size, step, rng)
        positive_weight, negative_weight, target, landmark_weight = (
            torch.from_numpy(np.stack(arrays)).float().to(self.device)
            for arrays in zip(*(assign_targets(scene, self.anchor_points) for scene in scenes), strict=True)
        )
        images = torch.cat([scene.image for scene in scenes])
        self.context.log_batch(images)
        logits, prediction = self.networks["detector"](images)

        def sum_over_faces(loss: Tensor) -> Tensor:
            return (loss * positive_weight).sum() / len(scenes)

        predicted_size, target_size = (FaceGeometry.from_array(array).box_size for array in (prediction, target))
        point_error = (prediction - target)[:, :, :-1].norm(dim=3).mean(2)  # of the landmarks and the box center
        losses = {
            "faces": sum_over_faces(F.softplus(-logits)),
            # A focal loss, since nearly all anchors are easy negatives.
            "background": (negative_weight * logits.sigmoid() * F.softplus(logits)).sum() / len(scenes),
            "landmarks": 20 * sum_over_faces(landmark_weight * (point_error / target_size.mean(2))),
            "size": sum_over_faces((predicted_size / target_size).log().abs().mean(2)),
        }
        yield "detector", losses

    @cached_property
    def validation_samples(self) -> dict[str, list[ValidationSample]]:
        samples: dict[str, list[ValidationSample]] = {
            name: list(zip(to_pil_images(faces.stylized), faces.geometry.landmarks.cpu().numpy(), strict=True))[:24]
            for name, faces in self.batches.make_validation_batches().items()
        }
        for artwork in self.batches.validation_artworks:
            if artwork.kind == "no_people":
                samples.setdefault("no_people", []).append((artwork.load_image(), None))
            elif (artwork.scores >= 0.8).any():
                landmarks = artwork.geometry.landmarks[artwork.scores.argmax()]
                samples.setdefault("art", []).append((artwork.load_image(), landmarks))
        return samples

    def validate(self, model: FaceDetector, rng: Rng) -> Validation:
        """An image counts as correct if its labeled face is detected, or if it has no face and no detection."""
        metrics, rows = {}, []
        for name, samples in self.validation_samples.items():
            is_correct, tiles = [], []
            for image, target in samples:
                detections = detect_faces(lambda batch: model(batch.to(self.device)), image, model.config.threshold)
                if target is None:
                    is_correct.append(not detections)
                else:
                    errors = (compute_landmark_error(detection.landmarks, target) for detection in detections)
                    is_correct.append(any(error < MAX_LANDMARK_ERROR for error in errors))
                tile = image.copy()
                for detection in detections:
                    ImageDraw.Draw(tile).line(detection.landmarks[[0, 1, 2, 4, 3]].ravel().tolist(), "lime", 2)
                tiles.append(ImageOps.pad(tile, (128, 128)))
            metrics[f"accuracy/{name}"] = float(np.mean(is_correct))
            rows.append(to_float_tensor(tiles[:12]))
        return metrics, make_image_grid(rows)
