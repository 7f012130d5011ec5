"""Runs the commands in commands.json, and reports each one's outcome on this rank. test_recipe.py launches two."""

import hashlib
import json
import os
import signal
from pathlib import Path

import torch

from fdnn.training import batches
from fdnn.training.cli import parse_config
from fdnn.training.interrupts import TrainingInterrupted
from fdnn.training.tasks import stylizer
from fdnn.training.tasks.registry import TASKS
from fdnn.training.trainer import Trainer

RANK = int(os.environ["RANK"])


def compute_digest(tensors):
    return hashlib.sha1(b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)).hexdigest()


class RecordingTrainer(Trainer):
    is_signaled = False

    def setup(self):
        super().setup()
        self.call_counts = dict.fromkeys(self.task.optimizers, 0)
        self.updated_names, self.max_call_count = set(), 0
        for name in self.call_counts:
            self.task.networks[name].register_forward_pre_hook(lambda *_, name=name: self.count_call(name))

    def count_call(self, name):
        self.call_counts[name] += 1
        self.max_call_count = max(self.max_call_count, self.call_counts[name])
        if self.is_signaled and RANK == 1:
            signal.raise_signal(signal.SIGTERM)

    def save_outputs(self):
        if self.config.preset not in ("paper", "pix2pix"):  # their checkpoints take up to 700 MB
            super().save_outputs()

    def _update_network(self, name):
        super()._update_network(name)
        self.updated_names.add(name)
        self.call_counts[name] = 0


def run_command(argv, is_signaled):
    config = parse_config(argv)
    trainer = RecordingTrainer(config, TASKS[config.preset])
    trainer.is_signaled = is_signaled
    try:
        trainer.fit()
    except TrainingInterrupted:
        assert is_signaled
    return {
        "preset": config.preset,
        "world_size": trainer.context.world_size,
        "step": trainer.step,
        "first_batch": compute_digest(trainer._first_batch_rows),
        "networks": {name: compute_digest(trainer.task.networks[name].parameters()) for name in trainer.call_counts},
        "updated_names": sorted(trainer.updated_names),
        "max_call_count": trainer.max_call_count,
    }


if __name__ == "__main__":
    stylizer.IDENTITY_STEPS, batches.VALIDATION_FACE_COUNT = 0, 1
    reports = [run_command(*command) for command in json.loads(Path("commands.json").read_text())]
    Path(f"rank{RANK}.json").write_text(json.dumps(reports))
    torch.distributed.destroy_process_group()
