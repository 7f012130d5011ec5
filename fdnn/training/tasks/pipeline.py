"""The base of the tasks that train components of an `FDNN` pipeline: their data, validation and saving."""

import copy
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from ...data.faces import FaceBatch
from ...errors import FDNNError
from ...evaluation.metrics import compute_psnr
from ...io.images import make_image_grid
from ...models.pretrained import PretrainedModel
from ...pipeline import FDNN
from ...styles.rng import Rng
from ..batches import VALIDATION_FACE_COUNT, BatchGenerator
from ..config import RunConfig, StyleConfig
from ..context import TrainingContext
from .base import RunMetadata, Task, Validation, is_run_saved, resolve_model_name

GRID_COLUMNS = 12
VALIDATION_BATCH_SIZE = 16


def load_pipeline(source: str, generator_class: type[nn.Module], image_size: int) -> FDNN:
    """The pipeline that --init-from names, which must have this generator class and image size."""
    pipeline = FDNN.from_pretrained(resolve_model_name(source), backend="torch")
    if not isinstance(pipeline.generator, generator_class) or pipeline.image_size != image_size:
        preset = pipeline.generator.model_type.removesuffix("_generator").replace("generator", "default")
        raise FDNNError(
            f"--init-from {source} has another architecture or image size. "
            f"Continue it with --preset {preset} --size {pipeline.image_size}."
        )
    return pipeline


def load_initial_pipeline(config: StyleConfig, generator_class: type[nn.Module]) -> FDNN | None:
    return None if config.init_from is None else load_pipeline(config.init_from, generator_class, config.image_size)


def validate_architecture(config: RunConfig, network: PretrainedModel) -> None:
    """Rejects a flag that contradicts the field of the same name in the config of `network`."""
    for name in sorted(config.explicit_fields & vars(network.config).keys() - {"image_size"}):  # see `load_pipeline`
        if (requested := getattr(config, name)) != (stored := getattr(network.config, name)):
            raise FDNNError(
                f"{config.get_flag(name)} is {requested}, but the {network.component_name} of --init-from "
                f"{config.init_from} has {stored}. Omit the flag, or train a new {network.component_name}."
            )


class ComponentTask[Config: RunConfig](Task[Config]):
    """`model` and `networks` start with the components in `component_names`. The others are saved unchanged."""

    model: nn.ModuleDict

    def __init__(
        self, config: Config, context: TrainingContext, pipeline: FDNN, component_names: Sequence[str]
    ) -> None:
        super().__init__(config, context)
        validate_architecture(config, pipeline.get_components()[component_names[0]])
        self.pipeline = pipeline.to(self.device).eval()  # receives the EMA weights for validation and saving
        self.networks = {
            name: context.move_to_device(copy.deepcopy(pipeline.get_submodule(name))).requires_grad_(True)
            for name in component_names
        }
        self.model = nn.ModuleDict(self.networks)
        self.updated_components = tuple(component_names)  # those that record this run in their configs

    def load_into_pipeline(self, model: nn.ModuleDict) -> FDNN:
        """The pipeline, with the weights of the components in `model`."""
        for name, component in model.items():
            self.pipeline.get_submodule(name).load_state_dict(component.state_dict())
        return self.pipeline

    def save_model(self, model: nn.ModuleDict, output_directory: Path, run_metadata: RunMetadata) -> None:
        pipeline = self.load_into_pipeline(model)
        pipeline.config.results = {}  # they were measured on other weights
        for name in self.updated_components:
            component_config = getattr(pipeline, name).config
            component_config.training = [*getattr(self.model, name).config.training, run_metadata]
            component_config.results = {}
        # Restarting a finished run does not rewrite its model, whose config may have gained evaluation results.
        is_saved = all(is_run_saved(output_directory / name, run_metadata) for name in self.updated_components)
        is_saved |= is_run_saved(output_directory, run_metadata)  # format version 1 has no subdirectories
        if not (is_saved and (output_directory / "config.json").exists()):
            pipeline.save_pretrained(output_directory)


class PipelineTask[Config: StyleConfig](ComponentTask[Config]):
    """A `ComponentTask` that trains and validates on stylized faces."""

    def __init__(
        self,
        config: Config,
        context: TrainingContext,
        pipeline: FDNN,
        component_names: Sequence[str],
        batches: BatchGenerator | None = None,
    ) -> None:
        super().__init__(config, context, pipeline, component_names)
        self.batches = batches or BatchGenerator(config, context)

    @cached_property
    def validation_batches(self) -> dict[str, FaceBatch]:
        return self.batches.make_validation_batches()

    @cached_property
    def validation_paintings(self) -> Tensor:
        return self.batches.crop_validation_paintings(VALIDATION_FACE_COUNT)

    def save_model(self, model: nn.ModuleDict, output_directory: Path, run_metadata: RunMetadata) -> None:
        super().save_model(model, output_directory, run_metadata | {"styles": self.batches.list_style_names()})

    def validate(self, model: nn.ModuleDict, rng: Rng) -> Validation:
        pipeline, metrics, rows = self.load_into_pipeline(model).to_variant("fast"), {}, []
        for name, faces in self.validation_batches.items():
            output = torch.cat([pipeline(batch) for batch in faces.stylized.split(VALIDATION_BATCH_SIZE)])
            metrics[f"psnr/{name}"] = compute_psnr(output, faces.photo).mean().item()
            rows += [faces.stylized[:GRID_COLUMNS], output[:GRID_COLUMNS]]
        metrics["psnr/photos"] = compute_psnr(pipeline(faces.photo), faces.photo).mean().item()
        if len(paintings := self.validation_paintings[:GRID_COLUMNS]):
            rows += [paintings, pipeline(paintings)]
        return metrics, make_image_grid(rows)
