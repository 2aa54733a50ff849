"""A batch of masks through each one's moves, on the device that holds it.

Every pixel of the result is traced back to the one that it comes from, for all masks at once.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from batchwell.augment.plan import Size
from batchwell.augment.targets.masks import OUTSIDE, Lookup, Places, Resampling, checked_fill, passes_for
from batchwell.augment.targets.moves import Move

_MOST_AT_ONCE = 1 << 23  # pixels; each needs some 50 bytes while it is traced
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_STILL = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)


def moved_stack(masks: Tensor, journeys: Sequence[Sequence[Move]], size: Size) -> Tensor:
    """For images x planes x height x width of any type, and the moves of each image, which end at `size`."""
    step = max(_MOST_AT_ONCE // (size[0] * size[1]), 1)
    parts = [
        _moved(masks[start : start + step], journeys[start : start + step], size)
        for start in range(0, len(masks), step)
    ]
    return torch.cat(parts).view(masks.dtype)


class _Trace:
    """For each pixel of the results: where it lies so far back, and which pass has filled it, if any."""

    def __init__(self, count: int, size: Size, device: torch.device) -> None:
        self.device = device
        self.y = torch.arange(size[0], device=device).view(1, -1, 1).expand(count, -1, 1)
        self.x = torch.arange(size[1], device=device).view(1, 1, -1).expand(count, 1, -1)
        self.filled: list[tuple[Tensor, list[float]]] = []
        """Last pass first: the pixels that come from outside, and each mask's fill for them."""

    def look_up(self, lookups: list[Lookup]) -> None:
        """Back through one lookup for each mask."""
        y = self._found([lookup.rows for lookup in lookups], self.y)
        x = self._found([lookup.columns for lookup in lookups], self.x)
        if any(lookup.fill is not None for lookup in lookups):
            self.filled.append(((y == OUTSIDE) | (x == OUTSIDE), [lookup.fill or 0 for lookup in lookups]))
        self.y, self.x = y.clamp(min=0), x.clamp(min=0)

    def resample(self, resamplings: list[Resampling], sizes: list[Size]) -> None:
        """Back through one warp for each mask, with the arithmetic of the pictures' warps."""
        rows = [(*each.matrix, *size) for each, size in zip(resamplings, sizes, strict=True)]
        a, b, c, d, e, f, height, width = self._uploaded(np.array(rows, np.float32)).T[..., None, None]
        x, y = self.x.float() + 0.5, self.y.float() + 0.5
        x, y = (a * x + (b * y + c)).floor_(), (d * x + (e * y + f)).floor_()
        is_outside = (x < 0) | (x >= width) | (y < 0) | (y >= height)
        self.filled.append((is_outside, [each.fill for each in resamplings]))
        self.y, self.x = y.masked_fill_(is_outside, 0).long(), x.masked_fill_(is_outside, 0).long()

    def _found(self, tables: list[Places], places: Tensor) -> Tensor:
        padded = np.zeros((len(tables), max(map(len, tables))), np.int64)
        for row, table in zip(padded, tables, strict=True):
            row[: len(table)] = table
        return self._uploaded(padded).gather(1, places.flatten(1)).view(places.shape)

    def _uploaded(self, values: Places) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)


def _moved(masks: Tensor, journeys: Sequence[Sequence[Move]], size: Size) -> Tensor:
    """As integers of the same width, since torch cannot gather every type."""
    count, planes, _, width = masks.shape
    trace = _traced(journeys, size, masks.device)
    bits = masks.view(_INTEGERS[masks.element_size()])
    places = (trace.y * width + trace.x).view(count, 1, -1).expand(-1, planes, -1)
    result = bits.flatten(2).gather(2, places).view(count, planes, *size)
    for is_outside, fills in reversed(trace.filled):  # a later pass fills over an earlier one
        values = _as_values(fills, masks.dtype).view(bits.dtype).to(masks.device, non_blocking=True)
        result = torch.where(is_outside[:, None], values.view(-1, 1, 1, 1), result)
    return result


def _traced(journeys: Sequence[Sequence[Move]], size: Size, device: torch.device) -> _Trace:
    trace, sizes = _Trace(len(journeys), size, device), [size] * len(journeys)
    for passes in itertools.zip_longest(*(passes_for(moves)[::-1] for moves in journeys)):
        # Each mask goes through both kinds of pass. One that is not its own leaves it as it is.
        if any(isinstance(each, Resampling) for each in passes):
            still = Resampling(_STILL, 0)
            trace.resample([each if isinstance(each, Resampling) else still for each in passes], sizes)
        if any(isinstance(each, Lookup) for each in passes):
            lookups = [_as_lookup(each, size) for each, size in zip(passes, sizes, strict=True)]
            trace.look_up(lookups)
            sizes = [lookup.source_size for lookup in lookups]
    return trace


def _as_lookup(each: Lookup | Resampling | None, size: Size) -> Lookup:
    if isinstance(each, Lookup):
        return each
    return Lookup(size, np.arange(size[0]), np.arange(size[1]))


def _as_values(fills: list[float], dtype: torch.dtype) -> Tensor:
    if not dtype.is_floating_point:
        for fill in set(fills):
            checked_fill(fill, torch.empty(0, dtype=dtype, device="cpu").numpy().dtype)
    return torch.tensor(fills, dtype=torch.float64, device="cpu").to(dtype)
