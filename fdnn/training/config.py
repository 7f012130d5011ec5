"""The config fields that tasks share. Each task extends one of these dataclasses with its own fields."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from ..data.datasets import CACHE_BYTES
from ..errors import FDNNError
from ..styles.registry import MIN_STYLIZE_SIZE

DEFAULT_MAX_STEPS = 20_000


@dataclass(frozen=True)
class Option:
    """How a config field is exposed on the command line, validated and recorded. See `option`."""

    help: str
    flag: str | None = None
    allow_zero: bool = False
    maximum: float = math.inf
    choices: tuple[str, ...] | None = None
    is_path: bool = False
    resume_mutable: bool = False
    recorded: bool = True


def option(default: Any, help: str, **attributes: Any) -> Any:
    """Declares a config field. A subclass changes only the default with a plain `name: type = value`.

    Attributes:
        flag: the command-line flag, if it is not the field's name with hyphens.
        allow_zero: numbers must be positive unless this is set.
        maximum: the largest valid number.
        choices: the valid strings.
        is_path: the value may be a local path, which run metadata redacts.
        resume_mutable: the value may change when a run resumes.
        recorded: False omits the field from the command in run metadata.
    """
    return field(default=default, metadata={"option": Option(help, **attributes)})


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The fields that the trainer reads."""

    preset: ClassVar[str]  # the value of --preset that selects the task

    init_from: str | None = option(None, "initial weights: a directory, a Hub id, or 'shipped'", is_path=True)
    output_directory: str = option(
        "runs/fdnn",
        "receives the model, the checkpoint, logs and sample grids",
        flag="--output-dir",
        is_path=True,
        resume_mutable=True,
    )
    max_steps: int | None = option(None, "stop here or at --minutes, whichever is first", resume_mutable=True)
    max_minutes: float | None = option(None, "training time, over all restarts", flag="--minutes", resume_mutable=True)
    batch_size: int = option(16, "images per batch on each process")
    gradient_accumulation_steps: int = option(1, "batches whose gradients are averaged in each step")
    learning_rate: float = option(0.002, "peak learning rate")
    ema_decay: float = option(
        0.995, "EMA decay of the saved weights; 0 saves the last weights", flag="--average", allow_zero=True, maximum=1
    )
    seed: int = option(0, "seed of the initial weights, the data order and the styles", allow_zero=True)
    checkpoint_interval: int = option(
        200, "steps between checkpoints and validation", flag="--save-every", resume_mutable=True, recorded=False
    )
    log_with: tuple[str, ...] = option(("tensorboard",), "Accelerate's trackers", resume_mutable=True, recorded=False)
    compile: bool = option(False, "run the trained networks through torch.compile", resume_mutable=True, recorded=False)
    hub_repo_id: str | None = option(
        None,
        "upload the finished model to this private repository, USER/NAME",
        flag="--push-to-hub",
        resume_mutable=True,
        recorded=False,
    )
    explicit_fields: frozenset[str] = field(default=frozenset(), compare=False)  # those that the command line set

    def __post_init__(self) -> None:
        for name, spec in self.get_options().items():
            value = getattr(self, name)
            for item in value if isinstance(value, tuple) else (value,):
                _validate_value(self.get_flag(name), item, spec)

    @classmethod
    def get_options(cls) -> dict[str, Option]:
        """The `Option` of each field, from the nearest class that declares one."""
        declared = {
            name: config_field.metadata["option"]
            for base in reversed(cls.__mro__)
            for name, config_field in getattr(base, "__dataclass_fields__", {}).items()
            if "option" in config_field.metadata
        }
        return {
            config_field.name: declared[config_field.name]
            for config_field in fields(cls)
            if config_field.name in declared
        }

    @classmethod
    def get_defaults(cls) -> dict[str, Any]:
        return {config_field.name: config_field.default for config_field in fields(cls)}

    def get_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.get_options()}

    @classmethod
    def get_flag(cls, name: str) -> str:
        return cls.get_options()[name].flag or f"--{name.replace('_', '-')}"

    @property
    def step_limit(self) -> int | None:
        """`max_steps`, or the default limit of a run that sets neither `max_steps` nor `max_minutes`."""
        return self.max_steps or (None if self.max_minutes else DEFAULT_MAX_STEPS)

    def get_data_sources(self) -> tuple[str, ...]:
        """The datasets that run metadata credits."""
        return ()


@dataclass(frozen=True, kw_only=True)
class DataConfig(RunConfig):
    """The fields of a task that trains on aligned faces."""

    datasets: tuple[str, ...] = option(
        (), "Hub ids, directories or packs, of face photos or of pairs", flag="--dataset", is_path=True
    )
    art_datasets: tuple[str, ...] = option(
        (), "unpaired artwork, for styles, backgrounds and painting crops", flag="--art", is_path=True
    )
    stylized_column: str | None = option(None, "the column or subdirectory of the first --dataset's stylized images")
    photo_column: str | None = option(None, "the column or subdirectory of the first --dataset's photos")
    image_size: int = option(128, "size of an aligned crop, in pixels", flag="--size")
    streaming: bool = option(False, "stream datasets that are larger than the disk")
    num_workers: int = option(
        0, "DataLoader processes that decode and align faces", allow_zero=True, resume_mutable=True, recorded=False
    )
    cache_gigabytes: float = option(
        CACHE_BYTES / 1e9,
        "memory for aligned crops on each process, over all datasets; --art and --contexts may each take as much again",
        flag="--cache-gb",
        allow_zero=True,
        resume_mutable=True,
        recorded=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.streaming and self.num_workers:
            raise FDNNError(f"--num-workers {self.num_workers} needs random access to rows. Omit it or --streaming.")

    def get_data_sources(self) -> tuple[str, ...]:
        return *self.datasets, *self.art_datasets


@dataclass(frozen=True, kw_only=True)
class StyleConfig(DataConfig):
    """The fields of a task that stylizes photos during training."""

    stylizers: tuple[str, ...] = option((), "Johnson networks that stylize the photos", is_path=True)
    microast: str | None = option(None, "MicroAST's safetensors file; needs --art", is_path=True)
    stylized_reuse_count: int = option(4, "steps that use each neurally stylized crop", flag="--reuse")
    prefetch_steps: int = option(1, "steps whose images are stylized at once; 8 suits a GPU", flag="--ahead")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.microast and not self.art_datasets:
            raise FDNNError("--microast takes its style images from unpaired artwork. Add --art.")
        if self.stylizers and self.image_size < MIN_STYLIZE_SIZE:
            raise FDNNError(f"--size {self.image_size} is too small for --stylizers. Give at least {MIN_STYLIZE_SIZE}.")


def _validate_value(flag: str, value: Any, spec: Option) -> None:
    if spec.choices and value not in spec.choices:
        raise FDNNError(f"{flag} cannot be {value}. Choose from {', '.join(spec.choices)}.")
    if type(value) not in (int, float):
        return
    if not math.isfinite(value) or value < 0 or (value == 0 and not spec.allow_zero):
        raise FDNNError(f"{flag} cannot be {value}. Give a {'non-negative' if spec.allow_zero else 'positive'} number.")
    if value > spec.maximum:
        raise FDNNError(f"{flag} cannot be {value}. Give at most {spec.maximum}.")
