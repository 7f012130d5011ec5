"""Geometric augmentation that keeps a face's images, mask and geometry in register."""

from functools import partial

import torch

from ..face.geometry import FaceGeometry
from ..styles import ops
from ..styles.rng import Rng
from .faces import FaceBatch


def random_flip_affine(faces: FaceBatch, rng: Rng) -> FaceBatch:
    """Flips half of a float batch, and translates all of it by whole pixels, which simulates alignment error unblurred.

    Half of the faces are also rotated and scaled slightly, or a long run would overfit its photos. One in eight gets
    three times the range, or the generator would add a second mouth at the template's position.
    """
    uniform = partial(rng.uniform_per_image, faces.photo)
    size = faces.photo.shape[3]
    half_size = size / 2
    is_flipped = uniform(0, 1) < 0.5
    quantile = uniform(0, 1)
    translation_gain = torch.where(quantile < 1 / 8, 3, 1)
    affine_gain = translation_gain * (quantile < 0.5)
    angle = affine_gain * uniform(-0.08, 0.08)
    scale = 1 + affine_gain * (uniform(-0.04, 0.04) + uniform(-0.04, 0.04, 2))
    translation = (uniform(-1, 1, 2) * (translation_gain * (half_size // 32) + 0.5)).round() / half_size

    grid = ops.rotate_grid(ops.make_grid(faces.photo) * scale, angle) + translation
    is_paired = faces.stylized is not faces.photo
    layers = torch.cat([faces.photo, *[faces.stylized] * is_paired, faces.valid_mask], 1)
    layers = ops.sample_grid(torch.where(is_flipped, layers.flip(3), layers), grid, mode="bicubic").clamp(0, 1)
    photo = layers[:, :3]

    # The grid maps output to input coordinates, so points take its inverse. They are laid out as N x 2 x 6 x 1 grids.
    geometry = FaceGeometry.from_array(
        torch.where(is_flipped[:, 0], faces.geometry.flip(size).to_array(), faces.geometry.to_array())
    )
    points = torch.cat([geometry.landmarks, geometry.box_center[:, None]], 1).mT[..., None]
    points = ops.rotate_grid(points / half_size - 1 - translation, -angle)
    points = (half_size * (points / scale + 1))[..., 0].mT
    geometry = FaceGeometry(points[:, :5], points[:, 5], geometry.box_size / scale.flatten(1))
    return FaceBatch(photo, layers[:, 3:6] if is_paired else photo, layers[:, -1:], geometry)
