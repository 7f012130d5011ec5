"""Converts dataset rows to evaluation samples: stored pairs, photos in the requested styles, and unpaired artwork."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from ..data.art import load_artwork
from ..data.faces import align_row
from ..data.loading import STYLIZED_COLUMNS, Row, find_column, is_art_row
from ..errors import NoFaceError
from ..io.images import to_float_tensor, to_pil_images
from ..styles import ops
from ..styles.rng import Rng
from .metrics import METRIC_IMAGE_SIZE

PHOTOGRAPH_STYLE = "photograph"  # the style name of a photo that is evaluated unstylized


@dataclass(frozen=True)
class EvaluationSample:
    """One aligned face. `input` and `photo` have the same size, and 8 bits like a saved file."""

    style: str
    input: Image.Image
    photo: Image.Image | None  # unpaired artwork has none
    is_seen: bool | None = None
    group: str | None = None


def resize_face(face: Image.Image, size: int) -> Image.Image:
    return face if face.width == size else face.resize((size, size), Image.Resampling.LANCZOS)


def _to_pil_image(crop: Tensor) -> Image.Image:
    """Converts a 1 x 3 x S x S uint8 crop."""
    return Image.fromarray(crop[0].permute(1, 2, 0).numpy())


def generate_samples(
    rows: Any,
    styles: Mapping[str, ops.Style],
    *,
    image_size: int = METRIC_IMAGE_SIZE,
    photograph_size: int = METRIC_IMAGE_SIZE,
    first_row: int = 0,
    row_count: int | None = None,
    unpaired: bool = False,
) -> Iterator[EvaluationSample]:
    """Yields up to `row_count` samples of each style, in dataset order. `styles` apply only to plain photos.

    Samples have `image_size` pixels, except for unstylized photographs, which have `photograph_size`. With `unpaired`,
    every row is read as an artwork.
    """
    sample_counts: Counter[str] = Counter()
    total = max(0, len(rows) - first_row) if hasattr(rows, "__len__") else None
    for index, row in enumerate(tqdm(islice(rows, first_row, None), total=total, unit="row"), first_row):
        is_artwork, size = unpaired or is_art_row(row), image_size
        if is_artwork:
            style_names = [str(row.get("kind", "art"))]
        elif stylized_column := find_column(row, STYLIZED_COLUMNS):
            style_names = [str(row.get("style", stylized_column))]
        elif styles:
            style_names = list(styles)
        else:
            style_names, size = [PHOTOGRAPH_STYLE], photograph_size
        if sample_counts[style_names[0]] == row_count:
            continue
        try:
            if is_artwork:
                samples = _make_artwork_samples(row, index, style_names[0], size)
            else:
                samples = _make_paired_samples(row, index, style_names, styles, size)
        except NoFaceError as error:
            tqdm.write(f"Skipped {error}")
            continue
        sample_counts.update(sample.style for sample in samples)
        yield from samples


def _make_artwork_samples(row: Row, index: int, style_name: str, size: int) -> list[EvaluationSample]:
    """The highest-scoring face of an artwork, or an empty list if it has no face."""
    artwork = load_artwork(row, f"row {index}")
    if artwork.kind == "no_people" or not len(artwork.scores):
        return []
    crop = _to_pil_image(artwork.crop_face(int(artwork.scores.argmax()), size))
    return [EvaluationSample(style_name, crop, None)]


def _make_paired_samples(
    row: Row, index: int, style_names: list[str], styles: Mapping[str, ops.Style], size: int
) -> list[EvaluationSample]:
    """A stored pair, or a photo in each of `styles`, or without `styles` the photo paired with itself."""
    face = align_row(row, size, f"row {index}")
    photo = _to_pil_image(face.photo)
    if find_column(row, STYLIZED_COLUMNS) or not styles:
        inputs = [_to_pil_image(face.stylized)]
    else:  # seeded as in the test split of make-dataset
        inputs = [to_pil_images(styles[name](face.photo / 255, Rng("test", index)))[0] for name in style_names]
    return [
        EvaluationSample(name, image, photo, row.get("seen"), row.get("group"))
        for name, image in zip(style_names, inputs, strict=True)
    ]


def misalign_sample(sample: EvaluationSample) -> EvaluationSample:
    """Transforms the input and the photo identically, by up to a tenth of the size, 20 degrees and 15% in scale."""
    if sample.photo is None:
        return sample
    image, photo = to_float_tensor([sample.input]), to_float_tensor([sample.photo])
    rng = Rng(photo.sum().item())  # keyed by the photo, so that a subject gets the same transform in every style
    grid = ops.rotate_grid(ops.make_grid(image), rng.uniform_per_image(image, -0.35, 0.35))
    grid = grid * rng.uniform_per_image(image, 0.85, 1.15) + rng.uniform_per_image(image, -0.2, 0.2, 2)
    moved_input, moved_photo = to_pil_images(ops.sample_grid(torch.cat([image, photo]), grid.expand(2, -1, -1, -1)))
    return replace(sample, input=moved_input, photo=moved_photo)
