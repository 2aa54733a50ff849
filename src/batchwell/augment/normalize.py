"""uint8 pixels to the float tensor that a model takes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from batchwell.augment.picture import as_picture, pixels_of, planes_of
from batchwell.augment.step import Empty, Step
from batchwell.base.compiled import compiled, helper, numba, pointer_at, read_only
from batchwell.images.orientation import Pixels


class Normalize(Step):
    """uint8 height x width x channels in; out, `(pixel / 255 - mean) / std` as a channels-first tensor."""

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        self.mean = tuple(np.asarray(mean, float).ravel().tolist())
        self.std = tuple(np.asarray(std, float).ravel().tolist())
        lengths = {len(self.mean), len(self.std)} - {1}
        if len(lengths) > 1 or 0 in lengths:
            raise ValueError("mean and std must each be one number, or one per channel")
        if not np.isfinite(self.mean + self.std).all() or min(self.std) <= 0:
            raise ValueError(f"mean must be finite and std above 0, not {mean!r} and {std!r}")
        if max(self.mean) > 1:
            raise ValueError(f"mean and std are on the 0..1 scale; divide {mean!r} and {std!r} by 255")

    def _apply(self, image: Any, empty: Empty) -> torch.Tensor:
        planes = planes_of(pixels_of(as_picture(image), borrow=True))
        scale, offset = scale_and_offset(self.mean, self.std, len(planes))
        result = empty((len(scale), *planes.shape[1:]), np.float32)
        _fill(planes, scale.ravel(), offset.ravel(), result)
        return torch.from_numpy(result)

    def _ends_in_tensors(self) -> bool:
        return True


@lru_cache(maxsize=64)
def scale_and_offset(mean: tuple[float, ...], std: tuple[float, ...], channels: int) -> Pixels:
    """2 x output channels x 1 x 1. A grey image is repeated to as many channels as `mean` has."""
    given = max(len(mean), len(std))
    if given != channels and 1 not in (given, channels):
        raise ValueError(f"the image has {channels} channels, but mean and std are for {given}")
    spread = np.full(max(given, channels), std)
    return np.array([1 / (255 * spread), -np.array(mean) / spread], np.float32)[..., None, None]


@helper
def _fill_row(address: int, step: int, scale: float, offset: float, row: Any) -> None:
    pixels = pointer_at(address)
    for x in range(len(row)):
        row[x] = np.float32(pixels[x * step]) * scale + offset


@compiled(
    numba.void(read_only(numba.uint8, 3, "A"), *[read_only(numba.float32, 1)] * 2, numba.float32[:, :, ::1])
)
def _fill(planes: Any, scales: Any, offsets: Any, result: Any) -> None:
    plane, line, step = planes.strides
    for channel in range(len(result)):
        scale, offset = scales[channel], offsets[channel]
        for y in range(result.shape[1]):
            address = np.intp(planes.ctypes.data) + channel % len(planes) * plane + y * line
            # A constant step lets the compiler use vector instructions.
            if step == 1:
                _fill_row(address, 1, scale, offset, result[channel, y])
            elif step == -1:
                _fill_row(address, -1, scale, offset, result[channel, y])
            elif step == 3:
                _fill_row(address, 3, scale, offset, result[channel, y])
            else:
                _fill_row(address, step, scale, offset, result[channel, y])
