"""Encoding of frames to a video stream that has their timestamps."""

from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from PIL import Image

from ..io.images import composite_on_white
from .decoding import get_frame_rate
from .frames import Frame

BT2020_COLORSPACE = 9  # AVCOL_SPC_BT2020_NCL
X264_OPTIONS = {"preset": "superfast", "x264-params": "mbtree=1:rc-lookahead=10"}  # veryfast's size in half its time
X265_OPTIONS = {"preset": "superfast", "x265-params": "log-level=error"}


class VideoEncoder:
    """Adds a video stream to `container`. The codec is H.264, unless `first_frame` is HDR or has alpha."""

    def __init__(
        self, container: Any, input_stream: Any, first_frame: Frame, sample_aspect_ratio: Fraction | None, crf: int
    ) -> None:
        codec_name, pixel_format, options = _select_codec(first_frame, container.format.name, crf)
        self._stream = container.add_stream(codec_name, get_frame_rate(input_stream), options=options)
        self._codec = codec = self._stream.codec_context
        self._stream.time_base = codec.time_base = input_stream.time_base
        (codec.width, codec.height), codec.pix_fmt, codec.thread_type = first_frame.image.size, pixel_format, "AUTO"
        self._colorspace = Colorspace.BT2020 if first_frame.hdr_pixels else Colorspace.ITU709
        codec.colorspace = BT2020_COLORSPACE if first_frame.hdr_pixels else Colorspace.ITU709
        codec.color_range = ColorRange.MPEG
        input_codec = input_stream.codec_context
        codec.color_primaries, codec.color_trc = input_codec.color_primaries, input_codec.color_trc
        if sample_aspect_ratio:
            codec.sample_aspect_ratio = sample_aspect_ratio
        if codec_name == "libx265" and container.format.name != "matroska":
            codec.codec_tag = "hvc1"  # Apple's players reject the default, hev1
        self._reformatter = VideoReformatter()
        self._durations_by_pts: dict[int, int] = {}
        self._last_pts: int | None = None

    def encode_frame(self, frame: Frame) -> list[Any]:
        """Returns the packets that are ready."""
        output = self._reformatter.reformat(
            self._convert_frame(frame),
            format=self._codec.pix_fmt,
            dst_colorspace=self._colorspace,
            dst_color_range=ColorRange.MPEG,
            interpolation="AREA",
            threads=1,
        )
        time_base = output.time_base = self._codec.time_base
        pts = round(frame.time / time_base)  # a range that starts between two ticks can round two frames to one
        output.pts = self._last_pts = pts if self._last_pts is None else max(pts, self._last_pts + 1)
        self._durations_by_pts[output.pts] = max(1, round(frame.duration / time_base))
        return self._set_packet_durations(self._stream.encode(output))

    def flush_packets(self) -> list[Any]:
        return self._set_packet_durations(self._stream.encode())

    def _convert_frame(self, frame: Frame) -> Any:
        if frame.hdr_pixels:
            return av.VideoFrame.from_numpy_buffer(frame.hdr_pixels.merge_changes(frame.image), "rgb48le")
        has_alpha = self._codec.pix_fmt.startswith("yuva")
        image: Image.Image = frame.image if has_alpha else composite_on_white(frame.image)
        return av.VideoFrame.from_numpy_buffer(np.asarray(image), "rgba" if has_alpha else "rgb24")

    def _set_packet_durations(self, packets: list[Any]) -> list[Any]:
        """The encoder drops durations, and players do not show a last frame that has none."""
        for packet in packets:
            packet.duration = self._durations_by_pts.pop(packet.pts, 0)
        return packets


def _select_codec(frame: Frame, container_format: str, crf: int) -> tuple[str, str, dict[str, str]]:
    """Returns an encoder's name, pixel format and options. MP4 has no common codec with alpha."""
    if frame.image.mode == "RGBA" and container_format == "mov":
        return "prores_ks", "yuva444p10le", {"profile": "4444"}
    if frame.image.mode == "RGBA" and container_format == "matroska":
        return "libvpx-vp9", "yuva420p", {"crf": str(crf), "b": "0", "cpu-used": "5"}
    pixel_format = "yuv444p" if frame.image.width % 2 or frame.image.height % 2 else "yuv420p"  # needs even dimensions
    if frame.hdr_pixels:
        return "libx265", f"{pixel_format}10le", {"crf": str(crf), **X265_OPTIONS}
    return "libx264", pixel_format, {"crf": str(crf), **X264_OPTIONS}
