import torch
from safetensors.torch import load_file

from fdnn.training.cli import parse_config
from fdnn.training.tasks.registry import TASKS
from fdnn.training.trainer import Trainer, train
from tests.helpers import PHOTOS

RECONSTRUCTION_ONLY = ["--adversarial", 0, "--perceptual", 0]


def make_config(*arguments, dataset=PHOTOS):
    return parse_config(["--dataset", str(dataset), "--batch-size", "2", *map(str, arguments)])


def make_trainer(*arguments, dataset=PHOTOS):
    """A trainer that is ready for `train_step`, and writes no files."""
    config = make_config("--log-with", *arguments, dataset=dataset)
    trainer = Trainer(config, TASKS[config.preset])
    trainer.setup()
    return trainer


def run_training(output_directory, *arguments, dataset=PHOTOS):
    """Trains to the end, and returns the trainer."""
    config = make_config("--output-dir", output_directory, *arguments, dataset=dataset)
    return train(config, TASKS[config.preset])


def load_saved_weights(directory):
    """The weights of each component of a saved pipeline."""
    return {path.parent.name: load_file(path) for path in sorted(directory.glob("*/model.safetensors"))}


def assert_same_weights(actual, expected):
    assert expected
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
