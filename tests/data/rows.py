"""Synthetic dataset rows."""

import datasets
import numpy as np
from PIL import Image

from fdnn.face.geometry import TEMPLATE
from tests.helpers import encode_to_bytes


def make_image_field(image):
    return {"bytes": encode_to_bytes(image), "path": None}


def make_noise_image(size, seed=0):
    """Any resampling changes its pixels."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size, size, 3), np.uint8))


def make_aligned_row(image):
    return {"image": make_image_field(image), "landmarks": (TEMPLATE * image.width).round(2).tolist()}


def make_numbered_rows(numbers):
    """Each aligned image is filled with its number."""
    return [make_aligned_row(Image.new("RGB", (32, 32), (number,) * 3)) for number in numbers]


def write_dataset(directory, shard_count=1, **splits):
    for split, rows in splits.items():
        table = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
        for index in range(shard_count):
            path = directory / "data" / f"{split}-{index:05}-of-{shard_count:05}.parquet"
            table.shard(shard_count, index).to_parquet(path)
    return directory
