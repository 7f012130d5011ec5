"""Training the refiner on the frozen generator's outputs, for stylized photos and for unpaired paintings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...errors import FDNNError
from ...evaluation.metrics import compute_psnr
from ...face.geometry import TEMPLATE
from ...io.images import make_image_grid
from ...models.generator import Generator
from ...models.layers import get_luma
from ...models.refiner import NOISE_CHANNELS, Refiner, RefinerConfig
from ...styles import degradations, ops
from ...styles.rng import Rng
from ..batches import BatchGenerator
from ..config import StyleConfig, option
from ..context import TrainingContext
from ..losses import root_mean_square
from ..optim import make_discriminator_optimizers, make_optimizers
from ..paired import ReconstructionConfig, compute_reconstruction_losses, get_head_mask
from ..sampling import compute_row_weights, compute_teeth_score, get_normalized_landmarks
from ..texture import TextureConfig, TextureFeatures, TextureLoss, build_texture_discriminator
from .base import BUNDLED_MODEL_NAME, Update, Validation
from .pipeline import PipelineTask, load_pipeline

GRID_COLUMNS = 8
# The centers of three of the four loss crops, as fractions of the size: both eyes with their brows, and the mouth.
FEATURE_CENTERS = (TEMPLATE[0] - (0, 0.02), TEMPLATE[1] - (0, 0.02), TEMPLATE[3:].mean(0) - (0, 0.02))


@dataclass(frozen=True, kw_only=True)
class RefinerTaskConfig(TextureConfig, ReconstructionConfig, StyleConfig):
    preset: ClassVar[str] = "refiner"

    init_from: str = BUNDLED_MODEL_NAME
    batch_size: int = 4
    learning_rate: float = 0.003
    ema_decay: float = 0.99
    adversarial_weight: float = 0.2
    channels: tuple[int, ...] = option(tuple(RefinerConfig.channels), "channels of a new refiner", flag="--widths")
    depth: int = option(RefinerConfig.depth, "transformer blocks of a new refiner")
    crop_size: int = option(64, "size of the four crops of each face that the feature losses see")
    unpaired_fraction: float = option(0.25, "fraction of painting crops in the batch", allow_zero=True, maximum=0.5)
    unpaired_adversarial_weight: float = option(0.8, "factor on --adversarial for paintings, at strength 0.8")
    content_weight: float = option(1.0, "weight of the paintings' content loss")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crop_size % 16 or self.crop_size > 2 * self.image_size:
            raise FDNNError(
                f"--crop-size {self.crop_size} must be a multiple of 16, and at most twice --size {self.image_size}."
            )


def content_loss(output: Tensor, coarse: Tensor, paintings: Tensor, strength: Tensor) -> Tensor:
    """Holds each restored painting to the generator's colors, and to the shapes of both it and the painting."""
    output = F.avg_pool2d(output, 2)
    weight = 0.5 + get_head_mask(coarse.shape[3], 0.6, 0.9, coarse.device)
    bands = [ops.blur(luma, 1.5) - ops.blur(luma, 6) for luma in map(get_luma, (output, coarse, paintings))]
    coarse_contrast, painting_contrast = (root_mean_square(band * weight).view(-1, 1, 1, 1) for band in bands[1:])
    target_band = (bands[1] + bands[2] * coarse_contrast / painting_contrast) / 2
    structure = (weight * (bands[0] - target_band).abs()).mean((1, 2, 3))
    color = root_mean_square(ops.blur(output - coarse, 4))
    return (10 - 8 * strength) * structure + 3 * color


def isolate_heads(restored: Tensor, photos: Tensor) -> tuple[Tensor, Tensor]:
    """Both on gray, and `restored` with the mean color and the contrast of `photos`.

    Otherwise the discriminator would recognize paintings by background and lighting, which the refiner must keep.
    """
    mask, face = (get_head_mask(photos.shape[3], *radii, photos.device) for radii in ((0.72, 0.92), (0.4, 0.65)))

    def compute_statistics(images: Tensor) -> tuple[Tensor, Tensor]:
        mean = (images * face).mean((2, 3), keepdim=True) / face.mean()
        variance = (get_luma(images - mean).square() * face).mean((2, 3), keepdim=True) / face.mean()
        return mean, variance.sqrt() + 0.03

    (mean, std), (photo_mean, photo_std) = compute_statistics(restored.detach()), compute_statistics(photos)
    matched = ((restored - mean) * photo_std / std + photo_mean).clamp(0, 1)
    return 0.45 + mask * (matched - 0.45), 0.45 + mask * (photos - 0.45)


def register_to_photos(coarse: Tensor, photos: Tensor, rng: Rng) -> Tensor:
    """`photos` with the high-frequency error of `coarse`, at a random gain.

    The generator's color error cannot be corrected, and would dominate the gradient. At a low gain the features are in
    register with the target, which teaches their fine structure.
    """
    error = coarse - photos
    gain = rng.uniform_per_image(photos, 0.2, 1.4).clamp(max=1)
    return (photos + gain * (error - ops.blur(error, 2.5))).clamp(0, 1)


def sample_loss_crops(size: int, crop_size: int, rng: Rng) -> list[tuple[slice, ...]]:
    """Indices into N x C x size x size: around each of FEATURE_CENTERS, and anywhere, most often near the center."""
    centers = [[value + rng.uniform(-0.03, 0.03) for value in center] for center in FEATURE_CENTERS]
    centers.append([(rng.uniform() + rng.uniform()) * 0.7 - 0.2 for _ in range(2)])
    corners = (np.array(centers) * size - crop_size / 2).round().clip(0, size - crop_size).astype(int).tolist()
    return [np.s_[:, :, top : top + crop_size, left : left + crop_size] for left, top in corners]


def degrade_framing(images: Tensor, rng: Rng) -> Tensor:
    """Some inputs become faces that were small in their image, or crops that extended past its border."""

    def pad_edges(chunk: Tensor, rng: Rng) -> Tensor:
        low, high = -rng.uniform_per_image(chunk, 0.55, 1.2, 2), rng.uniform_per_image(chunk, 0.65, 1.2, 2)
        return ops.sample_grid(chunk, ops.make_grid(chunk).clamp(low, high))

    return ops.random_apply(
        0.08, pad_edges, ops.random_apply(0.1, degradations.downsample_and_upsample, images, rng), rng
    )


class RefinerTask(PipelineTask[RefinerTaskConfig]):
    """Continues the refiner of the pipeline in --init-from, or adds one. Photos have twice --size."""

    config_class = RefinerTaskConfig

    def __init__(self, config: RefinerTaskConfig, context: TrainingContext) -> None:
        pipeline = load_pipeline(config.init_from, Generator, config.image_size)
        self.adversarial_ramp_steps = 200 if pipeline.refiner is None else 1
        if pipeline.refiner is None:
            pipeline.refiner = Refiner(RefinerConfig(config.image_size, config.channels, config.depth))
        batches = BatchGenerator(config, context, photo_size=2 * config.image_size, get_row_weights=compute_row_weights)
        super().__init__(config, context, pipeline, ("refiner",), batches)
        self.features = TextureFeatures(context, config.texture_backbone)
        self.networks["discriminator"] = build_texture_discriminator(context, config.init_from)
        self.optimizers = {
            "refiner": make_optimizers(self.networks["refiner"], context, config.learning_rate),
            "discriminator": make_discriminator_optimizers(self.networks["discriminator"], context),
        }
        self.painting_count = int(config.unpaired_fraction * config.batch_size) if len(batches.painting_crops) else 0

    def compute_losses(self, step: int, rng: Rng) -> Iterator[Update]:
        config, painting_count = self.config, self.painting_count
        paired_count = config.batch_size - painting_count
        faces = self.batches.make_batch(paired_count, step, rng)
        landmarks, paintings = get_normalized_landmarks(faces), self._sample_paintings(rng)
        image, strength = degrade_framing(torch.cat([faces.stylized, paintings]), rng), rng.rand(config.batch_size)
        inputs = self._make_refiner_inputs(image, strength, rng)
        coarse_pairs, coarse_paintings = inputs["coarse"].split([paired_count, painting_count])
        coarse_pairs = register_to_photos(coarse_pairs, self.batches.downsample(faces.photo), rng)
        inputs["coarse"] = torch.cat([coarse_pairs, coarse_paintings])
        restored_pairs, restored_paintings = self.networks["refiner"](**inputs).split([paired_count, painting_count])

        losses = compute_reconstruction_losses(restored_pairs, faces.photo, faces.valid_mask, config, True)
        fake, real = torch.lerp(faces.photo, restored_pairs, faces.valid_mask), faces.photo
        if painting_count:
            content = content_loss(restored_paintings, coarse_paintings, paintings, strength[paired_count:])
            losses["content"] = config.content_weight * config.unpaired_fraction * content.mean()
            # Subjects of paintings rarely show their teeth. With arbitrary photos, the refiner would add a smile.
            references = faces.photo[compute_teeth_score(faces.photo, landmarks).argsort()[:painting_count]]
            heads, reference_heads = isolate_heads(restored_paintings, references)
            fake, real = torch.cat([fake, heads]), torch.cat([real, reference_heads])
        crops = sample_loss_crops(fake.shape[3], config.crop_size, rng)
        fake, real = (torch.stack([images[crop] for crop in crops], 1).flatten(0, 1) for images in (fake, real))
        texture = TextureLoss(config, self.features, fake, real, paired_count * len(crops))
        unpaired_scale = config.unpaired_adversarial_weight * (0.2 + strength[paired_count:])
        adversarial_scale = torch.cat([0.4 + 1.2 * strength[:paired_count], unpaired_scale])
        adversarial_scale *= min(1, (step + 1) / self.adversarial_ramp_steps)
        adversarial_scale = adversarial_scale.repeat_interleave(len(crops))
        yield "refiner", losses | texture.compute_network_losses(self.networks["discriminator"], adversarial_scale)
        yield "discriminator", texture.compute_discriminator_losses(self.networks["discriminator"])

    def _sample_paintings(self, rng: Rng) -> Tensor:
        if not self.painting_count:
            return self.batches.painting_crops[:0] / 255
        crops = ops.sample_images(self.batches.painting_crops, self.painting_count, rng)
        return ops.color_jitter(degradations.random_recrop(crops, rng, elastic_amplitude=0.005), rng, 0.3)

    @torch.no_grad()
    def _make_refiner_inputs(self, image: Tensor, strength: Tensor, rng: Rng) -> dict[str, Tensor]:
        coarse = self.context.with_autocast(self.pipeline.generator)(image, strength).clamp(0, 1)
        noise = rng.randn(len(image), NOISE_CHANNELS, *image.shape[2:])
        return {"image": image, "coarse": coarse, "strength": strength, "noise": noise}

    def validate(self, model: nn.ModuleDict, rng: Rng) -> Validation:
        """The grid has inputs above outputs: the first two faces of each style source, then paintings."""

        def restore(image: Tensor) -> Tensor:
            strength = image.new_full((len(image),), self.pipeline.generator.config.default_strength)
            inputs = self._make_refiner_inputs(image, strength, rng)
            return model["refiner"](**inputs).clamp(0, 1)

        batches = self.validation_batches
        metrics = {
            f"psnr/{name}": compute_psnr(restore(faces.stylized), faces.photo).mean().item()
            for name, faces in batches.items()
        }
        stylized = torch.cat([faces.stylized[2 * index :][:2] for index, faces in enumerate(batches.values())])
        paintings = self.validation_paintings[-2 * GRID_COLUMNS :]
        rows = []
        for images in (stylized[:GRID_COLUMNS], *paintings.split(GRID_COLUMNS)):
            rows += [F.interpolate(images, scale_factor=2.0, mode="bilinear"), restore(images)] if len(images) else []
        return metrics, make_image_grid(rows)
