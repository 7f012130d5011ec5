"""Video files: frames are decoded and encoded, and audio, subtitles, fonts and chapters are copied."""

import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import av
from tqdm import tqdm

from ..errors import FDNNError
from ..io.metadata import Metadata
from .decoding import (
    decode_video,
    get_display_filters,
    get_time_origin,
    get_video_stream,
    open_video,
    translate_read_errors,
)
from .encoding import VideoEncoder
from .frames import Frame, VideoOptions
from .metadata import embed_xmp, extract_video_metadata, make_container_tags

OUTPUT_FORMATS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska"}
EMPTY_MOV_TEXT = b"\0\0"  # fills the gaps between cues. The muxer inserts its own


class VideoFile:
    """A `FrameSource` that FFmpeg decodes."""

    output_suffixes = tuple(OUTPUT_FORMATS)

    def __init__(self, path: Path, options: VideoOptions) -> None:
        self.path, self.options = path, options
        with open_video(path) as container:
            stream = get_video_stream(container)
            self.metadata = extract_video_metadata(container.metadata)
            self.duration = container.duration and container.duration / av.time_base
            self._sample_aspect_ratio = ratio = stream.sample_aspect_ratio and Fraction(stream.sample_aspect_ratio)
            if ratio and ratio != 1:
                frame = next(container.decode(stream), None)
                if frame and any(text.startswith("transpose") for text in get_display_filters(frame)):
                    self._sample_aspect_ratio = 1 / ratio

    def read_frames(self, is_draft: bool = False) -> Generator[Frame]:
        with closing(decode_video(self.path, self.options.start, is_draft)) as frames:
            yield from self.options.select_frames(frames)

    def write_frames(self, frames: Iterable[Frame], path: Path, suffix: str, metadata: Metadata) -> None:
        frames = iter(frames)
        first_frame = next(frames)
        # A demuxer of its own supplies the other streams, so that they do not pass through the frames' queues.
        with open_video(self.path) as source:
            try:
                with av.open(str(path.absolute()), "w", OUTPUT_FORMATS[suffix]) as output:
                    output.metadata.update(make_container_tags(metadata))
                    self._write_streams(source, output, first_frame, frames)
            except av.FFmpegError as error:
                if isinstance(error, OSError):
                    raise OSError(error.errno, error.strerror) from error  # not a fault of `source`
                raise FDNNError(
                    f"FFmpeg cannot write this video's streams to {suffix} ({error.strerror}). Export the video again, "
                    "or use another container."
                ) from error
        embed_xmp(path, OUTPUT_FORMATS[suffix], metadata)

    def _write_streams(self, source: Any, output: Any, first_frame: Frame, frames: Iterator[Frame]) -> None:
        video_stream = get_video_stream(source)
        encoder = VideoEncoder(output, video_stream, first_frame, self._sample_aspect_ratio, self.options.crf)
        output_streams = {
            stream.index: output_stream
            for stream in source.streams
            if stream.index != video_stream.index and (output_stream := self._add_stream(output, stream))
        }
        output.set_chapters(list(self._clip_chapters(source)))
        packets = self._read_packets(source, output_streams)
        time, pending_packets = next(packets, (None, []))
        for frame in chain([first_frame], frames):
            while time is not None and time <= frame.time:
                output.mux(pending_packets)
                time, pending_packets = next(packets, (None, []))
            output.mux(encoder.encode_frame(frame))
        output.mux([*encoder.flush_packets(), *pending_packets])
        for _, pending_packets in packets:
            output.mux(pending_packets)

    def _add_stream(self, output: Any, stream: Any) -> Any:
        """Returns the stream that receives the packets of `stream`, or None."""
        if stream.type == "attachment" and output.format.name == "matroska" and stream.mimetype:  # subtitles' fonts
            output.add_attachment(stream.name, stream.mimetype, stream.data)
        if stream.type not in ("video", "audio", "subtitle"):  # data streams hold GPS tracks and timecodes
            return None
        codec = stream.codec_context and stream.codec_context.codec
        if stream.type != "video" and codec and codec.canonical_name in output.supported_codecs:
            output_stream = output.add_stream_from_template(stream)
        elif stream.type == "audio" and codec:
            output_stream = output.add_stream("aac", 48000, layout=f"{stream.codec_context.layout.nb_channels}c")
        else:
            name = codec.canonical_name if codec else "unknown codec"
            message = f"{stream.type} track {stream.index} ({name}) cannot be copied to the output, and is dropped."
            tqdm.write(f"{self.path}: {message}", file=sys.stderr)
            return None
        output_stream.disposition = stream.disposition
        output_stream.metadata.update({"language": stream.language} if stream.language else {})
        return output_stream

    def _read_packets(self, source: Any, output_streams: dict[int, Any]) -> Iterator[tuple[Fraction, list[Any]]]:
        """Yields the output's packets in the time range, each list with its time."""
        if output_streams:
            with translate_read_errors(self.path):
                yield from self._copy_packets(source, output_streams)

    def _copy_packets(self, source: Any, output_streams: dict[int, Any]) -> Iterator[tuple[Fraction, list[Any]]]:
        origin, time = get_time_origin(source), Fraction(0)
        audio_intervals: dict[int, tuple[Fraction, Fraction]] = {}  # of each stream's last packet
        for packet in source.demux([source.streams[index] for index in output_streams]):
            if not packet.size or (packet.stream.type == "subtitle" and bytes(packet) == EMPTY_MOV_TEXT):
                continue
            if packet.pts is not None:
                time_base = packet.time_base
                timing = packet.pts * time_base - origin, (packet.duration or 0) * time_base
                if (interval := self.options.clip_interval(*timing)) is None:
                    continue
                time, duration = interval
                if packet.stream.type == "audio":  # its samples cannot be clipped, so it keeps its position
                    time, duration = timing[0] - Fraction(self.options.start), timing[1]
                    if (previous := audio_intervals.get(packet.stream_index)) and time < previous[0]:
                        time = previous[0] + previous[1]  # timestamps restart in a concatenated broadcast file
                    audio_intervals[packet.stream_index] = time, duration
                packet.pts = packet.dts = round(time / time_base)
                packet.duration = round(duration / time_base)
            stream = output_streams[packet.stream_index]
            if stream.codec_context.codec.canonical_name == packet.stream.codec_context.codec.canonical_name:
                packet.stream = stream
                yield time, [packet]
            else:
                yield time, [encoded for frame in packet.decode() for encoded in stream.encode(frame)]
        yield time, [packet for stream in output_streams.values() for packet in _flush_encoder(stream)]

    def _clip_chapters(self, source: Any) -> Iterator[dict[str, Any]]:
        for chapter in source.chapters():
            time_base, title = chapter["time_base"], chapter["metadata"].get("title", "")
            timing = chapter["start"] * time_base, (chapter["end"] - chapter["start"]) * time_base
            if interval := self.options.clip_interval(*timing):
                start, end = round(interval[0] / time_base), round(sum(interval) / time_base)
                yield chapter | {"start": start, "end": end, "metadata": {"title": title}}


def _flush_encoder(stream: Any) -> list[Any]:
    return stream.encode() if stream.codec_context.is_encoder and stream.codec_context.is_open else []
