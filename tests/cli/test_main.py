import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from fdnn import FDNN, load_pages
from fdnn.cli import commands, file_processor
from fdnn.cli.main import main
from fdnn.cli.output_directory import MANIFEST_NAME
from fdnn.io.images import load_image, read_metadata, read_pages, save_image
from fdnn.io.metadata import COMPOSITE_SOURCE_TYPE, Metadata
from fdnn.styles.procedural import STYLES
from fdnn.styles.registry import stylize_image
from fdnn.styles.rng import Rng
from fdnn.version import __version__
from tests.helpers import ROOT, concatenate_horizontally, encode_to_bytes, make_blank_image, mean_absolute_error


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def reuse_loaded_model(fast_model, monkeypatch):
    def load_model(args, **overrides):
        is_default = (args.model, args.variant, args.device, args.backend) == ("shipped", "fast", None, None)
        return fast_model if is_default else load_new_model(args, **overrides)

    load_new_model = commands.load_model
    monkeypatch.setattr(commands, "load_model", load_model)


def run_fast(*argv):
    return main(["destylize", "--variant", "fast", *argv])


def save_as(image, *paths):
    for path in paths:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        image.save(path)


def list_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file() and path.name != MANIFEST_NAME)
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def test_version_flag_prints_package_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"fdnn {__version__}\n"


def test_destylize_writes_image_and_each_face_before_and_after(model, portrait):
    save_as(two_faces := concatenate_horizontally(portrait, portrait), "a.png")
    save_as(portrait, "b.JPG")
    assert main(["destylize", "a.png", "b.JPG", "-o", "out"]) == 0
    assert sorted(os.listdir("out")) == [MANIFEST_NAME, "a.png", "b.jpg", "faces", "faces-before"]
    assert list_files("out/faces") == list_files("out/faces-before") == ["a_1.png", "a_2.png", "b_1.png"]
    expected = model.destylize(two_faces)
    assert mean_absolute_error(load_image("out/a.png"), expected.image) < 0.01
    assert mean_absolute_error(load_image("out/faces/a_2.png"), expected.faces[1].restored) < 0.01
    assert mean_absolute_error(load_image("out/faces-before/a_2.png"), expected.faces[1].crop) < 0.01
    assert expected.faces[1].crop.size == (512, 512)


def test_destylize_forwards_options(portrait, monkeypatch):
    def record_call(model, image, **options):
        calls.append((model.upscaler, model.backend, options))
        return destylize(model, image, **options)

    calls, destylize = [], FDNN.destylize
    monkeypatch.setattr(FDNN, "destylize", record_call)
    save_as(concatenate_horizontally(portrait, portrait, portrait), "a.png")
    flags = "--strength 0 --max-faces 1 --face-indices 2,1 2 --face-size 256 --seed 7 --force --backend torch"
    colors = "--skin-color #8d5524 --hair-color black --eye-color blue"
    assert run_fast("a.png", "-o", "out", *flags.split(), *colors.split()) == 0
    expected = {"strength": 0, "max_faces": 1, "face_indices": [2, 1, 2], "face_size": 256, "seed": 7, "force": True}
    expected |= {"skin_color": "#8d5524", "hair_color": "black", "eye_color": "blue", "aligned": False, "eyes": None}
    assert calls == [(None, "torch", expected)]
    assert list_files("out/faces") == ["a_2.png"]  # the face at index 1
    assert load_image("out/faces/a_2.png").size == (256, 256)


def test_compute_model_digest_keeps_backend():
    model = FDNN.from_pretrained(variant="fast")
    expected = model.backend
    assert len(commands.compute_model_digest(model)) == 64 and model.backend == expected


def test_comparison_shows_input_beside_output_and_follows_overwrite_rules(portrait):
    save_as(portrait, "a.png")
    assert run_fast("a.png", "-o", "out", "--comparison") == 0
    assert load_image("out/comparisons/a.png") == concatenate_horizontally(portrait, load_image("out/a.png"))
    assert run_fast("a.png", "-o", "out", "--overwrite") == 0
    assert list_files("out/comparisons") == []
    save_as(make_blank_image(), "out/comparisons/a.png")
    assert [run_fast("a.png", "-o", "out", "--overwrite", *flags) for flags in (["--comparison"], [])] == [1, 0]
    assert load_image("out/comparisons/a.png") == make_blank_image()


def test_destylize_names_unchanged_photograph_and_labels_only_restored_content(photo, capsys):
    def list_labeled_files(directory):
        names = list_files(directory)
        return [name for name in names if read_metadata(Path(directory, name)).source_type == COMPOSITE_SOURCE_TYPE]

    save_as(photo, "a.png")
    assert run_fast("a.png", "-o", "default", "--comparison") == 0
    expected = "a.png: face 1 (index 0) is classified as a photograph and was left unchanged. Add --force"
    assert expected in capsys.readouterr().err
    assert load_image("default/a.png") == photo and list_labeled_files("default") == []
    assert run_fast("a.png", "-o", "forced", "--comparison", "--force") == 0
    assert "photograph" not in capsys.readouterr().err and load_image("forced/a.png") != photo
    assert list_labeled_files("forced") == ["a.png", "comparisons/a.png", "faces/a_1.png"]


def test_destylize_keeps_dpi_artist_and_copyright(portrait):
    save_image(portrait, Path("a.jpg"), metadata := Metadata(dpi=(300, 300), artist="Dürer", copyright="Museum"))
    assert run_fast("a.jpg", "-o", "out") == 0
    assert read_metadata(Path("out/a.jpg")) == metadata.mark_synthetic()


def test_export_forwards_variant_and_face_size(monkeypatch):
    def record_call(model, output_directory, face_size):
        calls.append((model.face_size, face_size))
        return [Path(shutil.copy(__file__, output_directory))]

    calls = []
    monkeypatch.setattr("fdnn.export.onnx.export_pipeline", record_call)
    assert main(["export", "-o", "out", "--variant", "fast", "--face-size", "256"]) == 0
    assert calls == [(128, 256)]


def test_evaluate_rejects_user_file_before_loading_anything(capsys):
    Path("package.json").write_text('{"name": "mine"}')
    assert main(["evaluate", "--dataset", "./missing", "--json", "package.json"]) == 1
    assert "package.json already exists" in capsys.readouterr().err
    assert Path("package.json").read_text() == '{"name": "mine"}'


def test_destylize_reports_each_failure_and_continues(portrait, capsys):
    save_as(portrait, "in/valid.png")
    save_as(make_blank_image(), "in/faceless.png")
    Path("in/empty.jpg").touch()
    Path("in/partial.jpg").write_bytes(encode_to_bytes(portrait, "JPEG")[:3000])
    assert run_fast("in", "missing.png", "-o", "out") == 1
    output = capsys.readouterr()
    for expected in ("faceless.png: No face", "empty.jpg: The file is empty", "partial.jpg: The image is truncated"):
        assert expected in output.err
    assert "missing.png: " in output.err and "1 written to out, 4 failed" in output.out
    assert list_files("out") == ["faces-before/valid_1.png", "faces/valid_1.png", "valid.png"]


def test_destylize_continues_after_unexpected_error(portrait, monkeypatch, capsys):
    def fail_on_small_image(model, page, **options):
        if page.image.size == (1, 1):
            raise MemoryError
        return destylize(model, page, **options)

    destylize = FDNN.destylize
    monkeypatch.setattr(FDNN, "destylize", fail_on_small_image)
    save_as(make_blank_image((1, 1)), "a.png")
    save_as(portrait, "b.png")
    assert run_fast("a.png", "b.png", "-o", "out") == 1
    assert "a.png: Unexpected MemoryError" in capsys.readouterr().err and os.path.exists("out/b.png")


def test_destylize_fails_without_inputs():
    Path("empty").mkdir()
    assert run_fast("empty", "-o", "out") == 1
    with pytest.raises(SystemExit, match="2"):
        run_fast("-o", "out")


def test_destylize_mirrors_input_tree_and_processes_only_new_files(portrait, capsys):
    save_as(portrait, "in/2020/a.png", "in/2021/a.png")
    assert run_fast("in", "-o", "out") == 0
    save_as(portrait, "in/2019/a.png")
    assert run_fast("in", "-o", "out") == 0
    assert "1 written to out, 2 already up to date" in capsys.readouterr().out
    templates = ("{}/a.png", "faces-before/{}/a_1.png", "faces/{}/a_1.png")
    assert list_files("out") == [template.format(year) for template in templates for year in (2019, 2020, 2021)]


def test_destylize_repeats_only_job_with_missing_file(portrait, capsys):
    save_as(portrait, "in/a.png", "in/b.png")
    assert run_fast("in", "-o", "out") == 0
    expected = list_files("out")
    os.remove("out/faces/b_1.png")
    assert run_fast("in", "-o", "out") == 0
    assert "1 written to out, 1 already up to date" in capsys.readouterr().out and list_files("out") == expected


@pytest.mark.parametrize("change", ["input", "option", "weights"])
def test_destylize_never_reports_outdated_output_as_up_to_date(fast_model, portrait, change, capsys):
    save_as(portrait, "a.png")
    assert run_fast("a.png", "-o", "out") == 0
    if change == "input":
        save_as(portrait.rotate(3), "a.png")
    elif change == "weights":
        other_model = FDNN.from_pretrained(variant="fast")
        next(other_model.generator.parameters()).data += 0.01
        other_model.save_pretrained("other")
    flags = {"input": [], "option": ["--strength", "0"], "weights": ["--model", "other"]}[change]
    assert run_fast("a.png", "-o", "out", *flags) == 1
    assert "from another input, model or options. Add --overwrite" in capsys.readouterr().err


def test_destylize_keeps_every_page_with_its_metadata(portrait, capsys):
    pages = [portrait, make_blank_image(), portrait.transpose(Image.Transpose.FLIP_LEFT_RIGHT)]
    portrait.save("a.tiff", save_all=True, append_images=pages[1:], dpi=(300, 300), tiffinfo={315: "Dürer".encode()})
    assert run_fast("a.tiff", "-o", "out", "--comparison") == 0
    assert "No face found on page 2" in capsys.readouterr().err
    assert list_files("out/faces") == ["a_page1_1.png", "a_page3_1.png"]
    assert list_files("out/comparisons") == ["a_page1.png", "a_page3.png"]
    actual = list(read_pages("out/a.tif"))
    assert [page.image.size for page in actual] == [page.size for page in pages]
    assert [page.image == expected for page, expected in zip(actual, pages, strict=True)] == [False, True, False]
    assert actual[0].metadata == Metadata(dpi=(300, 300), artist="Dürer").mark_synthetic()
    assert actual[1].metadata.source_type is None
    assert main(["stylize", "a.tiff", "--style", "pencil", "-o", "stylized"]) == 0
    assert [page.size for page in load_pages("stylized/a.tif")] == [page.size for page in pages]


def test_destylize_rejects_pages_without_any_face():
    make_blank_image().save("a.tif", save_all=True, append_images=[make_blank_image()])
    assert run_fast("a.tif", "-o", "out") == 1
    assert not os.path.exists("out")


def test_overwrite_never_replaces_output_of_another_input(portrait, capsys):
    save_as(portrait, "in/a.png", "in/faces/a_1.png")
    assert run_fast("in", "-o", "out", "--overwrite") == 1
    assert "is also an output of another input" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "function_name"),
    [("destylize --variant fast", "destylize_video"), ("stylize --style ink", "transform_video")],
)
def test_video_flags_reach_videos_and_animations(command, function_name, monkeypatch):
    def record_call(*arguments, start, end, crf, **options):
        source, target = (argument for argument in arguments if isinstance(argument, Path))
        calls.append((source.name, target.suffix, start, end, crf))
        target.write_text("video")
        return {}

    calls = []
    monkeypatch.setattr(f"fdnn.video.{function_name}", record_call)
    Path("a.MTS").write_text("video")
    make_blank_image().save("b.gif", save_all=True, append_images=[Image.new("RGB", (200, 200))])
    assert main([*command.split(), *"a.MTS b.gif -o out --start 1 --end 2.5 --crf 30".split()]) == 0
    assert calls == [("a.MTS", ".mkv", 1, 2.5, 30), ("b.gif", ".gif", 1, 2.5, 30)]
    assert list_files("out") == ["a.mkv", "b.gif"]


def test_export_web_replaces_only_own_files(monkeypatch):
    def write_fake_site(model, output_directory):
        paths = [output_directory / "index.html", output_directory / "models" / model_names.pop()]
        paths[1].parent.mkdir()
        for path in paths:
            path.write_text("content")
        return paths

    model_names = ["c.onnx", "b.onnx", "a.onnx"]
    monkeypatch.setitem(sys.modules, "fdnn.export.web", SimpleNamespace(export_site=write_fake_site))
    argv = ["export", "--web", "site", "--variant", "fast", "--overwrite"]
    assert main(argv) == main(argv) == 0
    assert list_files("site") == ["index.html", "models/b.onnx"]
    Path("site/index.html").write_text("edited")
    assert main(argv) == 1
    assert Path("site/index.html").read_text() == "edited"


def test_help_does_not_import_torch():
    argv = [sys.executable, "-X", "importtime", "-m", "fdnn", "destylize", "--help"]
    result = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "--overwrite" in result.stdout and "torch" not in result.stderr


def test_destylize_replaces_own_outputs_only_with_overwrite(portrait):
    save_as(concatenate_horizontally(portrait, portrait), "in/a.png")
    assert run_fast("in", "-o", "in/out") == 0
    first_output = Path("in/out/a.png").read_bytes()
    assert run_fast("in", "-o", "in/out", "--max-faces", "1") == 1
    assert Path("in/out/a.png").read_bytes() == first_output
    assert run_fast("in", "-o", "in/out", "--max-faces", "1", "--overwrite") == 0
    assert Path("in/out/a.png").read_bytes() != first_output
    assert list_files("in/out") == ["a.png", "faces-before/a_1.png", "faces/a_1.png"]


@pytest.mark.parametrize(
    ("user_path", "expected_status"),
    [("out/faces/me_2019.png", 0), ("out/faces/me_2.png", 0), ("out/faces/me_1.png", 1), ("out/me.png", 1)],
)
def test_overwrite_keeps_user_file_with_output_name(portrait, user_path, expected_status, capsys):
    save_as(portrait, "me.png")
    save_as(make_blank_image(), user_path)
    assert run_fast("me.png", "-o", "out", "--overwrite") == expected_status
    assert load_image(user_path) == make_blank_image()
    assert len(list_files("out")) == (1 if expected_status else 4)
    assert (user_path in capsys.readouterr().err) == bool(expected_status)


def test_overwrite_keeps_edited_stale_face(portrait):
    save_as(concatenate_horizontally(portrait, portrait), "me.png")
    assert run_fast("me.png", "-o", "out") == 0
    save_as(make_blank_image(), "out/faces/me_2.png")
    assert run_fast("me.png", "-o", "out", "--max-faces", "1", "--overwrite") == 0
    assert load_image("out/faces/me_2.png") == make_blank_image()


def test_overwrite_never_replaces_input(portrait):
    save_as(portrait, "a.png", "b.bmp", "faces/b_1.png")
    assert run_fast("a.png", "b.bmp", "faces/b_1.png", "-o", ".", "--overwrite") == 1
    assert load_image("a.png") == load_image("faces/b_1.png") == portrait and os.path.exists("a-2.png")


def test_export_overwrite_keeps_user_file(monkeypatch):
    def write_fake_graphs(model, output_directory, face_size):
        paths = [output_directory / "destylizer.onnx", output_directory / "finder.onnx"]
        for path in paths:
            path.write_text("graph")
        return paths

    monkeypatch.setattr("fdnn.export.onnx.export_pipeline", write_fake_graphs)
    assert [main(["export", "-o", "out", *flags]) for flags in ([], [], ["--overwrite"])] == [0, 1, 0]
    Path("out/finder.onnx").write_text("edited")
    assert main(["export", "-o", "out", "--overwrite"]) == 1
    assert Path("out/finder.onnx").read_text() == "edited"


def test_destylize_interruption_leaves_no_partial_file(portrait, monkeypatch):
    def interrupted_encode(image, path, suffix, metadata):
        path.write_bytes(b"partial")
        if len(os.listdir(path.parent)) == 2:
            raise KeyboardInterrupt

    save_as(portrait, "a.png")
    monkeypatch.setattr(file_processor, "encode_image", interrupted_encode)
    assert run_fast("a.png", "-o", "out") == 130
    assert list_files("out") == []


def test_destylize_eyes_and_aligned_bypass_detection():
    save_as(make_blank_image(), "a.png")
    assert run_fast("a.png", "-o", "eyes", "--eyes", "80", "90", "120", "90") == 0
    assert run_fast("a.png", "-o", "two", *"--eyes 30 90 60 90 --eyes 130 90 160 90".split()) == 0
    assert list_files("two/faces") == ["a_1.png", "a_2.png"]
    assert run_fast("a.png", "-o", "aligned", "--aligned") == 0
    assert list_files("eyes") == list_files("aligned") == ["a.png", "faces-before/a_1.png", "faces/a_1.png"]


@pytest.mark.parametrize(
    "option",
    ["--strength 2", "--model ./nowhere", "--device abacus", "--skin-color tanned", "--seed -1", "--face-size 100"],
)
def test_destylize_reports_invalid_option(portrait, option, capsys):
    save_as(portrait, "a.png")
    assert run_fast("a.png", *option.split()) == 1
    assert capsys.readouterr().err.startswith("error: ")


@pytest.mark.parametrize("size", [(131, 77), (5, 5), (4000, 2)])
def test_stylize_preserves_size_and_uses_seed(photo, size):
    save_as(image := photo.resize(size), "a.png")
    assert main(["stylize", "a.png", "--style", "pencil", "--seed", "3", "-o", "out"]) == 0
    with Image.open("out/a.png") as output:
        assert output.size == size and mean_absolute_error(output, image) > 10
        assert mean_absolute_error(output, stylize_image(image, STYLES["pencil"], Rng(3))) < 0.01


def test_evaluate_record_keeps_stored_components(model, pairs, v1_directory):
    model.save_pretrained("model")
    expected_weights = Path("model/detector/model.safetensors").read_bytes()
    options = ["--model", "model", "--finder", str(v1_directory / "finder"), "--rows", "1", "--no-judges"]
    options += ["--variant", "fast", "--seen", "oil"]
    assert main(["evaluate", "--dataset", str(pairs), *options, "--json", "out.json", "--record", "Title"]) == 0
    assert set(json.loads(Path("model/config.json").read_text())["results"]["Title"]) >= {"seen", "unseen"}
    assert Path("model/detector/model.safetensors").read_bytes() == expected_weights and Path("out.json").exists()
    assert FDNN.from_pretrained("model").get_components().keys() == model.get_components().keys()
