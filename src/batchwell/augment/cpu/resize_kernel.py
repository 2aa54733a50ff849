"""The compiled separable resize: down the columns, then along the rows, in float32 with one rounding."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from batchwell.libraries.compiled import (
    cgutils,
    compiled,
    helper,
    intrinsic,
    ir,
    numba,
    pointer_at,
    read_only,
)

_LANES = 4  # a pixel's channels are summed as one vector
_ROWS = 4  # rows that go through the horizontal pass together, sharing each weight
_Window = numba.types.UniTuple(numba.float64, 2)
_Taps = numba.types.Tuple([numba.intp[::1], numba.float32[:, ::1]])


@helper
def _filter(distance: float, cubic: bool, a: float) -> float:
    """A triangle, or Keys' cubic kernel with the parameter `a`."""
    distance = abs(distance)
    if not cubic:
        return max(1 - distance, 0.0)
    if distance < 1:
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1
    if distance < 2:
        return a * (((distance - 5) * distance + 8) * distance - 4)
    return 0.0


@compiled(_Taps(numba.intp, _Window, numba.intp, numba.boolean))
def antialiased_taps(length: int, window: Any, count: int, cubic: bool) -> Any:
    """For each of `count` outputs: its first input, and the same number of weights, padded with zeros.

    The outputs cover `window`, which may begin and end between pixels.
    """
    step = (window[1] - window[0]) / count
    stretch = max(step, 1.0)
    reach = stretch * (2 if cubic else 1)
    taps = min(math.ceil(2 * reach), length)
    firsts, weights = np.empty(count, np.intp), np.empty((count, taps), np.float32)
    for output in range(count):
        centre = window[0] + (output + 0.5) * step
        first = firsts[output] = max(min(math.floor(centre - reach + 0.5), length - taps), 0)
        total = 0.0
        for tap in range(taps):
            weights[output, tap] = _filter((first + tap + 0.5 - centre) / stretch, cubic, -0.5)  # as Pillow
            total += weights[output, tap]
        for tap in range(taps):
            weights[output, tap] /= total
    return firsts, weights


@compiled(_Taps(numba.intp, numba.intp, numba.boolean))
def plain_taps(length: int, count: int, cubic: bool) -> Any:
    """As `antialiased_taps`, for torch's resize without antialiasing, which repeats the outermost pixels."""
    reach = 2 if cubic else 1
    taps = min(2 * reach, length)
    firsts, weights = np.empty(count, np.intp), np.zeros((count, taps), np.float32)
    for output in range(count):
        centre = (output + 0.5) * length / count
        nearest = math.floor(centre - reach + 0.5)
        first = firsts[output] = max(min(nearest, length - taps), 0)
        for place in range(nearest, nearest + 2 * reach):
            tap = min(max(place, 0), length - 1) - first
            weights[output, tap] += _filter(place + 0.5 - centre, cubic, -0.75)
    return firsts, weights


@intrinsic
def _weigh_pixels(
    typing_context: Any, source: Any, line: Any, step: Any, weights: Any, taps: Any, target: Any, gap: Any
) -> Any:
    """One output pixel in each of `_ROWS` rows, as four bytes. Arguments are addresses and byte distances.

    Numba does not turn a loop over three channels into vector instructions, so this is written in them.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, line, step, weights, taps, target, gap = arguments
        floats, integers, octets = (
            ir.VectorType(kind, _LANES) for kind in (ir.FloatType(), ir.IntType(32), ir.IntType(8))
        )

        def pointer(kind: Any, base: Any, count: Any, distance: Any) -> Any:
            return builder.inttoptr(builder.add(base, builder.mul(count, distance)), kind.as_pointer())

        def all_lanes(value: float) -> Any:
            return floats([value] * _LANES)

        number = taps.type
        sums = [cgutils.alloca_once_value(builder, all_lanes(0.5)) for _ in range(_ROWS)]
        with cgutils.for_range(builder, taps) as loop:
            weight = builder.load(pointer(ir.FloatType(), weights, loop.index, number(4)))
            weight = builder.insert_element(all_lanes(0), weight, ir.IntType(32)(0))
            weight = builder.shuffle_vector(weight, weight, integers([0] * _LANES))
            pixel = builder.add(source, builder.mul(loop.index, step))
            for row, total in enumerate(sums):
                values = builder.load(pointer(floats, pixel, number(row), line), align=4)
                builder.store(builder.fadd(builder.load(total), builder.fmul(values, weight)), total)
        for row, total in enumerate(sums):
            value = builder.fptosi(builder.load(total), integers)
            for comparison, limit in ((">", integers([0] * _LANES)), ("<", integers([255] * _LANES))):
                value = builder.select(builder.icmp_signed(comparison, value, limit), value, limit)
            builder.store(builder.trunc(value, octets), pointer(octets, target, number(row), gap), align=1)
        return context.get_dummy_value()

    return numba.void(*[numba.intp] * 7), generate


@helper
def _weigh_rows(address: int, line: int, weights: Any, target: Any, length: int) -> None:
    first, share = pointer_at(address), weights[0]
    if len(weights) % 2:
        for at in range(length):
            target[at] = share * np.float32(first[at])
    else:
        second, other = pointer_at(address + line), weights[1]
        for at in range(length):
            target[at] = share * np.float32(first[at]) + other * np.float32(second[at])
    for tap in range(2 - len(weights) % 2, len(weights), 2):
        first, second = pointer_at(address + tap * line), pointer_at(address + (tap + 1) * line)
        share, other = weights[tap], weights[tap + 1]
        for at in range(length):
            target[at] += share * np.float32(first[at]) + other * np.float32(second[at])


@compiled(numba.void(read_only(numba.uint8, 3, "A"), _Taps, _Taps, numba.uint8[:, :, ::1]))
def resize(pixels: Any, row_taps: Any, column_taps: Any, planes: Any) -> None:
    """Fill `planes`, an output for each of the taps. Each row of `pixels` is contiguous."""
    _, width, channels = pixels.shape
    _, new_height, new_width = planes.shape
    tops, row_weights = row_taps
    lefts, column_weights = column_taps
    tall = np.zeros((_ROWS, width * channels + _LANES), np.float32)
    packed = np.empty((_ROWS, new_width), np.uint32)
    start, line, taps = np.intp(pixels.ctypes.data), pixels.strides[0], column_weights.shape[1]
    for top in range(0, new_height, _ROWS):
        rows = min(_ROWS, new_height - top)
        for row in range(rows):
            source = start + tops[top + row] * line
            _weigh_rows(source, line, row_weights[top + row], tall[row], width * channels)
        for x in range(new_width):
            _weigh_pixels(
                np.intp(tall.ctypes.data) + 4 * channels * lefts[x],
                tall.strides[0],
                4 * channels,
                np.intp(column_weights.ctypes.data) + 4 * taps * x,
                taps,
                np.intp(packed.ctypes.data) + 4 * x,
                packed.strides[0],
            )
        for channel in range(channels):
            shift = np.uint32(8 * channel)
            for row in range(rows):
                for x in range(new_width):
                    planes[channel, top + row, x] = np.uint32(packed[row, x] >> shift)
