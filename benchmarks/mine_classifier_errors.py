"""Writes packs of the faces that the photo classifier is unsure of, for `--preset photo-classifier`.

python benchmarks/mine_classifier_errors.py [--portraits DIRECTORY...] [--works DIRECTORY...] \
  [--caricatures DIRECTORY...] --art PAINTINGS --photos PACK... -o DIRECTORY

The directory gets hard_paintings.pack, for `--art`, and hard_photos.pack, for `--dataset`. Requires OpenCV.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from mine_detections import (
    MAX_CORRELATION,
    Source,
    compute_descriptors,
    exclude_validation,
    list_sources,
    load_test_descriptors,
)
from PIL import Image
from tqdm import tqdm

from fdnn import FDNN
from fdnn.backends import create_backend
from fdnn.data.build import encode_to_bytes
from fdnn.data.datasets import FaceDataset, load_training_faces
from fdnn.data.loading import Row, decode_image
from fdnn.data.packs import write_pack
from fdnn.face.alignment import TEMPLATE, estimate_similarity_transform, warp_face
from fdnn.face.detection import ISOLATED_SCORE_THRESHOLD
from fdnn.io.images import to_float_tensor

SOURCE_KINDS = "portraits", "works", "caricatures"
# The ranges of logits to keep. Beyond them a face is easy, or mislabeled: each source has some of the other class.
PAINTING_LOGITS, PHOTO_LOGITS = (-5, 6.5), (-4.5, 5)

type LogitFunction = Callable[[Image.Image], np.ndarray]  # of a crop, in color and in grayscale


def make_logit_function(model: FDNN) -> LogitFunction:
    assert model.photo_classifier is not None
    run_classifier = create_backend(None, model.device).prepare(model.photo_classifier)
    return lambda crop: np.asarray(run_classifier(to_float_tensor([crop, crop.convert("L").convert("RGB")])))


def make_painting_row(crop: Image.Image, quality: int) -> Row:
    """Stores an aligned crop as WebP, like a pack's photos, so that compression does not indicate the class."""
    return {"image": encode_to_bytes(crop, "WEBP", quality=quality), "landmarks": (TEMPLATE * crop.width).tolist()}


def mine_paintings(model: FDNN, classify: LogitFunction, sources: list[Source], art_source: str) -> Iterator[Row]:
    test_descriptors = load_test_descriptors(art_source)
    for source in tqdm(sources):
        image = source.load()
        for face in model.detect_faces(image):
            crop = warp_face(image, estimate_similarity_transform(face.landmarks), model.image_size)
            if (
                face.score >= ISOLATED_SCORE_THRESHOLD
                and PAINTING_LOGITS[0] < classify(crop).max() < PAINTING_LOGITS[1]
                and (compute_descriptors(image, face.landmarks[None]) @ test_descriptors.T).max() <= MAX_CORRELATION
            ):
                yield make_painting_row(crop, quality=85)


def mine_photos(classify: LogitFunction, pack_path: str, image_size: int) -> Iterator[Row]:
    train = load_training_faces(pack_path, image_size=image_size)[0]
    assert isinstance(train, FaceDataset)
    for row in (train.rows[index] for index in tqdm(train.indices)):
        crop = decode_image(row, "photo", pack_path).resize((image_size, image_size))
        if PHOTO_LOGITS[0] < classify(crop).min() < PHOTO_LOGITS[1]:
            yield row | {name: row[name]["bytes"] for name in ("photo", "valid")}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for kind in SOURCE_KINDS:
        parser.add_argument(f"--{kind}", type=Path, nargs="+", default=[])
    parser.add_argument("--art", required=True, help="near-duplicates of its test split are left out")
    parser.add_argument("--photos", nargs="+", required=True)
    parser.add_argument("--model", help="a pipeline's directory or Hub id (default: the bundled one)")
    parser.add_argument("-o", "--output-directory", type=Path, required=True)
    args = parser.parse_args()
    model = FDNN.from_pretrained(args.model, variant="fast")
    classify = make_logit_function(model)
    groups = [list_sources(kind, directory) for kind in SOURCE_KINDS for directory in getattr(args, kind)]
    sources = [source for group in groups for source in exclude_validation(group)]
    packs = {
        "hard_paintings.pack": list(mine_paintings(model, classify, sources, args.art)),
        "hard_photos.pack": [row for path in args.photos for row in mine_photos(classify, path, model.image_size)],
    }
    for name, rows in packs.items():
        write_pack({"train": rows}, args.output_directory / name)
        print(f"{args.output_directory / name}: {len(rows)} faces")


if __name__ == "__main__":
    main()
