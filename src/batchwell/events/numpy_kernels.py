"""The functions of `kernels`, for where Numba is not installed."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float32]
Flags = npt.NDArray[np.bool_]
Times = npt.NDArray[np.int64] | npt.NDArray[np.float64]
Pixels = npt.NDArray[Any]


def rectify(table: Floats, x: Pixels, y: Pixels, new_x: Floats, new_y: Floats) -> bool:
    """Look each pixel up in `table`. False if one lies outside."""
    height, width, _ = table.shape
    if not ((x >= 0) & (x < width) & (y >= 0) & (y < height)).all():
        return False
    pixels = y.astype(np.intp) * width + x.astype(np.intp)
    points = table.reshape(-1).view(np.complex64).take(pixels)  # x and y in one look-up
    new_x[:], new_y[:] = points.real, points.imag
    return True


def spread(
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


def standardize(cells: Floats) -> None:
    """The arithmetic of `kernels.standardize`."""
    used = cells != 0
    values = cells[used].astype(np.float64)
    if len(values):
        deviation = values.std(ddof=1) if len(values) > 1 else 0.0
        cells[used] = (values - values.mean()) / (deviation or 1.0)
