import gzip
import json
import shutil
from itertools import count
from pathlib import Path

import pytest
import torch

from fdnn import FDNN, FDNNError
from fdnn.training.checkpoint import load_checkpoint
from fdnn.training.cli import parse_config
from fdnn.training.migrations import migrate_config
from tests.helpers import ROOT, V1_FIXTURES
from tests.training.helpers import RECONSTRUCTION_ONLY, make_trainer, run_training

LAYOUTS = json.loads(gzip.decompress(Path(__file__).with_name("v1_layouts.json.gz").read_bytes()))
DATASET = "fdnn/examples/photos"
RUN_ARGUMENTS = [*RECONSTRUCTION_ONLY, "--size", 64, "--widths", 8, 8, 16, 16, "--batch-size", 4]
NETWORK_NAMES = {"redraw": "generator", "gate": "photo_classifier", "finder": "detector"}


@pytest.fixture(autouse=True)
def repository_root(monkeypatch):
    monkeypatch.chdir(ROOT)  # the recorded settings hold relative paths


def build_checkpoint(layout, counter):
    """A checkpoint with the recorded structure, where each tensor repeats one distinct value."""
    if isinstance(layout, list):
        values = [build_checkpoint(item, counter) for item in layout]
        return values if values and isinstance(values[0], dict) else tuple(values)
    if not isinstance(layout, dict):
        return layout
    if layout.keys() == {"shape", "dtype"}:
        return torch.tensor(next(counter), dtype=getattr(torch, layout["dtype"])).expand(layout["shape"])
    return {int(key) if key.isdigit() else key: build_checkpoint(value, counter) for key, value in layout.items()}


def get_fill_values(state):
    return [value[(0,) * value.ndim].item() for value in state.values()]


@pytest.mark.parametrize("preset", LAYOUTS)
def test_v1_checkpoint_of_each_preset_restores_every_tensor(preset, resnet, vgg16, tmp_path):
    backbones = {"RESNET": str(resnet), "VGG": str(vgg16)}
    checkpoint = build_checkpoint(LAYOUTS[preset]["checkpoint"], count(1))
    settings, parts = checkpoint["settings"], checkpoint["parts"]
    settings["backbone"] = backbones.get(settings["backbone"], settings["backbone"])
    torch.save(checkpoint, tmp_path / "checkpoint.pt")
    arguments = [backbones.get(argument, argument) for argument in LAYOUTS[preset]["arguments"].split()]
    trainer = make_trainer(*arguments, "--output-dir", tmp_path)

    trainer.restore_checkpoint(load_checkpoint(trainer.config, 1))

    assert trainer.step == 1
    assert get_fill_values(trainer.ema.module.state_dict()) == get_fill_values(parts.pop("averaged"))
    for stored_name, state in parts.items():
        name, _, optimizer_index = stored_name.partition("/optimizer")
        name = NETWORK_NAMES.get(name, name)
        if not optimizer_index:
            assert get_fill_values(trainer.task.networks[name].state_dict()) == get_fill_values(state)
            continue
        optimizer = trainer.task.optimizers[name][int(optimizer_index)]
        (group,) = optimizer.param_groups
        assert "decay" not in group
        for index, parameter in enumerate(group["params"]):
            actual = optimizer.state[parameter]
            assert "velocity" not in actual and get_fill_values(actual) == get_fill_values(state["state"][index])
            assert all(value.shape == parameter.shape for key, value in actual.items() if key != "step")


def test_v1_run_resumes_from_its_weights(tmp_path, capsys):
    shutil.copytree(V1_FIXTURES / "run", tmp_path, dirs_exist_ok=True)
    with pytest.raises(FDNNError, match="--seed was 0"):
        run_training(tmp_path, *RUN_ARGUMENTS, "--seed", 1, dataset=DATASET)
    run_training(tmp_path, *RUN_ARGUMENTS, "--max-steps", 5, dataset=DATASET)
    assert "at step 4" in capsys.readouterr().out
    stored, resumed = (FDNN.from_pretrained(directory).generator for directory in (V1_FIXTURES / "run", tmp_path))
    assert [run["steps"] for run in resumed.config.training] == [5]
    largest_change = max((a - b).abs().max() for a, b in zip(stored.parameters(), resumed.parameters(), strict=True))
    assert 1e-5 < largest_change < 3e-4  # one step at a learning rate of 7e-5, and the EMA's lag


def test_finished_v1_run_keeps_its_model_and_resumes_again(tmp_path):
    shutil.copytree(V1_FIXTURES / "run", tmp_path, dirs_exist_ok=True)
    for _ in range(2):
        assert run_training(tmp_path, *RUN_ARGUMENTS, "--max-steps", 4, dataset=DATASET).step == 4
    assert (tmp_path / "config.json").read_bytes() == (V1_FIXTURES / "run/config.json").read_bytes()


def test_migrate_config_accepts_a_microast_file_for_its_directory():
    checkpoint = build_checkpoint(LAYOUTS["default"]["checkpoint"], count(1))
    checkpoint["settings"]["microast"] = "microast"
    config = parse_config(["--dataset", DATASET, "--art", "paintings", "--microast", "microast.safetensors"])
    assert migrate_config(checkpoint, config)["microast"] == "microast.safetensors"
