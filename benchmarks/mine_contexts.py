"""Writes packs of the faces in whole photos and paintings, and of their context crops, for `--preset photo-classifier`.

python benchmarks/mine_contexts.py --photos DIRECTORY... [--wiki WIKI_CROP] [--datasets CELEBA FAIRFACE] \
  [--portraits DIRECTORY...] [--works DIRECTORY...] --art PAINTINGS -o DIRECTORY

The directory gets contexts.pack and hard_contexts.pack, for `--contexts`, scene_photos.pack, for `--dataset`, and
small_paintings.pack, for `--art`. docs/detection.md describes the sources. Requires OpenCV.
"""

import argparse
import io
import math
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from mine_classifier_errors import LogitFunction, make_logit_function, make_painting_row
from mine_detections import (
    MAX_CORRELATION,
    Source,
    compute_descriptors,
    exclude_validation,
    list_sources,
    load_test_descriptors,
)
from mine_wiki_photos import list_photos
from PIL import Image
from tqdm import tqdm

from fdnn import FDNN
from fdnn.backends import create_backend
from fdnn.data.build import encode_to_bytes, pack_face
from fdnn.data.faces import crop_face
from fdnn.data.loading import PHOTO_COLUMNS, Row, decode_image, find_column, load_splits
from fdnn.data.packs import write_pack
from fdnn.face.alignment import compute_bounding_box, estimate_similarity_transform, get_scale, warp_face
from fdnn.face.context import crop_context
from fdnn.face.detection import build_pyramid, find_candidates
from fdnn.face.geometry import FaceGeometry

PACK_NAMES = "contexts", "hard_contexts", "scene_photos", "small_paintings"
MIN_FACE_SCORE, MAX_FACE_COUNT = 0.85, 3
MIN_CANDIDATE_SCORE = 0.2  # of the best candidate in an image without a face: often an animal, a hand or a wheel
HARD_CONTEXT_MARGIN = 6  # a hard context's logit is less than this far on the correct side of 0
# Beyond these ranges of logits, a face is often of the other class than its source.
PHOTO_LOGITS, ARTWORK_LOGITS = (-4.5, math.inf), (-math.inf, 6)
# How often an image is cropped near the face first. Close-ups of photos also come from --wiki and --datasets.
PHOTO_CROP_PROBABILITY, ARTWORK_CROP_PROBABILITY = 0.15, 0.35
CROP_MARGINS = 0.15, 1.2  # around the landmarks, relative to the aligned crop
CLOSE_UP_COUNT = 1500  # the images to read from --wiki and from each of --datasets
MAX_SMALL_FACE_SCALE = 110  # pixels that the aligned crop spans
QUALITY = 92


def make_context_row(image: Image.Image, landmarks: np.ndarray, is_photo: bool, rng: random.Random) -> Row:
    matrix = estimate_similarity_transform(landmarks)
    if rng.random() < (PHOTO_CROP_PROBABILITY if is_photo else ARTWORK_CROP_PROBABILITY):
        margin = get_scale(matrix) * math.exp(rng.uniform(*np.log(CROP_MARGINS)))
        box = compute_bounding_box(landmarks, image.size, margin)
        image, matrix = image.crop(box), estimate_similarity_transform(landmarks - box[:2])
    encoded = encode_to_bytes(crop_context(image, matrix), "JPEG", quality=QUALITY, subsampling=0)
    return {"image": encoded, "is_photo": is_photo}


def make_rows(
    image: Image.Image, landmarks: np.ndarray, is_face: bool, kind: str, classify: LogitFunction, rng: random.Random
) -> Iterator[tuple[str, Row]]:
    """Yields the rows of one candidate, each with its pack's name. `kind` is "scene", "close_up" or "artwork"."""
    matrix, is_photo = estimate_similarity_transform(landmarks), kind != "artwork"
    crop = warp_face(image, matrix, 128)
    min_logit, max_logit = PHOTO_LOGITS if is_photo else ARTWORK_LOGITS
    if is_face and not min_logit <= classify(crop)[0] <= max_logit:
        return
    yield "contexts", (row := make_context_row(image, landmarks, is_photo, rng))
    if (classify(Image.open(io.BytesIO(row["image"]))) * (1 if is_photo else -1)).min() < HARD_CONTEXT_MARGIN:
        yield "hard_contexts", row
    if kind == "scene":
        yield "scene_photos", pack_face(crop_face(image, None, FaceGeometry.from_landmarks(landmarks), 128), QUALITY)
    elif kind == "artwork" and (not is_face or get_scale(matrix) < MAX_SMALL_FACE_SCALE):
        yield "small_paintings", make_painting_row(crop, QUALITY)


def generate_images(args: argparse.Namespace, rng: random.Random) -> Iterator[tuple[Image.Image, str]]:
    """Yields each training image with its kind."""
    groups = [("scene", list_sources("works", directory)) for directory in args.photos]
    groups += [("artwork", list_sources(kind, x)) for kind in ("portraits", "works") for x in getattr(args, kind)]
    for kind, sources in groups:
        yield from ((source.load(), kind) for source in exclude_validation(sources))
    paths = exclude_validation(list_photos(args.wiki)) if args.wiki else []
    for path in rng.sample(paths, min(len(paths), CLOSE_UP_COUNT)):
        yield Source(path, "works").load(), "close_up"
    for source in args.datasets:
        rows = load_splits(source)["train"]
        for row in (rows[i] for i in rng.sample(exclude_validation(list(range(len(rows)))), CLOSE_UP_COUNT)):
            yield decode_image(row, find_column(row, PHOTO_COLUMNS), source), "close_up"


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("photos", "portraits", "works"):
        parser.add_argument(f"--{name}", type=Path, nargs="+", default=[])
    parser.add_argument("--wiki", type=Path)
    parser.add_argument("--datasets", nargs="+", default=[], help="near-duplicates of their test splits are left out")
    parser.add_argument("--art", required=True, help="near-duplicates of its test split are left out")
    parser.add_argument("-o", "--output-directory", type=Path, required=True)
    args = parser.parse_args()
    model, rng = FDNN.from_pretrained(variant="fast"), random.Random(0)
    run_detector, classify = create_backend(None, model.device).prepare(model.detector), make_logit_function(model)
    held_out = np.concatenate([load_test_descriptors(source) for source in (args.art, *args.datasets)])
    packs: dict[str, list[Row]] = {name: [] for name in PACK_NAMES}
    for image, kind in tqdm(generate_images(args, rng)):
        scores, faces = find_candidates(run_detector, build_pyramid(image), 0, MIN_CANDIDATE_SCORE)
        is_face = scores.max(initial=0) >= MIN_FACE_SCORE
        min_score = MIN_FACE_SCORE if is_face else scores.max(initial=MIN_CANDIDATE_SCORE)
        all_landmarks = faces.landmarks[scores >= min_score][:MAX_FACE_COUNT]
        if len(all_landmarks) and (compute_descriptors(image, all_landmarks) @ held_out.T).max() <= MAX_CORRELATION:
            for landmarks in all_landmarks:
                for name, row in make_rows(image, landmarks, is_face, kind, classify, rng):
                    packs[name].append(row)
    for name, rows in packs.items():
        write_pack({"train": rows}, path := args.output_directory / f"{name}.pack")
        print(f"{path}: {len(rows)} rows")


if __name__ == "__main__":
    main()
