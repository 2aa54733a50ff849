"""The compiled warps.

Each row of the result is made in separate loops, so that most can use vector instructions: where its points
lie, the pixels around them, and the arithmetic. Four neighbours in a line are fetched as one word.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell.augment.cpu.adjustments import to_byte
from batchwell.augment.cpu.loops import unpack
from batchwell.libraries.compiled import compiled, helper, intrinsic, ir, numba, read_only

MARGIN = 3
"""Pixels that the planes must have added on every side."""
_ZERO, _HALF = np.float32(0), np.float32(0.5)
_Float = numba.float32
_Planes, _Out = read_only(numba.uint8, 3), numba.uint8[:, :, ::1]
_Matrix, _Fill = numba.types.UniTuple(_Float, 6), read_only(numba.uint8, 1)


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


@helper
def _bilinear(plane: int, line: int, places: Any, across: Any, down: Any, words: Any, values: Any) -> None:
    upper, lower = words[0], words[1]
    for x in range(len(values)):
        upper[x], lower[x] = _word_at(plane + places[x]), _word_at(plane + places[x] + line)
    for x in range(len(values)):
        first = linear(_byte(upper[x], 0), _byte(upper[x], 1), across[x])
        second = linear(_byte(lower[x], 0), _byte(lower[x], 1), across[x])
        values[x] = linear(first, second, down[x])


@helper
def _bicubic(plane: int, line: int, places: Any, across: Any, down: Any, words: Any, values: Any) -> None:
    above, upper, lower, below = _four_lines(plane - 1, line, places, words)
    for x in range(len(values)):
        before, first = _cubic_along(above[x], across[x]), _cubic_along(upper[x], across[x])
        second, after = _cubic_along(lower[x], across[x]), _cubic_along(below[x], across[x])
        values[x] = cubic(before, first, second, after, down[x])


@helper
def _cubic_in_rows(plane: int, places: Any, across: Any, words: Any, values: Any) -> None:
    neighbours = words[0]
    for x in range(len(values)):
        neighbours[x] = _word_at(plane + places[x] - 1)
    for x in range(len(values)):
        values[x] = _cubic_along(neighbours[x], across[x])


@helper
def _cubic_in_columns(plane: int, line: int, places: Any, down: Any, words: Any, values: Any) -> None:
    above, upper, lower, below = _four_lines(plane, line, places, words)
    for x in range(len(values)):
        before, first = _byte(above[x], 0), _byte(upper[x], 0)
        values[x] = cubic(before, first, _byte(lower[x], 0), _byte(below[x], 0), down[x])


@helper
def _four_lines(plane: int, line: int, places: Any, words: Any) -> Any:
    """The words at `places`, a line above them, and one and two lines below."""
    above, upper, lower, below = words[0], words[1], words[2], words[3]
    for x in range(len(places)):
        address = plane + places[x]
        above[x], upper[x] = _word_at(address - line), _word_at(address)
        lower[x], below[x] = _word_at(address + line), _word_at(address + 2 * line)
    return above, upper, lower, below


@helper
def _origin(matrix: Any, x: int, y: int, size: Any, reach: Any) -> Any:
    """The point that a pixel comes from, and whether it is within `reach` of the picture.

    It has the arithmetic of the batched form, so that both choose the same pixels.
    """
    a, b, c, d, e, f = matrix
    height, width = size
    centre_x, centre_y = np.float32(np.int32(x)) + _HALF, np.float32(y) + _HALF
    from_x, from_y = a * centre_x + (b * centre_y + c), d * centre_x + (e * centre_y + f)
    fits_across = (from_x >= -reach) & (from_x < np.float32(width) + reach)
    fits_down = (from_y >= -reach) & (from_y < np.float32(height) + reach)
    return from_x, from_y, fits_across & fits_down


@helper
def _packed(planes: Any, fill: Any) -> Any:
    """A word for each pixel, with a byte for each channel, and a last one for the fill."""
    words = np.zeros(planes[0].size + 1, np.uint32)
    for channel in range(len(planes)):
        levels, shift = planes[channel].ravel(), np.uint32(8 * channel)
        for at in range(len(levels)):
            words[at] |= np.uint32(np.uint32(levels[at]) << shift)
        words[-1] |= np.uint32(np.uint32(fill[channel]) << shift)
    return words


@helper
def _warp_words(pixels: Any, matrix: Any, out: Any) -> None:
    """From what `_packed` gives, so that one fetch serves up to four channels."""
    channels, height, width = out.shape
    places, words = np.empty(width, np.uint32), np.empty(width, np.uint32)
    for y in range(height):
        for x in range(width):
            from_x, from_y, inside = _origin(matrix, x, y, (height, width), _ZERO)
            places[x] = np.int32(from_y) * width + np.int32(from_x) if inside else len(pixels) - 1
        for x in range(width):
            words[x] = pixels[places[x]]
        for channel in range(channels):
            unpack(words, channel, out[channel, y])


@compiled(numba.void(_Planes, _Matrix, _Fill, _Out))
def warp_nearest(planes: Any, matrix: Any, fill: Any, out: Any) -> None:
    """The planes have no margin. A mask can have any number of them."""
    for first in range(0, len(planes), 4):
        four = slice(first, first + 4)
        _warp_words(_packed(planes[four], fill[four]), matrix, out[four])


@compiled(numba.void(_Planes, _Matrix, numba.boolean, _Float, _Float, _Fill, _Out))
def warp(
    padded: Any, matrix: Any, is_cubic: bool, reach: float, rounding: float, fill: Any, out: Any
) -> None:
    """Points more than `reach` outside the picture get `fill`."""
    channels, height, width = out.shape
    a, b, c, d, e, f = matrix
    line = padded.shape[2]
    places, is_inside = np.empty(width, np.intp), np.empty(width, np.bool_)
    across, down = np.empty(width, np.float32), np.empty(width, np.float32)
    words, values = np.empty((4, width), np.uint32), np.empty(width, np.float32)
    # Shears and shifts move along one axis, which takes a fifth of the arithmetic for the same result.
    keeps_rows = d == 0 and e == 1 and f == 0
    keeps_columns = a == 1 and b == 0 and c == 0
    for y in range(height):
        for x in range(width):
            from_x, from_y, inside = _origin(matrix, x, y, (height, width), reach)
            from_x = from_x - _HALF if inside else _ZERO
            from_y = from_y - _HALF if inside else _ZERO
            left, top = np.floor(from_x), np.floor(from_y)
            is_inside[x], across[x], down[x] = inside, from_x - left, from_y - top
            places[x] = (np.int32(top) + MARGIN) * line + np.int32(left) + MARGIN
        for channel in range(channels):
            plane, target = np.intp(padded.ctypes.data) + channel * padded.strides[0], out[channel, y]
            outside = fill[channel]
            if not is_cubic:
                _bilinear(plane, line, places, across, down, words, values)
            elif keeps_rows:
                _cubic_in_rows(plane, places, across, words, values)
            elif keeps_columns:
                _cubic_in_columns(plane, line, places, down, words, values)
            else:
                _bicubic(plane, line, places, across, down, words, values)
            for x in range(width):
                level = to_byte(values[x] + rounding)
                target[x] = level if is_inside[x] else outside
