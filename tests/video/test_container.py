import signal
from fractions import Fraction

import av
import pytest
from PIL import Image

from fdnn import FDNNError
from fdnn.io.metadata import COMPOSITE_SOURCE_TYPE, SOFTWARE
from fdnn.video.frames import VideoOptions
from fdnn.video.transcode import open_source, write_output
from tests.video.media import (
    TIME_BASE,
    copy_video,
    get_image_numbers,
    make_numbered_images,
    make_texture,
    read_frames,
    read_images,
    read_packets,
    write_video,
)


def add_subtitles_and_chapters(container, _):
    container.streams.audio[0].metadata["language"], container.streams.audio[1].metadata["language"] = "eng", "spa"
    is_matroska = container.format.name == "matroska"
    stream = container.add_mux_stream("subrip" if is_matroska else "mov_text")
    stream.metadata["language"], stream.time_base = "ita", TIME_BASE
    packet = av.Packet(b"Ciao" if is_matroska else b"\0\4Ciao")
    packet.stream, packet.time_base, packet.pts, packet.dts, packet.duration = stream, TIME_BASE, 200, 200, 400
    chapters = [(0, 400, "One"), (400, 800, "Two")]
    container.set_chapters(
        [{"id": a + 1, "start": a, "end": b, "time_base": TIME_BASE, "metadata": {"title": x}} for a, b, x in chapters]
    )
    return [packet]


def write_complete_video(path):
    return write_video(path, make_numbered_images(20), audio_codecs=["aac"] * 2, configure=add_subtitles_and_chapters)


def read_chapters(path):
    with av.open(str(path)) as container:
        return [(float(x["start"] * x["time_base"]), x["metadata"]["title"]) for x in container.chapters()]


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.mkv"])
def test_transform_video_keeps_audio_subtitles_languages_and_chapters(tmp_path, name):
    path = write_complete_video(tmp_path / name)
    output_path = copy_video(path)
    for selector in ({"audio": 0}, {"audio": 1}, {"subtitles": 0}):
        assert read_packets(output_path, **selector) == read_packets(path, **selector) != []
    with av.open(str(output_path)) as container:
        assert [x.language for x in (*container.streams.audio, *container.streams.subtitles)] == ["eng", "spa", "ita"]
    assert read_chapters(output_path) == read_chapters(path) and len(read_chapters(path)) == 2


def test_transform_video_cuts_every_stream_to_time_range(tmp_path):
    output_path = copy_video(write_complete_video(tmp_path / "a.mp4"), start=0.28, end=0.6)
    assert get_image_numbers(read_images(output_path)) == list(range(7, 15))
    assert read_frames(output_path)[0].time == 0
    audio_times = [time for time, _ in read_packets(output_path, audio=0)]
    assert (audio_times[0], audio_times[-1]) == pytest.approx((0, 0.32), abs=0.025)
    assert read_packets(output_path, subtitles=0)[0] == (0, b"\0\4Ciao")
    assert read_chapters(output_path) == [(0, "One"), (0.12, "Two")]
    with pytest.raises(FDNNError, match="no frame from start=5"):
        copy_video(tmp_path / "a.mp4", start=5)


def test_transform_video_names_and_drops_unknown_audio_codec(tmp_path, capsys):
    path = write_video(tmp_path / "a.mov", make_numbered_images(6), audio_codecs=["aac", "alac"])
    path.write_bytes(path.read_bytes().replace(b"alac", b"zzzz"))
    with av.open(str(output_path := copy_video(path))) as container:
        assert [stream.codec_context.name for stream in container.streams] == ["h264", "aac"]
    assert read_packets(output_path, audio=0) == read_packets(path, audio=0)
    assert "audio track 2 (unknown codec)" in capsys.readouterr().err


def test_transform_video_encodes_audio_that_target_cannot_hold(tmp_path):
    path = write_video(tmp_path / "a.mkv", make_numbered_images(10), audio_codecs=["wavpack"])
    with av.open(str(copy_video(path, ".mp4"))) as container:
        assert container.streams.audio[0].codec_context.name == "aac"
        assert sum(frame.samples for frame in container.decode(audio=0)) == pytest.approx(0.4 * 48000, abs=2048)


def test_transform_video_continues_after_timestamps_restart_at_another_size(tmp_path):
    parts = [
        write_video(tmp_path / "a.ts", [make_texture(size)] * 8, audio_codecs=["aac"]).read_bytes()
        for size in ((64, 48), (32, 32))
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    frames = read_frames(output_path := copy_video(tmp_path / "a.ts", ".mkv"))
    assert [frame.width for frame in frames] == [64] * 16
    assert read_packets(output_path, audio=0)[-1][0] == pytest.approx(frames[-1].time, abs=0.1)


def test_transform_video_inverts_sample_aspect_ratio_of_rotated_video(tmp_path):
    fields = {"sample_aspect_ratio": Fraction(4, 3), "configure": lambda _, stream: stream.set_display_rotation(90)}
    with av.open(str(copy_video(write_video(tmp_path / "a.mp4", [make_texture()], **fields)))) as container:
        assert container.streams.video[0].sample_aspect_ratio == Fraction(3, 4)


def test_transform_video_keeps_odd_size_and_follows_crf(tmp_path):
    path = write_video(tmp_path / "a.mp4", [make_texture((127, 95))], pix_fmt="yuv444p")
    assert copy_video(path, crf=5).stat().st_size > 2 * copy_video(path, crf=40).stat().st_size
    assert read_images(tmp_path / "output.mp4")[0].size == (127, 95)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.gif"])
def test_transform_video_reports_write_error(tmp_path, name):
    resource, images = pytest.importorskip("resource"), [make_texture((256, 192), seed) for seed in range(4)]
    if name == "a.gif":
        images[0].save(tmp_path / name, append_images=images[1:])
    else:
        write_video(tmp_path / name, images)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # fails a write, as a full disk does
        with pytest.raises(FDNNError, match=r"Cannot write the output .* File too large"):
            copy_video(tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.mkv"])
def test_write_output_labels_video_and_keeps_only_artist_and_copyright(tmp_path, name):
    tags = {"artist": "Dürer", "copyright": "Museum", "location": "+52.3600+004.8852/", "title": "Private"}
    path = write_video(tmp_path / name, [Image.new("RGB", (32, 32))] * 6, audio_codecs=["aac"], tags=tags)
    source = open_source(path, output_path := tmp_path / f"output-{name}", VideoOptions())
    write_output(source, source.read_frames(), output_path, source.metadata.mark_synthetic())
    for labeled_path in (output_path, copy_video(output_path)):  # the label survives another transform
        with av.open(str(labeled_path), options={"export_xmp": "1"}) as container:
            actual_tags = {name.lower(): value for name, value in container.metadata.items()}
        assert (actual_tags["artist"], actual_tags["copyright"]) == ("Dürer", "Museum")
        assert COMPOSITE_SOURCE_TYPE in actual_tags["digital_source_type" if name == "a.mkv" else "xmp"]
        assert SOFTWARE in actual_tags["software" if name == "a.mkv" else "xmp"]
        assert "location" not in actual_tags and b"Private" not in labeled_path.read_bytes()
        assert len(read_frames(labeled_path)) == 6
    assert b"generated" not in copy_video(path).read_bytes()


def test_transform_video_accepts_non_utf8_metadata(tmp_path):
    path = write_video(tmp_path / "a.mp4", make_numbered_images(2))
    assert b"VideoHandler" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", "VidéoHandler".encode("latin-1")))
    assert len(read_frames(copy_video(path))) == 2
