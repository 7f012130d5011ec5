"""The face parser's datasets: aligned photos in `image`, and CelebAMask-HQ palette indices in `mask`."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from ..data.loading import (
    PHOTO_COLUMNS,
    decode_image,
    find_column,
    get_split,
    load_splits,
    open_image_field,
    split_train_validation,
)
from ..errors import FDNNError
from ..io.files import redact_local_path
from ..io.images import to_uint8_tensor
from ..models.face_parser import FaceClass
from ..models.layers import get_luma

MASK_COLUMN = "mask"
MAX_VALIDATION_ROWS = 200  # per dataset
# The class of each palette index.
CELEBAMASK_CLASSES = np.array(
    [
        FaceClass.BACKGROUND,
        *[FaceClass.SKIN] * 2,  # skin and nose
        FaceClass.GLASSES,
        *[FaceClass.EYES] * 2,
        *[FaceClass.BROWS] * 2,
        *[FaceClass.SKIN] * 2,  # ears
        *[FaceClass.MOUTH] * 3,  # mouth and lips
        FaceClass.HAIR,
        FaceClass.HAT,
        *[FaceClass.CLOTHES] * 2,  # earrings and necklaces
        FaceClass.NECK,
        FaceClass.CLOTHES,
    ],
    np.uint8,
)


class LabeledFaces(NamedTuple):
    images: Tensor  # N x 3 x S x S: uint8 when loaded, and floats in [0, 1] in a batch
    labels: Tensor  # N x 1 x S x S uint8 values of FaceClass

    def to(self, device: torch.device) -> "LabeledFaces":
        return LabeledFaces(self.images.to(device), self.labels.to(device))

    def select(self, indices: Tensor | slice) -> "LabeledFaces":
        return LabeledFaces(self.images[indices], self.labels[indices])

    @staticmethod
    def concatenate(parts: Sequence["LabeledFaces"]) -> "LabeledFaces":
        return LabeledFaces(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))


def _decode_labels(row: dict[str, Any], size: int, row_label: str) -> np.ndarray:
    """`load_image` would replace palette indices with their colors."""
    if not isinstance(field := row.get(MASK_COLUMN), dict):
        raise FDNNError(
            f"{row_label} has no image in the column `{MASK_COLUMN}`. "
            "--preset parser needs aligned photos in `image` and CelebAMask-HQ palette indices in `mask`."
        )
    try:
        with Image.open(open_image_field(field)) as mask:
            channels = np.atleast_3d(np.asarray(mask.resize((size, size), Image.Resampling.NEAREST)))[:, :, :3]
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise FDNNError(f"{row_label} has a corrupt `{MASK_COLUMN}` ({error}). Replace or remove the row.") from error
    indices = channels[:, :, 0]  # WebP stores grayscale as three equal channels
    is_index_image = indices.dtype.kind in "iu" and (channels == indices[:, :, None]).all()
    if not is_index_image or indices.min() < 0 or indices.max() >= len(CELEBAMASK_CLASSES):
        raise FDNNError(
            f"{row_label} has a `{MASK_COLUMN}` with colors or with values outside 0 to {len(CELEBAMASK_CLASSES) - 1}. "
            "Store CelebAMask-HQ palette indices in a lossless palette or grayscale image."
        )
    return CELEBAMASK_CLASSES[indices]


def _decode_rows(rows: Any, indices: Iterable[int], size: int, name: str) -> LabeledFaces:
    images, labels = [], []
    for index in indices:
        row, row_label = rows[index], f"{name}, row {index}"
        labels.append(_decode_labels(row, size, row_label))
        image = decode_image(row, find_column(row, PHOTO_COLUMNS), row_label)
        if image.width != image.height:
            raise FDNNError(f"{row_label} has {image.width} x {image.height} pixels. Align it to a square FFHQ crop.")
        images.append(image.resize((size, size), Image.Resampling.LANCZOS))
    if not images:
        raise FDNNError(f"{name} has an empty split. Add rows, or remove the split.")
    return LabeledFaces(to_uint8_tensor(images), torch.from_numpy(np.stack(labels))[:, None])


def load_labeled_faces(source: str, train_size: int, validation_size: int) -> tuple[LabeledFaces, LabeledFaces]:
    """Returns training and validation faces. Without a validation split, some training rows are held out."""
    splits, name = load_splits(source), redact_local_path(source)
    train_rows = get_split(splits, "train", source)
    train_indices: Sequence[int]
    validation_indices: Sequence[int]
    if "validation" in splits:
        validation_rows = splits["validation"]
        train_indices, validation_indices = range(len(train_rows)), range(len(validation_rows))
    else:
        validation_rows = train_rows
        train_indices, validation_indices = split_train_validation(len(train_rows))
        validation_indices = validation_indices or train_indices
    return (
        _decode_rows(train_rows, train_indices, train_size, name),
        _decode_rows(validation_rows, validation_indices[:MAX_VALIDATION_ROWS], validation_size, name),
    )


def compute_sampling_weights(faces: LabeledFaces) -> Tensor:
    """Oversamples hats and beards, which are rare in photos and common in paintings. Returns N weights.

    Beards have no label, so the 8% of faces whose chin is darkest relative to the cheeks count as bearded.
    """
    stride = max(1, faces.images.shape[3] // 32)
    images, labels = (F.interpolate(x[:, :, ::stride, ::stride].float(), (32, 32)) for x in faces)
    luma, is_skin = get_luma(images), labels == FaceClass.SKIN

    def get_mean_skin_luma(rows: slice) -> Tensor:
        weights = is_skin[:, :, rows]
        return ((luma[:, :, rows] * weights).sum((1, 2, 3)) + 128) / (weights.sum((1, 2, 3)) + 1)

    chin_ratio = get_mean_skin_luma(slice(25, 31)) / get_mean_skin_luma(slice(17, 20))
    has_beard = chin_ratio < chin_ratio.quantile(0.08)
    has_hat = (labels == FaceClass.HAT).any(dim=(1, 2, 3))
    return 1 + 3.0 * has_hat + 2.0 * has_beard
