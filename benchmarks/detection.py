"""Detection recall of our face detector and of YuNet, on synthetic scenes and on real artwork. Requires OpenCV.

python benchmarks/detection.py --faces CELEBA --sketches FS2K --art PAINTINGS --yunet ONNX --styles STYLIZER...

--cartoons is the `people` directory of Debian's openclipart-png (public domain). cartoons.json lists its drawings that
have one face, with the nose position as a fraction of the width and height. Those positions are model-labelled.

--caricatures is `ourcar` of D2Tron/Face_Verification_Caricature on GitHub (research use). Its images are tight crops,
so their center stands for the nose.
"""

import argparse
import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image, ImageOps

from fdnn import FDNN
from fdnn.data.art import load_artworks, load_training_artworks
from fdnn.data.datasets import FaceDataset, load_training_faces
from fdnn.data.loading import load_splits
from fdnn.evaluation.metrics import MAX_LANDMARK_ERROR, compute_landmark_error
from fdnn.face.alignment import estimate_similarity_transform, invert_affine, transform_points
from fdnn.face.detection import ScoredFaces
from fdnn.face.geometry import TEMPLATE, FaceGeometry
from fdnn.io.images import composite_on_white, load_image, to_pil_images
from fdnn.styles.registry import load_styles
from fdnn.styles.rng import Rng

# An image and its target: five landmarks, a nose position, or None if it has no face.
type Sample = tuple[Image.Image, np.ndarray | None]
type LandmarkDetector = Callable[[Image.Image], list[np.ndarray]]

SCENE_SIZE = (480, 400)
CROP_SIZE = 128
YUNET_SCORE_THRESHOLD = 0.5  # the lowest score in the datasets' labels
YUNET_MAX_SIZE = 640
CARICATURE_SPLITS = {"train": np.s_[::4], "validation": np.s_[2::4], "test": np.s_[1::2]}


def make_scene(
    face: Image.Image, geometry: FaceGeometry[np.ndarray], background: Image.Image, rng: np.random.Generator
) -> Sample:
    """Pastes an aligned crop on a painting, with its face 32 to 300 pixels wide and rotated by up to 30 degrees."""
    scale = np.exp(rng.uniform(np.log(32), np.log(300))) / geometry.box_size[0]
    angle, margin = np.radians(rng.uniform(-30, 30)), min(scale * geometry.box_size.max() / 2, min(SCENE_SIZE) / 2)
    linear = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    center = rng.uniform(margin, np.array(SCENE_SIZE) - margin)
    affine_matrix = np.column_stack([linear, center - linear @ geometry.box_center])
    downsampled = face.resize((round(face.width * min(1, scale)),) * 2, Image.Resampling.LANCZOS).convert("RGBA")
    inverse = (invert_affine(affine_matrix) * downsampled.width / face.width).ravel()
    layer = downsampled.transform(SCENE_SIZE, Image.Transform.AFFINE, inverse, Image.Resampling.BICUBIC)
    scene = ImageOps.fit(background, SCENE_SIZE)
    scene.paste(layer, mask=layer)
    scene.save(encoded := io.BytesIO(), "JPEG", quality=92)
    return load_image(encoded), transform_points(affine_matrix, geometry.landmarks)


def list_caricatures(directory: Path, split: str) -> list[Path]:
    """The splits are by person."""
    people = sorted(directory.glob("*_caricature"))[CARICATURE_SPLITS[split]]
    return [path for person in people for path in sorted(person.iterdir())]


def load_held_out_faces(source: str, use_validation: bool) -> FaceDataset:
    if use_validation:
        return load_training_faces(source, CROP_SIZE)[1]
    return FaceDataset(load_splits(source)["test"], CROP_SIZE, source)


def generate_test_sets(args: argparse.Namespace) -> Iterator[tuple[str, list[Sample]]]:
    if args.validation:
        artworks = load_training_artworks(args.art)[1]
    else:
        artworks = load_artworks(load_splits(args.art)["test"], args.art)
    backgrounds = [artwork.load_image() for artwork in artworks if artwork.kind == "no_people"]
    scene_rng = np.random.default_rng(0)

    def make_scenes(crops: torch.Tensor, geometry: FaceGeometry[torch.Tensor]) -> list[Sample]:
        return [
            make_scene(
                crop, FaceGeometry.from_array(array), backgrounds[scene_rng.integers(len(backgrounds))], scene_rng
            )
            for crop, array in zip(to_pil_images(crops), geometry.to_array().numpy(), strict=True)
        ]

    photos, sketches = (load_held_out_faces(source, args.validation) for source in (args.faces, args.sketches))
    for style_index, (name, style) in enumerate(load_styles(args.styles).items()):
        indices = range(style_index * args.count, (style_index + 1) * args.count)
        faces, style_rng = photos.take(index % len(photos) for index in indices), Rng(name)
        yield name, make_scenes(torch.cat([style(photo, style_rng) for photo in faces.photo.split(1)]), faces.geometry)
    faces = sketches.take(range(len(sketches)))
    yield "sketches", make_scenes(faces.stylized, faces.geometry)
    for kind in sorted({artwork.kind for artwork in artworks} - {"no_people"}):
        # The target is the highest-scoring label: the largest one is often a sleeve or a vase.
        labeled = [artwork for artwork in artworks if artwork.kind == kind and len(artwork.scores)]
        samples = [(art.load_image(), art.geometry.landmarks[art.scores.argmax()]) for art in labeled]
        yield f"paintings: {kind}", list(samples)
        # The landmark error is relative to the eye distance, which is near zero on a profile.
        yield f"paintings: {kind}, by nose position", [(image, landmarks[2]) for image, landmarks in samples]
    yield "paintings with no people: false positive rate", [(image, None) for image in backgrounds]
    if args.cartoons:
        noses = json.loads(Path(__file__).with_name("cartoons.json").read_text())
        cartoons = {name: composite_on_white(load_image(args.cartoons / name)) for name in noses}
        yield "cartoons", [(image, np.multiply(noses[name], image.size)) for name, image in cartoons.items()]
    if args.caricatures:
        paths = list_caricatures(args.caricatures, "validation" if args.validation else "test")
        images = [load_image(path).convert("RGB") for path in paths]
        yield "caricatures", [(image, np.divide(image.size, 2)) for image in images]


def is_detection_counted(landmarks: np.ndarray, target: np.ndarray | None) -> bool:
    """Whether a detection matches `target`. Without a target, every detection counts, as a false positive."""
    if target is None:
        return True
    if target.ndim == 1:  # a nose position must lie within a quarter of the aligned crop from the template's nose
        nose = transform_points(invert_affine(estimate_similarity_transform(landmarks)), target)
        return bool(np.abs(nose - TEMPLATE[2]).max() < 0.25)
    return bool(compute_landmark_error(landmarks, target) < MAX_LANDMARK_ERROR)


def load_yunet(path: str, threshold: float) -> Callable[[Image.Image], ScoredFaces]:
    detector = cv2.FaceDetectorYN.create(path, "", (320, 320), threshold)

    def run_yunet(image: Image.Image) -> ScoredFaces:
        scale = min(1, YUNET_MAX_SIZE / max(image.size))
        image = ImageOps.scale(image, scale, Image.Resampling.BILINEAR)
        detector.setInputSize(image.size)
        detections = detector.detect(np.array(image)[:, :, ::-1].copy())[1]
        values = np.zeros((0, 15)) if detections is None else detections.astype(float)
        points = values[:, :14].reshape(-1, 7, 2) / scale  # the box's corner and size, and five landmarks
        return values[:, 14], FaceGeometry(points[:, 2:], points[:, 0] + points[:, 1] / 2, points[:, 1])

    return run_yunet


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("faces", "sketches", "art", "yunet"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--styles", nargs="+", required=True)
    parser.add_argument("--cartoons", type=Path)
    parser.add_argument("--caricatures", type=Path)
    parser.add_argument("--finder", help="a face detector's directory or Hub id (default: the bundled one)")
    parser.add_argument("--count", type=int, default=100, help="faces per style")
    parser.add_argument("--validation", action="store_true", help="use held-out train rows, for tuning")
    args = parser.parse_args()
    model = FDNN.from_pretrained(finder=args.finder)
    run_yunet = load_yunet(args.yunet, YUNET_SCORE_THRESHOLD)
    detectors: list[LandmarkDetector] = [
        lambda image: [detection.landmarks for detection in model.detect_faces(image)],
        lambda image: list(run_yunet(image)[1].landmarks),
    ]
    print("| Images | Count | Our detector | YuNet |\n|---|---|---|---|")
    for name, samples in generate_test_sets(args):
        rate, yunet_rate = (
            np.mean(
                [any(is_detection_counted(points, target) for points in detect(image)) for image, target in samples]
            )
            for detect in detectors
        )
        print(f"| {name} | {len(samples)} | {rate:.1%} | {yunet_rate:.1%} |", flush=True)


if __name__ == "__main__":
    main()
