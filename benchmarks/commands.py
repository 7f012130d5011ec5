"""Times each command on a small and a large input, with its CPU utilization and its peak memory.

python benchmarks/commands.py [KEYWORD...]     only the rows whose title contains a keyword, such as scaling
"""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import av
import numpy as np
import psutil
from PIL import Image
from synthetic import PHOTOS, PORTRAIT_PATH, PORTRAITS, embed_in_canvas

from fdnn.io.images import load_image

UNIQUE_IMAGE_COUNT = 20  # further files are copies

type Argv = list[object]


def write_images(images: list[Image.Image], count: int, size: tuple[int, int], directory: Path) -> Path:
    (input_directory := directory / "input").mkdir()
    for index in range(count):
        path = input_directory / f"{index}.jpg"
        if index < UNIQUE_IMAGE_COUNT:
            embed_in_canvas(images[index % len(images)], size, 0.9 - index % 7 / 20, index % 5 / 4).save(
                path, quality=92
            )
        else:
            shutil.copyfile(input_directory / f"{index % UNIQUE_IMAGE_COUNT}.jpg", path)
    return input_directory


def write_crowd(row_count: int, directory: Path) -> Path:
    """Writes an image with `row_count` rows of ten faces."""
    tile = np.asarray(load_image(PORTRAIT_PATH).resize((200, 200)))
    Image.fromarray(np.tile(tile, (row_count, 10, 1))).save(path := directory / "crowd.jpg", quality=92)
    return path


def write_video(seconds: int, frame_rate: int, size: tuple[int, int], directory: Path) -> Path:
    image = embed_in_canvas(load_image(PORTRAIT_PATH), size, 0.8)
    with av.open(str(path := directory / "input.mp4"), "w") as container:
        stream = container.add_stream("libx264", frame_rate, options={"preset": "ultrafast"})
        stream.codec_context.width, stream.codec_context.height = size
        for index in range(seconds * frame_rate):
            frame = image.rotate(0, translate=(abs(index % 60 - 30), 0))
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return path


def prepare_destylize(write_input: Callable[[Path], Path], options: str, directory: Path) -> Argv:
    return ["destylize", write_input(directory), "-o", directory / "output", *options.split()]


def prepare_make_dataset(photo_count: int, directory: Path) -> Argv:
    source = write_images(PHOTOS, photo_count, (640, 480), directory)
    return ["make-dataset", "--dataset", source, "-o", directory / "pairs", "--styles", "pencil", "oil", "cel"]


def prepare_evaluate(photo_count: int, directory: Path) -> Argv:
    measure_command(prepare_make_dataset(photo_count, directory))
    return ["evaluate", "--dataset", directory / "pairs", "--split", "train", "--no-judges"]


def list_destylize_inputs() -> Iterator[tuple[str, Callable[[Path], Path], str]]:
    """Yields each title, with a function that writes the input into a directory, and the command's options."""
    fast = "--variant fast"
    yield "throughput: 100 files of 640 x 480", partial(write_images, PORTRAITS, 100, (640, 480)), ""
    yield "throughput: 450 frames of 640 x 480", partial(write_video, 15, 30, (640, 480)), fast
    yield "throughput: 90 frames of 1920 x 1080", partial(write_video, 3, 30, (1920, 1080)), ""
    for factor in (1, 10):
        size = int(3650 * factor**0.5), int(2737 * factor**0.5)
        yield f"scaling: {10 * factor} faces in one image", partial(write_crowd, factor), ""
        yield f"scaling: {10 * factor} megapixels", partial(write_images, PORTRAITS[-1:], 1, size), ""
        title = f"scaling: {60 * factor} seconds of video, 320 x 240 at 2 frames per second"
        yield title, partial(write_video, 60 * factor, 2, (320, 240)), fast
        title = f"scaling: {1000 * factor:,} files of 128 x 128"
        yield title, partial(write_images, PORTRAITS, 1000 * factor, (128, 128)), f"{fast} --aligned --force"


def list_benchmarks() -> Iterator[tuple[str, Callable[[Path], Argv]]]:
    """Yields each title, with a function that writes the inputs into a directory and returns the arguments."""
    for title, write_input, options in list_destylize_inputs():
        yield f"`{f'destylize {options}'.strip()}`, {title}", partial(prepare_destylize, write_input, options)
    for count in (10, 300):
        yield f"`make-dataset`, {count} unaligned photos in 3 styles", partial(prepare_make_dataset, count)
    for count in (10, 300):
        yield f"`evaluate --no-judges`, {3 * count} pairs", partial(prepare_evaluate, count)


def measure_command(argv: Argv) -> tuple[float, float, float]:
    """Runs `fdnn`, and returns the wall time in seconds, the mean number of busy cores, and the peak RSS in MB.

    The cores are those of the run's second half, which excludes the imports.
    """
    start_time, cpu_seconds, peak_bytes = time.perf_counter(), {}, 0  # CPU time, by wall time
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen([sys.executable, "-m", "fdnn", *map(str, argv)], stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                cpu_seconds[time.perf_counter() - start_time] = sum(process.cpu_times()[:2])
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.02)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read().decode()[-2000:])
    end = max(cpu_seconds)
    middle = next(seconds for seconds in cpu_seconds if seconds >= end / 2)
    return end, (cpu_seconds[end] - cpu_seconds[middle]) / (end - middle), peak_bytes / 1e6


def main() -> None:
    print("| Command | Seconds | Busy cores | Peak MB |\n|---|---|---|---|")
    for title, prepare_command in list_benchmarks():
        if any(keyword in title for keyword in sys.argv[1:] or [""]):
            with tempfile.TemporaryDirectory() as directory:
                seconds, core_count, peak_megabytes = measure_command(prepare_command(Path(directory)))
            print(f"| {title} | {seconds:.1f} | {core_count:.2f} | {peak_megabytes:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
