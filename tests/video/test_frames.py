from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fdnn import FDNNError
from fdnn.video.frames import Frame, VideoOptions


@pytest.mark.parametrize(
    "options", [{"start": -1}, {"start": "1"}, {"start": float("nan")}, {"end": 0}, {"crf": 52}, {"crf": 1.5}]
)
def test_video_options_names_invalid_parameter(options):
    with pytest.raises(FDNNError, match=f"^{next(iter(options))} must be"):
        VideoOptions(**options)


@given(st.integers(0, 90), st.integers(1, 100))
def test_select_frames_covers_time_range_without_gaps(start, length):
    frames = [Frame(None, Fraction(index, 25), Fraction(1, 25)) for index in range(25)]
    selected = list(VideoOptions(start / 100, (start + length) / 100).select_frames(frames))
    assert [frame.time for frame in selected] == [0, *(frame.time + frame.duration for frame in selected[:-1])]
    assert sum(frame.duration for frame in selected) == Fraction(min(length, 100 - start), 100)
