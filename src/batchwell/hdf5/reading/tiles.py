"""Laying chunks, or pieces of them, side by side."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from batchwell.hdf5.reading.reader import Array, direct_target


def untile(
    tiles: Array, dtype: np.dtype[Any], grid: tuple[int, ...], sides: tuple[int, ...], out: Array
) -> None:
    """Fill `out` from a grid of tiles that lie one after the other. They may reach past its edges."""
    padded = tuple(map(operator.mul, grid, sides))
    flat = tiles.reshape(-1).view(np.uint8)
    # Only the axes up to the last one with several tiles need rearranging.
    rank = max((axis + 1 for axis, count in enumerate(grid) if count > 1), default=0)
    if math.prod(sides[: max(rank - 1, 0)]) == 1:
        whole = flat.view(dtype).reshape(padded)  # already in order
    else:
        whole = direct_target(out, dtype) if padded == out.shape else np.empty(padded, dtype)
        # What is adjacent on both sides moves as one item: NumPy is slow at short inner loops.
        run = np.dtype((np.void, math.prod(sides[rank - 1 :]) * dtype.itemsize))
        runs = flat.view(run).reshape(*grid[:rank], *sides[: rank - 1], 1)
        runs = runs.transpose([axis + half for axis in range(rank) for half in (0, rank)])
        whole.reshape(-1).view(np.uint8).view(run).reshape(runs.shape)[...] = runs
    if whole is not out:
        out[...] = whole[tuple(map(slice, out.shape))]
