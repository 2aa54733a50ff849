"""Resizing."""

from __future__ import annotations

import math

import numpy as np

from batchwell.augment.cpu.resize_kernel import LANES, antialiased_taps, plain_taps, resize
from batchwell.augment.picture import JpegPart, Picture, cropped, pixels_of
from batchwell.augment.plan import Scale
from batchwell.images.pixels import Box, Pixels, contiguous_copy

Taps = tuple[Pixels, Pixels]
"""For each output along one axis: its first input, and the weights of that and the next ones."""
# libjpeg can halve a picture while decoding, by plain averaging. That does not show if the proper filter
# then has this many pixels per output pixel, and it pays only on large pictures.
_SPARE_RESOLUTION, _SMALLEST_SHRUNK_SIDE = 3, 128


def resized(picture: Picture, scale: Scale) -> Pixels:
    """A JPEG that shrinks a great deal is decoded at a lower resolution."""
    if scale.interpolation == "nearest":
        rows = _nearest_places(picture.shape[0], scale.size[0])
        columns = _nearest_places(picture.shape[1], scale.size[1])
        return np.asarray(pixels_of(picture, borrow=True).take(rows, 0).take(columns, 1))
    if isinstance(picture, JpegPart) and (shrink := _shrink(picture, scale)) > 1:
        return _resized_from_shrunk(picture, scale, shrink)
    return _filtered(pixels_of(picture, borrow=True), *_taps(picture, scale))


def resized_part(picture: Picture, scale: Scale, box: Box) -> Pixels:
    """`box` of what `resized` gives. Only the pixels that it depends on are decoded and filtered."""
    is_shrunk = isinstance(picture, JpegPart) and _shrink(picture, scale) > 1
    if scale.interpolation == "nearest" or is_shrunk:
        return box.cut(resized(picture, scale))
    row_taps, column_taps = _taps(picture, scale)
    row_taps, top, height = _part_of(row_taps, box.top, box.height)
    column_taps, left, width = _part_of(column_taps, box.left, box.width)
    needed = cropped(picture, Box(top, left, height, width))
    return _filtered(pixels_of(needed, borrow=True), row_taps, column_taps)


def _nearest_places(old: int, new: int) -> Pixels:
    """Along one axis, the old pixel under the centre of each new one."""
    return (2 * np.arange(new) + 1) * old // (2 * new)


def _taps(picture: Picture, scale: Scale) -> list[Taps]:
    """For the rows, and for the columns."""
    is_cubic = scale.interpolation == "bicubic"
    sides = zip(picture.shape, scale.size, strict=False)
    if scale.antialias:
        return [antialiased_taps(old, (0.0, float(old)), new, is_cubic) for old, new in sides]
    return [plain_taps(old, new, is_cubic) for old, new in sides]


def _part_of(taps: Taps, first: int, count: int) -> tuple[Taps, int, int]:
    """The taps of `count` outputs, counted from the first input that they read; that input; and how many."""
    firsts, weights = (each[first : first + count] for each in taps)
    start, end = int(firsts[0]), int(firsts[-1]) + weights.shape[1]
    return (firsts - start, weights), start, end - start


def _filtered(pixels: Pixels, row_taps: Taps, column_taps: Taps) -> Pixels:
    if pixels.ndim == 2:
        return _filtered(pixels[..., None], row_taps, column_taps)[..., 0]
    channels = pixels.shape[2]
    if pixels.shape[1] * channels < LANES:  # the kernel reads whole vectors
        pixels = np.pad(pixels, [(0, 0), (0, LANES), (0, 0)])
    if pixels.strides[1:] != (channels, 1):
        pixels = contiguous_copy(pixels)
    planes = np.empty((channels, len(row_taps[0]), len(column_taps[0])), np.uint8)
    resize(pixels, row_taps, column_taps, planes)
    return planes.transpose(1, 2, 0)


def _resized_from_shrunk(part: JpegPart, scale: Scale, shrink: int) -> Pixels:
    box, orientation = part.stored_box, part.jpeg.orientation
    top, left = box.top / shrink, box.left / shrink
    bottom, right = top + box.height / shrink, left + box.width / shrink
    y, x = int(top), int(left)
    pixels = part.jpeg.part(Box(y, x, math.ceil(bottom) - y, math.ceil(right) - x), shrink, borrow=True)
    height, width = orientation.turned(scale.size)
    is_cubic = scale.interpolation == "bicubic"
    row_taps = antialiased_taps(pixels.shape[0], (top - y, bottom - y), height, is_cubic)
    column_taps = antialiased_taps(pixels.shape[1], (left - x, right - x), width, is_cubic)
    return orientation.upright(_filtered(pixels, row_taps, column_taps))


def _shrink(part: JpegPart, scale: Scale) -> int:
    """By how much libjpeg may shrink it while decoding: 1, 2, 4 or 8."""
    size = scale.size
    if not scale.antialias or part.box.width < 2 * _SPARE_RESOLUTION * size[1]:
        return 1
    sides = zip(part.shape, size, strict=False)
    spare = min(old // max(_SPARE_RESOLUTION * new, _SMALLEST_SHRUNK_SIDE) for old, new in sides)
    return next(shrink for shrink in (8, 4, 2, 1) if shrink <= max(spare, 1))
