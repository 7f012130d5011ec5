"""The distribution of styles that the networks train on."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from ..image_pool import ImagePool
from ..models.layers import get_luma
from ..models.microast import MicroAST
from ..models.stylizer import TransformerNet
from . import degradations, neural, ops, painterly, procedural
from .ops import Style, random_apply
from .procedural import apply_brush, apply_cel, apply_oil, apply_pencil, apply_watercolour
from .rng import Rng

# Repetition sets the sampling weight. Real inputs are mostly paintings, so painterly styles are the most frequent.
PROCEDURAL_STYLES = (*procedural.STYLES.values(), *[apply_oil] * 4, *[apply_brush] * 2, apply_pencil)
PAINTERLY_STYLES = (apply_oil, apply_brush, apply_watercolour)
SUBTLE_STYLES = (*PAINTERLY_STYLES, apply_watercolour, apply_cel, apply_cel)


def _split_across_networks(stylizers: Sequence[TransformerNet], images: Tensor, rng: Rng) -> Tensor:
    """Runs an equal chunk of `images` through each stylizer, or through a random subset if there are fewer chunks."""
    assignments = zip(rng.permutation(len(stylizers)), images.chunk(len(stylizers)), strict=False)
    return torch.cat([neural.apply_stylizer(stylizers[index], chunk, rng) for index, chunk in assignments])


def _apply_at_random_scale(style: Style, images: Tensor, rng: Rng) -> Tensor:
    """Pads the input to vary the stroke size relative to the face, as when a filter runs on an uncropped image."""
    height, width = images.shape[2:]
    margin = rng.choice((0, 0, 1, 2, 4)) * width // 16
    stylized = style(F.pad(images, [margin] * 4, mode="replicate"), rng)
    return stylized[:, :, margin : margin + height, margin : margin + width]


def _restore_contrast(images: Tensor, rng: Rng) -> Tensor:
    """Raises a low luma contrast by up to 3 times, and moves the mean luma toward 0.5."""
    luma = get_luma(images)
    std, mean = torch.std_mean(luma, (2, 3), keepdim=True)
    gain = (rng.uniform_per_image(images, 0.14, 0.24) / (std + 0.01)).clamp(1, 3)
    return (images + (gain - 1) * (luma - mean) + rng.uniform_per_image(images, 0, 1) * (0.5 - mean)).clamp(0, 1)


def _randomize_hue(images: Tensor, rng: Rng) -> Tensor:
    return ops.rotate_hue(images, rng.uniform_per_image(images, 0, math.tau))


def _apply_random_kuwahara(images: Tensor, rng: Rng) -> Tensor:
    return ops.kuwahara_filter(images, rng.choice((2, 3)))


def _apply_random_elastic_warp(images: Tensor, rng: Rng) -> Tensor:
    return ops.elastic_warp(images, rng.uniform_per_image(images, 0.3, 1.2), rng.uniform(5, 12), rng)


class StyleSampler:
    """Stylizes aligned faces at random. Every public method is a style: `(images, rng) -> images`.

    `artwork_images` (any subject) and `painting_crops` (aligned faces) are uint8 batches on the device of the images,
    and either may be empty. `microast` takes its style images from them, so it is unused without `artwork_images`.
    """

    def __init__(
        self,
        stylizers: Sequence[TransformerNet],
        microast: MicroAST | None,
        artwork_images: ImagePool,
        painting_crops: ImagePool,
    ) -> None:
        self.artwork_images, self.painting_crops = artwork_images, painting_crops
        self.single_style_networks = [stylizer for stylizer in stylizers if stylizer.config.style_count == 1]
        self.multi_style_networks = [stylizer for stylizer in stylizers if stylizer.config.style_count > 1]
        self.microast = microast if len(artwork_images) else None

    def apply_single_style(self, images: Tensor, rng: Rng) -> Tensor:
        """Applies the single-style networks, unmodified."""
        return _split_across_networks(self.single_style_networks, images, rng)

    def apply_multi_style(self, images: Tensor, rng: Rng) -> Tensor:
        """Applies random styles of the multi-style networks. Reuse the output with `augment_lightly`."""
        return _split_across_networks(self.multi_style_networks, images, rng)

    def apply_randomized_neural(self, images: Tensor, rng: Rng) -> Tensor:
        """Applies MicroAST or a perturbed stylizer. It is expensive, so reuse the output with `augment_strongly`."""
        return ops.apply_in_chunks(self._apply_one_neural_style, images, rng)

    def apply_procedural(self, images: Tensor, rng: Rng) -> Tensor:
        """Applies procedural styles, followed by strokes, color jitter and camera degradation."""
        images = ops.apply_in_chunks(self._apply_one_procedural_style, images, rng)
        images = random_apply(0.2, degradations.add_random_strokes, images, rng)
        return degradations.apply_camera_degradation(ops.color_jitter(images, rng, strength=0.6), rng)

    def apply_painterly(self, images: Tensor, rng: Rng) -> Tensor:
        """Imitates a realistic painting, with the statistics of one of `painting_crops`, which must not be empty."""
        styles = (apply_oil, apply_oil, apply_oil, apply_brush, apply_watercolour, apply_cel)
        images = painterly.distort_proportions(images, rng)
        images = ops.apply_in_chunks(lambda chunk, rng: rng.choice(styles)(chunk, rng), images, rng)
        images = painterly.transfer_band_statistics(
            images, ops.sample_images(self.painting_crops, len(images), rng), rng
        )
        return degradations.apply_camera_degradation(ops.color_jitter(images, rng, strength=0.4), rng, probability=0.2)

    def apply_subtle_style(self, images: Tensor, rng: Rng) -> Tensor:
        """Applies procedural styles that preserve much of the photo, with no augmentation to reveal them."""
        return ops.apply_in_chunks(
            lambda chunk, rng: _apply_at_random_scale(rng.choice(SUBTLE_STYLES), chunk, rng), images, rng
        )

    def augment_lightly(self, images: Tensor, rng: Rng) -> Tensor:
        """Leaves most images close to their style, since the multi-style networks approximate real art."""
        images = random_apply(0.6, partial(ops.color_jitter, strength=0.6), images, rng)
        images = degradations.apply_camera_degradation(images, rng, probability=0.15)
        return random_apply(0.3, self.augment_strongly, images, rng)

    def augment_strongly(self, images: Tensor, rng: Rng) -> Tensor:
        """Turns stylized images into a different style, with inexpensive operations."""
        # The later steps would erase a low-contrast face, and the target could not be inferred from the input.
        images = _restore_contrast(images, rng)
        images = random_apply(0.6, _randomize_hue, images, rng)
        if len(self.artwork_images):
            images = random_apply(0.25, self._transfer_artwork_palette, images, rng)
            images = random_apply(0.3, self._overlay_texture, images, rng)
        images = random_apply(0.2, _apply_random_kuwahara, images, rng)
        images = random_apply(0.3, _apply_random_elastic_warp, images, rng)
        images = random_apply(0.6, degradations.add_random_strokes, images, rng)
        return degradations.apply_camera_degradation(ops.color_jitter(images, rng), rng, probability=0.15)

    def _apply_one_neural_style(self, images: Tensor, rng: Rng) -> Tensor:
        groups = [group for group in (self.single_style_networks, self.multi_style_networks) if group]
        if self.microast is not None and (not groups or rng.uniform() < 0.4):
            use_crops = len(self.painting_crops) and rng.uniform() < 0.3
            style_image = ops.sample_images(self.painting_crops if use_crops else self.artwork_images, 1, rng)
            return self.microast(images, style_image)
        return neural.apply_perturbed_stylizer(rng.choice(rng.choice(groups)), images, rng)

    def _apply_one_procedural_style(self, images: Tensor, rng: Rng) -> Tensor:
        style = rng.choice(PROCEDURAL_STYLES)
        images = _apply_at_random_scale(style, random_apply(0.5, degradations.warp_facial_features, images, rng), rng)
        if style in PAINTERLY_STYLES and len(self.painting_crops):
            images = random_apply(0.6, self._transfer_painting_palette, images, rng)
        return images

    def _transfer_artwork_palette(self, images: Tensor, rng: Rng) -> Tensor:
        return ops.transfer_palette(images, ops.sample_images(self.artwork_images, len(images), rng), rng)

    def _transfer_painting_palette(self, images: Tensor, rng: Rng) -> Tensor:
        """Transfers a painted face's chroma but only part of its luma, so that the skin tone stays recoverable."""
        recolored = ops.transfer_palette(images, ops.sample_images(self.painting_crops, len(images), rng), rng)
        return (recolored - rng.uniform_per_image(images, 0.4, 1) * get_luma(recolored - images)).clamp(0, 1)

    def _overlay_texture(self, images: Tensor, rng: Rng) -> Tensor:
        """Adds the high frequencies of an unrelated artwork."""
        artworks = ops.sample_images(self.artwork_images, len(images), rng)
        texture = artworks - ops.blur(artworks, rng.uniform_per_image(images, 2, 10))
        return (images + rng.uniform_per_image(images, 0.25, 0.75) * texture).clamp(0, 1)
