import json
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import SpaceCard
from packaging.requirements import Requirement

from fdnn import FDNN
from fdnn.cli import push
from fdnn.hub.space import SPACE_CONFIG_NAME, list_package_files, make_space_requirements, read_space_model_id
from tests.fake_hub import TOKEN, Repository
from tests.helpers import PAINTING, ROOT

# Builds the page and restores a painting, with only the staged package.
SPACE_CHECK_SCRIPT = """
import os, sys
import app
from fdnn.demo.app import DemoService, TemporaryImageStore, build_page

model, _ = app.load_models()
with TemporaryImageStore() as store:
    build_page(DemoService(model), store)
assert all(module.__file__.startswith(os.getcwd()) for name, module in sys.modules.items() if name.startswith("fdnn"))
for pipeline in (model, app.FDNN(model.generator).eval()):  # the second takes the bundled detector and face parser
    print(len(pipeline.destylize(sys.argv[1], face_size=128).faces))
print(app.read_space_model_id(app.Path.cwd()))
sys.stdout.flush()
os._exit(0)  # the interpreter's teardown takes seconds
"""


def run_push(*argv):
    push.main(ROOT, list(map(str, argv)))


def test_push_space_requires_readable_model(hub):
    with pytest.raises(SystemExit, match="Push it first"):
        run_push("space", "me/demo", "--model", "me/fdnn")
    hub.repositories["model", "me/fdnn"] = Repository(private=True)
    with pytest.raises(SystemExit, match="could not read"):
        run_push("space", "me/demo", "--model", "me/fdnn")
    assert ("space", "me/demo") not in hub.repositories
    run_push("space", "me/demo")
    space = hub.repositories["space", "me/demo"]
    assert "fdnn/weights/generator/model.safetensors" in space.files
    space.secrets["HF_TOKEN"] = "set by its owner"
    run_push("space", "me/demo", "--model", "me/fdnn")
    assert space.private and json.loads(space.files[SPACE_CONFIG_NAME]) == {"model_id": "me/fdnn"}
    assert space.files["app.py"] == (ROOT / "app.py").read_bytes()
    assert sorted(path for path in space.files if path.endswith(".safetensors")) == [
        f"fdnn/weights/{name}/model.safetensors" for name in ("detector", "face_parser", "verifier")
    ]
    assert not any(TOKEN.encode() in content for content in space.files.values())


def test_staged_space_serves_hub_model_and_nothing_is_uploaded(hub, fast_model, tmp_path):
    fast_model.push_to_hub("me/served")
    run_push("space", "me/demo", "--stage-dir", tmp_path, "--model", "me/served")
    metadata = SpaceCard.load(tmp_path / "README.md").data
    assert ("space", "me/demo") not in hub.repositories
    assert (metadata.sdk, metadata.python_version) == ("gradio", "3.14") and len(metadata["short_description"]) <= 60
    output = subprocess.check_output([sys.executable, "-c", SPACE_CHECK_SCRIPT, PAINTING], cwd=tmp_path, text=True)
    assert output.split() == ["1", "1", "me/served"]


def test_staged_space_without_model_holds_whole_package(hub, model, tmp_path):
    run_push("space", "me/demo", "--stage-dir", tmp_path)
    assert not hub.repositories and read_space_model_id(tmp_path) is None
    assert all((tmp_path / path.relative_to(ROOT)).is_file() for path in list_package_files(ROOT))
    staged_model = FDNN.from_pretrained(tmp_path / "fdnn" / "weights", backend="torch")
    assert staged_model.get_components().keys() == model.get_components().keys()


def test_push_space_follows_hardware_of_existing_space(hub, monkeypatch):
    def push_and_describe(*flags):
        run_push("space", "me/demo", *flags)
        space = hub.repositories["space", "me/demo"]
        python_version = SpaceCard(space.files["README.md"].decode()).data.python_version
        return space.hardware, python_version, b"<2.14" in space.files["requirements.txt"]

    monkeypatch.setattr("fdnn.hub.space.list_package_files", lambda project_directory: [])
    assert push_and_describe("--hardware", "zero-a10g") == push_and_describe() == ("zero-a10g", "3.12", True)
    assert push_and_describe("--hardware", "cpu-basic") == push_and_describe() == ("cpu-basic", "3.14", False)


@pytest.fixture
def exported_models(monkeypatch):
    """Replaces the site by two files, one of which has another name in each export."""
    models = []

    def export_site(model, output_directory):
        models.append(model)
        (output_directory / "models").mkdir(parents=True)
        for name in ("index.html", f"models/{len(models)}.onnx"):
            (output_directory / name).write_text(name)

    monkeypatch.setattr("fdnn.export.web.export_site", export_site)
    return models


def test_push_static_space_uploads_site_and_deletes_stale_models(hub, fast_model, tmp_path, exported_models):
    fast_model.save_pretrained(tmp_path)
    run_push("space", "me/site", "--static")
    run_push("space", "me/site", "--static", "--model", tmp_path)
    space = hub.repositories["space", "me/site"]
    assert space.private and sorted(space.files) == ["README.md", "index.html", "models/2.onnx"]
    assert [model.upscaler is None for model in exported_models] == [False, True]
    metadata = SpaceCard(card := space.files["README.md"].decode()).data
    assert (space.sdk, metadata.sdk, metadata.app_file) == ("static", "static", "index.html")
    assert metadata["custom_headers"]["cross-origin-opener-policy"] == "same-origin" and str(tmp_path) not in card
    with pytest.raises(SystemExit, match="is a static Space"):
        run_push("space", "me/site")


def test_push_static_space_does_not_publish_private_weights(hub, exported_models):
    hub.repositories["model", "me/fdnn"] = Repository(private=True)
    with pytest.raises(SystemExit, match="give its weights to every visitor"):
        run_push("space", "me/site", "--static", "--model", "me/fdnn", "--public")
    assert ("space", "me/site") not in hub.repositories and not exported_models


def test_list_package_files_excludes_stray_files(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    expected_names = ["examples/photos/a.jpg", "new/module.py", "weights/new/model.safetensors"]
    for name in [*expected_names, "token.txt", "weights/.env", "new/__pycache__/module.pyc", "new/.cache/a.py"]:
        (tmp_path / "fdnn" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fdnn" / name).touch()
    assert list_package_files(tmp_path) == [tmp_path / "fdnn" / name for name in expected_names]


@pytest.mark.parametrize(("hardware", "allowed", "rejected"), [(None, "2.16", "2.13"), ("zero-a10g", "2.13", "2.14")])
def test_make_space_requirements_caps_torch_on_zero_gpu(hardware, allowed, rejected):
    requirements = {r.name: r for r in map(Requirement, make_space_requirements(ROOT, hardware))}
    assert allowed in requirements["torch"].specifier and rejected not in requirements["torch"].specifier
    assert "gradio" not in requirements and requirements["onnxruntime"].marker.evaluate({"python_version": "3.12"})
