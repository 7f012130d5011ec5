"""The training loop. It owns Accelerate, the EMA, checkpoints and logging, and names no task."""

import math
import statistics
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from PIL import Image
from torch import Tensor, distributed, nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel
from tqdm.auto import tqdm

from ..errors import FDNNError
from ..hub.models import push_model_directory
from ..hub.publish import check_push_access
from ..io.files import lock_directory
from ..io.images import make_image_grid, save_image, to_uint8_tensor
from ..styles.rng import Rng
from .checkpoint import load_checkpoint, save_checkpoint
from .config import RunConfig
from .context import TrainingContext
from .interrupts import TrainingInterrupted, defer_stop_signals
from .metadata import build_run_metadata
from .migrations import migrate_state
from .tasks.base import Task

MAX_GRAD_NORM = 10.0  # far above a normal step's norm, so it clips only outlier batches
BARRIER_TIMEOUT = timedelta(days=1)
GRID_COLUMNS, GRID_TILE_SIZE = 16, 128  # of the first batch


def train(config: RunConfig, task_class: type[Task[Any]]) -> "Trainer":
    """Runs or resumes training to the limit in `config`, and leaves the EMA model in its output directory."""
    trainer = Trainer(config, task_class)
    repo_id = config.hub_repo_id if trainer.accelerator.is_main_process else None
    if repo_id:
        check_push_access("model", repo_id, public=False)  # so that a missing token fails before the training
    trainer.fit()
    trainer.accelerator.end_training()
    if repo_id:
        print(f"Uploaded the model to {push_model_directory(trainer.output_directory, repo_id)}")
    return trainer


class Trainer:
    """`fit` runs a whole job. To run single steps without an output directory, call `setup` and `train_step`."""

    def __init__(self, config: RunConfig, task_class: type[Task[Any]]) -> None:
        self.config, self.task_class = config, task_class
        self.output_directory = Path(config.output_directory)
        self.accelerator = accelerator = Accelerator(
            log_with=list(config.log_with) or None, project_dir=self.output_directory
        )
        self.context = TrainingContext(
            accelerator.device,
            accelerator.process_index,
            accelerator.num_processes,
            accelerator.autocast,
            log_message=accelerator.print,
            log_batch=self._add_first_batch_row,
        )
        # Loading data and validating can outlast NCCL's 10-minute timeout, so those waits have their own group.
        is_distributed = accelerator.num_processes > 1
        self._barrier_group = distributed.new_group(backend="gloo", timeout=BARRIER_TIMEOUT) if is_distributed else None
        self.step, self.elapsed_seconds = 0, 0.0
        self._loss_history: dict[str, list[float]] = defaultdict(list)  # since the last checkpoint
        self._first_batch_rows: list[Tensor] = []
        self._is_stop_requested = threading.Event()  # by a signal to this process
        self._is_stopping = False  # the same on every process

    def fit(self) -> None:
        config, accelerator = self.config, self.accelerator
        with lock_directory(self.output_directory, accelerator.is_main_process):
            checkpoint = load_checkpoint(config, self.context.world_size)
            self.setup()
            if checkpoint:
                self.restore_checkpoint(checkpoint)
                accelerator.print(f"Resuming {self.output_directory} at step {self.step}.")
            accelerator.init_trackers("logs")
            with defer_stop_signals(self._is_stop_requested):
                self._run_steps()
                if self.progress >= 1:
                    self._validate_model_updated()
                self.save_outputs()
        if self.progress < 1:
            raise TrainingInterrupted(f"Interrupted at step {self.step}. The same command resumes from there.")

    def _run_steps(self) -> None:
        is_main_process = self.accelerator.is_main_process
        with tqdm(initial=self.step, total=self.config.step_limit, disable=not is_main_process) as bar:
            while self.progress < 1:
                bar.set_postfix(self.train_step(), refresh=False)
                bar.update()
                if self.step == 1 and self._first_batch_rows and is_main_process:
                    save_image(make_image_grid(self._first_batch_rows), self.output_directory / "first_batch.png")
                if self._is_stopping:
                    return
                if self.step % self.config.checkpoint_interval == 0 and self.progress < 1:
                    self.save_outputs()

    def _add_first_batch_row(self, images: Tensor) -> None:
        if self.step == 0:
            stride = -(-len(images) // GRID_COLUMNS)  # a batch is ordered by source
            self._first_batch_rows.append(F.adaptive_avg_pool2d(images[::stride].detach(), GRID_TILE_SIZE))

    def _validate_model_updated(self) -> None:
        name, optimizers = next(iter(self.task.optimizers.items()))
        if not any(optimizer.state for optimizer in optimizers):
            raise FDNNError(f"The run ended before its first update of the {name}. Raise --minutes or --max-steps.")

    def _wait_for_all_processes(self) -> None:
        if self._barrier_group is not None:
            distributed.barrier(self._barrier_group)  # type: ignore[arg-type]

    def setup(self, task: Task[Any] | None = None) -> None:
        """Builds the task, unless one is given, and prepares its networks."""
        if self.context.device.type == "cuda":
            torch.backends.cudnn.benchmark = True
        _seed_global_rng(self.config.seed, "weights")
        self.task = task = task or self.task_class(self.config, self.context)
        # Batch norm statistics are averaged too, since they belong to the weights.
        self.ema = AveragedModel(task.model, multi_avg_fn=self._update_ema_tensors, use_buffers=True)
        self.ema.eval().requires_grad_(False)
        self.ema.n_averaged += 1  # the initial weights are the first sample
        self._networks = dict(task.networks)  # unwrapped, so that checkpoint keys do not depend on the world size
        self._base_learning_rates = [
            (optimizer, group_index, group["lr"])
            for optimizers in task.optimizers.values()
            for optimizer in optimizers
            for group_index, group in enumerate(optimizer.param_groups)
        ]
        self._wait_for_all_processes()
        for name in task.optimizers:
            if self.config.compile:
                task.networks[name].compile()  # in place, so that the keys of its state dict stay the same
            task.networks[name] = self.accelerator.prepare(task.networks[name].train())
        # Accelerate's optimizer wrapper would update the fp16 loss scale between two optimizers of one step.
        self._scaler = self.accelerator.scaler or torch.GradScaler(enabled=False)

    @property
    def progress(self) -> float:
        """From 0 to 1. Neither it nor the step depends on the world size."""
        return self._compute_progress(self.step)

    def _compute_progress(self, step: int) -> float:
        max_steps, max_minutes = self.config.step_limit or math.inf, self.config.max_minutes or math.inf
        return max(step / max_steps, self.elapsed_seconds / 60 / max_minutes)

    def train_step(self) -> dict[str, float]:
        """Runs one step, and returns each network's total loss."""
        task, start_time, batch_count = self.task, time.perf_counter(), self.config.gradient_accumulation_steps
        batch_indices = range(self.step * batch_count, (self.step + 1) * batch_count)
        task.progress = self._compute_progress(self.step + 1)
        lr_multiplier = task.get_lr_multiplier(batch_indices[0], self.progress)
        for optimizer, group_index, base_learning_rate in self._base_learning_rates:
            optimizer.param_groups[group_index]["lr"] = base_learning_rate * lr_multiplier
        terms: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
        pending_names: set[str] = set()  # the networks with gradients that are not applied yet
        for batch_index in batch_indices:
            key = self.config.seed, self.context.rank, batch_index
            _seed_global_rng(*key)
            for name, losses in task.compute_losses(batch_index, Rng(*key, device=self.context.device)):
                self.accelerator.backward(torch.stack(list(losses.values())).sum() / batch_count)
                pending_names.add(name)
                if batch_index == batch_indices[-1]:
                    self._update_network(name)
                    pending_names.remove(name)
                for term, loss in losses.items():
                    terms[name, term].append(loss.detach())
        for name in sorted(pending_names):
            self._update_network(name)
        self._scaler.update()
        self.ema.update_parameters(task.model)
        totals = self._record_losses({key: torch.stack(losses).mean() for key, losses in terms.items()})
        self.step += 1
        self._synchronize_status(time.perf_counter() - start_time)
        return totals

    def _update_network(self, name: str) -> None:
        network, optimizers = self.task.networks[name], self.task.optimizers[name]
        for optimizer in optimizers:
            self._scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(network.parameters(), MAX_GRAD_NORM)
        for optimizer in optimizers:
            self._scaler.step(optimizer)
        network.zero_grad()

    def _update_ema_tensors(self, averages: Sequence[Tensor], values: Sequence[Tensor], _count: object) -> None:
        """Called once per dtype. The decay ramps up, so that the initial weights fade quickly."""
        if averages[0].is_floating_point():
            decay = min(self.config.ema_decay, (self.step + 1) / (self.step + 10))
            torch._foreach_lerp_(list(averages), list(values), 1 - decay)

    def _record_losses(self, terms: dict[tuple[str, str], Tensor]) -> dict[str, float]:
        # One transfer at the end of the step, since reading from a GPU waits for its queued work.
        values = self.accelerator.reduce(torch.stack(list(terms.values())), "mean").tolist()
        totals: dict[str, float] = defaultdict(float)
        for (name, term), value in zip(terms, values, strict=True):
            if not math.isfinite(value):
                raise self._make_divergence_error(f"The {name}/{term} loss")
            totals[name] += value
            self._loss_history[f"{name}/{term}"].append(value)
        return totals

    def _synchronize_status(self, step_seconds: float) -> None:
        """The processes share one clock and each other's signals, so that all stop at the same step."""
        status = torch.tensor([step_seconds, self._is_stop_requested.is_set()], device=self.context.device)
        mean_seconds, stop_fraction = self.accelerator.reduce(status, "mean").tolist()
        self.elapsed_seconds += mean_seconds
        self._is_stopping = stop_fraction > 0

    def _make_divergence_error(self, subject: str) -> FDNNError:
        return FDNNError(
            f"{subject} is not finite at step {self.step}. The last checkpoint and model are intact. "
            f"Continue in a new --output-dir, with --init-from {self.output_directory} and a lower --learning-rate."
        )

    def _get_stateful_parts(self) -> dict[str, Any]:
        parts: dict[str, Any] = {"ema": self.ema.module, **self._networks}
        for name, optimizers in self.task.optimizers.items():
            parts |= {f"{name}/optimizer{index}": optimizer for index, optimizer in enumerate(optimizers)}
        return parts | ({"scaler": self.accelerator.scaler} if self.accelerator.scaler else {})

    def restore_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.step, self.elapsed_seconds = checkpoint["step"], checkpoint["seconds"]
        parts = self._get_stateful_parts()
        states = migrate_state(checkpoint, parts)
        for name, part in parts.items():
            if name != "scaler" or name in states:  # a run may resume under another --mixed_precision
                part.load_state_dict(states[name])

    def save_outputs(self) -> None:
        """Writes the checkpoint, the model and the sample grid, and logs the losses and validation metrics."""
        parameters = [parameter for network in self._networks.values() for parameter in network.parameters()]
        if not torch.stack([parameter.isfinite().all() for parameter in parameters]).all():
            raise self._make_divergence_error("A parameter")
        if self.accelerator.is_main_process:
            states = {name: part.state_dict() for name, part in self._get_stateful_parts().items()}
            save_checkpoint(self.config, self.context.world_size, self.step, self.elapsed_seconds, states)
            run_metadata = build_run_metadata(self.config, self.context, self.step, self.elapsed_seconds)
            self.task.save_model(self.ema.module, self.output_directory, run_metadata)
            with torch.no_grad():
                metrics, grid = self.task.validate(self.ema.module, Rng("validation", device=self.context.device))
            save_image(grid, self.output_directory / "samples.png")
            self._log({name: statistics.fmean(values) for name, values in self._loss_history.items()} | metrics, grid)
        self._loss_history.clear()
        self._wait_for_all_processes()

    def _log(self, metrics: dict[str, float], grid: Image.Image) -> None:
        self.accelerator.log(metrics, self.step)
        for tracker in self.accelerator.trackers:
            if tracker.name == "tensorboard":
                tracker.log_images({"samples": to_uint8_tensor([grid]).numpy()}, self.step)
            elif hasattr(tracker, "log_images"):
                tracker.log_images({"samples": [grid]}, self.step)
        summary = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
        tqdm.write(f"step {self.step}, {self.elapsed_seconds / 60:.1f} min: {summary}")


def _seed_global_rng(*key: object) -> None:
    """Weight initialization and dropout take no generator argument."""
    torch.manual_seed(zlib.crc32(repr(key).encode()))
