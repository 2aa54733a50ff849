"""Events to a dense grid of time bins."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from batchwell.events.loops import loops

Floats = npt.NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class VoxelGrid:
    """A transform from `{"x", "y", "p", "t"}` to a float32 tensor of shape (bins, height, width).

    The first to the last event's time is scaled onto bins 0 to `bins - 1`. Each event adds its polarity
    (+1 if `p > 0`, else -1) to the eight cells around it, with trilinear weights; cells outside the grid
    are dropped. `normalize` gives the non-zero cells mean 0 and unbiased deviation 1.

    `truncate` finds the lower cell by truncating toward zero in place of flooring, and keeps the weights
    `1 - |cell - coordinate|` even where they are negative. Published DSEC models were trained that way.
    """

    bins: int
    height: int
    width: int
    normalize: bool = True
    truncate: bool = False

    def __post_init__(self) -> None:
        if not all(isinstance(side, int | np.integer) and side > 0 for side in self.shape):
            raise ValueError(f"bins, height and width must be positive integers, not {self.shape}")
        loops()  # once here, and not in every forked worker of every epoch

    @property
    def shape(self) -> tuple[int, int, int]:
        """(bins, height, width)."""
        return self.bins, self.height, self.width

    def __call__(self, events: Mapping[str, Any]) -> torch.Tensor:
        grid = np.empty(self.shape, np.float32)
        self.fill(grid, events)
        return torch.from_numpy(grid)

    def fill(self, grid: Floats, events: Mapping[str, Any]) -> None:
        """Overwrite `grid`, a contiguous float32 array of this shape."""
        if grid.shape != self.shape or grid.dtype != np.float32 or not grid.flags.c_contiguous:
            raise ValueError(f"the grid must be a contiguous float32 array of shape {self.shape}")
        x, y = (np.ascontiguousarray(events[name], np.float32) for name in "xy")
        positive, times = np.asarray(events["p"]) > 0, np.asarray(events["t"])
        if not x.shape == y.shape == positive.shape == times.shape == (x.size,):
            shapes = ", ".join(str(each.shape) for each in (x, y, positive, times))
            raise ValueError(f"x, y, p and t must be columns of one length, not of shapes {shapes}")
        times = np.ascontiguousarray(times, np.float64 if times.dtype.kind == "f" else np.int64)
        if not len(times):
            grid.fill(0)
            return
        span = float(times[-1] - times[0]) or math.inf  # equal times all fall into bin 0
        loops().spread(grid, x, y, positive, times, float(self.bins - 1), span, bool(self.truncate))
        if self.normalize:
            loops().standardize(grid.reshape(-1))
