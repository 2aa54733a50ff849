"""The compiled separable resize: down the columns, then along the rows, in float32 with one rounding.

Four new rows are made at a time, and lie side by side between the passes. So a pixel of all four is one
vector. Numba does not find such vectors by itself, and the two passes are written in LLVM's instructions.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from batchwell.augment.cpu.loops import unpack
from batchwell.libraries.compiled import cgutils, compiled, helper, intrinsic, ir, numba, read_only

LANES = 16
"""The values in a vector: as many as a pixel of four channels has in four rows."""
_BYTES, _INTEGERS = ir.VectorType(ir.IntType(8), LANES), ir.VectorType(ir.IntType(32), LANES)
_FLOATS, _ONE_FLOAT = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.FloatType(), 1)
_WORDS = ir.VectorType(ir.IntType(32), 4)
_Four = numba.types.UniTuple(numba.intp, 4)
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


def _pointer(builder: Any, kind: Any, address: Any, count: Any, distance: Any) -> Any:
    """To the `kind` of value that lies `count` times `distance` bytes after `address`."""
    return builder.inttoptr(builder.add(address, builder.mul(count, distance)), kind.as_pointer())


def _shuffled(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """These lanes of two vectors that are laid end to end."""
    chosen = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(chosen))(chosen))


def _weighted_sums(builder: Any, kind: Any, start: float, arguments: Any) -> list[Any]:
    """Four vectors: each is `start` plus, for each tap, a weight times a vector of `kind`."""
    sources, step, weights, taps = arguments[:4]
    sums = [cgutils.alloca_once_value(builder, _FLOATS([start] * LANES)) for _ in range(4)]
    with cgutils.for_range(builder, taps) as tap:
        for number, total in enumerate(sums):
            source, own_weights = (builder.extract_value(each, number) for each in (sources, weights))
            values = builder.load(_pointer(builder, kind, source, tap.index, step), align=1)
            if kind is _BYTES:
                values = builder.uitofp(values, _FLOATS)
            weight = builder.load(_pointer(builder, _ONE_FLOAT, own_weights, tap.index, step.type(4)))
            weighted = builder.fmul(values, _shuffled(builder, weight, weight, [0] * LANES))
            builder.store(builder.fadd(builder.load(total), weighted), total)
    return [builder.load(total) for total in sums]


def _interleaved(builder: Any, vectors: list[Any]) -> Any:
    """One vector of four: the first lane of each, then the second of each, and so on."""
    count = vectors[0].type.count
    front = _shuffled(builder, vectors[0], vectors[1], range(2 * count))
    back = _shuffled(builder, vectors[2], vectors[3], range(2 * count))
    lanes = [count * vector + lane for lane in range(count) for vector in range(4)]
    return _shuffled(builder, front, back, lanes)


@intrinsic
def _weigh_down(typing_context: Any, sources: Any, step: Any, weights: Any, taps: Any, target: Any) -> Any:
    """`LANES` values of four new rows, interleaved. Arguments are addresses, and `step` is in bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums = _weighted_sums(builder, _BYTES, -0.0, arguments)  # adding to -0.0 changes no float
        values = _interleaved(builder, sums)
        builder.store(values, builder.inttoptr(arguments[4], values.type.as_pointer()), align=4)
        return context.get_dummy_value()

    return numba.void(_Four, numba.intp, _Four, numba.intp, numba.intp), generate


@intrinsic
def _weigh_across(
    typing_context: Any, sources: Any, step: Any, weights: Any, taps: Any, target: Any, gap: Any
) -> Any:
    """Four new pixels of those rows. Each channel gets four words, `gap` bytes after the last channel's.

    A word holds the levels of one pixel in the four rows.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, gap = arguments[4:]
        pixels = []
        for total in _weighted_sums(builder, _FLOATS, 0.5, arguments):  # so that cutting off rounds
            levels = builder.fptosi(total, _INTEGERS)
            for comparison, limit in ((">", _INTEGERS([0] * LANES)), ("<", _INTEGERS([255] * LANES))):
                levels = builder.select(builder.icmp_signed(comparison, levels, limit), levels, limit)
            pixels.append(builder.bitcast(builder.trunc(levels, _BYTES), _WORDS))
        words = _interleaved(builder, pixels)
        for channel in range(4):
            own = _shuffled(builder, words, words, range(4 * channel, 4 * channel + 4))
            builder.store(own, _pointer(builder, _WORDS, target, gap.type(channel), gap), align=4)
        return context.get_dummy_value()

    return numba.void(_Four, numba.intp, _Four, *[numba.intp] * 3), generate


@helper
def _addresses(start: int, step: int, taps: Any) -> Any:
    """For each output, that of its first input and that of its weights. The last fills up to a whole four."""
    firsts, weights = taps
    addresses = np.empty((2, 4 * math.ceil(len(firsts) / 4)), np.intp)
    for at in range(addresses.shape[1]):
        output = min(at, len(firsts) - 1)
        addresses[0, at] = start + firsts[output] * step
        addresses[1, at] = np.intp(weights.ctypes.data) + output * weights.strides[0]
    return addresses[0], addresses[1]


@helper
def _four(addresses: Any, first: int, offset: int) -> Any:
    at = np.uintp(first)
    return (
        addresses[at] + offset,
        addresses[at + np.uintp(1)] + offset,
        addresses[at + np.uintp(2)] + offset,
        addresses[at + np.uintp(3)] + offset,
    )


@compiled(numba.void(read_only(numba.uint8, 3, "A"), _Taps, _Taps, numba.uint8[:, :, ::1]))
def resize(pixels: Any, row_taps: Any, column_taps: Any, planes: Any) -> None:
    """Fill `planes`, an output for each of the taps.

    Each row of `pixels` must be contiguous, and have at least `LANES` bytes.
    """
    _, width, channels = pixels.shape
    _, new_height, new_width = planes.shape
    length, line = width * channels, pixels.strides[0]
    strip = np.zeros((length + 4, 4), np.float32)  # four rows side by side, and room for a last vector
    value_bytes, pixel_bytes = strip.strides[0], channels * strip.strides[0]
    tops, row_weights = _addresses(np.intp(pixels.ctypes.data), line, row_taps)
    lefts, column_weights = _addresses(0, pixel_bytes, column_taps)
    taps_down, taps_across = row_taps[1].shape[1], column_taps[1].shape[1]
    words = np.empty((4, len(lefts)), np.uint32)
    for top in range(0, new_height, 4):
        strip_start, weights = np.intp(strip.ctypes.data), _four(row_weights, top, 0)
        for start in range(0, length, LANES):
            at = min(start, length - LANES)  # the last vector overlaps, so as not to read past the row
            _weigh_down(_four(tops, top, at), line, weights, taps_down, strip_start + at * value_bytes)
        for x in range(0, new_width, 4):
            sources, target = _four(lefts, x, strip_start), np.intp(words.ctypes.data) + 4 * x
            weights = _four(column_weights, x, 0)
            _weigh_across(sources, pixel_bytes, weights, taps_across, target, words.strides[0])
        for channel in range(channels):
            for row in range(min(4, new_height - top)):
                unpack(words[channel], row, planes[channel, top + row])
