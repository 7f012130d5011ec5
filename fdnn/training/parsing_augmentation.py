"""Augmentation that makes labeled photos resemble historical portraits, with labels that follow every change.

Coordinates span [-1, 1] in the aligned crop, with y downward: the eyes are at y = -0.06, the mouth at 0.45 and the
chin at about 0.8. Nothing here synchronizes a GPU.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from ..image_pool import ImagePool
from ..models.face_parser import FaceClass, make_class_mask
from ..models.layers import get_luma
from ..styles import degradations, ops
from ..styles.rng import Rng
from .parsing_data import LabeledFaces

type Edit = Callable[[LabeledFaces, Rng], LabeledFaces]


def _apply_to_subset(probability: float, edit: Edit, faces: LabeledFaces, rng: Rng) -> LabeledFaces:
    indices = rng.bernoulli_indices(len(faces.images), probability)
    if not len(indices):
        return faces
    edited = edit(faces.select(indices), rng)
    return LabeledFaces(*(x.index_copy(0, indices, part) for x, part in zip(faces, edited, strict=True)))


def _resample(faces: LabeledFaces, grid: Tensor) -> LabeledFaces:
    labels = ops.sample_grid(faces.labels.float(), grid, mode="nearest").byte()
    return LabeledFaces(ops.sample_grid(faces.images, grid, mode="bicubic").clamp(0, 1), labels)


def _sample_affine_grid(images: Tensor, strength: Tensor | float, rng: Rng) -> Tensor:
    """A grid at the size of `images`, with a random flip, stretch, rotation and shift."""
    uniform = partial(rng.uniform_per_image, images)
    scale = 1 + strength * (uniform(-0.12, 0.12) + uniform(-0.06, 0.06, 2))
    grid = ops.rotate_grid(ops.make_grid(images) * scale, strength * uniform(-0.15, 0.15))
    grid = grid + strength * uniform(-0.07, 0.07, 2)
    return ops.random_select(0.5, grid.flip(3), grid, rng)


def warp_faces(faces: LabeledFaces, size: int, rng: Rng) -> LabeledFaces:
    """Resamples to `size` pixels with an affine and an elastic warp. One in six gets twice the affine range."""
    template = faces.images.new_empty(()).expand(len(faces.images), 1, size, size)
    uniform = partial(rng.uniform_per_image, template)
    grid = _sample_affine_grid(template, torch.where(uniform(0, 1) < 1 / 6, 2, 1), rng)
    return _resample(faces, grid + uniform(0, 0.045) * ops.make_smooth_noise(template, 44, rng, channels=2))


def _fill_region(faces: LabeledFaces, region: Tensor, fill: Tensor, label: FaceClass | None = None) -> LabeledFaces:
    images = torch.lerp(faces.images, fill.clamp(0, 1), ops.blur(region.float(), 0.6))
    return LabeledFaces(images, faces.labels if label is None else faces.labels.masked_fill(region, int(label)))


def _compute_ellipse_radius(grid: Tensor, center: tuple[Tensor, Tensor], radii: tuple[Tensor, Tensor]) -> Tensor:
    """Returns N x 1 x H x W values that are below 1 inside the ellipse."""
    return torch.hypot((grid[:, :1] - center[0]) / radii[0], (grid[:, 1:] - center[1]) / radii[1])


def _make_distorted_grid(images: Tensor, rng: Rng) -> Tensor:
    """Shapes that are drawn on this grid have irregular outlines."""
    grid = ops.rotate_grid(ops.make_grid(images), rng.uniform_per_image(images, -0.25, 0.25))
    return grid + 0.04 * ops.make_smooth_noise(images, 28, rng, channels=2)


def _sample_muted_color(images: Tensor, low: float, high: float, rng: Rng) -> Tensor:
    """A near-gray color with a luma between about `low` and `high`, more often warm than cool. N x 3 x 1 x 1."""
    uniform = partial(rng.uniform_per_image, images)
    warmth = uniform(-0.05, 0.25) * ops.make_channel_constant(images, (0.6, 0, -1))
    return uniform(low, high) * (1 + warmth + uniform(-0.04, 0.04, 3))


def _center_luma(images: Tensor, region: Tensor) -> Tensor:
    """Returns luma minus its mean in `region`."""
    luma = get_luma(images)
    return luma - (luma * region).sum((2, 3), keepdim=True) / (region.sum((2, 3), keepdim=True) + 1)


def recolor_hair(faces: LabeledFaces, rng: Rng) -> LabeledFaces:
    """Gray or white hair, as in wigs and on old subjects."""
    region = make_class_mask(faces.labels, FaceClass.HAIR)
    shading = rng.uniform_per_image(faces.images, 0.7, 1.6) * _center_luma(faces.images, region)
    return _fill_region(faces, region, _sample_muted_color(faces.images, 0.4, 0.8, rng) + shading)


def add_beard(faces: LabeledFaces, rng: Rng) -> LabeledFaces:
    """A long beard, labeled as hair. The dataset's short beards are labeled as skin."""
    images, uniform = faces.images, partial(rng.uniform_per_image, faces.images)
    strands = F.interpolate(rng.randn(len(images), 1, 9, 72), images.shape[2:], mode="bilinear")
    strands = ops.elastic_warp(strands, uniform(0.5, 2.5), 14, rng)
    grid = ops.make_grid(images) + 0.025 * strands
    outer = _compute_ellipse_radius(
        grid, (uniform(-0.05, 0.05), uniform(0.55, 0.7)), (uniform(0.4, 0.58), uniform(0.4, 0.7))
    )
    cheeks = _compute_ellipse_radius(
        grid, (uniform(-0.03, 0.03), uniform(-0.05, 0.05)), (uniform(0.48, 0.6), uniform(0.45, 0.65))
    )
    region = (outer < 1) & (cheeks > 1) & (grid[:, 1:] > 0.2) & ~make_class_mask(faces.labels, FaceClass.MOUTH)
    shading = 1 + uniform(0.08, 0.3) * strands + 0.12 * ops.make_smooth_noise(images, 24, rng)
    return _fill_region(faces, region, _sample_muted_color(images, 0.08, 0.8, rng) * shading, FaceClass.HAIR)


def add_collar(faces: LabeledFaces, rng: Rng) -> LabeledFaces:
    """A white collar or a pleated ruff behind the chin, which covers some or all of the neck."""
    images, uniform = faces.images, partial(rng.uniform_per_image, faces.images)
    grid = _make_distorted_grid(images, rng)
    pleats = (uniform(20, 70) * torch.atan2(grid[:, :1], grid[:, 1:] - 0.3) + uniform(0, math.tau)).sin()
    pleats = pleats * uniform(-0.6, 1).clamp(min=0)
    outer = _compute_ellipse_radius(
        grid, (uniform(-0.12, 0.12), uniform(0.7, 1)), (uniform(0.5, 1.1), uniform(0.25, 0.55))
    )
    opening = _compute_ellipse_radius(
        grid, (uniform(-0.08, 0.08), uniform(0.3, 0.4)), (uniform(0.3, 0.5), uniform(0.25, 0.65))
    )
    is_covered = make_class_mask(faces.labels, FaceClass.BACKGROUND, FaceClass.NECK, FaceClass.CLOTHES)
    is_covered |= make_class_mask(faces.labels, FaceClass.HAIR) & (uniform(0, 1) < 0.5)
    region = is_covered & (outer + 0.04 * pleats < 1) & (opening > 1)
    shading = 1 + 0.2 * pleats + uniform(0.02, 0.1) * ops.make_smooth_noise(images, rng.uniform(3, 16), rng)
    shading = shading - uniform(0, 0.7) * ops.blur(make_class_mask(faces.labels, FaceClass.SKIN).float(), 5)
    return _fill_region(faces, region, _sample_muted_color(images, 0.55, 0.95, rng) * shading, FaceClass.CLOTHES)


class PortraitAugmentation:
    """Replaces backgrounds, clothes and hats. `artwork_images` is a uint8 batch on the device, and may be empty."""

    def __init__(self, artwork_images: ImagePool) -> None:
        self.artwork_images = artwork_images

    def __call__(self, faces: LabeledFaces, rng: Rng) -> LabeledFaces:
        edits: tuple[tuple[float, Edit], ...] = (
            (0.7, self.replace_background),
            (0.45, self.retexture_clothes),
            (0.15, recolor_hair),
            (0.1, self.add_hat),
            (0.08, self.add_hood),
            (0.3, add_collar),
            (0.08, add_beard),
        )
        for probability, edit in edits:
            faces = _apply_to_subset(probability, edit, faces, rng)
        # Side lighting, which can leave half of a face nearly as dark as its background.
        amplitude = rng.uniform_per_image(faces.images, -0.4, 0.5).clamp(min=0)
        lighting = (amplitude * (ops.make_smooth_noise(faces.images, 80, rng) - 0.5)).exp()
        return faces._replace(images=(faces.images * lighting).clamp(0, 1))

    def _sample_texture(self, images: Tensor, rng: Rng) -> Tensor:
        """A crop of an artwork or a nearly uniform color. Dark ones are frequent, as in oil portraits."""
        uniform = partial(rng.uniform_per_image, images)
        color = ops.random_select(0.75, _sample_muted_color(images, 0.1, 1, rng), uniform(0, 0.9, 3), rng)
        texture = color * (1 + uniform(0, 0.15) * ops.make_smooth_noise(images, 48, rng))
        if len(self.artwork_images):
            grid = ops.rotate_grid(ops.make_grid(images) * uniform(0.25, 1), uniform(0, math.tau)) + uniform(-1, 1, 2)
            crops = ops.sample_grid(ops.sample_images(self.artwork_images, len(images), rng), grid, "reflection")
            texture = ops.random_select(0.6, crops, texture, rng)
        return ops.random_select(0.3, texture * uniform(0.1, 0.5), texture, rng)

    def _sample_fabric(self, images: Tensor, rng: Rng) -> Tensor:
        fabric = ops.random_select(
            0.25, _sample_muted_color(images, 0.6, 0.95, rng), self._sample_texture(images, rng), rng
        )
        folds = ops.make_directional_noise(images, rng.uniform(5, 14), 60, rng, curvature=0.2)
        return fabric * (1 + rng.uniform_per_image(images, 0, 0.15) * folds)

    def replace_background(self, faces: LabeledFaces, rng: Rng) -> LabeledFaces:
        region = make_class_mask(faces.labels, FaceClass.BACKGROUND)
        return _fill_region(faces, region, self._sample_texture(faces.images, rng))

    def retexture_clothes(self, faces: LabeledFaces, rng: Rng) -> LabeledFaces:
        region = make_class_mask(faces.labels, FaceClass.CLOTHES, FaceClass.HAT)
        shading = rng.uniform_per_image(faces.images, 0.2, 0.8) * _center_luma(faces.images, region)
        return _fill_region(faces, region, self._sample_fabric(faces.images, rng) + shading)

    def add_hat(self, faces: LabeledFaces, rng: Rng) -> LabeledFaces:
        """A cap, beret or brimmed hat with an arched lower edge, above the brows."""
        uniform, grid = partial(rng.uniform_per_image, faces.images), _make_distorted_grid(faces.images, rng)
        outer = _compute_ellipse_radius(
            grid, (uniform(-0.1, 0.1), uniform(-0.75, -0.55)), (uniform(0.7, 1.2), uniform(0.45, 0.7))
        )
        lower_edge = uniform(-0.65, -0.35) + uniform(0, 0.7) * grid[:, :1].square()
        is_visible = make_class_mask(faces.labels, FaceClass.EYES, FaceClass.BROWS, FaceClass.GLASSES)
        region = (outer < 1) & (grid[:, 1:] < lower_edge) & ~is_visible
        return _fill_region(faces, region, self._sample_fabric(faces.images, rng), FaceClass.HAT)

    def add_hood(self, faces: LabeledFaces, rng: Rng) -> LabeledFaces:
        """A bonnet, veil or hood around the face, which covers most of the hair."""
        uniform, grid = partial(rng.uniform_per_image, faces.images), _make_distorted_grid(faces.images, rng)
        center_x = uniform(-0.08, 0.08)
        outer = _compute_ellipse_radius(grid, (center_x, uniform(-0.2, 0.1)), (uniform(0.75, 1), uniform(0.9, 1.3)))
        opening = _compute_ellipse_radius(grid, (center_x, uniform(0.15, 0.3)), (uniform(0.45, 0.65), uniform(0.8, 1)))
        is_covered = make_class_mask(faces.labels, FaceClass.BACKGROUND, FaceClass.HAIR, FaceClass.HAT)
        region = is_covered & (outer < 1) & (opening > 1)
        faces = _fill_region(faces, region, self._sample_fabric(faces.images, rng), FaceClass.HAT)
        outside_hair = make_class_mask(faces.labels, FaceClass.HAIR) & (outer >= 1)
        return _fill_region(faces, outside_hair, self._sample_texture(faces.images, rng), FaceClass.BACKGROUND)


def _convert_to_monochrome(images: Tensor, rng: Rng) -> Tensor:
    """Grayscale or sepia. Half are faint, like pencil on paper."""
    luma = get_luma(images)
    luma = ops.random_select(0.5, 1 - (1 - luma) * rng.uniform_per_image(images, 0.35, 1), luma, rng)
    return (luma * _sample_muted_color(images, 0.75, 1, rng)).clamp(0, 1)


def augment_crops(faces: LabeledFaces, rng: Rng) -> LabeledFaces:
    """The inexpensive augmentation, which differs in each use of a stylized face.

    Three in ten are edge-padded, like crops that extend beyond their image.
    """
    uniform = partial(rng.uniform_per_image, faces.images)
    grid = _sample_affine_grid(faces.images, 0.5, rng)
    grid = ops.random_select(0.3, grid.clamp(-uniform(0.55, 1.2, 2), uniform(0.65, 1.2, 2)), grid, rng)
    images, labels = _resample(faces, grid)
    images = ops.random_select(0.6, ops.color_jitter(images, rng, 0.8), images, rng)
    images = ops.random_select(0.15, _convert_to_monochrome(images, rng), images, rng)
    return LabeledFaces(ops.random_apply(0.2, degradations.downsample_and_upsample, images, rng), labels)
