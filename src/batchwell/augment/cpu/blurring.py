"""The compiled separable blur: down the columns, then along the rows, in float32 with one rounding."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell.augment.plan import Blur
from batchwell.images.pixels import Pixels
from batchwell.libraries.compiled import compiled, helper, numba, read_only

_HALF = np.float32(0.5)


def blurred(planes: Pixels, blur: Blur) -> Pixels:
    """For contiguous uint8 channels x height x width."""
    result = np.empty(planes.shape, np.uint8)
    _blur(planes, *blur.radii, blur.decay, blur.outermost, blur.mode == "reflect", result)
    return result


@helper
def _weights(radius: int, decay: float, outermost: float) -> Any:
    """From the centre outwards."""
    weights = np.ones(radius + 1, np.float32)
    total = 1.0
    for distance in range(1, radius + 1):
        weights[distance] = decay ** (distance * distance)
        if distance == radius:
            weights[distance] *= outermost
        total += 2 * weights[distance]
    for distance in range(radius + 1):
        weights[distance] /= total
    return weights


@helper
def _inside(place: int, length: int, reflects: bool) -> int:
    """The pixel that stands for one beyond the edge."""
    if 0 <= place < length:
        return place
    if not reflects or length == 1:
        return min(max(place, 0), length - 1)
    last = length - 1
    return last - abs(last - abs(place) % (2 * last))


_Planes, _Out = read_only(numba.uint8, 3), numba.uint8[:, :, ::1]


@compiled(numba.void(_Planes, numba.intp, numba.intp, numba.float64, numba.float64, numba.boolean, _Out))
def _blur(
    planes: Any, down: int, across: int, decay: float, outermost: float, reflects: bool, out: Any
) -> None:
    channels, height, width = planes.shape
    row_weights, column_weights = _weights(down, decay, outermost), _weights(across, decay, outermost)
    padded, sums = np.empty(width + 2 * across, np.float32), np.empty(width, np.float32)
    middle = padded[across : across + width]
    for channel in range(channels):
        for y in range(height):
            row, weight = planes[channel, y], row_weights[0]
            for x in range(width):
                middle[x] = weight * np.float32(row[x])
            for distance in range(1, down + 1):
                above = planes[channel, _inside(y - distance, height, reflects)]
                below = planes[channel, _inside(y + distance, height, reflects)]
                weight = row_weights[distance]
                for x in range(width):
                    middle[x] += weight * np.float32(np.int32(above[x] + below[x]))
            for distance in range(1, across + 1):
                padded[across - distance] = middle[_inside(-distance, width, reflects)]
                padded[across + width - 1 + distance] = middle[_inside(width - 1 + distance, width, reflects)]
            weight = column_weights[0]
            for x in range(width):
                sums[x] = weight * middle[x] + _HALF
            for distance in range(1, across + 1):
                left, right = padded[across - distance :], padded[across + distance :]
                weight = column_weights[distance]
                for x in range(width):
                    sums[x] += weight * (left[x] + right[x])
            target = out[channel, y]
            for x in range(width):
                target[x] = np.uint8(np.int32(sums[x]))
