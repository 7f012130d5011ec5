"""Flicker and speed of `destylize_video`, against restoring each frame as an image.

    python benchmarks/flicker.py [--variant quality] [--crf 0] [--keep DIRECTORY]

The videos are made from three example portraits, with grain and a known motion. Flicker is the mean absolute difference
between consecutive decoded frames in levels of 255, over the face's box, after undoing that motion. The
`floor` rows animate one restored still image, so they hold only the noise of encoding and resampling.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import av
import numpy as np
from PIL import Image

from fdnn import FDNN, NoFaceError
from fdnn.face.alignment import estimate_similarity_transform, sample_bicubic, transform_points
from fdnn.io.images import EXAMPLES_DIRECTORY, load_image
from fdnn.video import destylize_video, transform_video
from fdnn.video.decoding import decode_video
from fdnn.video.encoding import X264_OPTIONS
from fdnn.video.frames import DEFAULT_CRF

FRAME_SIZE, FRAME_RATE = (640, 480), 30
GRAIN_SIGMA = 6
FACE_BOX = (40, 48, 88, 108)  # of a 128-pixel aligned crop. It excludes the background, which keeps its grain
PORTRAIT_NAMES = ("tanguy", "hopper-pencil", "astronaut-watercolour")
MOTIONS = ("static", "moving", "talking")


def get_face_matrix(motion: str, seconds: float) -> np.ndarray:
    """Returns the affine matrix of the face's crop: still, or zooming while it sways and rolls."""
    phase = 0 if motion == "static" else seconds
    scale, angle = 230 + 50 * math.sin(0.8 * phase), 0.1 * math.sin(1.7 * phase)
    linear = scale * np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    center = np.divide(FRAME_SIZE, 2) + np.multiply((70, 25), np.sin([1.5 * phase, 2.3 * phase]))
    return np.column_stack([linear, center - linear @ (0.5, 0.5)])


def compute_deformation(points: np.ndarray, seconds: float) -> np.ndarray:
    """Returns offsets for points of the aligned crop, which drop the jaw and turn the head."""
    offsets = np.zeros_like(points)
    offsets[..., 0] = 0.04 * math.sin(3 * seconds) * np.exp(-np.square((points - (0.5, 0.6)) / (0.25, 0.4)).sum(-1))
    offsets[..., 1] = -0.03 * math.sin(9 * seconds) ** 2 * np.exp(-np.square((points - (0.5, 0.8)) / 0.12).sum(-1))
    return offsets


def get_crop_points(motion: str, seconds: float, frame_points: np.ndarray) -> np.ndarray:
    matrix = get_face_matrix(motion, seconds)
    points = (frame_points - matrix[:, 2]) @ np.linalg.inv(matrix[:, :2]).T
    return points + compute_deformation(points, seconds) if motion == "talking" else points


def write_input(
    path: Path,
    portrait: Image.Image,
    landmarks: np.ndarray,
    motion: str,
    frame_count: int,
    crf: int,
    grain_sigma: float = GRAIN_SIGMA,
) -> None:
    frame_points = np.stack(np.meshgrid(*(np.arange(length) + 0.5 for length in FRAME_SIZE)), -1)
    portrait_matrix, rng = estimate_similarity_transform(landmarks), np.random.default_rng(0)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, {"crf": str(crf), **X264_OPTIONS})
        stream.codec_context.width, stream.codec_context.height = FRAME_SIZE
        for index in range(frame_count):
            points = transform_points(portrait_matrix, get_crop_points(motion, index / FRAME_RATE, frame_points))
            pixels = sample_bicubic(np.asarray(portrait), points / portrait.size)
            noisy = (pixels + rng.normal(0, grain_sigma, (*pixels.shape[:2], 1))).clip(0, 255).astype(np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(noisy)))
        container.mux(stream.encode())


def read_aligned_faces(path: Path, motion: str) -> Iterator[np.ndarray]:
    grid = np.stack(np.meshgrid(*((np.arange(*FACE_BOX[axis::2]) + 0.5) / 128 for axis in (0, 1))), -1)
    for index, frame in enumerate(decode_video(path)):
        seconds, points = index / FRAME_RATE, grid
        for _ in range(5 * (motion == "talking")):  # inverts the deformation
            points = grid - compute_deformation(points, seconds)
        frame_points = transform_points(get_face_matrix(motion, seconds), points)
        yield sample_bicubic(np.asarray(frame.image), frame_points / FRAME_SIZE).astype(float)


def measure_flicker(path: Path, motion: str) -> float:
    return float(np.abs(np.diff(list(read_aligned_faces(path, motion)), axis=0)).mean())


def destylize_frame(model: FDNN, image: Image.Image) -> Image.Image:
    with suppress(NoFaceError):
        return model.destylize(image).image
    return image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variant", default="fast")
    parser.add_argument("--frames", type=int, default=30)
    parser.add_argument("--crf", type=int, default=DEFAULT_CRF, help="0 excludes the noise of the encoder")
    parser.add_argument("--keep", type=Path, help="write the videos to this directory")
    args = parser.parse_args()
    model = FDNN.from_pretrained(variant=args.variant)
    methods: dict[str, Callable[..., object]] = {
        "per-frame": partial(transform_video, transform=partial(destylize_frame, model)),
        "tracked": partial(destylize_video, model),
    }
    print("| Motion | Method | Flicker | Frames per second | CPU ms per frame | Busy cores |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for motion in MOTIONS:
            input_paths, floor_flickers = [], []
            for portrait_name in PORTRAIT_NAMES:
                path = (args.keep or Path(temporary_directory)) / f"{portrait_name}-{motion}.mp4"
                result = model.destylize(portrait := load_image(EXAMPLES_DIRECTORY / f"portraits/{portrait_name}.jpg"))
                write_input(path, result.image, result.faces[0].landmarks, motion, args.frames, args.crf, grain_sigma=0)
                floor_flickers.append(measure_flicker(path, motion))
                write_input(path, portrait, result.faces[0].landmarks, motion, args.frames, DEFAULT_CRF)
                input_paths.append(path)
            print(f"| {motion} | floor | {np.mean(floor_flickers):.2f} | | | |")
            for name, method in methods.items():
                output_paths = [path.with_stem(f"{path.stem}-{name}") for path in input_paths]
                start_time, start_cpu_time = time.perf_counter(), time.process_time()
                for paths in zip(input_paths, output_paths, strict=True):
                    method(*paths, crf=args.crf)
                seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
                flicker = np.mean([measure_flicker(path, motion) for path in output_paths])
                frame_count = args.frames * len(input_paths)
                cpu_milliseconds = 1000 * cpu_seconds / frame_count
                speed = f"{frame_count / seconds:.0f} | {cpu_milliseconds:.0f} | {cpu_seconds / seconds:.1f}"
                print(f"| {motion} | {name} | {flicker:.2f} | {speed} |", flush=True)


if __name__ == "__main__":
    main()
