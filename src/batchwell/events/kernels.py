"""The loops of `VoxelGrid`, compiled by Numba."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from batchwell.libraries.compiled import compiled, helper, intrinsic, ir, numba

_ONE = np.float32(1)
_AHEAD = 12  # events; the loop is bound by cache misses, so it asks for their cells early


@compiled()
def spread(
    grid: Any, x: Any, y: Any, positive: Any, times: Any, last_bin: float, span: float, truncate: bool
) -> None:
    """Overwrite `grid` with the events' trilinear weights. `span` of time maps onto bins 0 to `last_bin`."""
    bins, height, width = grid.shape
    cells = grid.reshape(-1)
    cleared = 0  # bins
    one, line, plane = np.uintp(1), np.uintp(width), np.uintp(height * width)
    for event in range(len(times)):
        at_t = np.float32((times[event] - times[0]) * last_bin / span)
        at_y, at_x = y[event], x[event]
        sign = np.float32(2 * positive[event] - 1)
        while cleared < bins and cleared <= at_t + 2:  # just before use, so that the bin is still in cache
            grid[cleared] = 0
            cleared += 1
        if (
            (at_t >= 0)
            & (at_t < bins - 1)
            & (at_y >= 0)
            & (at_y < height - 1)
            & (at_x >= 0)
            & (at_x < width - 1)
        ):
            # All eight cells are within the grid, so nothing needs a check.
            t, row, column = np.int32(at_t), np.int32(at_y), np.int32(at_x)
            early, late = sign * _share(t, at_t), sign * _share(t + 1, at_t)
            upper, lower = _share(row, at_y), _share(row + 1, at_y)
            left, right = _share(column, at_x), _share(column + 1, at_x)
            first = np.uintp((t * height + row) * width + column)
            soon = min(event + _AHEAD, len(times) - 1)
            ahead = np.uintp((t * height + np.int32(y[soon])) * width + np.int32(x[soon]))
            for step in (np.uintp(0), line, plane, plane + line):
                _prefetch(cells.ctypes.data + 4 * np.intp(ahead + step))
            cells[first] += early * upper * left
            cells[first + one] += early * upper * right
            cells[first + line] += early * lower * left
            cells[first + line + one] += early * lower * right
            first += plane
            cells[first] += late * upper * left
            cells[first + one] += late * upper * right
            cells[first + line] += late * lower * left
            cells[first + line + one] += late * lower * right
        elif -2 < at_t < bins and -2 < at_y < height and -2 < at_x < width:  # NaN is in neither case
            # Near an edge, where some of the cells lie outside.
            if truncate:
                low_t, low_y, low_x = int(at_t), int(at_y), int(at_x)
            else:
                low_t, low_y, low_x = math.floor(at_t), math.floor(at_y), math.floor(at_x)
            for i in range(max(low_t, 0), min(low_t + 2, bins)):
                for j in range(max(low_y, 0), min(low_y + 2, height)):
                    for k in range(max(low_x, 0), min(low_x + 2, width)):
                        grid[i, j, k] += sign * _share(i, at_t) * _share(j, at_y) * _share(k, at_x)
    grid[cleared:] = 0


@intrinsic
def _prefetch(typing_context: Any, address: Any) -> Any:
    """A hint to the processor. No address can make it fault."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        for_writing, keep_close, data = number(1), number(3), number(1)
        builder.call(hint, [builder.inttoptr(arguments[0], pointer), for_writing, keep_close, data])
        return context.get_dummy_value()

    return numba.void(numba.intp), generate


@helper
def _share(cell: Any, coordinate: Any) -> Any:
    """The weight of one cell along one axis."""
    return _ONE - abs(np.float32(cell) - coordinate)


@compiled(fastmath={"reassoc"})  # lets the sums use vector registers
def standardize(cells: Any) -> None:
    """Give the non-zero cells mean 0 and unbiased deviation 1, in place."""
    count, total = 0, 0.0
    for at in range(len(cells)):
        count += cells[at] != 0
        total += cells[at]
    if not count:
        return
    mean, squares = total / count, 0.0
    for at in range(len(cells)):
        squares += (cells[at] - mean) ** 2 if cells[at] != 0 else 0.0
    scale = 1.0
    if squares > 0 and count > 1:
        scale = 1 / math.sqrt(squares / (count - 1))
    for at in range(len(cells)):
        cells[at] = (cells[at] - mean) * scale if cells[at] != 0 else 0.0
