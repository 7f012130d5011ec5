"""Collects per-face metrics, and averages them by style, by group, and over seen and unseen styles."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from ..io.images import to_float_tensor
from .metric_models import KERNEL_DISTANCE_INPUT_SIZE, MetricModels, crop_face_region
from .metrics import (
    METRIC_IMAGE_SIZE,
    compute_cheek_lab,
    compute_kernel_distance,
    compute_psnr,
    compute_retrieval_hits,
    compute_ssim,
)
from .samples import EvaluationSample, resize_face

type MetricValues = dict[str, list[float]]  # metric key -> one value per face, or one per style for the kernel distance

GALLERY_SIZE = 100
CROSS_STYLE_TOP_K = 5


class MetricAccumulator:
    """The metrics of one source of outputs: a model, or the input baseline.

    The first `gallery_size` inputs, outputs and targets of each style are kept for the metric models.
    """

    def __init__(self, gallery_size: int = GALLERY_SIZE) -> None:
        self.gallery_size = gallery_size
        self.inputs: dict[str, list[Image.Image]] = defaultdict(list)
        self.outputs: dict[str, list[Image.Image]] = defaultdict(list)
        self.targets: dict[str, list[Image.Image]] = defaultdict(list)  # photos; for unpaired artwork, the inputs
        self.paired_styles: set[str] = set()
        self._full_size_crops: dict[str, list[Image.Image]] = defaultdict(list)  # for the kernel distance
        self._style_values: dict[str, MetricValues] = defaultdict(lambda: defaultdict(list))
        self._group_values: dict[str, MetricValues] = defaultdict(lambda: defaultdict(list))

    def add_output(self, sample: EvaluationSample, output: Image.Image) -> None:
        """Records the pixel metrics of one output of any size, which is resized to `METRIC_IMAGE_SIZE` for them."""
        full_size_output, output = output, resize_face(output, METRIC_IMAGE_SIZE)
        values = self._style_values[sample.style]
        values["face_count"].append(1)
        if len(self.outputs[sample.style]) < self.gallery_size:
            self._full_size_crops[sample.style].append(crop_face_region(full_size_output, KERNEL_DISTANCE_INPUT_SIZE))
            self.inputs[sample.style].append(resize_face(sample.input, METRIC_IMAGE_SIZE))
            self.outputs[sample.style].append(output)
            self.targets[sample.style].append(resize_face(sample.photo or sample.input, METRIC_IMAGE_SIZE))
        if sample.photo is None:
            return
        self.paired_styles.add(sample.style)
        actual, target = to_float_tensor([output, resize_face(sample.photo, METRIC_IMAGE_SIZE)]).split(1)
        values["psnr"].append(compute_psnr(actual, target).item())
        values["ssim"].append(compute_ssim(actual, target).item())
        cheek_error = (compute_cheek_lab(actual) - compute_cheek_lab(target))[0]
        for destination in [values] if sample.group is None else [values, self._group_values[sample.group]]:
            destination["cheek_delta_e"].append(cheek_error.norm().item())
            destination["cheek_delta_l"].append(cheek_error[0].item())

    def compute_model_metrics(self, metric_models: MetricModels) -> None:
        """Records the metrics that need embeddings. Call it after the last `add_output`."""
        embeddings, subject_ids = {}, {}
        for style, values in self._style_values.items():
            outputs, targets = self.outputs[style], self.targets[style]
            ids = subject_ids[style] = np.array([hash(target.tobytes()) for target in targets])
            queries = embeddings[style] = metric_models.embed_identity(outputs)
            gallery = metric_models.embed_identity(targets)
            values["rank1_identification"] = compute_retrieval_hits(queries, ids, gallery, ids, 1).tolist()
            values["photo_classification_rate"] = metric_models.classify_photos(outputs).tolist()
            if style in self.paired_styles:
                similarity = F.cosine_similarity(
                    metric_models.embed_dinov2(outputs), metric_models.embed_dinov2(targets)
                )
                values["dinov2_distance"] = (1 - similarity).tolist()
        for style, ids in subject_ids.items():  # the paper's Table II
            other_styles = [other for other in subject_ids if other != style and np.isin(ids, subject_ids[other]).all()]
            if other_styles:
                gallery = torch.cat([embeddings[other] for other in other_styles])
                gallery_ids = np.concatenate([subject_ids[other] for other in other_styles])
                hits = compute_retrieval_hits(embeddings[style], ids, gallery, gallery_ids, CROSS_STYLE_TOP_K)
                self._style_values[style]["cross_style_top5"] = hits.tolist()

    def compute_kernel_distances(self, metric_models: MetricModels, reference_features: Tensor) -> None:
        """Records the kernel distance of each style that has at least 2 outputs."""
        for style, crops in self._full_size_crops.items():
            if len(crops) >= 2:
                distance = compute_kernel_distance(metric_models.embed_dinov2_crops(crops), reference_features)
                self._style_values[style]["kernel_distance"] = [distance]

    def summarize_metrics(self, is_seen: dict[str, bool]) -> dict[str, Any]:
        """Means under `styles`, `seen`, `unseen` and `groups`. A style that `is_seen` lacks is in neither pool."""
        summary: dict[str, Any] = {"styles": {style: _pool_means([v]) for style, v in self._style_values.items()}}
        for key, expected in (("seen", True), ("unseen", False)):
            if selected := [self._style_values[style] for style in is_seen if is_seen[style] == expected]:
                summary[key] = _pool_means(selected)
        if self._group_values:
            summary["groups"] = {group: _pool_means([v]) for group, v in sorted(self._group_values.items())}
        return summary


def _pool_means(tables: Iterable[MetricValues]) -> dict[str, float]:
    pooled: MetricValues = defaultdict(list)
    for table in tables:
        for key, values in table.items():
            pooled[key] += values
    return {key: len(values) if key == "face_count" else round(fmean(values), 4) for key, values in pooled.items()}
