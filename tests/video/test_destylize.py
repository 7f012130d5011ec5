import threading
import weakref

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from fdnn import NoFaceError
from fdnn.cli.main import main
from fdnn.io.metadata import COMPOSITE_SOURCE_TYPE
from fdnn.video import decoding, destylize_video, rendering, transcode, transform_video
from tests.helpers import concatenate_horizontally, make_blank_image, make_tiny_pipeline, mean_absolute_error
from tests.video.media import make_numbered_images, read_frames, read_images, read_packets, write_video

TIMESTAMPS_MS = [0, 40, 80, 200, 240, 400]  # a variable frame rate, as phones record
FACE_BOX = (120, 85, 170, 160)


def compare_faces(first, second, box=FACE_BOX):
    return mean_absolute_error(first.convert("RGB").crop(box), second.convert("RGB").crop(box))


def run_command(command, path, *flags):
    return main([command, str(path), "-o", str(path.parent / "out"), *flags])


def test_destylize_command_preserves_audio_and_timestamps(fast_model, portrait, tmp_path):
    images = [portrait] * 4 + [make_blank_image(portrait.size)] * 2
    path = write_video(tmp_path / "a.mp4", images, TIMESTAMPS_MS, audio_codecs=["aac"])
    assert run_command("destylize", path, "--strength", "0.3", "--variant", "fast") == 0
    output_path = tmp_path / "out/a.mp4"
    assert [frame.time for frame in read_frames(output_path)] == [frame.time for frame in read_frames(path)]
    assert read_packets(output_path, audio=0) == read_packets(path, audio=0)
    inputs, outputs = read_images(path), read_images(output_path)
    expected = fast_model.destylize(inputs[0], strength=0.3).image
    assert all(compare_faces(output, expected) < 0.5 * compare_faces(inputs[0], expected) for output in outputs[:4])
    assert mean_absolute_error(outputs[4], inputs[4]) < 3


def test_destylize_video_cuts_flicker_and_reuses_face(fast_model, portrait, tmp_path, monkeypatch):
    rng, generated_crops, generate_parsed_faces = np.random.default_rng(0), [], rendering.generate_parsed_faces
    noisy = (np.asarray(portrait) + rng.normal(0, 5, (256, 288, 1)) for _ in range(8))
    images = [Image.fromarray(np.roll(x, 2 * i, 1).clip(0, 255).astype(np.uint8)) for i, x in enumerate(noisy)]
    path = write_video(tmp_path / "a.mp4", images)

    def record_crops(runner, crops, options):
        generated_crops.extend(crops)
        return generate_parsed_faces(runner, crops, options)

    def measure_flicker(images):
        faces = [image.crop(np.add(FACE_BOX, (2 * index, 0) * 2).tolist()) for index, image in enumerate(images)]
        return np.mean(list(map(mean_absolute_error, faces, faces[1:])))

    monkeypatch.setattr(rendering, "generate_parsed_faces", record_crops)
    destylize_video(fast_model, path, tmp_path / "b.mp4", crf=1)
    baseline = [fast_model.destylize(image).image for image in read_images(path)[:4]]
    assert measure_flicker(read_images(tmp_path / "b.mp4")) < measure_flicker(baseline) / 3
    assert len(generated_crops) < len(images)


def test_destylize_video_follows_fade_from_black(fast_model, portrait, tmp_path):
    gains = np.minimum(np.arange(18) / 15, 1)
    path = write_video(tmp_path / "a.mp4", [Image.blend(Image.new("RGB", portrait.size), portrait, x) for x in gains])
    destylize_video(fast_model, path, tmp_path / "b.mp4")
    outputs = read_images(tmp_path / "b.mp4")
    faces = np.array([output.crop(FACE_BOX) for output in outputs], float)
    assert compare_faces(outputs[-1], portrait) > 8
    assert np.abs(faces - gains[:, None, None, None] * faces[-1]).mean((1, 2, 3)).max() < 5


def test_destylize_video_follows_changed_mouth_and_holds_eyes(fast_model, portrait, tmp_path):
    open_mouth, mouth_box, eyes_box = portrait.copy(), (130, 142, 156, 156), (112, 92, 176, 112)
    open_mouth.paste((40, 10, 10), mouth_box)
    destylize_video(fast_model, write_video(tmp_path / "a.mp4", [portrait, open_mouth] * 2), tmp_path / "b.mp4", crf=1)
    closed, opened, closed_again, _ = read_images(tmp_path / "b.mp4")
    assert compare_faces(closed, opened, mouth_box) > 20 > 4 > compare_faces(closed, opened, eyes_box)
    assert compare_faces(closed, closed_again, mouth_box) < 8


def test_destylize_video_restores_only_selected_face(fast_model, portrait, tmp_path):
    path = write_video(tmp_path / "a.mp4", [concatenate_horizontally(portrait.resize((432, 384)), portrait)] * 2)
    boxes = [(165, 120, 270, 240), (542, 80, 612, 160)]  # the face in each portrait
    for options, expected in (({"face_indices": [1], "seed": 2}, [False, True]), ({"max_faces": 1}, [True, False])):
        assert destylize_video(fast_model, path, tmp_path / "b.mp4", force=True, **options) == {}
        before, after = (read_images(tmp_path / name)[-1] for name in ("a.mp4", "b.mp4"))
        assert [compare_faces(before, after, box) > 4 for box in boxes] == expected
    with pytest.raises(NoFaceError, match=r"face_indices=\[2\]"):
        destylize_video(fast_model, path, tmp_path / "c.mp4", face_indices=[2])


def test_destylize_video_decides_again_after_cut_from_photo_to_its_stylization(fast_model, photo, portrait, tmp_path):
    path = write_video(tmp_path / "a.mp4", [photo.crop((80, 0, 368, 256))] * 4 + [portrait] * 3)
    assert destylize_video(fast_model, path, tmp_path / "b.mp4") == {0: 4}
    errors = list(map(compare_faces, read_images(path), read_images(tmp_path / "b.mp4")))
    assert max(errors[:4]) < 4 < 8 < min(errors[4:])


def test_destylize_video_holds_bounded_number_of_frames(fast_model, portrait, tmp_path, monkeypatch):
    image, frame_class, live_images, live_counts = portrait.crop((96, 64, 192, 176)), decoding.Frame, [], []
    detections = fast_model.detect_faces(image)

    def record_frame(image, *fields):
        live_images.append(weakref.ref(image))
        live_counts.append(sum(reference() is not None for reference in live_images))
        return frame_class(image, *fields)

    monkeypatch.setattr(decoding, "Frame", record_frame)
    monkeypatch.setattr(type(fast_model), "detect_faces", lambda *_: detections)
    destylize_video(fast_model, write_video(tmp_path / "a.mp4", [image] * 80), tmp_path / "b.mp4")
    assert len(live_counts) == 2 * 80 and max(live_counts) < 40


def test_destylize_video_writes_nothing_without_face(fast_model, tmp_path):
    with pytest.raises(NoFaceError):
        destylize_video(fast_model, write_video(tmp_path / "a.mp4", make_numbered_images(3)), tmp_path / "b.mp4")
    assert [path.name for path in tmp_path.iterdir()] == ["a.mp4"]


def test_destylize_video_runs_loaded_stages_and_names_fast_variant(portrait, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(transcode, "MIN_ESTIMATION_SECONDS", 0)
    monkeypatch.setattr(transcode, "LONG_RUN_SECONDS", 0)
    model, calls = make_tiny_pipeline(), []
    for network in (model.refiner, model.upscaler):
        network.register_forward_hook(lambda network, *_: calls.append(network.component_name))
    destylize_video(model, write_video(tmp_path / "a.mp4", [portrait] * 2), tmp_path / "b.mp4")
    assert set(calls) == {"refiner"}  # the face is too small to need the upscaler
    assert capsys.readouterr().err.count("--variant fast") == 1


def test_destylize_command_restores_animation_with_transparency(portrait, tmp_path):
    images = [portrait.convert("RGBA") for _ in range(2)]
    for index, image in enumerate(images):
        image.paste((0, 255, 0, 0), (0, 0, 10 + index, 256))
    images[0].save(tmp_path / "a.webp", append_images=images[1:], duration=[50, 120], lossless=True)
    assert run_command("destylize", tmp_path / "a.webp", "--variant", "fast") == 0
    with Image.open(tmp_path / "out/a.webp") as animation:
        outputs = [(frame.copy(), frame.info["duration"]) for frame in ImageSequence.Iterator(animation)]
        assert COMPOSITE_SOURCE_TYPE.encode() in animation.info["xmp"]
    assert [duration for _, duration in outputs] == [50, 120]
    for image, (output, _) in zip(images, outputs, strict=True):
        assert np.array_equal(output.getchannel("A"), image.getchannel("A")) and compare_faces(image, output) > 8


def test_stylize_command_applies_one_style_to_time_range(portrait, tmp_path):
    path = write_video(tmp_path / "a.mp4", [portrait.reduce(2)] * 6)
    assert run_command("stylize", path, "--style", "pencil", "--start", "0.08", "--end", "0.2", "--crf", "5") == 0
    first, _, last = read_images(tmp_path / "out/a.mp4")
    assert mean_absolute_error(first, last) < 2 < 10 < mean_absolute_error(first, portrait.reduce(2))


def test_transform_video_stops_its_threads_on_error(tmp_path):
    path = write_video(tmp_path / "a.mp4", make_numbered_images(30))
    torch_thread_count, threads = torch.get_num_threads(), set(threading.enumerate())

    def fail_late(image):
        if np.mean(image) > 100:
            raise ZeroDivisionError
        return image

    with pytest.raises(ZeroDivisionError):
        transform_video(path, tmp_path / "b.mp4", fail_late)
    assert not [x for x in set(threading.enumerate()) - threads if x.name.startswith("ThreadPoolExecutor")]
    assert torch.get_num_threads() == torch_thread_count and list(tmp_path.iterdir()) == [path]
