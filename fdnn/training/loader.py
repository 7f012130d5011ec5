"""Reading faces with torch's DataLoader. The rows of a request depend only on its key, never on earlier reads."""

import multiprocessing
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..data.datasets import FaceBatch, FaceDataset, StreamingFaceDataset
from ..face.geometry import FaceGeometry

AnyFaceDataset = FaceDataset | StreamingFaceDataset
# Returns one non-negative sampling weight per row of a dataset, or None for uniform sampling.
RowWeightFunction = Callable[[FaceDataset], ArrayLike | None]
# The uint8 photos, stylized images (None if they are the photos) and valid masks, and the geometry array.
PackedFaces = tuple[Tensor, Tensor | None, Tensor, Tensor]


class ReadRequest(NamedTuple):
    """Random faces. A request with a smaller `face_count` gets a prefix of the same faces."""

    stream: str  # requests of different streams get independent faces
    step: int
    face_count: int
    paired: bool


class FaceReader(Dataset):
    """Maps a list of requests to their faces. It selects a dataset by its `sampling_weight`, then a row."""

    def __init__(
        self,
        photo_datasets: Sequence[AnyFaceDataset],
        paired_datasets: Sequence[AnyFaceDataset],
        key: tuple[int, ...],
        get_row_weights: RowWeightFunction | None = None,
    ) -> None:
        self.datasets, self.key = {False: photo_datasets, True: paired_datasets}, key
        self._row_cdfs = {
            paired: [_compute_row_cdf(dataset, get_row_weights) for dataset in datasets]
            for paired, datasets in self.datasets.items()
        }

    def __getitem__(self, requests: Sequence[ReadRequest]) -> dict[ReadRequest, PackedFaces]:
        return {request: self.read_faces(request) for request in requests}

    def read_faces(self, request: ReadRequest) -> PackedFaces:
        datasets, row_cdfs = self.datasets[request.paired], self._row_cdfs[request.paired]
        # NumPy's generator guarantees the prefix property. The step is negative before a run's first cache window.
        generator = np.random.default_rng([*self.key, zlib.crc32(request.stream.encode()), request.step % 2**32])
        dataset_quantiles, row_quantiles = generator.random((request.face_count, 2)).T
        dataset_cdf = _compute_cdf([dataset.sampling_weight for dataset in datasets])
        dataset_indices = dataset_cdf.searchsorted(dataset_quantiles, "right").tolist()
        rows = []
        for index, quantile in zip(dataset_indices, row_quantiles, strict=True):
            dataset, row_cdf = datasets[index], row_cdfs[index]
            if isinstance(dataset, StreamingFaceDataset):
                dataset = dataset.get_block(request.step)
            row_index = quantile * len(dataset) if row_cdf is None else row_cdf.searchsorted(quantile, "right")
            rows.append(dataset[int(row_index)])
        faces = FaceBatch.concatenate(rows)
        return faces.photo, faces.stylized if request.paired else None, faces.valid_mask, faces.geometry.to_array()


def _compute_cdf(weights: ArrayLike) -> np.ndarray:
    cumulative = np.cumsum(weights, dtype=float)
    return cumulative / cumulative[-1]


def _compute_row_cdf(dataset: AnyFaceDataset, get_row_weights: RowWeightFunction | None) -> np.ndarray | None:
    if get_row_weights is None or not isinstance(dataset, FaceDataset):
        return None
    if (row_weights := get_row_weights(dataset)) is None:
        return None
    weights = np.asarray(row_weights, float)
    if weights.shape != (len(dataset),) or not ((weights >= 0).all() and 0 < weights.sum() < np.inf):
        raise ValueError(f"{dataset.name} needs {len(dataset)} finite, non-negative row weights with a positive sum.")
    return _compute_cdf(weights)


class FaceLoader:
    """Prefetches the requests that `plan_requests(step, first_step)` lists for every `stride`-th step."""

    def __init__(
        self,
        reader: FaceReader,
        plan_requests: Callable[[int, int], list[ReadRequest]],
        device: torch.device,
        num_workers: int,
        stride: int = 1,
    ) -> None:
        self.reader, self.plan_requests, self.device = reader, plan_requests, device
        self.num_workers, self.stride = num_workers, stride
        self._step: int | None = None
        self._iterator: Iterator[dict[ReadRequest, PackedFaces]] = iter(())
        self._prefetched: dict[ReadRequest, PackedFaces] = {}

    def seek(self, step: int) -> None:
        """Moves to `step`. Any step but the current or the next one restarts the DataLoader."""
        if step == self._step:
            return
        if self._step is None or step != self._step + self.stride:
            self._iterator = iter(self._make_data_loader(step))
        self._step, self._prefetched = step, next(self._iterator)

    def _make_data_loader(self, first_step: int) -> DataLoader:
        # Forked workers share the datasets' memory, which other start methods would pickle.
        can_fork = self.num_workers > 0 and "fork" in multiprocessing.get_all_start_methods()
        return DataLoader(
            self.reader,
            batch_size=None,
            sampler=(self.plan_requests(step, first_step) for step in count(first_step, self.stride)),
            num_workers=self.num_workers,
            pin_memory=self.device.type == "cuda",
            multiprocessing_context="fork" if can_fork else None,
            # A signal to the process group must not end the workers before the trainer has written its checkpoint.
            worker_init_fn=(lambda _worker_id: os.setpgrp()) if can_fork else None,
            generator=torch.Generator(),  # or each restart would advance the global RNG
        )

    def load_faces(self, request: ReadRequest) -> FaceBatch:
        """The requested faces in [0, 1] on the device. A request that was not prefetched is read now."""
        matches = (
            faces
            for planned, faces in self._prefetched.items()
            if planned._replace(face_count=request.face_count) == request and planned.face_count >= request.face_count
        )
        photo, stylized, valid_mask, geometry = next(matches, None) or self.reader.read_faces(request)

        def transfer(tensor: Tensor) -> Tensor:  # as uint8, which is a quarter of the bytes
            return tensor[: request.face_count].to(self.device, non_blocking=self.device.type == "cuda")

        photo = transfer(photo) / 255
        stylized = photo if stylized is None else transfer(stylized) / 255
        return FaceBatch(photo, stylized, transfer(valid_mask).float(), FaceGeometry.from_array(transfer(geometry)))
