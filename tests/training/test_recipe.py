"""Runs the commands of docs/recipe.md, and the presets that it does not use, at a tiny size on two processes."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from string import Template

import pytest
import timm
from PIL import Image
from safetensors.torch import save_file

from fdnn import FDNN
from fdnn.data.packs import write_pack
from fdnn.face.geometry import TEMPLATE
from fdnn.models.microast import MicroAST
from fdnn.training.tasks.registry import TASKS
from tests.helpers import LANDSCAPE, ROOT, encode_to_bytes

RECIPE = (ROOT / "docs/recipe.md").read_text()
# These flags follow the documented ones, and so replace them.
TINY_FLAGS = {
    "default": "--size 64 --widths 16 16 --depth 1 --batch-size 4 --ahead 1 --max-steps 2 --backbone resnet "
    "--texture-backbone vgg16",
    "stylizer": "--size 44 --batch-size 1 --backbone vgg16",
    "finder": "--backbone mobilenet",
    "parser": "--size 64 --ahead 1",
    "photo-classifier": "--size 64 --backbone efficientnet",
    "upscaler": "--size 64 --crop-size 32 --crop-count 1 --texture-backbone vgg16",
    "refiner": "--size 64 --widths 12 12 24 32 --depth 1 --batch-size 4 --ahead 1 --crop-size 16 "
    "--texture-backbone vgg16",
    "fine-tune": "--size 64 --backbone resnet",
}
RESUMED_COMMAND = "--dataset data/celeba --art data/painted-faces --gate-every 1 --conditioning --output-dir"
OTHER_COMMANDS = [
    "--preset fine-tune --dataset data/sketches --init-from runs/refiner --output-dir runs/tuned",
    "--preset verifier --dataset data/candidates --output-dir runs/verifier",
    "--preset paper --dataset data/sketches --output-dir runs/paper",
    "--preset pix2pix --dataset data/sketches --output-dir runs/pix2pix",
    f"{RESUMED_COMMAND} runs/uninterrupted",
    f"{RESUMED_COMMAND} runs/resumed",  # it gets SIGTERM
    f"{RESUMED_COMMAND} runs/resumed",
]


def get_code_block(language):
    return re.search(f"```{language}\n(.*?)```", RECIPE, re.DOTALL)[1]


def list_recipe_commands():
    variables = {}
    for line in get_code_block("bash").replace("\\\n", " ").splitlines():
        if match := re.fullmatch(r'(\w+)="(.*)"', line):
            variables[match[1]] = Template(match[2]).substitute(variables)
        elif line.startswith("$train "):
            yield Template(line.removeprefix("$train ")).substitute(variables)


def make_tiny_argv(command):
    preset = match[1] if (match := re.search(r"--preset (\S+)", command)) else "default"
    command = re.sub(r"--looks \d+", "--looks 2", command)
    return shlex.split(f"{command} --max-steps 1 --batch-size 2 {TINY_FLAGS.get(preset, '')} --log-with")


def write_inputs(directory, photo, portrait):
    """Stand-ins for the inputs in the recipe's table."""
    directory.mkdir()
    crops = [photo.crop((160 + 4 * n, 50, 288 + 4 * n, 178)) for n in range(2)]
    rows = [{"image": encode_to_bytes(crop), "landmarks": (128 * TEMPLATE).tolist()} for crop in crops]
    art = [encode_to_bytes(portrait.crop((80 + 4 * n, 50, 208 + 4 * n, 178))) for n in range(2)]
    mask = encode_to_bytes(Image.new("L", (128, 128), 1))
    datasets = dict.fromkeys(["celeba", "ffhq", "celeba-hq", "fairface", "utkface"], rows)
    datasets |= {
        name: [row | {"image": art[n]} for n, row in enumerate(rows)] for name in ("paintings", "painted-faces")
    }
    datasets["sketches"] = [row | {"sketch": art[n]} for n, row in enumerate(rows)]
    datasets["celebamask-hq"] = [row | {"mask": mask} for row in rows]
    datasets["candidates"] = [row | {"probability": 1, "weight": 1} for row in rows * 5]
    for name, dataset_rows in datasets.items():
        write_pack({"train": dataset_rows, "validation": dataset_rows[:1]}, directory / name)
    for name in ("candy", "feathers", "the_scream"):
        shutil.copy(LANDSCAPE, directory / f"{name}.jpg")
    save_file(MicroAST().state_dict(), directory / "microast.safetensors")


@pytest.fixture(scope="module")
def recipe_directory(tmp_path_factory, photo, portrait, resnet, vgg16, edgeface, efficientnet):
    directory = tmp_path_factory.mktemp("recipe")
    write_inputs(directory / "data", photo, portrait)
    (directory / "data/edgeface_s_gamma_05.pt").symlink_to(edgeface)
    (directory / "resnet").symlink_to(resnet)
    (directory / "vgg16").symlink_to(vgg16)
    save_file(timm.create_model("mobilenetv4_conv_small").state_dict(), directory / "mobilenet")
    (directory / "efficientnet").symlink_to(efficientnet)
    commands = [*list_recipe_commands(), *OTHER_COMMANDS]
    jobs = [(make_tiny_argv(command), index == len(commands) - 2) for index, command in enumerate(commands)]
    (directory / "commands.json").write_text(json.dumps(jobs))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    argv = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    argv += [
        "--main_process_ip",
        "127.0.0.1",
        "--main_process_port",
        str(port),
        ROOT / "tests/training/run_on_ranks.py",
    ]
    environment = {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        argv, cwd=directory, env=os.environ | environment | {"PYTHONPATH": str(ROOT)}, check=True, timeout=1200
    )
    yield directory
    shutil.rmtree(directory)  # the checkpoints take several hundred megabytes


@pytest.fixture(scope="module")
def reports(recipe_directory):
    """For each command, the reports of both ranks."""
    return list(zip(*(json.loads((recipe_directory / f"rank{n}.json").read_text()) for n in (0, 1)), strict=True))


def test_recipe_trains_every_component_without_the_bundled_weights(recipe_directory, portrait, monkeypatch):
    monkeypatch.chdir(recipe_directory)
    exec(get_code_block("python"), {})
    model = FDNN.from_pretrained("runs/fdnn", backend="torch")
    run_counts = {name: len(network.config.training) for name, network in model.get_components().items()}
    single_run_names = ["photo_classifier", "refiner", "upscaler", "detector", "face_parser"]
    assert run_counts == {"generator": 2} | dict.fromkeys(single_run_names, 1)
    assert {"candy", "sketches", "oil"} <= set(model.generator.config.training[0]["styles"])
    assert model.destylize(portrait, aligned=True, face_size=128, force=True).faces[0].restored.size == (128, 128)


def test_every_task_keeps_identical_networks_on_two_ranks(reports):
    assert {first["preset"] for first, _ in reports} == set(TASKS)
    for first, second in reports:
        assert first["world_size"] == 2 and first["networks"] == second["networks"], first["preset"]
        assert first["max_call_count"] == 1, first["preset"]  # a second call overwrites batch norm buffers
    assert reports[-3][0]["updated_names"] == ["discriminator", "generator", "photo_classifier"]
    assert reports[-3][0]["first_batch"] != reports[-3][1]["first_batch"]


def test_sigterm_on_one_rank_stops_both_and_the_run_resumes_exactly(reports, recipe_directory):
    uninterrupted, interrupted, resumed = reports[-3:]
    assert [report["step"] for report in (*interrupted, *resumed)] == [1, 1, 2, 2]
    assert resumed[0]["networks"] == uninterrupted[0]["networks"] != interrupted[0]["networks"]
    paths = (recipe_directory / "runs" / name / "generator/model.safetensors" for name in ("resumed", "uninterrupted"))
    assert len({path.read_bytes() for path in paths}) == 1
