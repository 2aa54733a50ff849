"""Samples that are several rows in a row, counted through all files."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell.base.blocks import Blocks
from batchwell.hdf5.api.bands import Band
from batchwell.storage.block_cache import Numbers

_BLOCK_OVER_SHARED = 8  # a block has so many rows for each that it shares with the next


@dataclass(frozen=True, slots=True)
class SlidingWindow:
    """Sample i is `length` rows from row `i * stride` on."""

    length: int
    stride: int

    @staticmethod
    def of(window: Any, stride: Any) -> SlidingWindow | None:
        """From the arguments of `Rows`."""
        if window is None:
            if stride != 1:
                raise ValueError("stride needs window=")
            return None
        for name, value in (("window", window), ("stride", stride)):
            if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
                raise ValueError(f"{name} must be an int from 1 up, not {value!r}")
        return SlidingWindow(int(window), int(stride))

    @property
    def overlaps(self) -> bool:
        """Whether neighbouring samples have rows in common."""
        return self.length > self.stride

    def count(self, rows: int) -> int:
        """How many whole windows so many rows have."""
        return max((rows - self.length) // self.stride + 1, 0)

    def rows(self, indices: Numbers) -> Numbers:
        """All rows of these samples, one sample after another."""
        rows: Numbers = np.add.outer(indices * self.stride, np.arange(self.length))
        return rows.reshape(-1)

    def blocks(self, starts: Numbers, bands: Sequence[Band]) -> Blocks:
        """A window goes with the file of its first row. `starts` has each file's first, and the end."""
        first_samples = np.minimum(-(-starts // self.stride), self.count(int(starts[-1])))
        per_block, sample_bytes = zip(*map(self._block_in, bands), strict=True)
        return Blocks(np.diff(first_samples), per_block, sample_bytes)

    def _block_in(self, band: Band) -> tuple[int, float]:
        """Its samples, and the bytes of each. The last windows reach into the next block's chunks."""
        shared = math.ceil((self.length - 1) / band.rows) * band.rows
        samples = math.ceil(max(_BLOCK_OVER_SHARED * shared, band.rows) / self.stride)
        rows = min(self.stride + shared / samples, shared + band.rows)
        return samples, rows * band.row_bytes
