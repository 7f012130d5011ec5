import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from fdnn import FDNNError
from fdnn.video.decoding import decode_video
from tests.helpers import mean_absolute_error
from tests.video.media import (
    copy_video,
    get_image_numbers,
    make_numbered_images,
    make_texture,
    read_frames,
    read_images,
    write_video,
)

RED = (200, 40, 40)


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("hflip", [False, True])
def test_decode_video_applies_display_matrix(tmp_path, degrees, hflip):
    image = make_texture()
    path = write_video(tmp_path / "a.mp4", [image], configure=lambda _, x: x.set_display_rotation(degrees, hflip))
    rotated = image.rotate(degrees, expand=True)
    (frame,) = decode_video(path)
    assert mean_absolute_error(frame.image, ImageOps.mirror(rotated) if hflip else rotated) < 6


@pytest.mark.parametrize(
    ("size", "matrix", "color_range", "tags"),
    [
        ((1280, 16), "ITU709", "MPEG", {}),
        ((16, 1280), "ITU709", "MPEG", {}),
        ((720, 16), "ITU601", "MPEG", {}),
        ((1280, 16), "ITU601", "MPEG", {"colorspace": 6}),
        ((32, 16), "ITU709", "JPEG", {"colorspace": 1}),
    ],
)
def test_transform_video_preserves_colors(tmp_path, size, matrix, color_range, tags):
    conversion = {"dst_colorspace": matrix, "dst_color_range": color_range}
    tags = tags | {"color_range": av.video.reformatter.ColorRange[color_range]}
    path = write_video(tmp_path / "a.mp4", [Image.new("RGB", size, RED)], conversion=conversion, **tags)
    assert read_frames(path)[0].colorspace == tags.get("colorspace", 2)
    (frame,) = read_frames(copy_video(path))
    assert frame.colorspace == 1 and np.allclose(frame.to_image().getpixel((8, 8)), RED, atol=3)


@pytest.mark.parametrize(("options", "is_combed"), [({"x264-params": "tff=1"}, False), ({}, True)])
def test_transform_video_deinterlaces_only_interlaced_frames(tmp_path, options, is_combed):
    images = []
    for index in range(5):
        pixels = np.zeros((64, 128, 3), np.uint8)
        pixels[::2, : 20 * index + 10] = pixels[1::2, : 20 * index + 20] = 200
        images.append(Image.fromarray(pixels))
    frames = read_frames(copy_video(write_video(tmp_path / "a.mp4", images, options=options)))
    combing = np.abs(np.diff(frames[2].to_ndarray(format="gray").astype(int), axis=0)).mean()
    assert (combing > 5) == is_combed
    assert [frame.time for frame in frames] == pytest.approx([0, 0.04, 0.08, 0.12, 0.16])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.flv"])
def test_transform_video_rejects_truncated_file(tmp_path, name):
    path = write_video(tmp_path / name, [make_texture(seed=seed) for seed in range(20)], audio_codecs=["aac"])
    assert len(read_frames(copy_video(path, ".mov"))) == 20
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(FDNNError, match="truncated"):
        copy_video(path, ".mkv")
    assert {file.name for file in tmp_path.iterdir()} == {name, "output.mov"}


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "libx264"), ("a.avi", "mpeg4"), ("a.ts", "mpeg2video")])
def test_transform_video_orders_b_frames(tmp_path, name, codec):
    options = {"x264-params": "b-adapt=0:scenecut=0"} if codec == "libx264" else {"qmax": "2"}
    path = write_video(tmp_path / name, make_numbered_images(12), codec=codec, options=options, max_b_frames=2)
    assert av.video.frame.PictureType.B in [frame.pict_type for frame in read_frames(path)]
    output_path = copy_video(path, ".mkv")
    assert get_image_numbers(read_images(output_path)) == list(range(12))
    assert [frame.time for frame in read_frames(output_path)] == pytest.approx(np.arange(12) / 25)


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format", "suffix"),
    [
        ("a.mov", "qtrle", "argb", ".mov"),
        ("a.webm", "libvpx-vp9", "yuva420p", ".mkv"),
        ("a.mov", "png", "rgba", ".mp4"),
    ],
)
def test_transform_video_keeps_alpha_and_hides_colors_under_it(tmp_path, name, codec, pixel_format, suffix):
    image = Image.new("RGBA", (64, 32), (*RED, 255))
    image.paste((0, 255, 0, 0), (32, 0, 64, 32))
    output_path = copy_video(write_video(tmp_path / name, [image] * 2, codec=codec, pix_fmt=pixel_format), suffix)
    output = list(decode_video(output_path))[-1].image.convert("RGBA")
    assert np.allclose(output.getpixel((8, 16)), (*RED, 255), atol=5)
    assert np.allclose(output.getpixel((56, 16)), (255, 255, 255, 255 if suffix == ".mp4" else 0), atol=5)


def test_transform_video_reports_unreadable_input(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "directory.mp4").mkdir()
    for name, message in (("empty", "is empty"), ("missing", "does not exist"), ("directory", "Cannot open")):
        with pytest.raises(FDNNError, match=message):
            copy_video(tmp_path / f"{name}.mp4")
