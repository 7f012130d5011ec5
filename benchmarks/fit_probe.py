"""Fits the linear probe of the photo classification rate, on train splits only. docs/evaluation.md has the recipe.

python benchmarks/fit_probe.py --photos CELEBA FAIRFACE --sketches FS2K --art PAINTINGS --stylizers SEEN...
"""

import argparse
import json

import torch

from fdnn.data.art import crop_paintings, load_training_artworks
from fdnn.data.datasets import FaceBatch, FaceDataset
from fdnn.data.loading import load_splits
from fdnn.evaluation.metric_models import PHOTO_PROBE_PATH, MetricModels
from fdnn.evaluation.metrics import METRIC_IMAGE_SIZE
from fdnn.io.images import to_pil_images
from fdnn.models.layers import gaussian_blur
from fdnn.styles.neural import load_stylizer

RIDGE_PENALTY = 1000


def load_faces(source: str, count: int, offset: int = 0) -> FaceBatch:
    """`count` evenly spaced faces of the train split, starting at row `offset`."""
    dataset = FaceDataset(load_splits(source)["train"], METRIC_IMAGE_SIZE, source)
    return dataset.take(range(offset, len(dataset), len(dataset) // count)[:count])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", nargs=2, required=True)
    parser.add_argument("--stylizers", nargs=3, required=True)
    parser.add_argument("--sketches", required=True)
    parser.add_argument("--art", required=True)
    args = parser.parse_args()

    sketches = load_faces(args.sketches, 150)
    positives = torch.cat([*(load_faces(source, 300).photo for source in args.photos), sketches.photo])
    paintings = crop_paintings(load_training_artworks(args.art)[0], METRIC_IMAGE_SIZE, 500) / 255
    to_stylize, to_blur = load_faces(args.photos[0], 165, offset=1).photo.split([90, 75])
    stylized = [load_stylizer(path)(chunk) for path, chunk in zip(args.stylizers, to_stylize.chunk(3), strict=True)]
    negatives = torch.cat([paintings, sketches.stylized[:80], *stylized, gaussian_blur(to_blur, 2.5)])

    features = MetricModels().embed_dinov2(to_pil_images(torch.cat([positives, negatives]))).double()
    targets = torch.cat([torch.ones(len(positives)), -torch.ones(len(negatives))]).double()
    centered = features - features.mean(0)
    gram_matrix = centered.T @ centered + RIDGE_PENALTY * torch.eye(centered.shape[1])
    weight = torch.linalg.solve(gram_matrix, centered.T @ targets)
    bias = targets.mean() - features.mean(0) @ weight
    probe = {"format_version": 1, "bias": round(bias.item(), 6), "weight": [round(w, 6) for w in weight.tolist()]}
    PHOTO_PROBE_PATH.write_text(json.dumps(probe) + "\n")
    accuracy = ((features @ weight + bias) * targets > 0).double().mean()
    print(f"{len(positives)} positives, {len(negatives)} negatives: training accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
