"""Writes a pack of the faces that the detector misses and the false faces that it detects, for `--preset finder --art`.

python benchmarks/mine_detections.py [--boxes DATA] [--portraits DIRECTORY] [--works DIRECTORY] \
  [--caricatures DIRECTORY] --art PAINTINGS --yunet ONNX -o mined.pack

docs/detection.md describes the sources and the labels. Requires OpenCV.
"""

import argparse
import io
import json
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detection import list_caricatures, load_yunet
from PIL import Image, ImageFilter
from tqdm import tqdm

from fdnn.backends import create_backend
from fdnn.data.art import HARD_NEGATIVE_SCORE, load_artworks
from fdnn.data.loading import load_splits
from fdnn.data.packs import write_pack
from fdnn.face.alignment import estimate_similarity_transform, warp_face
from fdnn.face.detection import DetectorFunction, ScoredFaces, build_pyramid, find_candidates
from fdnn.face.geometry import FaceGeometry
from fdnn.io.images import load_image
from fdnn.models.detector import FaceDetector

VALIDATION_STRIDE = 8  # every eighth file is left out, for choosing thresholds
CANDIDATE_THRESHOLD = 0.4
ACCURATE_SCORE, APPROXIMATE_SCORE, IGNORED_SCORE = 0.9, 0.72, 0.5  # label scores, by the quality of the landmarks
STORED_FACE_SIZE, CONTEXT_SCALE = 64, 3.5
LEARNED_SCORE = 0.975  # a face with a higher score is stored only as the neighbor of another candidate
MAX_IMAGE_SIZE = 600
SOURCE_COUNTS = {"boxes": 900, "portraits": 7000, "works": 1500, "caricatures": 400}  # the images to read
# Of the other painters' works, an upright candidate that YuNet misses is too often a profile or a modernist face.
LANDSCAPE_PAINTERS = ("Cezanne", "Gogh", "Kandinskiy", "Mondrian", "Monet", "Pissarro", "Pollock", "Sisley", "Turner")
MAX_CORRELATION = 0.8  # of an image or an aligned face with a held-out one


@dataclass(frozen=True)
class Source:
    path: Path
    kind: str  # a key of SOURCE_COUNTS
    box_centers: list[tuple[float, float]] = field(default_factory=list)  # in the unit square

    def load(self) -> Image.Image:
        image = load_image(self.path).convert("RGB")
        image.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
        return Image.merge("RGB", image.split()[::-1]) if self.kind == "portraits" else image  # stored as BGR


def list_boxed_sources(boxes: Path) -> list[Source]:
    centers = defaultdict(list)
    for face in json.loads((boxes / "metfaces.json").read_text()):
        x0, y0, x1, y1 = face["face_rect_xyxy_pct"]
        centers[boxes / "metfaces-source" / f"{face['source_image']}.jpg"].append(((x0 + x1) / 2, (y0 + y1) / 2))
    coco = json.loads((boxes / "encord.json").read_text())
    images = {image["id"]: image for image in coco["images"]}
    for face in coco["annotations"]:
        image, (x, y, width, height) = images[face["image_id"]], face["bbox"]
        center = (x + width / 2) / image["width"], (y + height / 2) / image["height"]
        centers[boxes / "encord-source" / image["image_title"]].append(center)
    return [Source(path, "boxes", centers[path]) for path in sorted(centers) if path.exists()]


def list_sources(kind: str, directory: Path) -> list[Source]:
    if kind == "boxes":
        return list_boxed_sources(directory)
    paths = list_caricatures(directory, "train") if kind == "caricatures" else sorted(directory.rglob("*.jpg"))
    return [Source(path, kind) for path in paths]


def exclude_validation[T](items: list[T]) -> list[T]:
    return [item for index, item in enumerate(items) if index % VALIDATION_STRIDE]


def compute_descriptors(image: Image.Image, landmarks: np.ndarray) -> np.ndarray:
    """Unit vectors of the high frequencies of the whole image and of each aligned face, (1 + F) x 576."""
    faces = [warp_face(image, estimate_similarity_transform(points), 32).crop((4, 4, 28, 28)) for points in landmarks]
    tiles = [tile.convert("L") for tile in (image.resize((24, 24), Image.Resampling.BOX), *faces)]
    blur = ImageFilter.GaussianBlur(2)
    vectors = np.array([(np.asarray(x, float) - np.asarray(x.filter(blur))).ravel() for x in tiles])
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6)


def load_test_descriptors(art_source: str) -> np.ndarray:
    artworks = load_artworks(load_splits(art_source)["test"], art_source)
    return np.concatenate([compute_descriptors(art.load_image(), art.geometry.landmarks) for art in artworks])


def find_matches(faces: FaceGeometry[np.ndarray], points: np.ndarray) -> np.ndarray:
    """Returns F x P booleans: whether each point is near the center of each face."""
    distances = np.linalg.norm(faces.box_center[:, None] - points.reshape(-1, 2), axis=2)
    return np.asarray(distances < 0.4 * faces.box_size.mean(1, keepdims=True))


def label_candidates(
    source: Source, size: tuple[int, int], upright: ScoredFaces, rotated: ScoredFaces, yunet: ScoredFaces
) -> Iterator[tuple[np.ndarray, float, bool]]:
    """Yields the 7 x 2 geometry of each candidate, its label score, and whether the detector needs to learn it."""
    (scores, faces), (yunet_scores, yunet_faces) = upright, yunet
    matches = find_matches(faces, yunet_faces.box_center)
    agreement = (matches * yunet_scores).max(1, initial=0)
    in_box = find_matches(faces, np.reshape(source.box_centers, (-1, 2)) * size).any(1)
    is_face = in_box | (scores >= 0.95) | (agreement >= 0.85) | ((scores >= 0.75) & (agreement >= 0.6))
    is_face[:1] |= (source.kind == "portraits") & (scores[:1] >= 0.7)
    has_negatives = source.path.parent.name.endswith(LANDSCAPE_PAINTERS) if source.kind == "works" else is_face.any()
    for index, score in enumerate(scores):
        if is_face[index] and agreement[index] >= 0.85:
            yield (
                yunet_faces[(matches[index] * yunet_scores).argmax()].to_array(),
                ACCURATE_SCORE,
                score < LEARNED_SCORE,
            )
        elif is_face[index]:
            yield faces[index].to_array(), ACCURATE_SCORE if score >= 0.9 else APPROXIMATE_SCORE, score < LEARNED_SCORE
        elif has_negatives and not agreement[index] and CANDIDATE_THRESHOLD <= score < 0.9:
            yield faces[index].to_array(), HARD_NEGATIVE_SCORE, True
        elif agreement[index] or score >= CANDIDATE_THRESHOLD:
            yield faces[index].to_array(), IGNORED_SCORE, False
    for index in np.flatnonzero(~matches.any(0)).tolist():
        is_missed = yunet_scores[index] >= 0.8 and yunet_faces.box_size[index].mean() >= 24
        yield yunet_faces[index].to_array(), APPROXIMATE_SCORE if is_missed else IGNORED_SCORE, is_missed
    # A rotated pass also detects tilted real faces.
    is_real = find_matches(
        rotated[1], np.concatenate([faces.box_center[is_face | (scores >= 0.65)], yunet_faces.box_center])
    ).any(1)
    for index in np.flatnonzero(~is_real & (rotated[0] >= CANDIDATE_THRESHOLD) & (rotated[0] < 0.93)).tolist():
        yield rotated[1][index].to_array(), HARD_NEGATIVE_SCORE, True


def make_row(image: Image.Image, faces: FaceGeometry[np.ndarray], scores: np.ndarray) -> dict[str, Any]:
    """Returns the surroundings of the first of `faces`, with the labels in them."""
    center, face_size = faces.box_center[0], faces.box_size[0].mean()
    low, high = np.clip(center + np.array([[-1], [1]]) * CONTEXT_SCALE / 2 * face_size, 0, image.size).round()
    scale = min(1, STORED_FACE_SIZE / face_size)
    crop = image.resize(np.ceil((high - low) * scale).astype(int).tolist(), Image.Resampling.LANCZOS, (*low, *high))
    crop.save(encoded := io.BytesIO(), "JPEG", quality=88)
    faces = faces.transform(np.column_stack([scale * np.eye(2), -scale * low]))
    boxes = np.hstack([faces.box_center - faces.box_size / 2, faces.box_center + faces.box_size / 2])
    visible = ((boxes[:, 2:] > 0) & (boxes[:, :2] < crop.size)).all(1)
    is_truncated = ((faces.landmarks < 0) | (faces.landmarks > crop.size)).any((1, 2)) & (scores > IGNORED_SCORE)
    scores = np.where(is_truncated, IGNORED_SCORE, scores)
    labels = {"boxes": boxes, "landmarks": faces.landmarks, "scores": scores}
    return {"image": encoded.getvalue(), **{name: x[visible].round(2).tolist() for name, x in labels.items()}}


def run_detector_twice(run_detector: DetectorFunction, image: Image.Image, quarter_turns: int) -> list[ScoredFaces]:
    pyramid = build_pyramid(image)
    return [find_candidates(run_detector, pyramid, turns, CANDIDATE_THRESHOLD) for turns in (0, quarter_turns)]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for kind in SOURCE_COUNTS:
        parser.add_argument(f"--{kind}", type=Path)
    parser.add_argument("--art", required=True, help="near-duplicates of its test split are left out")
    parser.add_argument("--yunet", required=True)
    parser.add_argument("--finder", help="a face detector's directory or Hub id (default: the bundled one)")
    parser.add_argument("-o", "--output", type=Path, required=True)
    args = parser.parse_args()
    detector = FaceDetector.from_pretrained(args.finder)
    run_detector, run_yunet = create_backend(None, detector.device).prepare(detector), load_yunet(args.yunet, 0.3)
    held_out = load_test_descriptors(args.art)
    sources, rows = [], []
    for kind, count in SOURCE_COUNTS.items():
        group = list_sources(kind, directory) if (directory := getattr(args, kind)) else []
        train = exclude_validation(group)
        sources += random.Random(0).sample(train, min(count, len(train)))
    for index, source in enumerate(tqdm(sources)):
        image = source.load()
        upright, rotated = run_detector_twice(run_detector, image, 1 + index % 3)
        labels = list(label_candidates(source, image.size, upright, rotated, run_yunet(image)))
        if not labels:
            continue
        geometry, scores, is_hard = map(np.array, zip(*labels, strict=True))
        faces = FaceGeometry.from_array(geometry)
        descriptors = compute_descriptors(image, faces.landmarks[scores > IGNORED_SCORE])
        if (descriptors @ held_out.T).max() > MAX_CORRELATION:
            continue
        for label_index in np.flatnonzero(is_hard)[:6]:
            others = np.flatnonzero((scores != HARD_NEGATIVE_SCORE) & (np.arange(len(scores)) != label_index))
            rows.append(make_row(image, faces[[label_index, *others]], scores[[label_index, *others]]))
    write_pack({"train": rows}, args.output)
    negative_count = sum(row["scores"][0] == HARD_NEGATIVE_SCORE for row in rows)
    print(f"{args.output}: {len(rows) - negative_count} faces and {negative_count} hard negatives")


if __name__ == "__main__":
    main()
