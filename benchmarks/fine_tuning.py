"""Writes pairs in a style that no bundled network has seen, to measure `--preset fine-tune` as docs/training.md does.

python benchmarks/fine_tuning.py FACES OUTPUT_DIRECTORY
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from fdnn.data.datasets import load_training_faces
from fdnn.io.images import to_pil_images

PAIR_COUNT, IMAGE_SIZE = 100, 128
INK_COLOR, PAPER_COLOR = (20, 70, 60), (235, 225, 190)


def apply_engraving(photo: Image.Image) -> Image.Image:
    """A banknote engraving: wavy lines of green ink, whose width follows the luma."""
    luma = np.asarray(photo.convert("L")) / 255
    y, x = np.indices(luma.shape)
    distance_to_line = np.abs((y + 0.3 * x + 2 * np.sin(x / 6)) / 4 % 1 * 2 - 1)
    coverage = np.clip(2 * (1 - luma - distance_to_line) + 0.5, 0, 1)[..., None]
    return Image.fromarray((coverage * INK_COLOR + (1 - coverage) * PAPER_COLOR).round().astype(np.uint8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faces", help="photos with a validation split, which becomes the pairs' test split")
    parser.add_argument("output_directory", type=Path)
    args = parser.parse_args()
    for split, dataset in zip(("train", "test"), load_training_faces(args.faces, IMAGE_SIZE), strict=True):
        for index, face in zip(range(PAIR_COUNT), dataset, strict=False):  # type: ignore[arg-type]
            (photo,) = to_pil_images(face.photo / 255)
            for column, image in (("stylized", apply_engraving(photo)), ("photo", photo)):
                path = args.output_directory / split / column / f"{index:03}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                image.save(path)


if __name__ == "__main__":
    main()
