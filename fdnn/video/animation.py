"""Animated GIF, WebP, PNG and AVIF files, through Pillow."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageChops, ImageSequence, ImageStat

from ..errors import FDNNError
from ..io.formats import IMAGE_SUFFIXES, open_image_file
from ..io.images import composite_on_white, load_image, read_metadata
from ..io.metadata import Metadata, make_save_options, serialize_xmp
from .frames import Frame, VideoOptions

OUTPUT_FORMATS = {".gif": "GIF", ".webp": "WEBP", ".png": "PNG", ".apng": "PNG", ".avif": "AVIF"}
MAX_TOTAL_PIXELS = 10**9  # Pillow's writers hold every frame
DEFAULT_DURATION_MS = 100  # browsers show a frame without a duration for this long
TRANSPARENT_INDEX = 255
PALETTE_SAMPLE_SIZE = (160, 160)


class AnimationFile:
    """A `FrameSource` that Pillow decodes."""

    output_suffixes = tuple(OUTPUT_FORMATS)

    def __init__(self, path: Path, options: VideoOptions) -> None:
        self.path, self.options, self.metadata = path, options, read_metadata(path)
        self.duration: float | None = None  # known once every frame has been decoded
        with open_image_file(path) as file:
            image = file.pages[0]()
            if image.width * image.height * getattr(image, "n_frames", 1) > MAX_TOTAL_PIXELS:
                raise FDNNError(f"The animation has over {MAX_TOTAL_PIXELS:,} pixels in all. Convert it to a video.")
            self._play_count = image.info.get("loop", 0 if file.format == "AVIF" else 1)  # 0 is unlimited
            if file.format == "GIF" and image.info.get("loop"):  # GIF counts the repetitions after the first
                self._play_count += 1

    def read_frames(self, is_draft: bool = False) -> Generator[Frame]:
        with closing(self._decode_frames()) as frames:
            yield from self.options.select_frames(frames)

    def write_frames(self, frames: Iterable[Frame], path: Path, suffix: str, metadata: Metadata) -> None:
        image_format, images, durations = OUTPUT_FORMATS[suffix], [], []
        for frame in frames:
            images.append(frame.image)
            durations.append(max(1, round(1000 * frame.duration)))
        has_alpha = any(image.mode == "RGBA" for image in images)
        options: dict[str, Any] = {"duration": durations if len(durations) > 1 else durations[0]}
        if image_format == "GIF":
            images = list(_quantize_images(images))
            options |= {"comment": serialize_xmp(metadata), "optimize": not has_alpha}
            options |= {} if self._play_count == 1 else {"loop": max(0, self._play_count - 1)}
            options |= {"transparency": TRANSPARENT_INDEX, "disposal": 2} if has_alpha else {}
        else:
            images = [image.convert("RGBA") for image in images] if has_alpha else images
            options |= {"loop": self._play_count}
            if image_format == "PNG":
                options |= make_save_options(metadata, image_format)
            else:
                quality = round(100 - self.options.crf**2 / 30)
                options |= {"xmp": serialize_xmp(metadata), "quality": quality, "lossless": not self.options.crf}
        images[0].save(path, image_format, save_all=True, append_images=images[1:], **options)

    def _decode_frames(self) -> Generator[Frame]:
        with open_image_file(self.path) as file:
            animation, time = file.pages[0](), Fraction(0)
            has_fallback_image = animation.info.get("default_image")
            for index, frame in enumerate(ImageSequence.Iterator(animation)):
                if index or not has_fallback_image:  # an APNG can start with a still image for older viewers
                    image = load_image(frame)  # WebP sets the duration only then
                    duration = Fraction(frame.info.get("duration") or DEFAULT_DURATION_MS) / 1000
                    yield Frame(image, time, duration)
                    time += duration
        self.duration = float(time)


def is_image_file(path: Path) -> bool:
    """Decides by content, or by the suffix if the file is unreadable, so that the right reader reports the cause."""
    try:
        with open_image_file(path):
            return True
    except FDNNError:
        return path.suffix.lower() in IMAGE_SUFFIXES


def _quantize_images(images: Iterable[Image.Image]) -> Iterator[Image.Image]:
    """Keeps a palette while it fits, and does not dither, since either change would make a still area flicker."""
    palette, max_error = Image.new("RGB", (1, 1)).quantize(), -1.0

    def apply_palette(image: Image.Image) -> tuple[Image.Image, float]:
        quantized = image.quantize(palette=palette, dither=Image.Dither.NONE)
        return quantized, sum(ImageStat.Stat(ImageChops.difference(image, quantized.convert("RGB"))).rms)

    for image in images:
        opaque = composite_on_white(image)
        quantized, error = apply_palette(opaque)
        if error > max_error:
            palette = opaque.resize(PALETTE_SAMPLE_SIZE, Image.Resampling.NEAREST).quantize(TRANSPARENT_INDEX)
            quantized, error = apply_palette(opaque)
            max_error = 1.2 * error + 1
        if image.mode == "RGBA":
            quantized.putpalette([*(palette.getpalette() or []), *768 * [0]][:768])
            quantized.paste(TRANSPARENT_INDEX, mask=Image.fromarray(np.asarray(image.getchannel("A")) < 128))
        yield quantized
