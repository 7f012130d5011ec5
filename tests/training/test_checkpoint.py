from dataclasses import dataclass

import pytest
import torch

from fdnn import FDNNError
from fdnn.training.checkpoint import load_checkpoint, save_checkpoint
from fdnn.training.config import option
from fdnn.training.tasks.generator import GeneratorTaskConfig
from fdnn.training.tasks.paper import PaperTaskConfig


@dataclass(frozen=True, kw_only=True)
class ExtendedConfig(GeneratorTaskConfig):
    added_weight: float = option(1.0, "a field that the checkpoint predates")


@pytest.fixture
def directory(tmp_path):
    save_checkpoint(GeneratorTaskConfig(output_directory=str(tmp_path)), 1, 7, 2.5, {})
    return str(tmp_path)


def test_load_checkpoint_accepts_an_added_field_only_at_its_default(directory):
    assert load_checkpoint(ExtendedConfig(output_directory=directory), 1)["step"] == 7
    with pytest.raises(FDNNError, match=r"--added-weight was 1\.0"):
        load_checkpoint(ExtendedConfig(output_directory=directory, added_weight=2), 1)


def test_load_checkpoint_accepts_changes_to_resume_mutable_fields(directory):
    changes = {"max_steps": 9, "max_minutes": 1, "checkpoint_interval": 3, "log_with": (), "num_workers": 2}
    assert load_checkpoint(GeneratorTaskConfig(output_directory=directory, **changes), 1)["seconds"] == 2.5


def test_load_checkpoint_rejects_another_preset_or_world_size(directory):
    with pytest.raises(FDNNError, match="--preset was 'default'"):
        load_checkpoint(PaperTaskConfig(output_directory=directory), 1)
    with pytest.raises(FDNNError, match="the number of processes was 1"):
        load_checkpoint(GeneratorTaskConfig(output_directory=directory), 2)


def test_load_checkpoint_rejects_corrupt_and_newer_files(tmp_path):
    config, path = GeneratorTaskConfig(output_directory=str(tmp_path)), tmp_path / "checkpoint.pt"
    torch.save({"format_version": 3}, path)
    with pytest.raises(FDNNError, match="format version 3"):
        load_checkpoint(config, 1)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(FDNNError, match="is corrupt"):
        load_checkpoint(config, 1)
