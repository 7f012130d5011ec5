"""What a saved model records about a training run. It names datasets, never local paths."""

import shlex
from typing import Any

import torch

from ..io.files import redact_local_path
from .config import RunConfig
from .context import TrainingContext


def format_command(config: RunConfig) -> str:
    """The command line that reproduces `config`, with local paths redacted."""
    argv = ["accelerate", "launch", "train_accelerate.py", "--preset", config.preset]
    options, defaults = config.get_options(), config.get_defaults()
    for name, value in config.get_values().items():
        if value == defaults[name] or not options[name].recorded:
            continue
        flag = config.get_flag(name)
        if isinstance(value, bool):
            argv.append(flag if value else f"--no-{flag.removeprefix('--')}")
        else:
            values = value if isinstance(value, tuple) else (value,)
            argv += [flag, *map(redact_local_path if options[name].is_path else str, values)]
    return shlex.join(argv)


def build_run_metadata(config: RunConfig, context: TrainingContext, steps: int, seconds: float) -> dict[str, Any]:
    device_name = context.device.type
    if device_name == "cpu":
        device_name = f"{torch.get_num_threads()} CPU threads"
    elif device_name == "cuda":
        device_name = torch.cuda.get_device_name(context.device)
    return {
        "command": format_command(config),
        "data": [redact_local_path(source) for source in config.get_data_sources()],
        "steps": steps,
        "image_count": steps * config.gradient_accumulation_steps * config.batch_size * context.world_size,
        "minutes": round(seconds / 60, 1),
        "processes": context.world_size,
        "device": device_name,
    }
