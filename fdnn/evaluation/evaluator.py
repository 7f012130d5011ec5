"""Runs a model over a dataset split, and computes every metric that the data allows."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ..data.layouts import PairColumns, load_face_splits
from ..data.loading import STYLIZED_COLUMNS, get_split, load_splits
from ..errors import FDNNError
from ..io.files import redact_local_path
from ..io.images import make_image_grid, to_float_tensor
from ..pipeline import FDNN
from ..styles.registry import load_styles
from .accumulator import GALLERY_SIZE, MetricAccumulator
from .metric_models import KERNEL_DISTANCE_INPUT_SIZE, MetricModels
from .metrics import METRIC_IMAGE_SIZE, compute_cheek_rgb
from .reference import load_reference_faces
from .report import INPUT_BASELINE_KEY
from .samples import PHOTOGRAPH_STYLE, EvaluationSample, generate_samples, misalign_sample, resize_face

PAPER_SEEN_STYLES = ("candy", "feathers", "scream")
BATCH_SIZE = 8
GRID_COLUMN_COUNT = 12


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    """The options of `fdnn evaluate`, which docs/evaluation.md describes."""

    split: str = "test"
    first_row: int = 0
    row_count: int | None = None  # the maximum number of faces in each style
    styles: Sequence[str] = ()
    seen_styles: Sequence[str] | None = None
    strength: float | None = None
    skin_color_hint: bool = False  # passes each photo's mean cheek color as `skin_color`
    misalign: bool = False
    unpaired: bool = False
    reference: str | None = None  # the dataset of reference photos; without it there is no kernel distance
    gallery_size: int = GALLERY_SIZE
    embedding_cache: Path | None = None
    use_metric_models: bool = True
    use_input_baseline: bool = True

    def __post_init__(self) -> None:
        if self.first_row < 0:
            raise FDNNError(f"first_row must be 0 or more, not {self.first_row}.")
        if self.gallery_size < 1:
            raise FDNNError(f"gallery_size must be 1 or more, not {self.gallery_size}.")
        if self.reference and not self.use_metric_models:
            raise FDNNError("--reference needs DINOv2, which --no-judges disables. Omit one of them.")
        if self.skin_color_hint and (self.unpaired or self.misalign):
            raise FDNNError("--skin-color-hint needs an aligned photo of each face. Omit --unpaired and --misalign.")
        if self.unpaired and self.styles:
            raise FDNNError(
                "--styles applies to photos, and --unpaired reads every row as an artwork. Omit one of them."
            )


@torch.no_grad()
def evaluate_model(
    model: FDNN, dataset: str, options: EvaluationOptions | None = None, columns: PairColumns | None = None
) -> tuple[dict[str, Any], Image.Image]:
    """Returns the metrics of `model` and of the input baseline, and an image grid of inputs, outputs and photos."""
    options = options or EvaluationOptions()
    strength = model.resolve_strength(options.strength)
    if not find_spec("skimage"):
        raise FDNNError("Evaluation needs scikit-image. Run pip install '.[eval]'.")
    metric_models = MetricModels(options.embedding_cache) if options.use_metric_models else None
    splits = load_splits(dataset) if options.unpaired else load_face_splits(dataset, columns=columns)
    rows = get_split(splits, options.split, dataset)
    styles = load_styles(options.styles)
    reference_faces = load_reference_faces(options.reference) if options.reference else []
    samples = generate_samples(
        rows,
        styles,
        image_size=max(model.image_size, METRIC_IMAGE_SIZE),
        # A photograph passes through at the output size, where an upsampled crop would not come back as an exact copy.
        photograph_size=max(model.face_size, METRIC_IMAGE_SIZE),
        first_row=options.first_row,
        row_count=options.row_count,
        unpaired=options.unpaired,
    )
    if options.misalign:
        samples = map(misalign_sample, samples)

    accumulator = MetricAccumulator(options.gallery_size)
    baseline = MetricAccumulator(options.gallery_size) if options.use_input_baseline else None
    is_seen: dict[str, bool] = {}
    trained_styles = _list_trained_styles(model, dataset)
    for batch in batched(samples, BATCH_SIZE):
        for sample, output in zip(batch, _restore_samples(model, batch, options), strict=True):
            accumulator.add_output(sample, output)
            if baseline:
                baseline.add_output(sample, sample.input)
            if sample.photo is not None and sample.style not in (PHOTOGRAPH_STYLE, "sketch"):
                is_seen[sample.style] = _is_seen_style(sample, options.seen_styles, trained_styles)
    if not accumulator.outputs:
        raise FDNNError(
            f"The {options.split} split of {dataset} has no faces to evaluate. Check --split and --first-row."
        )
    if metric_models:
        _compute_model_metrics([accumulator, baseline] if baseline else [accumulator], metric_models, reference_faces)

    results: dict[str, Any] = {"dataset": redact_local_path(dataset), "split": options.split, "strength": strength}
    results["face_size"] = model.face_size
    if options.skin_color_hint:
        results["skin_color_hint"] = True
    if options.reference:
        results["reference"] = redact_local_path(options.reference)
    results |= accumulator.summarize_metrics(is_seen)
    if baseline:
        results[INPUT_BASELINE_KEY] = baseline.summarize_metrics(is_seen)
    return results, _make_sample_grid(accumulator)


def _restore_samples(model: FDNN, samples: Sequence[EvaluationSample], options: EvaluationOptions) -> list[Image.Image]:
    """Returns one output per sample at `model.face_size`, whatever the size of the inputs."""
    if not options.skin_color_hint:
        return model.restore_crops([sample.input for sample in samples], strength=options.strength)
    return [  # one call per sample, since a color applies to a whole batch
        model.restore_crops([sample.input], strength=options.strength, skin_color=_compute_skin_color(sample))[0]
        for sample in samples
    ]


def _compute_skin_color(sample: EvaluationSample) -> list[int]:
    """Returns the mean cheek color of the sample's photo, as 8-bit RGB."""
    if sample.photo is None:
        raise FDNNError(
            f"--skin-color-hint needs a photo of each face, and the {sample.style} rows have none. Omit it."
        )
    color = compute_cheek_rgb(to_float_tensor([resize_face(sample.photo, METRIC_IMAGE_SIZE)]))[0]
    return (255 * color).round().int().tolist()


def _compute_model_metrics(
    accumulators: Sequence[MetricAccumulator], metric_models: MetricModels, reference_faces: Sequence[Image.Image]
) -> None:
    for accumulator in accumulators:
        accumulator.compute_model_metrics(metric_models)
    if reference_faces:
        reference_features = metric_models.embed_dinov2(reference_faces, KERNEL_DISTANCE_INPUT_SIZE)
        for accumulator in accumulators:
            accumulator.compute_kernel_distances(metric_models, reference_features)
    metric_models.save_cache()


def _list_trained_styles(model: FDNN, dataset: str) -> set[str]:
    """The styles in the generator's training record, which names pairs without a `style` column by their dataset."""
    styles = {style for run in model.generator.config.training for style in run.get("styles", ())}
    return styles | set(STYLIZED_COLUMNS) if redact_local_path(dataset) in styles else styles


def _is_seen_style(sample: EvaluationSample, seen_styles: Sequence[str] | None, trained_styles: set[str]) -> bool:
    """The order of precedence is `seen_styles`, `trained_styles`, the dataset's `seen` column and the paper's split."""
    if seen_styles is not None:
        return sample.style in seen_styles
    is_seen_in_dataset = sample.style in PAPER_SEEN_STYLES if sample.is_seen is None else sample.is_seen
    return sample.style in trained_styles or is_seen_in_dataset


def _make_sample_grid(accumulator: MetricAccumulator) -> Image.Image:
    """A row of inputs and a row of outputs for each style, then the last style's photos if it has any."""
    styles = list(accumulator.outputs)
    rows = [faces[style] for style in styles for faces in (accumulator.inputs, accumulator.outputs)]
    if styles[-1] in accumulator.paired_styles:
        rows.append(accumulator.targets[styles[-1]])
    return make_image_grid([to_float_tensor(row[:GRID_COLUMN_COUNT]) for row in rows])
