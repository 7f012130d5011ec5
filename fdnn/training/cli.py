"""The command line of train_accelerate.py, built from the config dataclass of the chosen preset."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any, get_args, get_origin, get_type_hints

from ..errors import FDNNError
from .config import DataConfig, RunConfig
from .interrupts import TrainingInterrupted
from .tasks.registry import TASKS
from .trainer import train

PROGRAM = "accelerate launch train_accelerate.py"
MISSING_DATASET_MESSAGE = f"""Training needs faces: give --dataset a Hub id, a `datasets` directory, or a directory of \
photos.
Photos are aligned and stylized during training; pairs have the columns `stylized` and `photo`.
This command runs in a checkout, on its two example photos:

  {PROGRAM} --dataset fdnn/examples/photos --init-from shipped --adversarial 0 --perceptual 0 --max-steps 10 \
--output-dir runs/first

docs/training.md has the commands for real runs."""


def _build_preset_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(PROGRAM, add_help=False, allow_abbrev=False)
    parser.add_argument("--preset", choices=TASKS, default="default", help="the task (default: default)")
    return parser


def build_parser(config_class: type[RunConfig]) -> argparse.ArgumentParser:
    """A parser with one flag for each field of `config_class`."""
    parser = argparse.ArgumentParser(
        PROGRAM,
        description=f"The options of --preset {config_class.preset}. The same command resumes a run.",
        parents=[_build_preset_parser()],
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,  # or another task's flag could be accepted as a prefix of one of these
    )
    annotations, defaults = get_type_hints(config_class), config_class.get_defaults()
    for name, spec in config_class.get_options().items():
        flag, annotation, default = config_class.get_flag(name), annotations[name], defaults[name]
        value_type: Any = (*get_args(annotation), annotation)[0]
        keywords: dict[str, Any]
        if value_type is bool:
            keywords = {"action": argparse.BooleanOptionalAction if default else "store_true"}
        else:
            metavar = f"{{{','.join(spec.choices)}}}" if spec.choices else flag[2:].replace("-", "_").upper()
            keywords = {"type": value_type, "metavar": metavar}
        if get_origin(annotation) is tuple:
            keywords["nargs"], default = "*", " ".join(map(str, default))
        help_text = spec.help if default in (None, "") or default is False else f"{spec.help} (default: {default})"
        parser.add_argument(flag, dest=name, help=help_text.replace("%", "%%"), **keywords)
    return parser


def parse_config(argv: Sequence[str] | None = None) -> RunConfig:
    """The config of the chosen preset, with the values on the command line in place of its defaults."""
    config_class = TASKS[_build_preset_parser().parse_known_args(argv)[0].preset].config_class
    arguments, unknown = build_parser(config_class).parse_known_args(argv)
    if unknown:
        raise FDNNError(
            f"--preset {config_class.preset} does not take {' '.join(unknown)}. "
            f"`--preset {config_class.preset} --help` lists its options."
        )
    del arguments.preset
    values: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in vars(arguments).items()
    }
    if issubclass(config_class, DataConfig) and not values.get("datasets"):
        raise FDNNError(MISSING_DATASET_MESSAGE)
    return config_class(**values, explicit_fields=frozenset(values))


def main(argv: Sequence[str] | None = None) -> None:
    try:
        config = parse_config(argv)
        train(config, TASKS[config.preset])
    except FDNNError as error:
        sys.exit(f"error: {error}")
    except TrainingInterrupted as interruption:
        sys.exit(str(interruption))
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command resumes from the last checkpoint.")
