import numpy as np
import pytest
from PIL import Image, ImageSequence

from fdnn import FDNNError
from fdnn.video import transform_video
from tests.helpers import mean_absolute_error
from tests.video.media import copy_video, make_texture

DURATIONS_MS = [40, 200, 70]
SUFFIXES = [".gif", ".webp", ".png", ".avif"]


def read_animation(path):
    """Returns the RGBA frames, their durations and the loop count."""
    with Image.open(path) as image:
        frames = [(frame.convert("RGBA"), frame.info["duration"]) for frame in ImageSequence.Iterator(image)]
    with Image.open(path) as image:
        return [frame for frame, _ in frames], [duration for _, duration in frames], image.info.get("loop")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("options", [{}, {"loop": 0}, {"loop": 3}])
def test_transform_video_keeps_animation_timing_and_loop_count(tmp_path, suffix, options):
    images = [make_texture(seed=seed, cell_size=16) for seed in range(3)]
    images[0].save(path := tmp_path / f"a{suffix}", append_images=images[1:], duration=DURATIONS_MS, **options)
    (inputs, _, expected_loop), (outputs, durations, loop) = read_animation(path), read_animation(copy_video(path))
    assert (durations, loop) == (DURATIONS_MS, expected_loop)
    assert max(map(mean_absolute_error, inputs, outputs)) < 5


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_transform_video_keeps_animation_transparency(tmp_path, suffix):
    images = [Image.new("RGBA", (48, 16)) for _ in range(3)]
    for index, image in enumerate(images):
        image.paste((200, 40, 40, 255), (16 * index, 0, 16 * index + 16, 16))
    options = {"disposal": 2} if suffix == ".gif" else {}
    images[0].save(path := tmp_path / f"a{suffix}", append_images=images[1:], duration=DURATIONS_MS, **options)
    for expected, actual in zip(images, read_animation(copy_video(path))[0], strict=True):
        assert mean_absolute_error(actual.getchannel("A"), expected.getchannel("A")) < 2


def test_transform_video_keeps_gif_palette_while_it_fits(tmp_path):
    images = [Image.new("RGB", (64, 48), (index, 0, 0)) for index in range(3)]
    images[0].save(path := tmp_path / "a.gif", append_images=images[1:], duration=40)

    def draw_marker(image):
        result = make_texture()
        result.paste(result.getpixel((30, 30)), (0, 0, 2 + image.getpixel((0, 0))[0], 4))
        return result

    transform_video(path, tmp_path / "b.gif", draw_marker)
    first, *_, last = read_animation(tmp_path / "b.gif")[0]
    assert np.array_equal(np.asarray(first)[4:], np.asarray(last)[4:]) and first != last


def test_transform_video_cuts_animation_and_rejects_bad_input(tmp_path):
    images = [make_texture(seed=seed) for seed in range(3)]
    images[0].save(path := tmp_path / "a.png", append_images=images[1:], duration=DURATIONS_MS)
    assert read_animation(copy_video(path, start=0.1, end=0.26))[1] == [140, 20]
    with pytest.raises(FDNNError, match=r"end in \.gif"):
        copy_video(path, ".mp4")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(FDNNError, match="truncated"):
        copy_video(path)
