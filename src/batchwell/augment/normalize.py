"""uint8 pixels to the float tensor that a model takes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from batchwell.augment.arguments import check_inplace
from batchwell.augment.plan import Output, Plan
from batchwell.augment.step import Step

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Normalize(Step):
    """uint8 height x width x channels in; out, `(pixel / 255 - mean) / std` as a channels-first tensor.

    `dtype` is float32, float16 or bfloat16. With `channels_last`, the shape is the same, and batches lie in
    memory as `torch.channels_last`. The result is always new, whatever `inplace` says.
    """

    # For those that were pickled before these options existed, as in a failure report.
    dtype = torch.float32
    channels_last = False

    def __init__(
        self,
        mean: float | Sequence[float],
        std: float | Sequence[float],
        inplace: bool = False,
        *,
        dtype: torch.dtype = torch.float32,
        channels_last: bool = False,
    ) -> None:
        check_inplace(inplace)
        self.mean = tuple(np.asarray(mean, float).ravel().tolist())
        self.std = tuple(np.asarray(std, float).ravel().tolist())
        self.dtype = dtype
        self.channels_last = channels_last
        lengths = {len(self.mean), len(self.std)} - {1}
        if len(lengths) > 1 or 0 in lengths:
            raise ValueError("mean and std must each be one number, or one per channel")
        if not np.isfinite(self.mean + self.std).all() or min(self.std) <= 0:
            raise ValueError(f"mean must be finite and std above 0, not {mean!r} and {std!r}")
        if max(self.mean) > 1:
            raise ValueError(f"mean and std are on the 0..1 scale; divide {mean!r} and {std!r} by 255")
        if dtype not in _DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(map(str, _DTYPES))}, not {dtype!r}")

    def _extend(self, plan: Plan) -> Plan:
        return plan.ending_in(_output(self.mean, self.std, plan.channels, self.dtype, self.channels_last))

    def _ends_in_tensors(self) -> bool:
        return True


@lru_cache(maxsize=64)
def _output(
    mean: tuple[float, ...], std: tuple[float, ...], channels: int, dtype: torch.dtype, channels_last: bool
) -> Output:
    """A grey image is repeated to as many channels as `mean` has."""
    given = max(len(mean), len(std))
    if given != channels and 1 not in (given, channels):
        raise ValueError(f"the image has {channels} channels, but mean and std are for {given}")
    spread = np.full(max(given, channels), std)
    scale, offset = 1 / (255 * spread), -np.array(mean) / spread
    return Output(tuple(scale.tolist()), tuple(offset.tolist()), dtype, channels_last)
