"""Resizing."""

from __future__ import annotations

import math

import numpy as np

from batchwell.augment.cpu.resize_kernel import resize
from batchwell.augment.picture import JpegPart, Picture, pixels_of
from batchwell.augment.plan import Scale
from batchwell.images.pixels import Box, Pixels, contiguous_copy

Window = tuple[tuple[float, float], tuple[float, float]]
"""(top, bottom) and (left, right), which may lie between pixels."""
# libjpeg can halve a picture while decoding, by plain averaging. That does not show if the proper filter
# then has this many pixels per output pixel, and it pays only on large pictures.
_SPARE_RESOLUTION, _SMALLEST_SHRUNK_SIDE = 3, 128


def resized(picture: Picture, scale: Scale) -> Pixels:
    """A JPEG that shrinks a great deal is decoded at a lower resolution."""
    size = scale.size
    if scale.interpolation == "nearest":
        rows = _nearest_places(picture.shape[0], size[0])
        columns = _nearest_places(picture.shape[1], size[1])
        return np.asarray(pixels_of(picture, borrow=True).take(rows, 0).take(columns, 1))
    if isinstance(picture, JpegPart) and scale.antialias and (shrink := _shrink(picture, size)) > 1:
        return _resized_from_shrunk(picture, scale, shrink)
    return _filtered(pixels_of(picture, borrow=True), scale)


def _nearest_places(old: int, new: int) -> Pixels:
    """Along one axis, the old pixel under the centre of each new one."""
    return (2 * np.arange(new) + 1) * old // (2 * new)


def _filtered(pixels: Pixels, scale: Scale, window: Window | None = None) -> Pixels:
    if pixels.ndim == 2:
        return _filtered(pixels[..., None], scale, window)[..., 0]
    height, width, channels = pixels.shape
    if pixels.strides[1:] != (channels, 1):
        pixels = contiguous_copy(pixels)
    planes = np.empty((channels, *scale.size), np.uint8)
    rows, columns = window or ((0, height), (0, width))
    resize(pixels, rows, columns, scale.interpolation == "bicubic", scale.antialias, planes)
    return planes.transpose(1, 2, 0)


def _resized_from_shrunk(part: JpegPart, scale: Scale, shrink: int) -> Pixels:
    box, orientation = part.stored_box, part.jpeg.orientation
    top, left = box.top / shrink, box.left / shrink
    bottom, right = top + box.height / shrink, left + box.width / shrink
    y, x = int(top), int(left)
    pixels = part.jpeg.part(Box(y, x, math.ceil(bottom) - y, math.ceil(right) - x), shrink, borrow=True)
    window = (top - y, bottom - y), (left - x, right - x)
    stored_scale = scale._replace(size=orientation.turned(scale.size))
    return orientation.upright(_filtered(pixels, stored_scale, window))


def _shrink(part: JpegPart, size: tuple[int, int]) -> int:
    """By how much libjpeg may shrink it while decoding: 1, 2, 4 or 8."""
    if part.box.width < 2 * _SPARE_RESOLUTION * size[1]:
        return 1
    sides = zip(part.shape, size, strict=False)
    spare = min(old // max(_SPARE_RESOLUTION * new, _SMALLEST_SHRUNK_SIDE) for old, new in sides)
    return next(shrink for shrink in (8, 4, 2, 1) if shrink <= max(spare, 1))
