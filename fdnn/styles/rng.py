"""An explicit source of random numbers, so that no code depends on torch's global generator."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a host tensor to `device`. On CUDA, unlike `Tensor.to`, it does not wait for queued kernels."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Rng:
    """A random stream that is determined by `repr(key)`, for example `Rng(seed, rank, step, device=device)`.

    Values that steer control flow (`uniform`, `choice`, `integers`, `permutation`, `bernoulli_indices`) come from
    `host_generator`, so reading them never synchronizes a GPU. Tensors (`rand`, `randn`, `randint`,
    `randperm`, `uniform_per_image`) are returned on `device`. Give each thread its own instance.
    """

    def __init__(self, *key: object, device: torch.device | str = "cpu") -> None:
        self.key, self.device = key, torch.device(device)
        seed = zlib.crc32(repr(key).encode())
        self.host_generator = torch.Generator().manual_seed(seed)
        # Two CPU generators with one seed would return the same values, so the CPU uses one for both roles.
        self.device_generator = (
            self.host_generator if self.device.type == "cpu" else torch.Generator(self.device).manual_seed(seed)
        )

    def fork(self, *key: object) -> "Rng":
        """Returns an independent stream. It depends on both keys, and not on what this stream has sampled."""
        return Rng(*self.key, *key, device=self.device)

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * torch.rand((), generator=self.host_generator).item()

    def choice[T](self, options: Sequence[T]) -> T:
        return options[int(torch.randint(len(options), (), generator=self.host_generator))]

    def integers(self, high: int, count: int) -> list[int]:
        """Samples `count` integers from [0, `high`), with replacement."""
        return torch.randint(high, (count,), generator=self.host_generator).tolist()

    def permutation(self, count: int) -> list[int]:
        return torch.randperm(count, generator=self.host_generator).tolist()

    def bernoulli_indices(self, count: int, probability: float) -> Tensor:
        """Selects each index below `count` with `probability`. The result is on `device`; its length is on the host."""
        selected = torch.rand(count, generator=self.host_generator) < probability
        return copy_to_device(selected.nonzero()[:, 0], self.device)

    def rand(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.device_generator, device=self.device)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.device_generator, device=self.device)

    def randint(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self.device_generator, device=self.device)

    def randperm(self, count: int) -> Tensor:
        return copy_to_device(torch.randperm(count, generator=self.host_generator), self.device)

    def uniform_per_image(self, images: Tensor, low: float, high: float, channels: int = 1) -> Tensor:
        """Samples N x `channels` x 1 x 1 values from [`low`, `high`), which broadcast against N `images`."""
        return low + (high - low) * self.rand(len(images), channels, 1, 1)
