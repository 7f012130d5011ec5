"""What the trainer tells a task about the process that it runs in."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn


@dataclass(frozen=True)
class TrainingContext:
    """The defaults describe one fp32 CPU process."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    rank: int = 0
    world_size: int = 1
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    log_message: Callable[[str], None] = lambda _message: None  # prints on the main process
    log_batch: Callable[[Tensor], None] = lambda _images: None  # adds a row to the grid of a run's first batch

    def with_autocast(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` under `--mixed_precision`, with fp32 outputs. The trainer wraps only `Task.networks` itself."""

        def run_with_autocast(*args: Any, **kwargs: Any) -> Any:
            with self.autocast():
                return convert_to_fp32(function(*args, **kwargs))

        return run_with_autocast

    def move_to_device[Module: nn.Module](self, module: Module) -> Module:
        """Moves `module` to the training device, in channels-last layout."""
        return module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
