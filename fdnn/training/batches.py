"""Training batches: photos, stored pairs, and pairs that are stylized during training.

A batch depends only on the seed, the rank and the step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.art import crop_paintings, list_face_loaders, load_training_artworks
from ..data.datasets import FaceDataset, describe_splits, load_training_faces
from ..data.faces import FaceBatch
from ..data.layouts import PairColumns
from ..data.transforms import random_flip_affine
from ..errors import FDNNError
from ..image_pool import LazyImagePool
from ..models.microast import load_microast
from ..styles import ops, procedural
from ..styles.neural import load_stylizer
from ..styles.rng import Rng
from ..styles.sampler import StyleSampler
from .config import DataConfig, StyleConfig
from .context import TrainingContext
from .loader import AnyFaceDataset, FaceLoader, FaceReader, ReadRequest, RowWeightFunction

# Relative frequencies of the style sources, each of which has an `apply_` method in StyleSampler.
SOURCE_WEIGHTS = {"single_style": 5, "multi_style": 6, "randomized_neural": 4, "procedural": 3, "painterly": 3}
PAIRS_SOURCE = "pairs"
UNCACHED_SOURCES = ("procedural", "painterly", PAIRS_SOURCE)
CACHE_WINDOW_STEPS = 360  # the uses of one neurally stylized crop are spread over this many steps
VALIDATION_FACE_COUNT = 48
CHECKED_ROW_COUNT = 256  # of each dataset, for the summary


class TrainingData:
    """The faces and artwork that a config names.

    Photos have `photo_size` pixels and artwork has `config.image_size`, which is also the default `photo_size`.
    `get_row_weights` is called once for each training dataset that is not streamed. With `include_paired_photos`, a
    paired dataset is also a photo dataset.
    """

    def __init__(
        self,
        config: DataConfig,
        context: TrainingContext,
        *,
        photo_size: int | None = None,
        get_row_weights: RowWeightFunction | None = None,
        include_paired_photos: bool = False,
    ) -> None:
        self.log_batch = context.log_batch
        self.config, self.device, self.key = config, context.device, (config.seed, context.rank)
        self.photo_size = photo_size or config.image_size
        stream_options = {
            "batch_size": config.batch_size,
            "seed": config.seed,
            "rank": context.rank,
            "world_size": context.world_size,
        }
        # Every process loads at the same time: the Hub's libraries lock the files that they download.
        columns = PairColumns(config.stylized_column, config.photo_column)
        face_splits = [
            load_training_faces(
                source, self.photo_size, stream_options if config.streaming else None, None if index else columns
            )
            for index, source in enumerate(config.datasets)
        ]
        self._prepare_datasets([train for train, _ in face_splits])
        for train, validation in face_splits:
            context.log_message(describe_splits(train, validation))
        art_cache_bytes = 1e9 * config.cache_gigabytes / 3  # for each of: decoded images, center crops and faces
        art_splits = [
            load_training_artworks(source, art_cache_bytes / len(config.art_datasets)) for source in config.art_datasets
        ]
        self.photo_datasets = [train for train, _ in face_splits if include_paired_photos or not train.paired]
        self.paired_datasets = [train for train, _ in face_splits if train.paired]
        self.validation_datasets = [validation for _, validation in face_splits]
        self.artworks = [artwork for train, _ in art_splits for artwork in train]
        self.validation_artworks = [artwork for _, validation in art_splits for artwork in validation]
        size = config.image_size
        center_loaders = [partial(artwork.crop_center, size) for artwork in self.artworks]
        self.artwork_images, self.painting_crops = (  # either may be empty
            LazyImagePool(loaders, size, self.device).load_if_within(art_cache_bytes)
            for loaders in (center_loaders, list_face_loaders(self.artworks, size))
        )
        if config.art_datasets:
            context.log_message(f"Art: {len(self.artworks):,} images, with {len(self.painting_crops):,} faces.")
        self.reader = FaceReader(self.photo_datasets, self.paired_datasets, self.key, get_row_weights)
        self._loaders: dict[tuple[str, int, bool], FaceLoader] = {}

    def _prepare_datasets(self, datasets: Sequence[AnyFaceDataset]) -> None:
        """Divides the cache among the datasets, and aligns their first rows, so that bad data fails at the start."""
        row_count = sum(dataset.sampling_weight for dataset in datasets)
        for dataset in datasets:
            dataset.cache_bytes = int(1e9 * self.config.cache_gigabytes * dataset.sampling_weight / row_count)
            if isinstance(dataset, FaceDataset):
                # Workers share this cache. Their own detections would differ slightly, since they run on one thread.
                dataset.preload(None if self.config.num_workers else CHECKED_ROW_COUNT)

    def crop_validation_paintings(self, count: int) -> Tensor:
        """Up to `count` aligned faces of the validation artworks, in [0, 1] on the device."""
        return crop_paintings(self.validation_artworks, self.config.image_size, count).to(self.device) / 255

    def load_faces(self, count: int, step: int, *, paired: bool, stream: str = "faces") -> FaceBatch:
        """Random rows of the paired or the photo datasets, as stored. Each `stream` gets independent rows."""
        request = ReadRequest(stream, step, count, paired)
        if (stream, count, paired) not in self._loaders:
            self._loaders[stream, count, paired] = FaceLoader(
                self.reader, lambda step, _: [request._replace(step=step)], self.device, self.config.num_workers
            )
        loader = self._loaders[stream, count, paired]
        loader.seek(step)
        faces = loader.load_faces(request)
        self._log_faces(faces)
        return faces

    def _log_faces(self, faces: FaceBatch) -> None:
        if faces.stylized is not faces.photo:
            self.log_batch(faces.stylized)
        self.log_batch(faces.photo)

    def load_photos(self, count: int, step: int, rng: Rng, stream: str = "photos") -> FaceBatch:
        """Augmented faces from the photo datasets, or from the paired ones if there are no others."""
        return random_flip_affine(self.load_faces(count, step, paired=not self.photo_datasets, stream=stream), rng)


class BatchGenerator(TrainingData):
    """Pairs from all sources. `stylized` has `config.image_size` pixels; the other fields are at `photo_size`."""

    config: StyleConfig

    def __init__(
        self,
        config: StyleConfig,
        context: TrainingContext,
        source_weights: Mapping[str, float] = SOURCE_WEIGHTS,
        *,
        photo_size: int | None = None,
        get_row_weights: RowWeightFunction | None = None,
        include_paired_photos: bool = False,
    ) -> None:
        for flag, path in [*(("--stylizers", path) for path in config.stylizers), ("--microast", config.microast)]:
            if path and path.endswith(".safetensors") and not Path(path).expanduser().exists():
                raise FDNNError(f"{flag} {path} was not found. Check the path.")
        stylizers = [load_stylizer(path, context.device) for path in config.stylizers]
        microast = load_microast(config.microast).to(context.device) if config.microast else None
        super().__init__(
            config,
            context,
            photo_size=photo_size,
            get_row_weights=get_row_weights,
            include_paired_photos=include_paired_photos,
        )
        self._stylizers = dict(zip(config.stylizers, stylizers, strict=True))
        self.sampler = StyleSampler(stylizers, microast, self.artwork_images, self.painting_crops)
        self.source_weights = self._resolve_source_weights(source_weights)
        if self.source_weights:
            total_weight = sum(self.source_weights.values())
            shares = [f"{weight / total_weight:.0%} {name}" for name, weight in self.source_weights.items()]
            context.log_message(f"Style sources: {', '.join(shares)}.")
        self._stylize_with_autocast = context.with_autocast(self._stylize)
        self._loader = FaceLoader(
            self.reader, self._plan_requests, self.device, config.num_workers, config.prefetch_steps
        )
        self._cache: dict[tuple[str, int], dict[int, FaceBatch]] = {}  # by source and count, then by creation step
        self._block: tuple[int, FaceBatch] | None = None  # the first of `prefetch_steps` steps, and all their faces

    def _resolve_source_weights(self, source_weights: Mapping[str, float]) -> dict[str, float]:
        """Drops the sources that are unavailable, and adds the stored pairs unless `source_weights` excludes them."""
        sampler = self.sampler
        available = {
            "single_style": sampler.single_style_networks,
            "multi_style": sampler.multi_style_networks,
            "randomized_neural": self.config.stylizers or sampler.microast,
            "procedural": True,
            "painterly": len(self.painting_crops),
        }
        weights = {
            name: weight for name, weight in source_weights.items() if available.get(name) and self.photo_datasets
        }
        if self.paired_datasets and source_weights.get(PAIRS_SOURCE) != 0:
            # In proportion to their rows, but at least one per batch and at most half.
            pair_count, photo_count = (
                sum(dataset.sampling_weight for dataset in datasets)
                for datasets in (self.paired_datasets, self.photo_datasets)
            )
            ratio = min(max(pair_count / max(1, photo_count), 1 / self.config.batch_size), 1)
            weights[PAIRS_SOURCE] = max(1, sum(weights.values())) * ratio
        return weights

    def list_style_names(self) -> list[str]:
        """The training styles that have a name in `fdnn evaluate`. Pairs without one have their dataset's."""
        names = [name for dataset in self.paired_datasets for name in dataset.style_names or [dataset.name]]
        if self.photo_datasets:
            names += procedural.STYLES
            names += [Path(path).resolve().stem for path, net in self._stylizers.items() if net.config.style_count == 1]
        return sorted(set(names))

    @torch.no_grad()
    def make_batch(self, count: int, step: int, rng: Rng) -> FaceBatch:
        """`count` is at most the batch size. Call it once per step: a second call reads the same rows."""
        is_prefetched = self.config.prefetch_steps > 1
        faces = self._slice_block(count, step) if is_prefetched else self._make_faces(count, step, rng)
        self._log_faces(faces)
        return faces

    def _slice_block(self, count: int, step: int) -> FaceBatch:
        """A style is thousands of small kernels, which take a GPU as long for one batch as for several."""
        prefetch_steps, batch_size = self.config.prefetch_steps, self.config.batch_size
        first_step = step - step % prefetch_steps
        if self._block is None or self._block[0] != first_step:
            block_rng, block_size = Rng(*self.key, "block", first_step, device=self.device), prefetch_steps * batch_size
            faces = self._make_faces(block_size, first_step, block_rng)
            self._block = first_step, faces[block_rng.randperm(block_size)]  # mixes the sources
        start = (step - first_step) * batch_size
        return self._block[1][start : start + count]

    def _split_count(self, count: int) -> dict[str, int]:
        """The number of faces from each source that has any."""
        boundaries = np.cumsum([0, *self.source_weights.values()])
        counts = np.diff(np.round(boundaries * count / boundaries[-1])).astype(int).tolist()
        return {
            source: face_count for source, face_count in zip(self.source_weights, counts, strict=True) if face_count
        }

    def _list_requests(self, source: str, count: int, step: int) -> list[ReadRequest]:
        """The reads behind `count` faces of `source`, newest first.

        Neural styles cost as much as training, so a step stylizes a few crops and reuses those of earlier steps.
        """
        if source in UNCACHED_SOURCES:
            return [ReadRequest(source, step, count, source == PAIRS_SOURCE)]
        prefetch_steps = self.config.prefetch_steps
        fresh_count = max(1, round(count / self.config.stylized_reuse_count))
        use_count = -(-count // fresh_count)
        interval = max(1, CACHE_WINDOW_STEPS // max(use_count, 6) // prefetch_steps) * prefetch_steps
        return [ReadRequest(source, step - index * interval, fresh_count, False) for index in range(use_count)]

    def _plan_requests(self, step: int, first_step: int) -> list[ReadRequest]:
        """The reads of a full block at `step` that the steps since `first_step` have not cached."""
        planned = []
        for source, count in self._split_count(self.config.prefetch_steps * self.config.batch_size).items():
            requests = self._list_requests(source, count, step)
            is_cache_warm = len(requests) > 1 and requests[1].step >= first_step
            planned += requests[:1] if is_cache_warm else requests
        return planned

    def _make_faces(self, count: int, step: int, rng: Rng) -> FaceBatch:
        self._loader.seek(step)
        counts = self._split_count(count)
        return FaceBatch.concatenate([self._make_source_faces(source, counts[source], step, rng) for source in counts])

    def _make_source_faces(self, source: str, count: int, step: int, rng: Rng) -> FaceBatch:
        requests = self._list_requests(source, count, step)
        if source == PAIRS_SOURCE:
            return self._augment_pairs(self._loader.load_faces(requests[0]), rng)
        if source in UNCACHED_SOURCES:
            faces = random_flip_affine(self._loader.load_faces(requests[0]), rng)
            return replace(faces, stylized=self._stylize(source, faces.photo, rng))
        faces = self._get_cached_faces(source, count, requests)
        return replace(faces, stylized=self._augment_stylized(source, faces.stylized, rng))

    def _augment_pairs(self, faces: FaceBatch, rng: Rng) -> FaceBatch:
        if self.photo_datasets:  # pairs alone are used exactly as stored
            jittered = ops.random_apply(0.5, partial(ops.color_jitter, strength=0.6), faces.stylized, rng)
            faces = random_flip_affine(replace(faces, stylized=jittered), rng)
        return replace(faces, stylized=self.downsample(faces.stylized))

    def _get_cached_faces(self, source: str, count: int, requests: Sequence[ReadRequest]) -> FaceBatch:
        previous = self._cache.get((source, count), {})
        cache = self._cache[source, count] = {step: previous[step] for step in previous if step >= requests[-1].step}
        for request in requests:
            if request.step not in cache:
                rng = Rng(*self.key, source, request.step, device=self.device)
                faces = random_flip_affine(self._loader.load_faces(request), rng)
                cache[request.step] = replace(faces, stylized=self._stylize_with_autocast(source, faces.photo, rng))
        return FaceBatch.concatenate([cache[request.step] for request in requests])[:count]

    def downsample(self, images: Tensor) -> Tensor:
        """Images of `photo_size` pixels at `config.image_size`."""
        if (size := self.config.image_size) == images.shape[3]:
            return images
        return F.interpolate(images, (size, size), mode="bicubic", antialias=True).clamp(0, 1)

    def _stylize(self, source: str, photos: Tensor, rng: Rng) -> Tensor:
        return getattr(self.sampler, f"apply_{source}")(self.downsample(photos), rng)

    def _augment_stylized(self, source: str, images: Tensor, rng: Rng) -> Tensor:
        """The inexpensive augmentation, which differs in each use of a cached crop."""
        if source == "randomized_neural":
            return self.sampler.augment_strongly(images, rng)
        return self.sampler.augment_lightly(images, rng) if source == "multi_style" else images

    @torch.no_grad()
    def make_validation_batches(self) -> dict[str, FaceBatch]:
        """Each paired validation set, and the first photo validation set under each style source. Deterministic."""
        rng, batches = Rng("validation", device=self.device), {}
        # The photos of a paired set are stylized only if there are no others.
        photo_dataset = min(self.validation_datasets, key=lambda dataset: dataset.paired)
        for dataset in self.validation_datasets:
            if not dataset.paired and dataset is not photo_dataset:
                continue
            faces = dataset.take(range(min(len(dataset), VALIDATION_FACE_COUNT)), self.device)
            if dataset.paired:
                batches[dataset.name] = replace(faces, stylized=self.downsample(faces.stylized))
            if dataset is not photo_dataset:
                continue
            for source in (source for source in self.source_weights if source != PAIRS_SOURCE):
                stylized = [
                    self._augment_stylized(source, self._stylize(source, photo, rng), rng)
                    for photo in faces.photo.split(1)
                ]
                batches[source] = replace(faces, stylized=torch.cat(stylized))
        return batches
