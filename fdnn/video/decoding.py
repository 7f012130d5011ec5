"""Decoding of a video to the frames that a player shows: progressive, upright and in RGB."""

import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import av
import av.filter
import numpy as np
from PIL import Image

from ..errors import FDNNError
from ..io.hdr import HDR_TRANSFERS, HdrPixels
from .frames import Frame

# Excludes playlists, which could reference other files or the network.
INPUT_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,mxf,ogg", "export_xmp": "1"}
DURATION_TOLERANCE = 0.12  # seconds, since the last packet may have no duration
AVI_UNKNOWN_LENGTH = 2**30  # what FFmpeg writes to a pipe
UNSPECIFIED_COLORSPACE = 2
ACCURATE_SCALE_FLAGS = "bicubic+accurate_rnd+full_chroma_int"  # the default conversion darkens by a level or two
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders ignore WebM's alpha plane
# By clockwise quarter turns.
ROTATION_FILTERS: list[list[str]] = [[], ["transpose=clock"], ["hflip", "vflip"], ["transpose=cclock"]]


@contextmanager
def open_video(path: Path) -> Iterator[Any]:
    """Yields the input container. FFmpeg's errors within the block are reported as faults of this file."""
    with translate_read_errors(path), av.open(str(path.absolute()), options=INPUT_OPTIONS) as container:
        yield container


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise FDNNError(f"The file {path} does not exist. Check the path.") from None
    except (IsADirectoryError, PermissionError) as error:
        raise FDNNError(f"Cannot open {path}: {error.strerror}. Pass a readable video file.") from None
    except av.FFmpegError as error:
        raise FDNNError(
            f"The video is empty, truncated, corrupt or in an unsupported format ({error.strerror}). "
            "Copy or export it again."
        ) from error


def get_video_stream(container: Any) -> Any:
    """Returns the first video stream that is not a cover image."""
    for stream in container.streams.video:
        if not stream.disposition & av.stream.Disposition.attached_pic and stream.codec_context is not None:
            return stream
    raise FDNNError("The file has no video stream that FFmpeg can decode. Name a video or an image.")


def get_time_origin(container: Any) -> Fraction:
    """Returns the timestamp that a player shows as 0. Only broadcast formats start at an arbitrary one."""
    is_broadcast = container.format.flags & av.format.Flags.ts_discont.value
    return Fraction(container.start_time or 0, av.time_base) if is_broadcast else Fraction(0)


def get_display_filters(frame: Any) -> list[str]:
    """Returns the filters that apply the frame's display matrix, so that the output needs none."""
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return []
    a, b, _, c, d = np.frombuffer(side_data, np.int32)[:5].tolist()  # x' = a x + c y, y' = b x + d y
    filters = ["hflip"] if a * d < b * c else []
    quarter_turns, degrees = divmod(round(math.degrees(math.atan2(-c, d))) + 45, 90)
    filters += ROTATION_FILTERS[quarter_turns % 4]
    return filters if degrees == 45 else [*filters, f"rotate={math.radians(degrees - 45)}"]


def decode_video(path: Path, start: float = 0.0, is_draft: bool = False) -> Generator[Frame]:
    """Yields the frames from a keyframe before `start`. Raises FDNNError at the end of a truncated file."""
    with open_video(path) as container:
        stream = get_video_stream(container)
        if start and container.format.name.startswith(("mov", "matroska")):  # these seek exactly
            container.seek(int(start / stream.time_base), stream=stream)
        origin, frames = get_time_origin(container), _repair_timestamps(_decode_stream(container, stream), stream)
        for frame in _filter_frames(frames, is_draft):
            timing = frame.pts * frame.time_base - origin, frame.duration * frame.time_base
            if frame.format.name == "rgb48le":
                hdr_pixels = HdrPixels.from_signal(frame.to_ndarray(), frame.color_trc)
                yield Frame(hdr_pixels.view.copy(), *timing, hdr_pixels)
            else:
                plane, mode = frame.planes[0], "RGBA" if frame.format.name == "rgba" else "RGB"
                size = frame.width, frame.height
                yield Frame(Image.frombytes(mode, size, plane, "raw", mode, plane.line_size), *timing)


def get_frame_rate(stream: Any) -> Fraction:
    return Fraction(stream.guessed_rate or stream.average_rate or 25)


def _filter_frames(frames: Iterator[Any], is_draft: bool) -> Iterator[Any]:
    """The first frame sets the size and the format of all."""
    if (first := next(frames, None)) is None:
        return
    has_alpha = not first.format.has_palette and any(component.is_alpha for component in first.format.components)
    is_high_definition = first.width >= 1280 or first.height > 576
    default_matrix = "bt709" if is_high_definition and first.format.name[:4] != "yuvj" else "bt601"  # as players assume
    matrix = default_matrix if first.colorspace == UNSPECIFIED_COLORSPACE else "auto"
    filters = [
        "bwdif=mode=send_frame:deint=interlaced",
        *get_display_filters(first),
        f"scale=in_color_matrix={matrix}:flags={'bicubic' if is_draft else ACCURATE_SCALE_FLAGS}",
        f"format={'rgba' if has_alpha else 'rgb48le' if first.color_trc in HDR_TRANSFERS else 'rgb24'}",
        "buffersink",
    ]
    graph = av.filter.Graph()
    graph.threads = 1
    graph.link_nodes(graph.add_buffer(first), *(graph.add(*text.split("=", 1)) for text in filters)).configure()
    for frame in chain([first], frames, [None]):
        graph.vpush(frame and frame.reformat(first.width, first.height, first.format))
        with suppress(BlockingIOError, EOFError):
            while True:
                yield graph.vpull()


def _repair_timestamps(frames: Iterable[Any], stream: Any) -> Iterator[Any]:
    """Gives each frame a duration, and a `pts` above the previous one."""
    default_duration = max(1, round(1 / (get_frame_rate(stream) * stream.time_base)))
    is_avi, previous_pts, next_pts, delay = stream.container.format.name == "avi", None, 0, 0
    for frame in frames:
        pts = frame.dts if is_avi else frame.best_effort_timestamp  # AVI stores only decoding timestamps
        if is_avi and previous_pts is None:
            delay = (pts or 0) - (stream.start_time or 0)
        pts = next_pts if pts is None else pts - delay
        frame.pts = previous_pts = next_pts if previous_pts is not None and pts <= previous_pts else pts
        frame.time_base, frame.duration = stream.time_base, (0 if is_avi else frame.duration) or default_duration
        next_pts = frame.pts + frame.duration
        yield frame


def _decode_stream(container: Any, stream: Any) -> Iterator[Any]:
    decoder = stream.codec_context
    if decoder.name in ALPHA_DECODERS and "alpha_mode" in map(str.lower, stream.metadata):
        decoder = av.CodecContext.create(ALPHA_DECODERS[decoder.name], "r")
    end_time, is_last_packet_corrupt = 0.0, False
    for packet in container.demux():
        if not packet.size:
            continue
        is_last_packet_corrupt = packet.is_corrupt
        if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
            end_time = max(end_time, float((timestamp + (packet.duration or 0)) * packet.time_base))
        if packet.stream_index == stream.index:
            yield from decoder.decode(packet)
    missing_seconds = _get_declared_duration(container, stream) - end_time
    if is_last_packet_corrupt or missing_seconds > max(DURATION_TOLERANCE, 2 / float(get_frame_rate(stream))):
        raise FDNNError(f"The video is truncated after {end_time:.1f} seconds. Copy or export it again.")
    yield from decoder.decode(None)


def _get_declared_duration(container: Any, stream: Any) -> float:
    """Returns the duration in the file's header, or 0 if it has none."""
    if container.format.name == "avi":  # FFmpeg scales the duration of a truncated AVI to its size
        return float(stream.frames * stream.time_base) if stream.frames < AVI_UNKNOWN_LENGTH else 0
    if container.format.name.startswith("mov"):  # the container's duration includes its chapters
        return float((stream.duration or 0) * stream.time_base)
    return (container.duration or 0) / av.time_base if container.duration_estimation_method == "stream" else 0
