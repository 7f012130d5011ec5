"""Writes a pack of the Wikipedia photos that the photo classifier is unsure of, for `--preset photo-classifier`.

python benchmarks/mine_wiki_photos.py WIKI_CROP --held-out CELEBA FAIRFACE -o wiki.pack

docs/detection.md describes the source. Its validation split has every eighth photo, however easy. Requires OpenCV.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from mine_classifier_errors import make_logit_function
from mine_detections import MAX_CORRELATION, VALIDATION_STRIDE, compute_descriptors, load_test_descriptors
from PIL import Image
from tqdm import tqdm

from fdnn import FDNN
from fdnn.backends import create_backend
from fdnn.data.build import pack_face
from fdnn.data.faces import crop_face
from fdnn.data.loading import Row
from fdnn.data.packs import write_pack
from fdnn.face.detection import DetectorFunction, refine_proposals
from fdnn.face.geometry import TEMPLATE, FaceGeometry
from fdnn.io.images import to_pil_images

MIN_BIRTH_YEAR = 1880  # the portraits of earlier people are often paintings
MIN_FILE_BYTES = 1000  # a missing image is a file of one pixel
MAX_IMAGE_SIZE, MIN_FACE_SCORE = 256, 0.9
TRAIN_LOGITS = -4.5, 7  # above this range a photo is easy, and below it artworks become frequent
QUALITY = 90


def list_photos(directory: Path) -> list[Path]:
    """A file's name is ID_BIRTHDATE_YEAR.jpg."""
    paths = (path for path in sorted(directory.glob("*/*.jpg")) if path.stat().st_size >= MIN_FILE_BYTES)
    return [path for path in paths if path.name.split("_")[1] >= str(MIN_BIRTH_YEAR)]


def find_central_face(run_detector: DetectorFunction, image: Image.Image) -> FaceGeometry[np.ndarray] | None:
    """The images are crops around a face, so the refinement stage suffices."""
    proposal = FaceGeometry.from_landmarks((TEMPLATE - (0, 0.05)) * image.size)
    scores, faces = refine_proposals(run_detector, [image], np.ones(1), proposal[None])
    return faces[0] if scores[0] >= MIN_FACE_SCORE else None


def mine_photos(model: FDNN, paths: list[Path], held_out: np.ndarray) -> Iterator[tuple[str, Row]]:
    """Yields rows, each with its split. A near-duplicate of `held_out` is skipped."""
    run_detector, classify = create_backend(None, model.device).prepare(model.detector), make_logit_function(model)
    for index, path in enumerate(tqdm(paths)):
        with Image.open(path) as file:
            file.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE), reducing_gap=1)
            image = file.convert("RGB")
        if (geometry := find_central_face(run_detector, image)) is None:
            continue
        face, is_validation = crop_face(image, None, geometry, model.image_size), index % VALIDATION_STRIDE == 0
        crop = to_pil_images(face.photo / 255)[0]
        if not (is_validation or TRAIN_LOGITS[0] < classify(crop).min() < TRAIN_LOGITS[1]):
            continue
        if (compute_descriptors(image, geometry.landmarks[None])[1] @ held_out.T).max() <= MAX_CORRELATION:
            yield "validation" if is_validation else "train", pack_face(face, QUALITY)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument(
        "--held-out", nargs="+", required=True, help="near-duplicates of their test splits are left out"
    )
    parser.add_argument("--model", help="a pipeline's directory or Hub id (default: the bundled one)")
    parser.add_argument("-o", "--output", type=Path, required=True)
    args = parser.parse_args()
    held_out = np.concatenate([load_test_descriptors(source) for source in args.held_out])
    splits: dict[str, list[Row]] = {"train": [], "validation": []}
    for split, row in mine_photos(FDNN.from_pretrained(args.model), list_photos(args.directory), held_out):
        splits[split].append(row)
    write_pack(splits, args.output)
    print(f"{args.output}: {len(splits['train'])} train and {len(splits['validation'])} validation photos")


if __name__ == "__main__":
    main()
