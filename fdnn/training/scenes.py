"""The detector's training images: crops of artwork around faces and hard negatives, with stylized faces pasted in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from ..data.art import HARD_NEGATIVE_SCORE, Artwork
from ..data.faces import FaceBatch
from ..face.alignment import (
    UNIT_SQUARE,
    compute_bounding_box,
    get_scale,
    invert_affine,
    make_pixel_grid,
    transform_points,
)
from ..face.detection import PADDING_VALUE, REFINEMENT_CROP_SIZE, estimate_roll
from ..face.geometry import FaceGeometry
from ..io.images import to_float_tensor
from ..styles import degradations, ops, procedural
from ..styles.rng import Rng
from .batches import BatchGenerator
from .cartoons import make_cartoon

SCENE_SIZE = REFINEMENT_CROP_SIZE
MIN_FACE_SIZE, MAX_FACE_SIZE = 15, 112  # the range to detect, in pixels
MIN_LABEL_SCORE = 0.65  # labels between this and `HARD_NEGATIVE_SCORE` are neither positive nor negative
# In radians. The detector must reject faces beyond the second, so that detection rotates the image and predicts their
# landmarks upright.
MAX_POSITIVE_ROLL, MIN_NEGATIVE_ROLL = 1.0, 1.35
COMPOSED_FRACTION, CARTOON_FRACTION = 0.3, 0.125
EXAGGERATION_PROBABILITY = 0.35
MAX_STRETCH = 1.3  # a face in artwork is scaled by up to this factor on one axis, and by its inverse on the other


@dataclass(frozen=True)
class Scene:
    image: Tensor  # 1 x 3 x SCENE_SIZE x SCENE_SIZE
    geometry: FaceGeometry[np.ndarray]  # of F faces
    scores: np.ndarray  # F label confidences
    is_fully_labeled: bool = True  # False if some faces may have no label

    def flip(self) -> "Scene":
        return replace(self, image=self.image.flip(3), geometry=self.geometry.flip(SCENE_SIZE))


def _sample_log_uniform(low: float, high: float, rng: Rng) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _sample_face_size(rng: Rng) -> float:
    """Half of all faces have about their size in the refinement stage, which determines the final landmarks."""
    if rng.uniform() < 0.5:
        return rng.uniform(44, 66)
    return _sample_log_uniform(MIN_FACE_SIZE + 1, SCENE_SIZE, rng)


def _sample_roll(rng: Rng) -> float:
    return rng.uniform(-0.85, 0.85) if rng.uniform() < 0.2 else rng.uniform(-0.2, 0.2) + rng.uniform(-0.2, 0.2)


def _sample_center(face_size: float, rng: Rng, margin: float = 0.25) -> np.ndarray:
    """The center is at least `margin` face sizes from the border, so by default a quarter of a face may be cut off."""
    low = min(margin * face_size, SCENE_SIZE / 2)
    return np.array([rng.uniform(low, SCENE_SIZE - low) for _ in range(2)])


def _make_similarity_matrix(scale: float, angle: float, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Returns the 2 x 3 matrix that scales, rotates, and maps the point `source` to `target`."""
    linear = scale * np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    return np.column_stack([linear, target - linear @ source])


def crop_artwork(artwork: Artwork, rng: Rng, label_index: int | None = None, is_upright: bool = True) -> Scene:
    """Returns a random crop of `artwork`, around the face or hard negative at `label_index` if there is one."""
    image, stretch = artwork.load_image(), np.ones(2)
    if label_index is not None:
        face = artwork.geometry[label_index]
        original_size = face.box_size.mean()
        # The lower bound limits the padding, and the upper bound the blur from upsampling.
        min_size = np.clip(0.4 * original_size * SCENE_SIZE / max(image.size), MIN_FACE_SIZE + 2, 44)
        size = np.clip(_sample_face_size(rng), min_size, max(1.3 * min_size, 3 * original_size))
        # The refinement stage sees each candidate upright.
        roll = _sample_roll(rng) / 2 if is_upright else rng.choice((1, 2, 2, 3)) * math.pi / 2 + rng.uniform(-0.2, 0.2)
        angle = roll - estimate_roll(face.landmarks).item()
        scale = size / original_size
        stretch = MAX_STRETCH ** (np.array([1, -1]) * rng.uniform(-1, 1) * rng.uniform())
        matrix = stretch[:, None] * _make_similarity_matrix(scale, angle, face.box_center, np.zeros(2))
        matrix[:, 2] += _sample_center(size, rng, 0.6)
    else:
        center = np.array([rng.uniform(0.25, 0.75) * length for length in image.size])
        angle = _sample_roll(rng) + rng.choice((0, 0, 1, 2, 3)) * math.pi / 2
        scale = _sample_log_uniform(0.8, 8, rng) * SCENE_SIZE / max(image.size)
        matrix = _make_similarity_matrix(scale, angle, center, np.full(2, SCENE_SIZE / 2))
    reduction = max(1, int(1.3 / scale))
    inverse = (invert_affine(matrix) / reduction).ravel()
    fill = tuple(int(rng.uniform(0, 255)) for _ in range(3)) if rng.uniform() < 0.5 else (PADDING_VALUE,) * 3
    crop = image.reduce(reduction).transform(
        (SCENE_SIZE, SCENE_SIZE), Image.Transform.AFFINE, inverse, Image.Resampling.BILINEAR, fillcolor=fill
    )
    geometry = artwork.geometry.transform(matrix)
    geometry = FaceGeometry(geometry.landmarks, geometry.box_center, artwork.geometry.box_size * scale * stretch)
    return Scene(to_float_tensor([crop]), geometry, artwork.scores, artwork.kind != "scene")


def exaggerate_geometry(face: FaceBatch, rng: Rng) -> FaceBatch:
    """Warps a batch of one face to an artist's proportions: stretched, asymmetric, and with rescaled features."""
    half_size, geometry = face.photo.shape[3] / 2, face.geometry[0]
    identity, landmarks = ops.make_grid(face.photo), geometry.landmarks / half_size - 1
    grid = identity * (1 + rng.uniform(-0.22, 0.22) * ops.make_channel_constant(identity, (1, -1)))
    grid = grid + 0.05 * ops.make_smooth_noise(identity, 45, rng, channels=2)
    eye_gain, nose_gain, mouth_gain = rng.uniform(-0.3, 0.65), rng.uniform(-0.6, 0.55), rng.uniform(-0.7, 0.5)
    centers = *landmarks[:3], landmarks[3:].mean(0)
    for center, gain in zip(centers, (eye_gain, eye_gain, nose_gain, mouth_gain), strict=True):
        offset = grid - center.view(2, 1, 1)
        grid = grid - gain * offset * (-offset.square().sum(1, keepdim=True) / 0.05).exp()
    # The landmarks and the midpoints of the box's edges move to the output pixels that sample them.
    half_axes = torch.diag(geometry.box_size / half_size / 2)
    edge_midpoints = geometry.box_center / half_size - 1 + torch.cat([-half_axes, half_axes])
    nearest = torch.cdist(torch.cat([landmarks, edge_midpoints]), grid[0].flatten(1).T).argmin(1)
    points = (identity[0].flatten(1).T[nearest] + 1) * half_size
    low, high = points[5:7].diagonal(), points[7:].diagonal()
    layers = ops.sample_grid(torch.cat([face.photo, face.stylized, face.valid_mask], 1), grid)
    photo, stylized, valid_mask = layers.split(3, 1)
    return FaceBatch(photo, stylized, valid_mask, FaceGeometry(points[:5], (low + high) / 2, high - low)[None])


def _paste_patch(canvas: Tensor, patch: Tensor, alpha: Tensor, matrix: np.ndarray, rng: Rng) -> None:
    """Blends a square patch into `canvas` in place, whole or under an irregular soft mask."""
    patch_size, scale = patch.shape[3], get_scale(matrix)
    if rng.uniform() < 0.7:
        radius = ops.make_grid(patch).abs().pow(3).sum(1, keepdim=True) ** (1 / 3)
        radius = radius + 0.05 * ops.make_smooth_noise(patch, 40, rng)
        alpha = alpha * ((rng.uniform(0.9, 1.05) - radius) * rng.uniform(4, 12)).clamp(0, 1)
    layers = torch.cat([patch, alpha], 1)
    if scale < 0.8:
        layers = F.interpolate(layers, round(patch_size * scale * 1.2), mode="bilinear", antialias=True)
    x0, y0, x1, y1 = compute_bounding_box(transform_points(matrix, UNIT_SQUARE * patch_size), (SCENE_SIZE, SCENE_SIZE))
    pixel_centers = make_pixel_grid(SCENE_SIZE)[y0:y1, x0:x1] * SCENE_SIZE
    grid = transform_points(invert_affine(matrix), pixel_centers) * 2 / patch_size - 1
    warped = F.grid_sample(layers, torch.from_numpy(grid)[None].to(layers), align_corners=False)
    canvas[:, :, y0:y1, x0:x1].lerp_(warped[:, :3], warped[:, 3:])


def _sample_free_center(size: float, occupied: Sequence[tuple[np.ndarray, float]], rng: Rng) -> np.ndarray | None:
    """Tries six centers for one that is far enough from every (center, size) in `occupied`."""
    for _ in range(6):
        center = _sample_center(size, rng)
        if all(np.linalg.norm(center - other) > 0.6 * other_size + 0.75 * size for other, other_size in occupied):
            return center
    return None


def compose_scene(background: Scene, distractor: Tensor, faces: FaceBatch, images: Tensor, rng: Rng) -> Scene:
    """Pastes up to four of `images`, which are the photos or the stylized crops of `faces`, between existing labels."""
    canvas, labels = background.image.clone(), []
    occupied = list(zip(background.geometry.box_center, background.geometry.box_size.mean(1), strict=True))
    for size in sorted((_sample_face_size(rng) for _ in range(rng.choice((2, 3, 4)))), reverse=True):
        if (center := _sample_free_center(size, occupied, rng)) is None:
            continue
        occupied.append((center, size))
        if rng.uniform() < 0.2:  # without distractors, any round patch would be detected as a face
            angle = rng.uniform(0, math.tau)
            matrix = _make_similarity_matrix(1.5 * size / SCENE_SIZE, angle, np.full(2, SCENE_SIZE / 2), center)
            _paste_patch(canvas, distractor, torch.ones_like(distractor[:, :1]), matrix, rng)
            continue
        index, is_upright = rng.choice(range(len(images))), rng.uniform() < 0.85
        geometry = FaceGeometry.from_array(faces.geometry[index].to_array().cpu().numpy())
        angle = _sample_roll(rng) if is_upright else rng.uniform(MIN_NEGATIVE_ROLL, math.tau - MIN_NEGATIVE_ROLL)
        matrix = _make_similarity_matrix(size / geometry.box_size.mean(), angle, geometry.box_center, center)
        _paste_patch(canvas, images[index : index + 1], faces.valid_mask[index : index + 1], matrix, rng)
        labels.append(geometry.transform(matrix).to_array())
    all_geometry = FaceGeometry.from_array(np.array([*background.geometry.to_array(), *labels]).reshape(-1, 7, 2))
    return Scene(canvas, all_geometry, np.append(background.scores, np.ones(len(labels))), background.is_fully_labeled)


def _maybe_apply_procedural_style(image: Tensor, rng: Rng) -> Tensor:
    styles = list(procedural.STYLES.values())
    return ops.random_apply(0.15, lambda image, rng: rng.choice(styles)(image, rng), image, rng)


def _add_film_grain(images: Tensor, rng: Rng) -> Tensor:
    grain = ops.make_smooth_noise(images, rng.uniform(1, 2.5), rng, channels=rng.choice((1, 1, 3)))
    return (images + rng.uniform_per_image(images, 0.02, 0.12) * grain).clamp(0, 1)


def _augment_colors(images: Tensor, rng: Rng) -> Tensor:
    images = ops.random_apply(0.2, lambda x, rng: ops.rotate_hue(x, rng.uniform_per_image(x, 0, math.tau)), images, rng)
    images = ops.random_apply(0.1, lambda x, _: ops.adjust_saturation(x, 0), images, rng)
    images = ops.random_apply(0.15, _add_film_grain, ops.random_apply(0.5, ops.color_jitter, images, rng), rng)
    return degradations.apply_camera_degradation(images, rng, 0.1)


class SceneGenerator:
    def __init__(self, batches: BatchGenerator) -> None:
        self.batches, self.device = batches, batches.device
        labels = [(artwork, index) for artwork in batches.artworks for index in range(len(artwork.scores))]
        self.real_faces = [(art, index) for art, index in labels if art.scores[index] >= MIN_LABEL_SCORE]
        self.hard_negatives = [(art, index) for art, index in labels if art.scores[index] == HARD_NEGATIVE_SCORE]
        self.artworks_without_faces = [artwork for artwork in batches.artworks if artwork.kind == "no_people"] or [
            artwork for artwork in batches.artworks if not len(artwork.geometry)
        ]

    def _crop_label(self, labels: Sequence[tuple[Artwork, int]], rng: Rng, is_upright: bool = True) -> Scene:
        artwork, index = rng.choice(labels)
        scene = crop_artwork(artwork, rng, index, is_upright)
        return replace(scene, image=scene.image.to(self.device))

    def _sample_background(self, rng: Rng) -> Scene:
        if self.artworks_without_faces and rng.uniform() < 0.9:
            scene = crop_artwork(rng.choice(self.artworks_without_faces), rng)
            return replace(scene, image=scene.image.to(self.device))
        image = torch.zeros(1, 3, SCENE_SIZE, SCENE_SIZE, device=self.device)
        image = image + rng.uniform_per_image(image, 0, 1)
        image = image + rng.uniform_per_image(image, 0, 0.2) * ops.make_smooth_noise(image, 40, rng, channels=3)
        image = degradations.add_random_strokes(image, rng)
        return Scene(image, FaceGeometry.from_array(np.zeros((0, 7, 2))), np.zeros(0))

    def _sample_artwork(self, rng: Rng) -> Scene:
        if self.hard_negatives and rng.uniform() < 0.45:
            return self._crop_label(self.hard_negatives, rng)
        if self.real_faces and rng.uniform() < 0.9:
            return self._crop_label(self.real_faces, rng, is_upright=rng.uniform() < 0.88)
        return self._sample_background(rng)

    def _compose_scenes(self, faces: FaceBatch, count: int, rng: Rng) -> list[Scene]:
        sampler, scenes = self.batches.sampler, []
        distractor = self._sample_background(rng).image
        for index in range(count):
            if index % 4:
                background = self._sample_artwork(rng) if index % 2 else self._sample_background(rng)
                scenes.append(compose_scene(background, distractor, faces, faces.stylized, rng))
            else:  # photos are stylized with their surroundings, so that no seam or change of texture reveals them
                background = self._sample_background(rng)
                scene = compose_scene(background, distractor, faces, faces.photo, rng)
                style: ops.Style = _maybe_apply_procedural_style
                if index == 0 and sampler.single_style_networks:
                    style = rng.choice((sampler.apply_single_style, sampler.apply_randomized_neural))
                scenes.append(replace(scene, image=style(scene.image, rng)))
                distractor = background.image
        return scenes

    @torch.no_grad()
    def make_batch(self, count: int, step: int, rng: Rng) -> list[Scene]:
        cartoon_count = round(CARTOON_FRACTION * count)
        composed_count = math.ceil(COMPOSED_FRACTION * count) if self.real_faces else count - cartoon_count
        faces = self.batches.make_batch(composed_count, step, rng)
        faces = FaceBatch.concatenate(
            exaggerate_geometry(face, rng) if rng.uniform() < EXAGGERATION_PROBABILITY else face
            for face in faces.split()
        )
        scenes = self._compose_scenes(faces, composed_count, rng)
        scenes += [self._crop_label([(make_cartoon(rng), 0)], rng, rng.uniform() < 0.9) for _ in range(cartoon_count)]
        for _ in range(count - len(scenes)):
            scene = self._sample_artwork(rng)
            scenes.append(replace(scene, image=_maybe_apply_procedural_style(scene.image, rng)))
        images = _augment_colors(torch.cat([scene.image for scene in scenes]), rng)
        scenes = [replace(scene, image=image) for scene, image in zip(scenes, images.split(1), strict=True)]
        return [scene.flip() if rng.uniform() < 0.5 else scene for scene in scenes]
