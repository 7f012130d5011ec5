import json
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import pytest
import torch
from accelerate.state import AcceleratorState
from torch import nn

from fdnn import FDNN, FDNNError
from fdnn.data.datasets import StreamingFaceDataset
from fdnn.data.loading import write_parquet
from fdnn.io.files import lock_directory
from fdnn.io.images import load_image
from fdnn.models.generator import MixerBlock
from fdnn.training.config import RunConfig
from fdnn.training.tasks import generator
from fdnn.training.tasks.base import Task
from fdnn.training.trainer import Trainer
from tests.fake_hub import Repository
from tests.helpers import encode_to_bytes
from tests.training.helpers import (
    RECONSTRUCTION_ONLY,
    assert_same_weights,
    load_saved_weights,
    make_trainer,
    run_training,
)

SMALLEST = [*RECONSTRUCTION_ONLY, "--size", 32, "--widths", 16, 24]


@dataclass(frozen=True, kw_only=True)
class ToyConfig(RunConfig):
    preset: ClassVar[str] = "toy"


class ToyTask(Task[ToyConfig]):
    """Each step lowers the bias by 1, and sets the running mean to the step's number."""

    def __init__(self, config, context):
        super().__init__(config, context)
        self.model = nn.BatchNorm1d(1, momentum=1)
        self.networks = {"norm": self.model}
        self.optimizers = {"norm": [torch.optim.SGD(self.model.parameters(), 1)]}

    def get_lr_multiplier(self, step, progress):
        return 1

    def compute_losses(self, step, rng):
        yield "norm", {"mean": self.networks["norm"](torch.full((2, 1), step + 1.0)).mean()}

    def validate(self, model, rng):
        raise NotImplementedError


@pytest.mark.parametrize(("ema_decay", "expected"), [(0, 2), (0.15, 0.15 * 0.9 + 0.85 * 2), (0.9, 1.8)])
def test_ema_averages_parameters_and_buffers_with_ramped_decay(ema_decay, expected):
    trainer = Trainer(ToyConfig(ema_decay=ema_decay, log_with=()), ToyTask)
    trainer.setup()
    assert [trainer.train_step()["norm"] for _ in range(2)] == pytest.approx([0, -1], abs=1e-4)
    ema = trainer.ema.module  # the decay is at most 1/10 in the first step and 2/11 in the second
    assert (-ema.bias.item(), ema.running_mean.item()) == pytest.approx((expected, expected))


def test_training_raises_psnr_and_writes_outputs(pairs, tmp_path, capsys):
    def train_to(step_count):
        task = run_training(tmp_path, *SMALLEST, "--max-steps", step_count, dataset=pairs).task
        with torch.no_grad():
            return task.validate(task.model, None)[0][f"psnr/{pairs.name}"]

    assert train_to(1) + 2 < train_to(60)
    assert list(tmp_path.glob("logs/events*")) and (tmp_path / "samples.png").exists()
    assert f"{pairs.name}: 4 pairs in 2 styles (oil, pencil)" in capsys.readouterr().out
    assert load_image(tmp_path / "first_batch.png").size == (2 * 128, 2 * 128)  # stylized images above photos
    (run,) = FDNN.from_pretrained(tmp_path).generator.config.training
    assert (run["steps"], run["image_count"], run["data"]) == (60, 120, [pairs.name])
    assert str(tmp_path.parent) not in json.dumps(run)


def test_run_killed_while_saving_resumes_to_identical_weights(tiny_model_arguments, tmp_path, monkeypatch, capsys):
    arguments, save = (
        [*tiny_model_arguments, "--max-steps", 5, "--save-every", 2, "--ahead", 3],
        torch.save,
    )

    def interrupted_save(checkpoint, file):
        if checkpoint["step"] == 4:
            file.write(b"partial")
            raise KeyboardInterrupt
        save(checkpoint, file)

    run_training(tmp_path / "uninterrupted", *arguments)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "save", interrupted_save)
        run_training(tmp_path / "resumed", *arguments)
    run_training(tmp_path / "resumed", *arguments, "--num-workers", 1)
    assert "at step 2" in capsys.readouterr().out
    assert_same_weights(load_saved_weights(tmp_path / "resumed"), load_saved_weights(tmp_path / "uninterrupted"))


def test_streamed_run_resumes_to_identical_weights(photo, tmp_path, monkeypatch):
    (tmp_path / "dataset/data").mkdir(parents=True)
    images = [{"bytes": encode_to_bytes(photo.crop((n, n, n + 8, n + 8))), "path": None} for n in range(60)]
    write_parquet(
        [{"photo": image, "stylized": image} for image in images], tmp_path / "dataset/data/train-0.parquet", {}
    )
    monkeypatch.setattr(StreamingFaceDataset, "BLOCK_STEPS", 2)
    monkeypatch.setattr(Task, "get_lr_multiplier", lambda *_: 1)  # so that --max-steps does not affect earlier steps
    for name, step_count in (("uninterrupted", 20), ("resumed", 7), ("resumed", 20)):
        arguments = [*SMALLEST, "--streaming", "--max-steps", step_count]
        trainer = run_training(tmp_path / name, *arguments, dataset=tmp_path / "dataset")
    assert isinstance(trainer.task.batches.paired_datasets[0], StreamingFaceDataset)
    assert_same_weights(load_saved_weights(tmp_path / "resumed"), load_saved_weights(tmp_path / "uninterrupted"))


def test_finished_run_keeps_its_model_and_rejects_other_settings(tmp_path):
    arguments = [*SMALLEST, "--max-steps", 1]
    run_training(tmp_path, *arguments)
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("config.json")}
    run_training(tmp_path, *arguments)
    assert modification_times == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("config.json")}
    with pytest.raises(FDNNError, match="--seed was 0"):
        run_training(tmp_path, *arguments, "--seed", 1)
    with lock_directory(tmp_path), pytest.raises(FDNNError, match="Another run"):
        run_training(tmp_path, *arguments)


def test_training_does_not_overwrite_a_model_without_a_checkpoint(model, tmp_path):
    model.save_pretrained(tmp_path)
    with pytest.raises(FDNNError, match="would overwrite"):
        run_training(tmp_path, *SMALLEST, "--max-steps", 1)


def test_non_finite_loss_stops_the_run_and_keeps_the_checkpoint(tmp_path, monkeypatch):
    run_training(tmp_path, *SMALLEST, "--max-steps", 1)
    expected = {name: (tmp_path / name).read_bytes() for name in ("checkpoint.pt", "generator/model.safetensors")}
    monkeypatch.setattr(generator, "compute_reconstruction_losses", lambda output, *_: {"pixel": output.mean() / 0})
    with pytest.raises(FDNNError, match="generator/pixel loss is not finite at step 1"):
        run_training(tmp_path, *SMALLEST, "--max-steps", 3, "--save-every", 1)
    assert {name: (tmp_path / name).read_bytes() for name in expected} == expected


def test_minutes_limit_ends_a_256_pixel_run(portrait, tmp_path):
    architecture = ["--size", 256, "--widths", 8, 8, 16, 16, 24, "--depth", 2]
    assert run_training(tmp_path, *RECONSTRUCTION_ONLY, *architecture, "--minutes", 1e-6).step == 1
    model = FDNN.from_pretrained(tmp_path, backend="torch")
    assert (model.generator.config.channels, model.generator.config.depth) == ((8, 8, 16, 16, 24), 2)
    assert model.destylize(portrait).faces[0].restored.size == (256, 256)


def test_mixed_precision_covers_frozen_networks(tiny_model_arguments, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        trainer = make_trainer(*tiny_model_arguments)
        trainer.train_step()
        trainer.train_step()
        features = trainer.task.extract_features(torch.rand(1, 3, 32, 32))[0]
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert features.dtype == torch.float32 and torch.equal(features, features.bfloat16().float())
    # The head starts at zero, and each Adam step moves a weight by about the learning rate.
    assert trainer.task.model.generator.head.weight.abs().max().item() == pytest.approx(0.002 * 3 / 50, rel=0.05)


def test_gradient_accumulation_averages_consecutive_batches():
    class SlopeTask(ToyTask):
        def compute_losses(self, step, rng):
            yield "norm", {"slope": step * self.model.bias.sum()}

    trainer = Trainer(ToyConfig(gradient_accumulation_steps=3, log_with=()), SlopeTask)
    trainer.setup()
    biases = [trainer.train_step() and trainer.task.model.bias.item() for _ in range(2)]
    assert biases == pytest.approx([-1, -1 - 4])  # the means of the slopes 0 to 2 and 3 to 5


def test_compile_traces_the_network_and_keeps_its_keys(monkeypatch):
    graphs = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )

    class MixerTask(ToyTask):
        def __init__(self, config, context):
            super().__init__(config, context)
            self.model = MixerBlock(1, 1)
            self.networks = {"norm": self.model}
            self.optimizers = {"norm": [torch.optim.SGD(self.model.parameters(), 1)]}

        def compute_losses(self, step, rng):
            yield "norm", {"mean": self.networks["norm"](torch.ones(1, 1, 1)).mean()}

    trainer = Trainer(ToyConfig(compile=True, log_with=()), MixerTask)
    trainer.setup()
    trainer.train_step()
    assert (
        len(graphs) == 1 and trainer.task.networks["norm"].state_dict().keys() == trainer.ema.module.state_dict().keys()
    )


def test_push_to_hub_checks_access_first_and_uploads_a_private_model(hub, tmp_path):
    arguments = [*SMALLEST, "--max-steps", 1, "--push-to-hub"]
    hub.repositories["model", "me/public"] = Repository(private=False)
    with pytest.raises(FDNNError, match="public"):
        run_training(tmp_path, *arguments, "me/public")
    assert not list(tmp_path.iterdir())
    run_training(tmp_path, *arguments, "me/trained")
    repository, name = hub.repositories["model", "me/trained"], "generator/model.safetensors"
    assert repository.private and repository.files[name] == (tmp_path / name).read_bytes()
    assert "checkpoint.pt" not in repository.files
