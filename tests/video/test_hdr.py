import numpy as np
import pytest
from av.video.reformatter import ColorTrc
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fdnn.io.hdr import HDR_TRANSFERS, HdrPixels
from fdnn.video import transform_video
from tests.video.media import read_frames, write_video

# sRGB (200, 40, 40) with white at 203 cd/m², as an 8-bit BT.2020 signal.
RED_SIGNALS = {ColorTrc.ARIB_STD_B67: (145, 65, 44), ColorTrc.SMPTE2084: (121, 78, 62)}


@pytest.mark.parametrize("transfer", HDR_TRANSFERS)
def test_transform_video_keeps_hdr_and_shows_transform_standard_colors(tmp_path, transfer):
    image = Image.new("RGB", (128, 64), RED_SIGNALS[transfer])
    image.paste((250, 250, 250), (0, 0, 32, 64))  # a highlight, far above reference white
    tags = {"pix_fmt": "yuv420p10le", "colorspace": 9, "color_primaries": 9, "color_trc": transfer}
    path = write_video(tmp_path / "a.mp4", [image], conversion={"dst_colorspace": "BT2020"}, **tags)
    seen_colors = []

    def paint_reference_gray(view):
        seen_colors.append(view.getpixel((64, 33)))
        view.paste((128, 128, 128), (96, 0, 128, 64))
        return view

    transform_video(path, tmp_path / "b.mp4", paint_reference_gray)
    (before,), (after,) = read_frames(path), read_frames(tmp_path / "b.mp4")
    assert np.allclose(seen_colors, [(200, 40, 40)], atol=8)
    assert (after.format.name, after.colorspace, after.color_primaries, after.color_trc) == tuple(tags.values())
    expected, actual = (frame.to_ndarray(format="rgb48le")[33] / 257 for frame in (before, after))
    assert np.allclose(actual[[16, 64]], expected[[16, 64]], atol=1.5)
    assert np.allclose(actual[112], {ColorTrc.ARIB_STD_B67: 114, ColorTrc.SMPTE2084: 106}[transfer], atol=2)


@given(st.tuples(*[st.integers(60, 240)] * 3), st.sampled_from(HDR_TRANSFERS))
def test_merge_changes_inverts_view(color, transfer):
    black = HdrPixels.from_signal(np.zeros((1, 1, 3), np.uint16), transfer)
    signal = black.merge_changes(Image.new("RGB", (1, 1), color))
    assert np.allclose(HdrPixels.from_signal(signal, transfer).view.getpixel((0, 0)), color, atol=12)
