"""Events to a dense grid of time bins."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

Floats = npt.NDArray[np.float32]
Flags = npt.NDArray[np.bool_]
Times = npt.NDArray[np.int64] | npt.NDArray[np.float64]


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
        _kernels()  # once here, and not in every forked worker of every epoch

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
        spread, standardize = _kernels()
        span = float(times[-1] - times[0]) or math.inf  # equal times all fall into bin 0
        spread(grid, x, y, positive, times, float(self.bins - 1), span, bool(self.truncate))
        if self.normalize:
            standardize(grid.reshape(-1))


@functools.cache
def _kernels() -> tuple[Callable[..., None], Callable[[Floats], None]]:
    """`spread` and `standardize`: compiled by Numba where that is installed."""
    if importlib.util.find_spec("numba") is None:
        return spread_with_numpy, standardize_with_numpy
    compiled = importlib.import_module("batchwell.events.kernels")
    grid, column = np.zeros((1, 1, 1), np.float32), np.zeros(1, np.float32)
    compiled.spread(grid, column, column, column > 0, np.zeros(1, np.int64), 0.0, 1.0, False)  # compiles
    compiled.standardize(column)
    return compiled.spread, compiled.standardize


def spread_with_numpy(
    grid: Floats,
    x: Floats,
    y: Floats,
    positive: Flags,
    times: Times,
    last_bin: float,
    span: float,
    truncate: bool,
) -> None:
    """The arithmetic of `kernels.spread`, in the same order."""
    points = np.stack([((times - times[0]) * last_bin / span).astype(np.float32), y, x], axis=1)
    near = ((points > -2) & (points < grid.shape)).all(axis=1)
    points = points[near]
    signs = np.where(positive[near], np.float32(1), np.float32(-1))
    corners = np.array(list(itertools.product((0, 1), repeat=3)), np.float32)
    lower_cell = np.trunc if truncate else np.floor
    cells = lower_cell(points)[:, None] + corners
    shares = 1 - np.abs(cells - points[:, None])
    weights = signs[:, None] * shares[..., 0] * shares[..., 1] * shares[..., 2]
    inside = ((cells >= 0) & (cells < grid.shape)).all(axis=2)
    grid.fill(0)
    flat_cells = np.ravel_multi_index(cells[inside].astype(np.intp).T, grid.shape)
    np.add.at(grid.reshape(-1), flat_cells, weights[inside])


def standardize_with_numpy(cells: Floats) -> None:
    """The arithmetic of `kernels.standardize`."""
    used = cells != 0
    values = cells[used].astype(np.float64)
    if len(values):
        deviation = values.std(ddof=1) if len(values) > 1 else 0.0
        cells[used] = (values - values.mean()) / (deviation or 1.0)
