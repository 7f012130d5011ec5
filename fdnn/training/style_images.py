"""The images that define a stylizer's styles. Each function returns a uint8 batch."""

import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..data.datasets import StreamingFaceDataset
from ..io.images import composite_on_white, load_image, to_uint8_tensor
from ..styles import ops
from ..styles.rng import Rng
from .batches import TrainingData

MAX_IMAGE_COUNT = 2000  # of painting crops, and of pairs per dataset
CHUNK_SIZE = 64


def load_style_image(path: str, image_size: int) -> Tensor:
    """At three times `image_size`, a painting's strokes are about as large as facial features."""
    image = composite_on_white(load_image(path))
    return to_uint8_tensor([ImageOps.cover(image, (3 * image_size,) * 2, Image.Resampling.LANCZOS)])


def sample_artwork_crops(data: TrainingData, count: int, rng: Rng) -> Tensor:
    """Square crops of up to `count` artworks. High-contrast ones are preferred: a subtle one yields only a tint."""
    if not data.artworks:
        return data.artwork_images[:0]
    images, size = data.artwork_images, 2 * data.config.image_size
    chunks = (images[start : start + CHUNK_SIZE] / 255 for start in range(0, len(images), CHUNK_SIZE))
    contrast = torch.cat([ops.adjust_saturation(x - ops.blur(x, 4), 3).abs().mean((1, 2, 3)) for x in chunks]) + 1e-3
    crops = []
    for index in torch.multinomial(contrast**6, min(len(images), count), generator=rng.device_generator).tolist():
        image = data.artworks[index].load_image()
        crop_size = min(image.size) * rng.uniform(0.45, 1)
        x, y = (rng.uniform(0, length - crop_size) for length in image.size)
        crops.append(image.resize((size, size), Image.Resampling.LANCZOS, (x, y, x + crop_size, y + crop_size)))
    return to_uint8_tensor(crops)


def shuffle_painting_crops(data: TrainingData, rng: Rng) -> Tensor:
    return data.painting_crops[rng.permutation(len(data.painting_crops))[:MAX_IMAGE_COUNT]]


def sample_stylized_pairs(data: TrainingData, rng: Rng) -> Tensor:
    """The distinct stylized images of random rows of the paired datasets, shuffled."""
    if not data.paired_datasets:
        return torch.empty(0, dtype=torch.uint8)
    images = []
    for source in data.paired_datasets:
        dataset = source.get_block(0) if isinstance(source, StreamingFaceDataset) else source
        images += [dataset[index].stylized for index in rng.permutation(len(dataset))[:MAX_IMAGE_COUNT]]
    distinct = torch.cat(images).unique(dim=0)  # a row without a face repeats the next row
    return distinct[rng.permutation(len(distinct))]
