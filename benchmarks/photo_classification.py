"""How often the largest detected face of a photo is classified as artwork, and that of an artwork as a photo.

python benchmarks/photo_classification.py --photos CELEBA FAIRFACE --art PAINTINGS [--scenes DIRECTORY...]

It reads the test splits, and the photos in --scenes that mining leaves out.
An image without a detection is not counted.
"""

import argparse
import io
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mine_detections import VALIDATION_STRIDE
from PIL import Image

from fdnn import FDNN
from fdnn.data.loading import PHOTO_COLUMNS, decode_image, find_column, load_splits
from fdnn.face.alignment import estimate_similarity_transform, warp_face
from fdnn.face.context import crop_context
from fdnn.io.images import load_image
from fdnn.restoration import classify_faces

# An image, the names of the table rows that count it, and whether it is a photo.
type Sample = tuple[Image.Image, list[str], bool]


def reencode_image(image: Image.Image, image_format: str) -> Image.Image:
    image.save(encoded := io.BytesIO(), image_format, quality=75)
    return load_image(encoded)


def read_test_rows(source: str) -> Iterator[tuple[Image.Image, dict[str, Any]]]:
    for row in load_splits(source)["test"]:
        yield decode_image(row, find_column(row, PHOTO_COLUMNS), source), row


def generate_samples(photo_sources: list[str], art_source: str, scene_directories: list[Path]) -> Iterator[Sample]:
    for directory in scene_directories:
        for path in sorted(directory.rglob("*.jpg"))[::VALIDATION_STRIDE]:
            yield load_image(path).convert("RGB"), ["scene"], True
    for source in photo_sources:
        for image, row in read_test_rows(source):
            names = [Path(source).name, *([f"{Path(source).name}: {row['group']}"] if "group" in row else [])]
            yield image, names, True
            yield image.convert("L").convert("RGB"), [f"{name}, grayscale" for name in names], True
    for image, row in read_test_rows(art_source):
        if row["kind"] != "no_people":
            yield image, [row["kind"]], False
        if row["kind"] == "portrait":
            yield image.convert("L").convert("RGB"), ["portrait, grayscale"], False
            yield reencode_image(image, "AVIF"), ["portrait, AVIF"], False
            yield reencode_image(image.rotate(90, expand=True), "JPEG"), ["portrait, rotated JPEG"], False


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", nargs="+", required=True)
    parser.add_argument("--art", required=True)
    parser.add_argument("--scenes", type=Path, nargs="+", default=[])
    parser.add_argument("--model", help="a pipeline's directory or Hub id (default: the bundled one)")
    args = parser.parse_args()
    model = FDNN.from_pretrained(args.model, variant="fast")
    runner, errors = model.make_stage_runner(), defaultdict(list)
    for image, names, is_photo in generate_samples(args.photos, args.art, args.scenes):
        for detection in model.detect_faces(image)[:1]:
            crop = warp_face(image, matrix := estimate_similarity_transform(detection.landmarks), model.image_size)
            is_wrong = classify_faces(runner, [crop], [partial(crop_context, image, matrix)]) != [is_photo]
            for name in names:
                errors[name].append(is_wrong)
    print("| Images | Count | Misclassified |\n|---|---|---|")
    for name, values in sorted(errors.items()):
        print(f"| {name} | {len(values)} | {sum(values)} ({np.mean(values):.1%}) |")


if __name__ == "__main__":
    main()
