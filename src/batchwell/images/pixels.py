"""Arrays of pixels, and rectangles in them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

Pixels = npt.NDArray[Any]


class Box(NamedTuple):
    """A rectangle of a picture, in pixels."""

    top: int
    left: int
    height: int
    width: int

    def cut(self, pixels: Pixels) -> Pixels:
        """A view of this rectangle of `pixels`."""
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]


def contiguous_copy(pixels: Pixels) -> Pixels:
    """A copy in row order, also of a mirrored or transposed view."""
    if pixels.ndim == 2 or pixels[0].flags.c_contiguous:
        return pixels.copy()
    # NumPy's inner loop would run over the three channels of one pixel, which is several times slower.
    copy = np.empty(pixels.shape, pixels.dtype)
    for channel in range(pixels.shape[2]):
        copy[..., channel] = pixels[..., channel]
    return copy
