"""Training the upscaler on crops of sharp photos."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...errors import FDNNError
from ...evaluation.metrics import compute_psnr
from ...io.images import make_image_grid
from ...models.layers import gaussian_blur
from ...models.upscaler import Upscaler, UpscalerConfig
from ...pipeline import FDNN
from ...styles import degradations, ops
from ...styles.rng import Rng
from ..batches import TrainingData
from ..config import DataConfig, option
from ..context import TrainingContext
from ..optim import make_discriminator_optimizers, make_optimizers
from ..texture import TextureConfig, TextureFeatures, TextureLoss, build_texture_discriminator
from .base import BUNDLED_MODEL_NAME, Update, Validation, resolve_model_name
from .pipeline import ComponentTask

VALIDATION_PHOTO_COUNT = 6


@dataclass(frozen=True, kw_only=True)
class UpscalerTaskConfig(TextureConfig, DataConfig):
    preset: ClassVar[str] = "upscaler"

    init_from: str = BUNDLED_MODEL_NAME
    image_size: int = 512
    batch_size: int = 8
    learning_rate: float = 0.0015
    perceptual_weight: float = 1.0
    adversarial_weight: float = 0.1
    channels: int = option(UpscalerConfig.channels, "channels of a new upscaler, at half its input's size")
    detail_channels: int = option(UpscalerConfig.detail_channels, "its channels at the input's size")
    crop_count: int = option(4, "crops per photo; every second one is taken at half of --size")
    crop_size: int = option(160, "size of a target crop: a multiple of 16, and at most half of --size")
    pixel_weight: float = option(2.0, "weight of the L1 error; that of the 4 x 4 means counts 4 times as much")
    checkerboard_weight: float = option(10.0, "weight of the error that repeats every 2 pixels", allow_zero=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crop_size % 16 or 2 * self.crop_size > self.image_size:
            raise FDNNError(
                f"--crop-size {self.crop_size} must be a multiple of 16, and at most half of --size {self.image_size}."
            )


def compute_periodic_error(error: Tensor) -> Tensor:
    """The L1 norm of the local 2 x 2 pattern in `error`, which the pixel shuffle tends to leave in flat regions."""
    phase_means = F.avg_pool2d(F.pixel_unshuffle(error, 2), 8).unflatten(1, (-1, 4))
    return (phase_means - phase_means.mean(2, keepdim=True)).abs().mean()


def make_low_resolution(photos: Tensor, rng: Rng) -> Tensor:
    """Halves the size, with the blur, noise and compression artifacts that generated faces can have."""
    images = F.interpolate(photos, scale_factor=0.5, mode="bicubic", antialias=True)
    images = gaussian_blur(images, rng.uniform_per_image(images, 0, 0.85))
    images = images + rng.uniform_per_image(images, 0, 0.008) * rng.randn(len(images), 1, *images.shape[2:])
    compressed = degradations.simulate_jpeg(images, rng.uniform_per_image(images, 0.004, 0.015))
    return ops.random_select(0.3, compressed, images, rng).clamp(0, 1)


class UpscalerTask(ComponentTask[UpscalerTaskConfig]):
    """Continues the upscaler of the pipeline in --init-from, or adds one. --size is that of the photos."""

    config_class = UpscalerTaskConfig

    def __init__(self, config: UpscalerTaskConfig, context: TrainingContext) -> None:
        pipeline = FDNN.from_pretrained(resolve_model_name(config.init_from), backend="torch")
        if pipeline.upscaler is None:
            pipeline.upscaler = Upscaler(UpscalerConfig(config.channels, config.detail_channels))
        super().__init__(config, context, pipeline, ("upscaler",))
        self.batches = TrainingData(config, context)
        self.features = TextureFeatures(context, config.texture_backbone)
        self.networks["discriminator"] = build_texture_discriminator(context, config.init_from)
        self.optimizers = {
            "upscaler": make_optimizers(self.networks["upscaler"], context, config.learning_rate, weight_decay=0.1),
            "discriminator": make_discriminator_optimizers(self.networks["discriminator"], context),
        }

    def compute_losses(self, step: int, rng: Rng) -> Iterator[Update]:
        config = self.config
        # Not load_photos, whose random affine transform would blur the targets.
        photos = self.batches.load_faces(config.batch_size, step, paired=not self.batches.photo_datasets).photo
        # Without a refiner, the upscaler also takes the generator's output to half of the final size.
        scales = photos, F.interpolate(photos, scale_factor=0.5, mode="bicubic", antialias=True).clamp(0, 1)
        target = torch.cat([self._sample_crop(scales[index % 2], rng) for index in range(config.crop_count)])
        target = ops.color_jitter(ops.random_select(0.5, target.flip(3), target, rng), rng, 0.4)
        image = make_low_resolution(target, rng)
        output = self.networks["upscaler"](image, rng.randn(len(image), 1, *image.shape[2:]))
        error = output - target
        losses = {"pixel": config.pixel_weight * (error.abs().mean() + 4 * F.avg_pool2d(error, 4).abs().mean())}
        losses["checkerboard"] = config.checkerboard_weight * compute_periodic_error(error)
        texture = TextureLoss(config, self.features, output, target, len(target))
        discriminator = self.networks["discriminator"]
        yield "upscaler", losses | texture.compute_network_losses(discriminator, min(1, (step + 1) / 200))
        yield "discriminator", texture.compute_discriminator_losses(discriminator)

    def _sample_crop(self, photos: Tensor, rng: Rng) -> Tensor:
        """The offsets have a triangular distribution, so that most crops show the face."""
        size, crop_size = photos.shape[3], self.config.crop_size
        top, left = (round((size - crop_size) * (rng.uniform() + rng.uniform()) / 2) for _ in range(2))
        return photos[:, :, top : top + crop_size, left : left + crop_size]

    def validate(self, model: nn.ModuleDict, rng: Rng) -> Validation:
        """The grid's rows are the centers of bicubic upsampling, of the output and of the photo."""
        dataset = self.batches.validation_datasets[0]
        photos = dataset.take(range(min(len(dataset), VALIDATION_PHOTO_COUNT)), self.device).photo
        image = make_low_resolution(photos, rng)
        output = model["upscaler"](image, rng.randn(len(image), 1, *image.shape[2:])).clamp(0, 1)
        bicubic = F.interpolate(image, scale_factor=2.0, mode="bicubic").clamp(0, 1)
        metrics = {
            f"psnr/{name}": compute_psnr(images, photos).mean().item()
            for name, images in (("bicubic", bicubic), ("upscaler", output))
        }
        margin = photos.shape[3] // 4
        return metrics, make_image_grid([x[:, :, margin:-margin, margin:-margin] for x in (bicubic, output, photos)])
