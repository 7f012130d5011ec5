"""Reading and writing of a video or an animation around a function of its frames."""

import os
import sys
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from PIL import Image
from tqdm import tqdm

from ..errors import FDNNError
from ..io.files import atomic_write
from ..io.images import composite_on_white
from ..io.metadata import Metadata
from ..parallel import divide_torch_threads, map_parallel, prefetch_items
from .animation import AnimationFile, is_image_file
from .container import VideoFile
from .frames import DEFAULT_CRF, Frame, FrameSource, VideoOptions

PROGRESS_FORMAT = "{l_bar}{bar}| {n:.1f}/{total:.1f} s of video [{elapsed} elapsed, {remaining} left]"
MIN_ESTIMATION_SECONDS = 5  # of processing, before the time left is trusted
LONG_RUN_SECONDS = 60


def transform_video(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    transform: Callable[[Image.Image], Image.Image],
    *,
    start: float = 0.0,
    end: float | None = None,
    crf: int = DEFAULT_CRF,
) -> None:
    """Writes the video or animation `source` to `target`, with `transform` applied to each frame.

    `transform` maps an RGB image to one of the same size, and runs in several threads. Alpha is kept. See
    `destylize_video` for the other parameters.
    """
    video = open_source(Path(source), Path(target), VideoOptions(start, end, crf))

    def transform_frame(frame: Frame) -> Frame:
        image = transform(composite_on_white(frame.image))
        if frame.image.mode == "RGBA":
            image.putalpha(frame.image.getchannel("A"))
        return replace(frame, image=image)

    with divide_torch_threads() as worker_count, closing(prefetch_items(video.read_frames())) as frames:
        transformed = report_progress(map_parallel(transform_frame, frames, worker_count), video, "Transforming")
        write_output(video, transformed, Path(target), video.metadata)


def open_source(path: Path, output_path: Path, options: VideoOptions) -> FrameSource:
    """Opens `path`, and checks that its frames can be written to `output_path`."""
    source: FrameSource = AnimationFile(path, options) if is_image_file(path) else VideoFile(path, options)
    if output_path.suffix.lower() not in source.output_suffixes or (
        output_path.exists() and output_path.samefile(path)
    ):
        raise FDNNError(f"target={output_path} must differ from source and end in {', '.join(source.output_suffixes)}.")
    return source


def write_output(source: FrameSource, frames: Generator[Frame], path: Path, metadata: Metadata) -> None:
    """Writes `frames` atomically, and closes the generator."""
    try:
        with closing(frames), atomic_write(path) as temporary_path:
            source.write_frames(frames, temporary_path, path.suffix.lower(), metadata)
    except OSError as error:  # the readers report theirs as FDNNError
        cause = error.strerror or error
        raise FDNNError(f"Cannot write the output in {path.parent}: {cause}. Choose another directory.") from error


def report_progress(
    frames: Generator[Frame], source: FrameSource, description: str, long_run_hint: str | None = None
) -> Generator[Frame]:
    """Passes `frames` through a progress bar, and prints `long_run_hint` once if much time is left."""
    start_time = time.monotonic()
    total = source.duration and source.options.clip_duration(source.duration)
    bar_format = PROGRESS_FORMAT if total else "{desc}: {n:.1f} s of video [{elapsed} elapsed]"
    with closing(frames), tqdm(desc=description, total=total, bar_format=bar_format, leave=False, smoothing=0) as bar:
        for frame in frames:
            yield frame
            position, elapsed = float(frame.time + frame.duration), time.monotonic() - start_time
            bar.update(max(0.0, min(position, total or position) - bar.n))
            if long_run_hint and total and position > 0 and elapsed >= MIN_ESTIMATION_SECONDS:
                remaining = elapsed * (total / position - 1)
                if remaining > LONG_RUN_SECONDS:
                    tqdm.write(
                        f"{source.path}: about {tqdm.format_interval(remaining)} left. {long_run_hint}", sys.stderr
                    )
                    long_run_hint = None
