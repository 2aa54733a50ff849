"""The loops of `VoxelGrid`, compiled by Numba."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

_ONE = np.float32(1)


def _compiled(**options: Any) -> Callable[[Any], Any]:
    def decorate(function: Any) -> Any:
        try:
            return numba.njit(function, nogil=True, cache=True, **options)
        except RuntimeError:  # no writable folder for the compiled code
            return numba.njit(function, nogil=True, **options)

    return decorate


@_compiled()
def spread(
    grid: Any, x: Any, y: Any, positive: Any, times: Any, last_bin: float, span: float, truncate: bool
) -> None:
    bins, height, width = grid.shape
    for event in range(len(times)):
        at_t, at_y, at_x = np.float32((times[event] - times[0]) * last_bin / span), y[event], x[event]
        if not (-2 < at_t < bins and -2 < at_y < height and -2 < at_x < width):  # also drops NaN
            continue
        if truncate:
            low_t, low_y, low_x = int(at_t), int(at_y), int(at_x)
        else:
            low_t, low_y, low_x = math.floor(at_t), math.floor(at_y), math.floor(at_x)
        sign = np.float32(2 * positive[event] - 1)
        left = _ONE - abs(np.float32(low_x) - at_x)
        right = _ONE - abs(np.float32(low_x + 1) - at_x)
        for t in (low_t, low_t + 1):
            in_bin = sign * (_ONE - abs(np.float32(t) - at_t))
            for row in (low_y, low_y + 1):
                if 0 <= t < bins and 0 <= row < height:
                    in_row = in_bin * (_ONE - abs(np.float32(row) - at_y))
                    if low_x >= 0:
                        grid[np.uintp(t), np.uintp(row), np.uintp(low_x)] += in_row * left
                    if 0 <= low_x + 1 < width:
                        grid[np.uintp(t), np.uintp(row), np.uintp(low_x + 1)] += in_row * right


@_compiled(fastmath={"reassoc"})  # lets the sums use vector registers
def standardize(cells: Any) -> None:
    count, total = 0, 0.0
    for at in range(len(cells)):
        count += cells[at] != 0
        total += cells[at]
    if not count:
        return
    mean, squares = total / count, 0.0
    for at in range(len(cells)):
        squares += (cells[at] - mean) ** 2 if cells[at] != 0 else 0.0
    scale = 1 / math.sqrt(squares / (count - 1)) if squares > 0 and count > 1 else 1.0
    for at in range(len(cells)):
        cells[at] = (cells[at] - mean) * scale if cells[at] != 0 else 0.0
