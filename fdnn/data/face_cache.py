"""The cache of a dataset's aligned faces."""

import numpy as np
import torch

from ..face.geometry import FaceGeometry
from .faces import FaceBatch


class FaceCache:
    """Holds the uint8 faces at the indices below `capacity`.

    They share preallocated arrays, whose pages take memory only once written. A separate allocation for each face would
    fragment the heap between training's large temporary tensors, and take several times as much.
    """

    def __init__(self, max_bytes: int, row_count: int, image_size: int, paired: bool) -> None:
        image_count = 2 if paired else 1
        self.capacity = min(row_count, max_bytes // ((3 * image_count + 1) * image_size**2))
        self._images = np.empty((image_count, self.capacity, image_size, image_size, 3), np.uint8)
        self._valid_masks = np.empty((self.capacity, 1, image_size, image_size), bool)
        self._geometry = np.empty((self.capacity, 7, 2), np.float32)
        self._indices: set[int] = set()

    def __contains__(self, index: int) -> bool:
        return index in self._indices

    def __getitem__(self, index: int) -> FaceBatch:
        """Returns views of the cache, in the memory layout of `align_row`."""
        rows = slice(index, index + 1)
        images = [torch.from_numpy(pixels[rows]).permute(0, 3, 1, 2) for pixels in self._images]
        geometry = FaceGeometry.from_array(torch.from_numpy(self._geometry[rows]))
        return FaceBatch(images[0], images[-1], torch.from_numpy(self._valid_masks[rows]), geometry)

    def __setitem__(self, index: int, face: FaceBatch) -> None:
        for pixels, image in zip(self._images, (face.photo, face.stylized), strict=False):
            pixels[index] = image[0].permute(1, 2, 0).numpy()
        self._valid_masks[index] = face.valid_mask[0].numpy()
        self._geometry[index] = face.geometry.to_array()[0].numpy()
        self._indices.add(index)
