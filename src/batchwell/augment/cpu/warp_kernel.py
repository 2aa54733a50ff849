"""The compiled bilinear and bicubic warps.

Each row of the result is made in three loops, so that two of them can use vector instructions: where its
points lie, the pixels around them, and the arithmetic. Four neighbours in a line are fetched as one word.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell.augment.cpu.adjustments import to_byte
from batchwell.libraries.compiled import compiled, helper, intrinsic, ir, numba, read_only

MARGIN = 3
"""Pixels that the planes must have added on every side."""
_ZERO, _HALF = np.float32(0), np.float32(0.5)
_Float = numba.float32


@intrinsic
def _word_at(typing_context: Any, address: Any) -> Any:
    """The four bytes at an address that need not be aligned."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], ir.IntType(32).as_pointer()), align=1)

    return numba.uint32(numba.intp), generate


@helper
def _byte(word: Any, number: int) -> Any:
    return np.float32(np.int32(np.uint32(word >> np.uint32(8 * number)) & np.uint32(255)))


@helper
def linear(first: Any, second: Any, share: Any) -> Any:
    """The level that lies `share` of the way from `first` to `second`."""
    return first + (second - first) * share


@helper
def cubic(before: Any, first: Any, second: Any, after: Any, share: Any) -> Any:
    """Keys' kernel with a = -1, as in Pillow's warps. In this form, equal levels give exactly that level."""
    third_power = (first - before) + (after - second)
    second_power = (before - first) - third_power
    return first + share * ((second - before) + share * (second_power + share * third_power))


@helper
def _cubic_along(word: Any, share: Any) -> Any:
    return cubic(_byte(word, 0), _byte(word, 1), _byte(word, 2), _byte(word, 3), share)


@compiled(
    numba.void(
        read_only(numba.uint8, 3),
        numba.types.UniTuple(_Float, 6),
        numba.boolean,
        _Float,
        _Float,
        read_only(numba.uint8, 1),
        numba.uint8[:, :, ::1],
    )
)
def warp(
    padded: Any, matrix: Any, is_cubic: bool, reach: float, rounding: float, fill: Any, out: Any
) -> None:
    """Points more than `reach` outside the picture get `fill`."""
    channels, height, width = out.shape
    a, b, c, d, e, f = matrix
    line = padded.shape[2]
    right, bottom = np.float32(width) + reach, np.float32(height) + reach
    places, is_inside = np.empty(width, np.intp), np.empty(width, np.bool_)
    across, down = np.empty(width, np.float32), np.empty(width, np.float32)
    words = np.empty((4, width), np.uint32)
    above, upper, lower, below = words[0], words[1], words[2], words[3]
    for y in range(height):
        centre = np.float32(y) + _HALF
        start_x, start_y = b * centre + c, e * centre + f
        for x in range(width):
            centre = np.float32(np.int32(x)) + _HALF
            from_x, from_y = a * centre + start_x, d * centre + start_y
            inside = (from_x >= -reach) & (from_x < right) & (from_y >= -reach) & (from_y < bottom)
            from_x = from_x - _HALF if inside else _ZERO
            from_y = from_y - _HALF if inside else _ZERO
            left, top = np.floor(from_x), np.floor(from_y)
            is_inside[x], across[x], down[x] = inside, from_x - left, from_y - top
            places[x] = (np.int32(top) + MARGIN) * line + np.int32(left) + MARGIN
        for channel in range(channels):
            plane, target = np.intp(padded.ctypes.data) + channel * padded.strides[0], out[channel, y]
            outside = fill[channel]
            if is_cubic:
                for x in range(width):
                    address = plane + places[x] - 1
                    above[x], upper[x] = _word_at(address - line), _word_at(address)
                    lower[x], below[x] = _word_at(address + line), _word_at(address + 2 * line)
                for x in range(width):
                    share = across[x]
                    before, first = _cubic_along(above[x], share), _cubic_along(upper[x], share)
                    second, after = _cubic_along(lower[x], share), _cubic_along(below[x], share)
                    level = to_byte(cubic(before, first, second, after, down[x]) + rounding)
                    target[x] = level if is_inside[x] else outside
            else:
                for x in range(width):
                    address = plane + places[x]
                    upper[x], lower[x] = _word_at(address), _word_at(address + line)
                for x in range(width):
                    first = linear(_byte(upper[x], 0), _byte(upper[x], 1), across[x])
                    second = linear(_byte(lower[x], 0), _byte(lower[x], 1), across[x])
                    level = to_byte(linear(first, second, down[x]) + rounding)
                    target[x] = level if is_inside[x] else outside
