"""Small videos for tests, written and read with PyAV alone."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image

from fdnn.video import transform_video

TIME_BASE = Fraction(1, 1000)


def write_video(
    path,
    images,
    timestamps_ms=None,
    codec="libx264",
    options=None,
    audio_codecs=(),
    configure=None,
    tags=(),
    conversion=None,
    **codec_fields,
):
    """Writes 25 frames a second, unless `timestamps_ms` is given.

    `configure(container, video_stream)` may return packets to add. `conversion` holds arguments of `reformat`.
    """
    container_options = {"movflags": "faststart"} if path.suffix in (".mp4", ".mov") else {}
    with av.open(str(path), "w", options=container_options) as container:
        default_options = {"crf": "8", "preset": "veryfast"} if codec == "libx264" else {}
        video = container.add_stream(codec, 25, default_options | (options or {}))
        if timestamps_ms:
            video.time_base = video.codec_context.time_base = TIME_BASE
        for name, value in {"width": images[0].width, "height": images[0].height, **codec_fields}.items():
            setattr(video.codec_context, name, value)
        audio_streams = [container.add_stream(name, 48000, layout="stereo") for name in audio_codecs]
        for target in (container, *audio_streams):
            target.metadata.update(tags)
        packets = (configure and configure(container, video)) or []
        timestamps_ms = timestamps_ms or range(0, 40 * len(images), 40)
        for image, timestamp in zip(images, timestamps_ms, strict=True):
            frame = av.VideoFrame.from_ndarray(np.asarray(image), "rgba" if image.mode == "RGBA" else "rgb24")
            frame = frame.reformat(format=video.codec_context.pix_fmt, **conversion or {})
            frame.pts, frame.time_base = timestamp, TIME_BASE
            packets += video.encode(frame)
        packets += video.encode()
        for stream in audio_streams:
            samples = np.sin(np.arange(48 * (timestamps_ms[-1] + 40), dtype="f4") / 15)
            tone = av.AudioFrame.from_ndarray(np.stack([samples, samples]), "fltp", "stereo")
            tone.sample_rate, tone.pts = 48000, 0
            packets += [*stream.encode(tone), *stream.encode()]
        container.mux(sorted(packets, key=lambda packet: (packet.dts or 0) * packet.time_base))
    return path


def read_frames(path):
    with av.open(str(path)) as container:
        return list(container.decode(video=0))


def read_images(path):
    return [frame.to_image() for frame in read_frames(path)]


def read_packets(path, **stream_selector):
    with av.open(str(path)) as container:
        return [(float(x.pts * x.time_base), bytes(x)) for x in container.demux(**stream_selector) if x.size]


def copy_video(path, suffix=None, **options):
    """Passes `path` through `transform_video` unchanged, and returns the output's path."""
    output_path = path.with_name(f"output{suffix or path.suffix}")
    transform_video(path, output_path, lambda image: image, **options)
    return output_path


def make_texture(size=(64, 48), seed=0, cell_size=8):
    """Returns smooth random colors."""
    cells = np.random.default_rng(seed).integers(30, 226, (size[1] // cell_size, size[0] // cell_size, 3), np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC)


def make_numbered_images(count):
    """Returns uniform images whose level is 8 times their index."""
    return [Image.new("RGB", (32, 32), (8 * index,) * 3) for index in range(count)]


def get_image_numbers(images):
    return [round(np.mean(image) / 8) for image in images]
