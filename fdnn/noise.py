"""The latent vector and the noise that a seed selects.

They come from a counter-based generator in integer tensor operations. It has no state, gives the same numbers in
every PyTorch release, and exports to ONNX, so that an exported graph takes the seed itself.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from .models.conditioning import LATENT_SIZE

Seed = int | Tensor  # a tensor has one int64 value

_MODULUS = 2**31 - 1  # a prime, small enough that a product of two residues fits in int64
_MULTIPLIER = 1_583_458_089
_STREAM_LENGTH = 2**24
_LATENT_STREAM = 0


def make_uniform_noise(seed: Tensor, stream: int, count: int) -> Tensor:
    """Returns `count` float32 values in (0, 1]. Each `stream`, from 0 to 127, is an independent sequence."""
    key = _hash_integers(seed % _MODULUS, seed // _MODULUS % _MODULUS)
    counters = torch.arange(stream * _STREAM_LENGTH, stream * _STREAM_LENGTH + count)
    return (_hash_integers(counters, key) + 1).float() / _MODULUS


def make_latent(seed: Seed) -> Tensor:
    """Returns 1 x LATENT_SIZE: zeros for seed 0, which selects the most likely face, and otherwise random signs."""
    seed = torch.as_tensor(seed).reshape(1)
    signs = torch.where(make_uniform_noise(seed, _LATENT_STREAM, LATENT_SIZE) > 0.5, 1.0, -1.0)
    return (signs * (seed != 0))[None]


def make_normal_noise(seed: Seed, stream: int, channels: int, size: int) -> Tensor:
    """Returns 1 x channels x size x size standard normal values, for a `stream` above 0. Do not modify the result."""
    if isinstance(seed, Tensor):
        radius, angle = make_uniform_noise(seed, stream, 2 * channels * size**2).reshape(2, 1, channels, size, size)
        return (-2 * radius.log()).sqrt() * (2 * math.pi * angle).cos()  # the Box-Muller transform
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # a traced tensor must not enter the cache
        return make_normal_noise(torch.tensor([seed]), stream, channels, size)
    return _make_cached_normal_noise(seed, stream, channels, size)


@lru_cache(16)
def _make_cached_normal_noise(seed: int, stream: int, channels: int, size: int) -> Tensor:
    with torch.inference_mode(False):  # a later call may need it in a backward pass
        return make_normal_noise(torch.tensor([seed]), stream, channels, size)


def _hash_integers(values: Tensor, key: Tensor) -> Tensor:
    """A keyed polynomial of degree 8 modulo `_MODULUS`. Both arguments are below `_MODULUS`."""
    values = ((values + 1) * _MULTIPLIER + key) % _MODULUS
    for _ in range(3):
        values = (values * values + key + _MULTIPLIER) % _MODULUS
    return values
