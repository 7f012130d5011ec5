"""Training throughput of our generator and of pix2pix's U-Net under the same losses, and the cost of stylization.

python benchmarks/training.py PAIRS --dataset FACES [more options of train_accelerate.py]
"""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fdnn.models.baselines.pix2pix import UNetGenerator
from fdnn.training.batches import CACHE_WINDOW_STEPS
from fdnn.training.cli import parse_config
from fdnn.training.tasks.generator import GeneratorTask, GeneratorTaskConfig
from fdnn.training.trainer import Trainer

STEP_COUNT = 8


class BaselineGenerator(UNetGenerator):
    """The U-Net with the generator's signature."""

    def forward(self, image: Tensor, strength: Tensor | None = None) -> Tensor:
        return super().forward(image)


def build_trainer(config: GeneratorTaskConfig, use_baseline: bool = False) -> tuple[Trainer, GeneratorTask]:
    """A trainer that has run one warm-up step. The baseline keeps its own optimizer, Adam, which is the cheaper one."""
    trainer = Trainer(config, GeneratorTask)
    task = GeneratorTask(config, trainer.context)
    if use_baseline:
        baseline = trainer.context.move_to_device(BaselineGenerator())
        task.networks["generator"] = task.model["generator"] = baseline
        task.optimizers["generator"] = [torch.optim.Adam(baseline.parameters(), 0.0002, fused=True)]
    trainer.setup(task)
    trainer.train_step()
    trainer.elapsed_seconds = 0
    return trainer, task


def measure_throughput(config: GeneratorTaskConfig) -> list[float]:
    """Images per second of our generator and of the baseline, with their steps interleaved."""
    trainers = [build_trainer(config, use_baseline)[0] for use_baseline in (False, True)]
    for _ in range(STEP_COUNT):
        for trainer in trainers:
            trainer.train_step()
    return [STEP_COUNT * config.batch_size / trainer.elapsed_seconds for trainer in trainers]


def measure_stylization_fraction(config: GeneratorTaskConfig) -> float:
    """The fraction of the step time that is spent on styles and their augmentation."""
    trainer, task = build_trainer(config)
    durations: list[float] = []

    def add_timer(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def run_timed(*args: Any, **kwargs: Any) -> Tensor:
            start_time, first_nested_index = time.perf_counter(), len(durations)
            result = function(*args, **kwargs)
            durations[first_nested_index:] = [time.perf_counter() - start_time]  # it includes the nested calls
            return result

        return run_timed

    for name in dir(task.sampler):
        if name.startswith(("apply_", "augment_")):
            setattr(task.sampler, name, add_timer(getattr(task.sampler, name)))
    for index in range(1, 2 * STEP_COUNT + 1):
        trainer.step = index * CACHE_WINDOW_STEPS // 6  # steps this far apart reuse cached crops as a long run does
        trainer.train_step()
    return sum(durations) / trainer.elapsed_seconds


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    config = parse_config(sys.argv[2:])
    if not isinstance(config, GeneratorTaskConfig):
        sys.exit(f"This benchmark requires --preset default, not {config.preset}.")
    all_losses = GeneratorTaskConfig(datasets=(sys.argv[1],), backbone=config.backbone, max_steps=STEP_COUNT)
    pixel_losses = replace(all_losses, perceptual_weight=0, adversarial_weight=0)
    print("| Losses, on stored pairs | Generator, images per second | The U-Net | Generator / U-Net |")
    print("|---|---|---|---|")
    for title, loss_config in (("Pixel", pixel_losses), ("All", all_losses)):
        throughput, baseline_throughput = measure_throughput(loss_config)
        ratio = throughput / baseline_throughput
        print(f"| {title} | {throughput:.1f} | {baseline_throughput:.1f} | {ratio:.1f} |", flush=True)
    print(f"\nStylization takes {measure_stylization_fraction(config):.0%} of a step.")


if __name__ == "__main__":
    main()
