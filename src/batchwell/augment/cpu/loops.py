"""Small compiled loops over uint8 channels x height x width. Most fill their last argument."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell.augment.cpu.adjustments import to_byte
from batchwell.libraries.compiled import compiled, helper, numba, pointer_at, read_only

_Planes, _Out, _Float = read_only(numba.uint8, 3), numba.uint8[:, :, ::1], numba.float32


@helper
def unpack(words: Any, number: int, row: Any) -> None:
    """Fill `row` with one byte of each word."""
    shift = np.uint32(8 * number)
    for x in range(len(row)):
        row[x] = np.uint32(words[x] >> shift)


@helper
def _copy_row(address: int, step: int, row: Any) -> None:
    pixels = pointer_at(address)
    for x in range(len(row)):
        row[x] = pixels[x * step]


@compiled(numba.void(read_only(numba.uint8, 3, "A"), _Out))
def copy(planes: Any, out: Any) -> None:
    """From planes with any strides."""
    plane, line, step = planes.strides
    for channel in range(len(out)):
        for y in range(out.shape[1]):
            address = np.intp(planes.ctypes.data) + channel * plane + y * line
            # A constant step lets the compiler use vector instructions.
            if step == 1:
                _copy_row(address, 1, out[channel, y])
            elif step == -1:
                _copy_row(address, -1, out[channel, y])
            else:
                _copy_row(address, step, out[channel, y])


@compiled(numba.int64(read_only(numba.uint8, 1)))
def total(levels: Any) -> int:
    """Their sum."""
    result = 0
    for start in range(0, len(levels), 1 << 16):
        part, subtotal = levels[start : start + (1 << 16)], np.uint32(0)  # 32 bits sum faster
        for at in range(len(part)):
            subtotal = np.uint32(subtotal + part[at])
        result += int(subtotal)
    return result


@compiled(numba.void(_Planes, _Float, _Float, _Out))
def sharpen(planes: Any, thirteenth: float, rounding: float, out: Any) -> None:
    """Away from a 3 x 3 average whose centre counts five times, mirrored about the outermost pixels."""
    channels, height, width = planes.shape
    sums = np.empty(width + 2, np.int16)
    lefts, middles, rights = sums[:-2], sums[1:-1], sums[2:]
    for channel in range(channels):
        for y in range(height):
            above = planes[channel, y - 1 if y else min(1, height - 1)]
            below = planes[channel, y + 1 if y + 1 < height else max(y - 1, 0)]
            row, target = planes[channel, y], out[channel, y]
            for x in range(width):
                middles[x] = above[x] + row[x] + below[x]
            sums[0], sums[-1] = middles[min(1, width - 1)], middles[max(width - 2, 0)]
            for x in range(width):
                detail = np.int32(9 * np.int32(row[x]) - lefts[x] - middles[x] - rights[x])
                target[x] = to_byte(np.float32(detail) * thirteenth + np.float32(row[x]) + rounding)
