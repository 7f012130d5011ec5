"""Sampling weights that move photo datasets toward the subjects of portraits, and toward even skin tones."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from ..data.datasets import FaceBatch, FaceDataset
from ..models.layers import get_luma
from .conditioning import make_point_weights, pool_around_points

CHUNK_SIZE = 64


def get_normalized_landmarks(faces: FaceBatch) -> Tensor:
    """N x 5 x 2, as fractions of the crop size."""
    return faces.geometry.landmarks / faces.photo.shape[3]


def _pool_cheeks(images: Tensor, landmarks: Tensor) -> Tensor:
    return pool_around_points(images, (landmarks[:, :2] + landmarks[:, 3:]) / 2, 0.03).mean(1)[:, :, None, None]


def compute_teeth_score(photos: Tensor, landmarks: Tensor) -> Tensor:
    """The fraction of each mouth's pixels that are bright and less red than the cheeks."""
    cheeks = _pool_cheeks(photos, landmarks)
    redness, cheek_redness = ((x[:, :1] - x[:, 1:2]) / (x[:, :1] + x[:, 1:2] + 0.01) for x in (photos, cheeks))
    is_tooth = (redness < 0.8 * cheek_redness) & (get_luma(photos) > 0.6 * get_luma(cheeks))
    weights = make_point_weights(photos, landmarks[:, 3:].mean(1, keepdim=True), 0.025)
    return (weights * is_tooth).sum((1, 2, 3)) / weights.sum((1, 2, 3))


def compute_face_weights(faces: FaceBatch) -> Tensor:
    """Up to 3 times the weight for each of a closed mouth, a large yaw and dark skin."""
    photos, landmarks = torch.nn.functional.adaptive_avg_pool2d(faces.photo, 64), get_normalized_landmarks(faces)
    eye_center, eye_distance = landmarks[:, :2, 0].mean(1), (landmarks[:, 0] - landmarks[:, 1]).norm(dim=1)
    yaw = (landmarks[:, 2, 0] - eye_center).abs() / eye_distance
    cheek_luma = get_luma(_pool_cheeks(photos, landmarks)).flatten()
    scores = (0.12 - compute_teeth_score(photos, landmarks)) / 0.08, (yaw - 0.1) / 0.25, (0.52 - cheek_luma) / 0.2
    return (1 + 2 * torch.stack(scores).clamp(0, 1)).prod(0).clamp(max=8)


def compute_row_weights(dataset: FaceDataset) -> np.ndarray | None:
    """One weight per row of a photo dataset. It reads every row once. Pairs are sampled uniformly."""
    if dataset.paired:
        return None

    def weigh_chunk(start: int) -> Tensor:
        return compute_face_weights(dataset.take(range(start, min(start + CHUNK_SIZE, len(dataset))), "cpu"))

    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as executor:
        return torch.cat(list(executor.map(weigh_chunk, range(0, len(dataset), CHUNK_SIZE)))).numpy()
