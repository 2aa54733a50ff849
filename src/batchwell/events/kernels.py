"""The loops of `VoxelGrid` and of rectification, compiled by Numba."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from batchwell.libraries.compiled import compiled, helper, intrinsic, ir, numba

_ONE = np.float32(1)
_AHEAD = 48  # events; the loops are bound by cache misses, so they ask for memory early
_RUN = 1024  # events whose weights are computed together, in vector registers
_OUTSIDE = -1


@compiled()
def rectify(table: Any, x: Any, y: Any, new_x: Any, new_y: Any) -> bool:
    """Look each pixel up in `table`. False if one lies outside."""
    height, width, _ = table.shape
    for event in range(len(x)):
        soon = np.uintp(min(event + _AHEAD, len(x) - 1))
        _prefetch(np.intp(table.ctypes.data) + 8 * (np.intp(y[soon]) * width + np.intp(x[soon])))
        row, column = np.uintp(y[event]), np.uintp(x[event])  # a negative one becomes huge
        if row >= np.uintp(height) or column >= np.uintp(width):  # Numba compares mixed signs as floats
            return False
        new_x[event], new_y[event] = table[row, column, 0], table[row, column, 1]
    return True


@compiled()
def spread(
    grid: Any, x: Any, y: Any, positive: Any, times: Any, last_bin: float, span: float, truncate: bool
) -> None:
    """Overwrite `grid` with the events' trilinear weights. `span` of time maps onto bins 0 to `last_bin`.

    Events come in the order of time, so they fall into the same two bins for long. Those two are kept in
    `pair` with their cells side by side, where an event touches two cache lines in place of four.
    """
    bins, height, width = grid.shape
    pair = np.zeros((height, width, 2), np.float32)
    open_bin = 0  # the earlier of the two; those before it are in `grid`
    at_t, firsts = np.empty(_RUN, np.float32), np.zeros(_RUN + _AHEAD, np.intp)
    weights = np.empty((_RUN, 8), np.float32)
    line = 8 * width  # bytes
    for start in range(0, len(times), _RUN):
        run = slice(start, start + _RUN)
        run_x, run_y, run_positive, run_times = x[run], y[run], positive[run], times[run]
        for event in range(len(run_times)):
            at_t[event] = (run_times[event] - times[0]) * last_bin / span
        _weigh(grid.shape, at_t, run_y, run_x, run_positive, firsts, weights)
        for event in range(len(run_times)):
            while open_bin + 1 <= at_t[event] and open_bin < bins - 1:
                _close_bin(pair, grid[open_bin])
                open_bin += 1
            if firsts[event] == _OUTSIDE or at_t[event] < open_bin:
                point = at_t[event], run_y[event], run_x[event]
                _add_cell_by_cell(grid, pair, open_bin, point, _sign(run_positive[event]), truncate)
                continue
            soon = pair.ctypes.data + firsts[event + _AHEAD]
            _prefetch(soon)
            _prefetch(soon + line)
            cells, shares = pair.ctypes.data + firsts[event], weights.ctypes.data + 32 * event
            _add_four(cells, shares)
            _add_four(cells + line, shares + 16)
    for number in range(open_bin, bins):
        _close_bin(pair, grid[number])


@compiled()
def _weigh(shape: Any, at_t: Any, y: Any, x: Any, positive: Any, firsts: Any, weights: Any) -> None:
    """Each event's weights, and its first cell's byte in `pair`: `_OUTSIDE` if any cell lies outside."""
    bins, height, width = shape
    for event in range(len(x)):
        when, at_y, at_x = at_t[event], y[event], x[event]
        is_inside = (when >= 0) & (when < bins - 1) & (at_y >= 0) & (at_y < height - 1)
        is_inside &= (at_x >= 0) & (at_x < width - 1)
        t, row, column = np.floor(when), np.floor(at_y), np.floor(at_x)
        first = 8 * (np.int32(row) * width + np.int32(column))
        firsts[event] = first if is_inside else _OUTSIDE
        sign = _sign(positive[event])
        early, late = sign * _share(t, when), sign * _share(t + _ONE, when)
        left, right = _share(column, at_x), _share(column + _ONE, at_x)
        for at, along_y in ((0, _share(row, at_y)), (4, _share(row + _ONE, at_y))):
            weights[event, at], weights[event, at + 1] = early * along_y * left, late * along_y * left
            weights[event, at + 2], weights[event, at + 3] = early * along_y * right, late * along_y * right


@compiled()
def _close_bin(pair: Any, plane: Any) -> None:
    """Move the earlier bin of `pair` into `plane`. The later one takes its place."""
    both, cells = pair.reshape(-1), plane.reshape(-1)
    for at in range(len(cells)):
        cells[at], both[2 * at], both[2 * at + 1] = both[2 * at], both[2 * at + 1], 0


@compiled()
def _add_cell_by_cell(grid: Any, pair: Any, open_bin: int, point: Any, sign: Any, truncate: bool) -> None:
    """For an event near an edge, or out of order."""
    bins, height, width = grid.shape
    at_t, at_y, at_x = point
    if not (-2 < at_t < bins and -2 < at_y < height and -2 < at_x < width):  # as with NaN
        return
    if truncate:
        low_t, low_y, low_x = int(at_t), int(at_y), int(at_x)
    else:
        low_t, low_y, low_x = math.floor(at_t), math.floor(at_y), math.floor(at_x)
    for i in range(max(low_t, 0), min(low_t + 2, bins)):
        for j in range(max(low_y, 0), min(low_y + 2, height)):
            for k in range(max(low_x, 0), min(low_x + 2, width)):
                weight = sign * _share(i, at_t) * _share(j, at_y) * _share(k, at_x)
                if i < open_bin:
                    grid[i, j, k] += weight
                else:
                    pair[j, k, i - open_bin] += weight


@intrinsic
def _add_four(typing_context: Any, target: Any, source: Any) -> Any:
    """Add the four floats at one address to those at another, in one instruction."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        four = ir.VectorType(ir.FloatType(), 4).as_pointer()
        to, source = (builder.inttoptr(address, four) for address in arguments)
        builder.store(builder.fadd(builder.load(to, align=4), builder.load(source, align=4)), to, align=4)
        return context.get_dummy_value()

    return numba.void(numba.intp, numba.intp), generate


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
def _sign(is_positive: Any) -> Any:
    return _ONE if is_positive else -_ONE


@helper
def _share(cell: Any, coordinate: Any) -> Any:
    """The weight of one cell along one axis."""
    return _ONE - abs(np.float32(cell) - coordinate)


@compiled(fastmath={"reassoc"})  # lets the sums use vector registers
def standardize(cells: Any) -> None:
    """Give the non-zero cells mean 0 and unbiased deviation 1, in place."""
    guess = 0.0  # of the mean. Summing around it keeps the deviation of equal cells at exactly 0
    for cell in cells:
        if cell != 0:
            guess = np.float64(cell)
            break
    count, total, squares = 0, 0.0, 0.0
    for at in range(len(cells)):
        difference = cells[at] - guess if cells[at] != 0 else 0.0
        count += cells[at] != 0
        total += difference
        squares += difference * difference
    if not count:
        return
    mean, squares = guess + total / count, squares - total * total / count
    scale = 1.0
    if squares > 0 and count > 1:
        scale = 1 / math.sqrt(squares / (count - 1))
    for at in range(len(cells)):
        cells[at] = (cells[at] - mean) * scale if cells[at] != 0 else 0.0
