"""Overwriting rectangles, and the noise that the CPU and the GPU both make from one seed.

A value's noise is a hash of the seed and its place, looked up among the normal distribution's quantiles.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from batchwell.augment.plan import Erase
from batchwell.images.pixels import Pixels
from batchwell.libraries.compiled import compiled, numba, read_only

NOISE_BITS = 14
HASH_FACTORS = (0x7FEB352D, 0x31848BAB)
"""Odd, and below 2 ** 31, so that their products with 32 bits fit into torch's int64."""


@functools.cache
def normal_quantiles() -> Pixels:
    """One for each value of `NOISE_BITS` bits. They reach four standard deviations."""
    shares = (np.arange(1 << NOISE_BITS) + 0.5) / (1 << NOISE_BITS)
    quantiles: Pixels = torch.special.ndtri(torch.from_numpy(shares)).float().numpy()
    return quantiles


def erase_planes(planes: Pixels, erase: Erase) -> None:
    """In place, for channels x height x width."""
    top, left, height, width = erase.box
    planes[:, top : top + height, left : left + width] = _values(erase)


def erase_tensor(planes: torch.Tensor, erase: Erase) -> None:
    """As `erase_planes`, on any device."""
    top, left, height, width = erase.box
    planes[:, top : top + height, left : left + width] = torch.from_numpy(_values(erase))


def _values(erase: Erase) -> Pixels:
    if erase.noise_seed is None:
        return np.array(erase.values, np.float32)[:, None, None]
    noise = np.empty((len(erase.values), erase.box.height, erase.box.width), np.float32)
    _fill_with_noise(erase.noise_seed, normal_quantiles(), noise.ravel())
    return noise


@compiled(numba.void(numba.uint32, read_only(numba.float32, 1), numba.float32[::1]))
def _fill_with_noise(seed: int, quantiles: Any, noise: Any) -> None:
    for at in range(len(noise)):
        bits = np.uint32(seed + at)
        bits = np.uint32((bits ^ (bits >> 16)) * HASH_FACTORS[0])
        bits = np.uint32((bits ^ (bits >> 15)) * HASH_FACTORS[1])
        noise[at] = quantiles[np.uint32(bits >> (32 - NOISE_BITS))]
