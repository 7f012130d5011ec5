"""Writes a pack of cartoon faces, and of the drawings that the detector takes for faces, for `--preset finder --art`.

python benchmarks/mine_cartoons.py [--series DIRECTORY...] [--icartoonface DIRECTORY] [--people DIRECTORY...] \
  [--objects DIRECTORY...] -o cartoons.pack

docs/detection.md describes the sources and the labels. Requires OpenCV.
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from colorsys import rgb_to_hsv
from functools import partial
from pathlib import Path

import numpy as np
import torch
from mine_detections import (
    APPROXIMATE_SCORE,
    IGNORED_SCORE,
    LEARNED_SCORE,
    MAX_IMAGE_SIZE,
    exclude_validation,
    make_row,
)
from PIL import Image
from tqdm import tqdm

from fdnn.backends import create_backend
from fdnn.data.art import HARD_NEGATIVE_SCORE
from fdnn.data.loading import Row
from fdnn.data.packs import write_pack
from fdnn.face.detection import DetectorFunction, ScoredFaces, build_pyramid, find_candidates, refine_proposals
from fdnn.face.geometry import TEMPLATE, TEMPLATE_BOX, FaceGeometry
from fdnn.io.images import composite_on_white, load_image
from fdnn.models.detector import FaceDetector

SERIES_FRAME_COUNT = 300  # a series has few characters
BOX_SCALES = np.array([0.65, 0.8, 1.0])  # the boxes can include more of the head than the detector's do
MIN_BOX_SIZE = 28
MIN_PREDICTION_SCORE = 0.2  # below it, the predicted landmarks are arbitrary
MIN_SKIN_HSV, MAX_SKIN_HSV = (0.02, 0.08, 0.35), (0.125, 0.6, 1)
MIN_BEST_SCORE, MIN_OTHER_SCORE = 0.25, 0.6  # of the faces in a drawing of people
MIN_NEGATIVE_SCORE, MAX_NEGATIVE_SCORE = 0.4, 0.9  # above it, an object often has a face drawn on it
MAX_FILE_BYTES = 300_000  # a few drawings are rendered at hundreds of megapixels


def read_series_boxes(directory: Path) -> dict[Path, np.ndarray]:
    """Maps each frame to its F x 2 x 2 corners. Each line of NAME_annotations.txt describes a box in NAME/."""
    boxes = defaultdict(list)
    for path in sorted(directory.glob("*_annotations.txt")):
        for file_name, *corners, _ in map(str.split, path.read_text().splitlines()):
            boxes[directory / path.name.removesuffix("_annotations.txt") / file_name].append(corners)
    return {path: np.array(corners, float).reshape(-1, 2, 2) for path, corners in boxes.items()}


def read_yolo_boxes(directory: Path) -> dict[Path, np.ndarray]:
    """Maps each image to its F x 2 x 2 corners. A label is a class, a center and a size, in the unit square."""
    boxes = {}
    for path in sorted(directory.glob("images/*/*.jpg")):
        labels = np.loadtxt(directory / "labels" / path.parent.name / f"{path.stem}.txt", ndmin=2)
        with Image.open(path) as image:
            boxes[path] = (labels[:, None, 1:3] + labels[:, None, 3:] * [[-0.5], [0.5]]) * image.size
    return boxes


def read_frame_boxes(icartoonface: Path | None, series: list[Path], frame_count: int) -> dict[Path, np.ndarray]:
    """Returns the boxes of all images of iCartoonFace, and of `frame_count` frames of each series."""
    boxes = read_yolo_boxes(icartoonface) if icartoonface else {}
    for directory in series:
        boxes.update(random.Random(0).sample(list(read_series_boxes(directory).items()), frame_count))
    return boxes


def predict_in_box(run_detector: DetectorFunction, image: Image.Image, corners: np.ndarray) -> ScoredFaces:
    """Returns the detector's best face in a box, however low its score."""
    scales = BOX_SCALES[:, None] * np.ptp(corners, axis=0).mean() / np.ptp(TEMPLATE_BOX, axis=0).mean()
    centers = np.tile(corners.mean(0), (len(scales), 1))
    landmarks = centers[:, None] + scales[:, None] * (TEMPLATE - TEMPLATE_BOX.mean(0))
    proposals = FaceGeometry(landmarks, centers, scales * np.ptp(TEMPLATE_BOX, axis=0))
    scores, faces = refine_proposals(run_detector, [image], np.ones(len(scales)), proposals)
    return scores.max(keepdims=True) ** 2, faces[[scores.argmax()]]


def load_drawing(path: Path) -> Image.Image:
    image = composite_on_white(load_image(path))
    image.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
    return image


def make_face_rows(
    image: Image.Image, faces: FaceGeometry[np.ndarray], scores: np.ndarray, is_usable: np.ndarray
) -> Iterator[Row]:
    """Yields a row for each usable face that the detector has yet to learn. Training ignores the unusable ones."""
    for index in np.flatnonzero(is_usable & (scores < LEARNED_SCORE)):
        order = np.roll(np.arange(len(scores)), -index)
        yield make_row(image, faces[order], np.where(is_usable, APPROXIMATE_SCORE, IGNORED_SCORE)[order])


def has_skin_color(image: Image.Image, corners: np.ndarray) -> bool:
    """Whether the median color of a box is that of skin. Half of iCartoonFace's characters are animals or robots."""
    hsv = rgb_to_hsv(*np.median(np.asarray(image.crop(corners.ravel().tolist())), (0, 1)) / 255)
    return bool((np.clip(hsv, MIN_SKIN_HSV, MAX_SKIN_HSV) == hsv).all())


def mine_boxed_faces(run_detector: DetectorFunction, path: Path, boxes: np.ndarray) -> Iterator[Row]:
    image = load_image(path).convert("RGB")
    scores, geometry = zip(*(predict_in_box(run_detector, image, corners) for corners in boxes), strict=True)
    faces, predicted_scores = FaceGeometry.concatenate(geometry), np.concatenate(scores)
    is_usable = (predicted_scores >= MIN_PREDICTION_SCORE) & (np.ptp(boxes, axis=1).mean(1) >= MIN_BOX_SIZE)
    is_usable &= [has_skin_color(image, corners) for corners in boxes]
    return make_face_rows(image, faces, predicted_scores, is_usable)


def mine_unlabeled_faces(run_detector: DetectorFunction, path: Path) -> Iterator[Row]:
    """In a drawing that is known to show a person, the best candidate is a face even at a low score."""
    image = load_drawing(path)
    scores, faces = find_candidates(run_detector, build_pyramid(image), 0, MIN_BEST_SCORE)
    is_usable = scores >= np.clip(scores[:1], MIN_BEST_SCORE, MIN_OTHER_SCORE)
    return make_face_rows(image, faces, scores, is_usable)


def mine_negatives(run_detector: DetectorFunction, path: Path) -> Iterator[Row]:
    """Yields the best false face at each quarter turn of an image that has no face."""
    image = load_drawing(path)
    pyramid = build_pyramid(image)
    for quarter_turns in range(4):
        scores, faces = find_candidates(run_detector, pyramid, quarter_turns, MIN_NEGATIVE_SCORE)
        if MIN_NEGATIVE_SCORE <= scores.max(initial=0) < MAX_NEGATIVE_SCORE:
            yield make_row(image, faces[:1], np.array([HARD_NEGATIVE_SCORE]))


def list_drawings(directories: list[Path]) -> list[Path]:
    paths = (path for directory in directories for path in directory.rglob("*.[jp][pn]g"))
    return [path for path in paths if not path.is_symlink() and path.stat().st_size <= MAX_FILE_BYTES]


def mine_rows(mine: Callable[[Path], Iterator[Row]], paths: Iterable[Path]) -> list[Row]:
    return [row for path in tqdm(exclude_validation(sorted(paths))) for row in mine(path)]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=Path, nargs="+", default=[])
    parser.add_argument("--icartoonface", type=Path)
    parser.add_argument("--people", type=Path, nargs="+", default=[])
    parser.add_argument("--objects", type=Path, nargs="+", default=[])
    parser.add_argument("--finder", help="a face detector's directory or Hub id (default: the bundled one)")
    parser.add_argument("-o", "--output", type=Path, required=True)
    args = parser.parse_args()
    detector = FaceDetector.from_pretrained(args.finder)
    run_detector = create_backend(None, detector.device).prepare(detector)
    boxes = read_frame_boxes(args.icartoonface, args.series, SERIES_FRAME_COUNT)
    faces = mine_rows(lambda path: mine_boxed_faces(run_detector, path, boxes[path]), boxes)
    faces += mine_rows(partial(mine_unlabeled_faces, run_detector), list_drawings(args.people))
    negatives = mine_rows(partial(mine_negatives, run_detector), list_drawings(args.objects))
    write_pack({"train": faces + negatives}, args.output)
    print(f"{args.output}: {len(faces)} faces and {len(negatives)} hard negatives")


if __name__ == "__main__":
    main()
