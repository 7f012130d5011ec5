"""Writes a pack of the detector's candidates, each with its probability of being a face, for `--preset verifier`.

python benchmarks/mine_candidates.py [--boxes DATA] [--portraits DIRECTORY] [--works DIRECTORY] \
  [--caricatures DIRECTORY] [--series DIRECTORY...] [--icartoonface DIRECTORY] [--people DIRECTORY...] \
  [--objects DIRECTORY...] --art PAINTINGS -o candidates.pack

docs/detection.md describes the sources and the labels. Requires OpenCV and transformers.
"""

import argparse
import io
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from mine_cartoons import has_skin_color, list_drawings, load_drawing, read_frame_boxes
from mine_detections import (
    MAX_CORRELATION,
    SOURCE_COUNTS,
    Source,
    compute_descriptors,
    exclude_validation,
    list_sources,
    load_test_descriptors,
)
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm
from transformers import AutoModel

from fdnn.backends import create_backend
from fdnn.data.loading import Row
from fdnn.data.packs import write_pack
from fdnn.face.detection import DetectorFunction, build_pyramid, compute_crop_matrix, crop_from_pyramid, find_candidates
from fdnn.face.geometry import FaceGeometry
from fdnn.io.images import load_image, to_float_tensor
from fdnn.models.detector import FaceDetector
from fdnn.models.layers import normalize_images
from fdnn.models.verifier import CROP_SIZE
from fdnn.training.tasks.verifier import STORED_CROP_SIZE

MIN_SCORE, MAX_CANDIDATE_COUNT = 0.17, 6  # per image and quarter turn
SERIES_FRAME_COUNT = 600
FACELESS_PAINTERS = ("Kandinskiy", "Mondrian", "Monet", "Pissarro", "Pollock", "Sisley", "Turner")
TEACHER_NAME, TEACHER_SIZE, TEACHER_MARGIN = "facebook/dinov2-small", 98, 7
# What an image's source says about a candidate, as a logit.
FACE_PRIOR, UNKNOWN_PRIOR, BACKGROUND_PRIOR, OBJECT_PRIOR = 3.0, 0.0, -1.5, -4.0
DETECTOR_WEIGHT = 0.7  # of the detector's logit in a label
FACE_WEIGHTS = {"people": 6.0, "frames": 1.5}  # otherwise cartoon animals outnumber cartoon people


@dataclass(frozen=True)
class Candidate:
    image: bytes  # a JPEG file
    kind: str  # of its image
    score: float
    prior: float


@dataclass(frozen=True)
class LabeledImage:
    image: Image.Image
    kind: str  # a key of SOURCE_COUNTS, "frames", "people", "objects" or "landscapes"
    boxes: np.ndarray  # F x 2 x 2 corners. Those of the kind "boxes" have no area


def compute_prior(source: LabeledImage, face: FaceGeometry[np.ndarray], score: float, best_score: float) -> float:
    size, distances = face.box_size.mean(), np.linalg.norm(source.boxes.mean(1) - face.box_center, axis=1)
    match source.kind:
        case "objects":
            return OBJECT_PRIOR if score < 0.9 else UNKNOWN_PRIOR  # some have a face drawn on them
        case "landscapes" if score < 0.6:
            return BACKGROUND_PRIOR
        case "landscapes" | "works":
            return FACE_PRIOR if score >= 0.85 else UNKNOWN_PRIOR
        case "frames":
            sizes = np.ptp(source.boxes, axis=1).mean(1)
            matches = source.boxes[(distances < 0.3 * sizes) & (size > 0.55 * sizes) & (size < 1.5 * sizes)]
            if any(has_skin_color(source.image, corners) for corners in matches):
                return FACE_PRIOR
            return BACKGROUND_PRIOR if score < 0.5 and (distances > 0.7 * sizes).all() else UNKNOWN_PRIOR
    min_best_score = 0.25 if source.kind in ("people", "caricatures") else 0.45
    if score >= 0.85 or score == best_score >= min_best_score or (distances < 0.3 * size).any():
        return FACE_PRIOR
    return BACKGROUND_PRIOR if best_score > 0.7 and score < 0.4 else UNKNOWN_PRIOR


def encode_crop(image: Image.Image, face: FaceGeometry[np.ndarray]) -> bytes:
    """Returns the verifier's crop with a margin."""
    scale = STORED_CROP_SIZE / CROP_SIZE
    matrix = compute_crop_matrix(face) @ [[scale, 0, (1 - scale) / 2], [0, scale, (1 - scale) / 2], [0, 0, 1]]
    crop_from_pyramid([image], matrix, STORED_CROP_SIZE).save(encoded := io.BytesIO(), "JPEG", quality=92)
    return encoded.getvalue()


def mine_candidates(run_detector: DetectorFunction, source: LabeledImage, held_out: np.ndarray) -> Iterator[Candidate]:
    """An image without faces is also searched at another quarter turn. A near-duplicate of `held_out` is skipped."""
    pyramid = build_pyramid(source.image)
    for quarter_turns in (0, random.randint(1, 3)) if source.kind in ("objects", "landscapes") else (0,):
        scores, faces = find_candidates(run_detector, pyramid, quarter_turns, MIN_SCORE)
        if (compute_descriptors(source.image, faces.landmarks[scores > 0.5]) @ held_out.T).max() > MAX_CORRELATION:
            return
        for index, score in enumerate(scores[scores >= 0.1][:MAX_CANDIDATE_COUNT].tolist()):
            prior = compute_prior(source, faces[index], score, scores[0])
            yield Candidate(encode_crop(source.image, faces[index]), source.kind, score, prior)


def extract_features(candidates: list[Candidate]) -> Tensor:
    """Returns the teacher's class token and the mean of its central patches, for each candidate."""
    teacher, features = AutoModel.from_pretrained(TEACHER_NAME).eval(), []
    box = (TEACHER_MARGIN,) * 2 + (STORED_CROP_SIZE - TEACHER_MARGIN,) * 2
    for start in tqdm(range(0, len(candidates), 32)):
        crops = (Image.open(io.BytesIO(candidate.image)) for candidate in candidates[start : start + 32])
        images = to_float_tensor(crop.resize((TEACHER_SIZE,) * 2, Image.Resampling.BILINEAR, box) for crop in crops)
        tokens = teacher(normalize_images(images)).last_hidden_state
        features.append(torch.cat([tokens[:, 0], tokens[:, 1:].unflatten(1, (7, 7))[:, 2:5, 2:5].mean((1, 2))], 1))
    return torch.cat(features)


def label_candidates(candidates: list[Candidate], features: Tensor) -> list[Row]:
    """Fits a linear probe to the signs of the priors. A label sums the logits of the probe, detector and prior."""
    scores, priors = torch.tensor([(candidate.score, candidate.prior) for candidate in candidates]).T
    features, probe = (features - features.mean(0)) / features.std(0), torch.nn.Linear(features.shape[1], 1)
    weights = torch.where(priors > 0, torch.tensor([FACE_WEIGHTS.get(item.kind, 1.0) for item in candidates]), 1.0)
    weights *= torch.where(scores > 0.9, 0.5, torch.where(scores > 0.2, 2.0, 1.0))  # uncertain candidates matter most
    fit_weights = weights * (priors != UNKNOWN_PRIOR)
    optimizer = torch.optim.LBFGS(probe.parameters(), max_iter=80, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        losses = F.binary_cross_entropy_with_logits(probe(features)[:, 0], (priors > 0).float(), reduction="none")
        loss = (fit_weights * losses).sum() / fit_weights.sum() + 0.003 * probe.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    probabilities = (probe(features)[:, 0] + DETECTOR_WEIGHT * scores.logit(0.01) + priors).sigmoid()
    return [
        {"image": candidate.image, "probability": round(probability, 3), "weight": weight}
        for candidate, probability, weight in zip(candidates, probabilities.tolist(), weights.tolist(), strict=True)
    ]


def load_painting(source: Source) -> LabeledImage:
    image, is_landscape = source.load(), source.path.parent.name.endswith(FACELESS_PAINTERS)
    centers = np.reshape(source.box_centers, (-1, 1, 2)) * image.size
    return LabeledImage(image, "landscapes" if is_landscape else source.kind, centers.repeat(2, 1))


def load_images(args: argparse.Namespace) -> Iterator[LabeledImage]:
    for kind in SOURCE_COUNTS:
        if directory := getattr(args, kind):
            yield from map(load_painting, exclude_validation(list_sources(kind, directory)))
    boxes = read_frame_boxes(args.icartoonface, args.series, SERIES_FRAME_COUNT)
    for path in exclude_validation(sorted(boxes)):
        yield LabeledImage(load_image(path).convert("RGB"), "frames", boxes[path])
    for kind in ("people", "objects"):
        for path in exclude_validation(sorted(list_drawings(getattr(args, kind)))):
            yield LabeledImage(load_drawing(path), kind, np.empty((0, 2, 2)))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in (*SOURCE_COUNTS, "icartoonface"):
        parser.add_argument(f"--{name}", type=Path)
    for name in ("series", "people", "objects"):
        parser.add_argument(f"--{name}", type=Path, nargs="+", default=[])
    parser.add_argument("--art", required=True, help="near-duplicates of its test split are left out")
    parser.add_argument("--finder", help="a face detector's directory or Hub id (default: the bundled one)")
    parser.add_argument("-o", "--output", type=Path, required=True)
    args = parser.parse_args()
    random.seed(0)
    detector, held_out = FaceDetector.from_pretrained(args.finder), load_test_descriptors(args.art)
    run_detector = create_backend(None, detector.device).prepare(detector)
    candidates = [item for image in tqdm(load_images(args)) for item in mine_candidates(run_detector, image, held_out)]
    rows = label_candidates(candidates, extract_features(candidates))
    write_pack({"train": rows}, args.output)
    face_count = sum(row["probability"] > 0.5 for row in rows)
    print(f"{args.output}: {face_count} faces and {len(rows) - face_count} false faces")


if __name__ == "__main__":
    main()
