"""A large set of images that training samples from, in bounded memory."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .parallel import map_in_threads

type ImageLoader = Callable[[], Tensor]  # returns 1 x 3 x S x S uint8


class LazyImagePool:
    """Can be indexed like an N x 3 x `size` x `size` uint8 tensor on `device`, and loads each image on access."""

    def __init__(self, loaders: Sequence[ImageLoader], size: int, device: torch.device | str = "cpu") -> None:
        self.loaders, self.size, self.device = loaders, size, device

    def __len__(self) -> int:
        return len(self.loaders)

    def __getitem__(self, indices: Tensor | list[int] | slice) -> Tensor:
        selected = range(len(self))[indices] if isinstance(indices, slice) else torch.as_tensor(indices).tolist()
        batch = torch.empty(len(selected), 3, self.size, self.size, dtype=torch.uint8)
        for position, image in enumerate(map_in_threads(lambda index: self.loaders[index](), selected)):
            batch[position] = image[0]
        return batch.to(self.device)

    def load_if_within(self, max_bytes: float) -> "ImagePool":
        """Returns all images as a tensor if they take at most `max_bytes`, and otherwise this pool."""
        return self[:] if 3 * self.size**2 * len(self) <= max_bytes else self


type ImagePool = Tensor | LazyImagePool
