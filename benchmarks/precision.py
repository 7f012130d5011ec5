"""Compares default inference (int8 on a CPU, bfloat16 on a GPU) with float32 on the CPU, and times it.

python benchmarks/precision.py [--device cuda] [--model DIRECTORY] [--images DIRECTORY]

It exits with status 1 on a mismatch.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from synthetic import PHOTOS, PORTRAITS

from fdnn import FDNN
from fdnn.backends import Backend
from fdnn.io.images import load_image, to_float_tensor
from fdnn.options import VARIANTS
from fdnn.restoration import RestoredFace
from fdnn.stages import Controls, StageRunner

MIN_PSNR = 36
SECONDS_PER_MEASUREMENT = 0.5


def restore_all_faces(model: FDNN, image: Image.Image) -> list[RestoredFace]:
    return model.restore_faces(image, model.detect_faces(image), image.copy(), force=True)


def compare_outputs(model: FDNN, reference_model: FDNN, variant: str, images: Sequence[Image.Image]) -> bool:
    """Prints the difference over the faces in `images`, and returns whether the two models match."""
    errors, landmark_errors, decisions_match = [], [], True
    for image in images:
        actual, expected = (restore_all_faces(x.to_variant(variant), image) for x in (model, reference_model))
        decisions_match &= [face.is_photo for face in actual] == [face.is_photo for face in expected]
        for face, reference in zip(actual, expected, strict=False):
            errors.append(np.square(np.asarray(face.restored, float) - np.asarray(reference.restored)).mean())
            landmark_errors.append(np.abs(face.landmarks - reference.landmarks).max())
    psnrs = 10 * np.log10(255**2 / np.maximum(errors, 1e-6))
    print(
        f"{variant} against float32, {len(psnrs)} faces: PSNR {psnrs.mean():.1f} dB, lowest {psnrs.min():.1f}, "
        f"largest landmark error {max(landmark_errors):.2f} px, same faces and photo decisions: {decisions_match}"
    )
    return decisions_match and psnrs.min() >= MIN_PSNR


def measure_throughput(run: Callable[[], object], face_count: int) -> float:
    """Returns faces per second. `run` must return only after the device has finished."""
    run()
    start_time, run_count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start_time) < SECONDS_PER_MEASUREMENT:
        run()
        run_count += 1
    return run_count * face_count / seconds


@torch.inference_mode()
def benchmark_variant(model: FDNN) -> dict[str, float]:
    runner, controls = model.make_stage_runner(), Controls.from_options(model.resolve_options(), 1)
    count = runner.batch_size
    crops = [model.destylize(PORTRAITS[-1], face_size=model.image_size).faces[0].crop] * count
    batch = to_float_tensor(crops).to(model.device)

    def run_networks(runner: StageRunner) -> float:
        return runner.generate_faces(batch, controls, model.face_size).mean().item()

    operations: dict[str, tuple[Callable[[], object], int]] = {
        f"Networks alone, batch of {count}": (partial(run_networks, runner), count),
        "The same in eager float32": (partial(run_networks, model.make_stage_runner(Backend())), count),
        f"`restore_crops`, {count} faces": (partial(model.restore_crops, crops, force=True), count),
        "`destylize`, one face": (partial(model.destylize, PORTRAITS[-1], force=True), 1),
    }
    return {title: measure_throughput(*arguments) for title, arguments in operations.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a pipeline's directory or Hub id (default: the bundled one)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--images", type=Path, help="a directory of images with faces (default: the examples)")
    args = parser.parse_args()
    images = list(map(load_image, sorted(args.images.iterdir()))) if args.images else [*PORTRAITS[-3:], PHOTOS[0]]
    model = FDNN.from_pretrained(args.model, device=args.device)
    reference_model = FDNN.from_pretrained(args.model, backend="torch")
    print(torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else model.device, torch.__version__)
    matches = [compare_outputs(model, reference_model, variant, images) for variant in VARIANTS]
    quality_rates, fast_rates = (benchmark_variant(model.to_variant(name)) for name in ("quality", "fast"))
    print("\n| Faces per second | `quality` | `fast` |\n|---|---|---|")
    for title, rate in quality_rates.items():
        print(f"| {title} | {rate:,.0f} | {fast_rates[title]:,.0f} |")
    if not all(matches):
        sys.exit(f"The output on {args.device} does not match the CPU's within {MIN_PSNR} dB.")


if __name__ == "__main__":
    main()
