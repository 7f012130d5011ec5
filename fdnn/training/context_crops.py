"""The photo classifier's batches of context crops, from the packs that benchmarks/mine_contexts.py writes."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.loading import Row, decode_image, get_split, load_splits
from ..errors import FDNNError
from ..face.context import CLASSIFIED_CENTER, CONTEXT_SIZE
from ..image_pool import ImageLoader, ImagePool, LazyImagePool
from ..io.images import to_uint8_tensor
from ..styles import ops
from ..styles.rng import Rng
from ..styles.sampler import StyleSampler

STYLIZED_PROBABILITY = 0.1  # of a negative
INSET_PROBABILITY, INSET_SCALES = 0.1, (0.3, 0.55)


class ContextCrops(NamedTuple):
    photos: ImagePool
    artworks: ImagePool


def _decode_crop(row: Row, row_label: str) -> Tensor:
    return to_uint8_tensor([decode_image(row, "image", row_label).resize((CONTEXT_SIZE, CONTEXT_SIZE))])


def load_context_crops(sources: Sequence[str], device: torch.device, cache_bytes: float) -> ContextCrops:
    """Reads the train splits. A class is decoded in advance if it takes at most half of `cache_bytes`."""
    photos: list[ImageLoader] = []
    artworks: list[ImageLoader] = []
    for source in sources:
        for index, row in enumerate(get_split(load_splits(source), "train", source)):
            if not {"image", "is_photo"} <= row.keys():
                raise FDNNError(f"--contexts {source} needs the columns image and is_photo.")
            (photos if row["is_photo"] else artworks).append(partial(_decode_crop, row, f"{source}, row {index}"))
    if not (photos and artworks):
        raise FDNNError(f"--contexts has {len(photos)} photos and {len(artworks)} artworks. It needs both.")
    pools = (LazyImagePool(loaders, CONTEXT_SIZE, device) for loaders in (photos, artworks))
    return ContextCrops(*(pool.load_if_within(cache_bytes / 2) for pool in pools))


def _inset_into_photos(photos: ImagePool, images: Tensor, rng: Rng) -> Tensor:
    """Simulates a picture on a wall. Its label is that of the picture, whatever surrounds it."""
    offsets = ops.make_grid(images) - ops.make_channel_constant(images, tuple(2 * CLASSIFIED_CENTER - 1))
    is_inside = (offsets.abs() < rng.uniform_per_image(images, *INSET_SCALES, 2)).all(1, keepdim=True)
    return torch.where(is_inside, images, ops.sample_images(photos, len(images), rng))


def sample_context_crops(crops: ContextCrops, count: int, sampler: StyleSampler, rng: Rng) -> Tensor:
    """Returns `count` photos followed by `count` artworks, some of which are those photos in a subtle style."""
    photos, artworks = (ops.sample_images(pool, count, rng) for pool in crops)
    if len(indices := rng.bernoulli_indices(count, STYLIZED_PROBABILITY)):
        artworks[indices] = sampler.apply_subtle_style(photos[indices], rng)
    inset = partial(_inset_into_photos, crops.photos)
    return ops.random_apply(INSET_PROBABILITY, inset, torch.cat([photos, artworks]), rng)
