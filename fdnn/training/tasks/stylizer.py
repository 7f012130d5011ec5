"""Training a Johnson network with a VGG16 loss: on one style image, as in the paper, or on many styles at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from ...errors import FDNNError
from ...io.images import make_image_grid
from ...models.layers import gaussian_blur, get_luma
from ...models.stylizer import StylizerConfig, TransformerNet
from ...styles import degradations, ops
from ...styles.rng import Rng
from .. import style_images
from ..backbones import DEFAULT_VGG, VGGFeatures
from ..batches import TrainingData
from ..config import DataConfig, option
from ..context import TrainingContext
from ..discriminators import VGG_HEADS, FeatureDiscriminator
from ..losses import freeze_parameters, gan_fake_loss, gan_real_loss
from ..optim import make_discriminator_optimizers, make_optimizers
from .base import Task, Update, Validation

IDENTITY_STEPS = 100  # a new network first learns the identity, which needs no VGG16 and is inexpensive


def compute_gram_matrix(features: Tensor) -> Tensor:
    """Maps N x C x H x W to N x C x C."""
    flattened = features.flatten(2)
    return flattened @ flattened.transpose(1, 2) / flattened.shape[2]


def checkerboard_loss(images: Tensor) -> Tensor:
    """The energy of detail with a period of four pixels, which two transposed convolutions tend to produce."""
    phases = F.pixel_unshuffle(images - gaussian_blur(images, 2.0), 4)
    return F.avg_pool2d(phases, 4).square().mean()


@dataclass(frozen=True, kw_only=True)
class StylizerTaskConfig(DataConfig):
    preset: ClassVar[str] = "stylizer"

    batch_size: int = 2
    ema_decay: float = 0.98
    style_image: str | None = option(None, "the image of a single style", flag="--style-picture", is_path=True)
    style_count: int = option(1, "styles in one network, without --style-picture", flag="--looks")
    style_source: str = option(
        "art",
        "the source of those styles: crops of --art, its painted faces, or the pairs of --dataset",
        flag="--looks-from",
        choices=("art", "faces", "pairs"),
    )
    style_weight: float = option(1.0, "weight of the style loss", flag="--perceptual", allow_zero=True)
    adversarial_weight: float = option(0.0, "weight of the adversarial loss", flag="--adversarial", allow_zero=True)
    backbone: str = option(DEFAULT_VGG, "VGG16's ImageNet weights: a Hub id or a safetensors file", is_path=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.image_size <= 40 or self.image_size % 4:  # the network reflects 40 pixels and downsamples twice
            raise FDNNError(f"--size cannot be {self.image_size} for a stylizer. Give a multiple of 4 above 40.")
        if self.hub_repo_id:
            raise FDNNError("--push-to-hub publishes pipelines, which have no stylizer. Use `hf upload` afterward.")
        if self.style_image and self.style_count > 1:
            raise FDNNError(f"--style-picture defines one style, but --looks is {self.style_count}. Omit one of them.")
        if not self.style_image and self.style_count == 1:
            raise FDNNError("--preset stylizer needs --style-picture, or --looks with --art. See --help.")


class StylizerTask(Task[StylizerTaskConfig]):
    config_class = StylizerTaskConfig

    def __init__(self, config: StylizerTaskConfig, context: TrainingContext) -> None:
        super().__init__(config, context)
        self.data = TrainingData(config, context)
        # The key has no rank, since all processes must learn the same styles.
        self.style_images = self._select_style_images(Rng(config.seed, "styles", device=self.device)).to(self.device)
        self.model = TransformerNet(StylizerConfig(config.style_count)).to(self.device)
        if config.init_from:
            state = TransformerNet.from_pretrained(config.init_from).state_dict()
            state.pop("style_embeddings", None)  # they belong to other style images
            self.model.load_state_dict(state, strict=False)
        self.networks = {"stylizer": self.model}
        self.optimizers = {"stylizer": make_optimizers(self.model, context, config.learning_rate)}
        self.extract_features = context.with_autocast(context.move_to_device(VGGFeatures(config.backbone)))
        if config.adversarial_weight:
            discriminator = self.networks["discriminator"] = context.move_to_device(FeatureDiscriminator(VGG_HEADS))
            self.optimizers["discriminator"] = make_discriminator_optimizers(discriminator, context)
        self.has_face_styles = config.style_count > 1 and config.style_source == "faces"
        grams_by_style = [
            map(compute_gram_matrix, self._crop_style_region(self.extract_features(image[None] / 255)))
            for image in self.style_images[: config.style_count]
        ]
        self.target_grams = [torch.cat(grams) for grams in zip(*grams_by_style, strict=True)]  # by layer

    def _select_style_images(self, rng: Rng) -> Tensor:
        """The first `style_count` images define the styles. Any others are real samples for the discriminator."""
        config = self.config
        if config.style_image:
            return style_images.load_style_image(config.style_image, config.image_size)
        if config.style_source == "art":
            images = style_images.sample_artwork_crops(self.data, config.style_count, rng)
        elif config.style_source == "faces":
            images = style_images.shuffle_painting_crops(self.data, rng)
        else:
            images = style_images.sample_stylized_pairs(self.data, rng)
        if len(images) < config.style_count:
            raise FDNNError(
                f"--looks-from {config.style_source} has {len(images)} images for {config.style_count} styles. "
                "Lower --looks, or add images with --art (for pairs, with --dataset)."
            )
        return images

    def _crop_style_region(self, features: list[Tensor]) -> list[Tensor]:
        """Restricts the style to the face in a painting crop, whose border is mostly edge padding."""
        if not self.has_face_styles:
            return features
        return [
            x[:, :, (size := x.shape[2]) // 4 : size * 15 // 16, size * 3 // 16 : size * 13 // 16] for x in features
        ]

    def _compute_transfer_losses(
        self, output: Tensor, features: list[Tensor], photos: Tensor, style_index: Tensor
    ) -> dict[str, Tensor]:
        """Each term is relative to its target, so that one weight suits every style image."""
        target_content = self.extract_features(photos, depth=3)[-1]
        style_losses = []
        for feature_map, grams in zip(self._crop_style_region(features), self.target_grams, strict=True):
            target = grams[style_index]
            error = (compute_gram_matrix(feature_map) - target).square().mean((1, 2))
            style_losses.append((error / target.square().mean((1, 2))).sqrt().mean())
        losses = {
            "content": (features[2] - target_content).square().mean() / target_content.square().mean(),
            "style": self.config.style_weight * torch.stack(style_losses).mean(),
            "checkerboard": 300 * checkerboard_loss(output),
        }
        if self.has_face_styles:  # dark skin and hair stay dark, whoever the style image depicts
            losses["luma"] = 2 * ops.blur(get_luma(output - photos), 4).abs().mean()
        return losses

    def compute_losses(self, step: int, rng: Rng) -> Iterator[Update]:
        config = self.config
        photos = self.data.load_photos(config.batch_size, step, rng).photo
        style_index = rng.randint(config.style_count, len(photos))
        output = self.networks["stylizer"](photos, style_index)
        if config.init_from is None and step < IDENTITY_STEPS:
            yield "stylizer", {"identity": 4 * (output - photos).abs().mean()}
            return
        features = self.extract_features(output)
        losses = self._compute_transfer_losses(output, features, photos, style_index)
        if not config.adversarial_weight:
            yield "stylizer", losses
            return
        fake_features = self._crop_style_region(features)[1:]
        with freeze_parameters(self.networks["discriminator"]) as discriminator:
            losses["adversarial"] = config.adversarial_weight * gan_real_loss(discriminator(fake_features))
        yield "stylizer", losses
        yield "discriminator", {"art": self._compute_discriminator_loss(fake_features, rng)}

    def _compute_discriminator_loss(self, fake_features: list[Tensor], rng: Rng) -> Tensor:
        real_images = ops.sample_images(self.style_images, self.config.batch_size, rng)
        real_images = degradations.random_recrop(real_images, rng)
        real_features = self._crop_style_region(self.extract_features(real_images))[1:]
        inputs = [
            torch.cat([real[:, :, : fake.shape[2], : fake.shape[3]], fake.detach()])
            for real, fake in zip(real_features, fake_features, strict=True)
        ]
        real_logits, fake_logits = zip(*(x.chunk(2) for x in self.networks["discriminator"](inputs)), strict=True)
        return gan_real_loss(real_logits) + gan_fake_loss(fake_logits)

    def validate(self, model: TransformerNet, rng: Rng) -> Validation:
        """The grid's rows are photos, style images and outputs."""
        dataset = self.data.validation_datasets[0]
        photos = dataset.take(range(min(len(dataset), 12)), self.device).photo
        style_index = torch.arange(len(photos), device=self.device) % self.config.style_count
        output = model(photos, style_index)
        losses = self._compute_transfer_losses(output, self.extract_features(output), photos, style_index)
        thumbnails = F.adaptive_avg_pool2d(self.style_images[style_index] / 255, self.config.image_size)
        return {name: loss.item() for name, loss in losses.items()}, make_image_grid([photos, thumbnails, output])
