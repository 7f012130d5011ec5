"""What the readers and writers of videos and animations share."""

import math
from collections.abc import Generator, Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from numbers import Integral, Real
from pathlib import Path
from typing import Protocol

from PIL import Image

from ..errors import FDNNError
from ..io.hdr import HdrPixels
from ..io.metadata import Metadata

DEFAULT_CRF, MAX_CRF = 17, 51
TIMESTAMP_TOLERANCE = Fraction(2, 1000)  # Matroska rounds to milliseconds


@dataclass(frozen=True, eq=False)
class Frame:
    """An upright RGB or RGBA image, with its presentation time and duration in seconds.

    In an HDR video, `image` starts as a copy of `hdr_pixels.view`.
    """

    image: Image.Image
    time: Fraction
    duration: Fraction
    hdr_pixels: HdrPixels | None = None


@dataclass(frozen=True)
class VideoOptions:
    """The part of the input to keep, in seconds, and the encoder's constant rate factor."""

    start: float = 0.0
    end: float | None = None
    crf: int = DEFAULT_CRF

    def __post_init__(self) -> None:
        if not isinstance(self.start, Real) or not 0 <= self.start < math.inf:
            raise FDNNError(f"start must be a number of seconds from 0, not {self.start!r}.")
        if self.end is not None and not (isinstance(self.end, Real) and self.start < self.end < math.inf):
            raise FDNNError(f"end must be a number of seconds above start={self.start}, or None, not {self.end!r}.")
        if not isinstance(self.crf, Integral) or not 0 <= self.crf <= MAX_CRF:
            raise FDNNError(f"crf must be an integer from 0 (best) to {MAX_CRF} (smallest file), not {self.crf!r}.")

    def is_past_end(self, time: Fraction) -> bool:
        return self.end is not None and time >= _to_fraction(self.end)

    def clip_interval(self, time: Fraction, duration: Fraction) -> tuple[Fraction, Fraction] | None:
        """Returns the output's time and duration for an interval of the input, or None if it is outside the range."""
        start, end = _to_fraction(self.start), time + duration
        if self.is_past_end(time) or (start and time < start and end <= start + TIMESTAMP_TOLERANCE):
            return None
        if self.end is not None:
            end = min(end, _to_fraction(self.end))
        time = max(time, start) if start else time
        return time - start, end - time

    def clip_duration(self, duration: float) -> float:
        """Returns the output's duration for an input of `duration`."""
        return max(0.0, min(duration, self.end or math.inf) - self.start)

    def select_frames(self, frames: Iterable[Frame]) -> Generator[Frame]:
        """Yields the frames in the range, with the output's timing. Raises FDNNError if there is none."""
        frame_count = 0
        for frame in frames:
            if self.is_past_end(frame.time):
                break
            if interval := self.clip_interval(frame.time, frame.duration):
                frame_count += 1
                yield replace(frame, time=interval[0], duration=interval[1])
        if not frame_count:
            raise FDNNError(f"The video has no frame from start={self.start} to end={self.end}. Pass times within it.")


class FrameSource(Protocol):
    """A video or an animation, which can be read more than once."""

    path: Path
    options: VideoOptions
    metadata: Metadata
    output_suffixes: tuple[str, ...]
    duration: float | None  # of the whole input, in seconds

    def read_frames(self, is_draft: bool = False) -> Generator[Frame]:
        """Yields the frames in the time range. `is_draft` allows a faster color conversion, for analysis."""

    def write_frames(self, frames: Iterable[Frame], path: Path, suffix: str, metadata: Metadata) -> None:
        """Writes `frames` in the format of `suffix`, with what else the source has, such as audio or a loop count."""


def _to_fraction(seconds: float) -> Fraction:
    return Fraction(round(seconds * 10**6), 10**6)  # 0.2 is slightly above 1/5
