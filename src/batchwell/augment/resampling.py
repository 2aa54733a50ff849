"""Resizing with antialiasing."""

from __future__ import annotations

import math

import numpy as np
import torch

from batchwell.augment.picture import JpegPart, Picture, pixels_of
from batchwell.base.encoded import MAX_PIXELS
from batchwell.images.orientation import Pixels, contiguous_copy
from batchwell.images.pillow_formats import Image

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
INTERPOLATIONS = ("nearest", *FILTERS)
# libjpeg can halve a picture while decoding, by plain averaging. That does not show if the proper filter
# then has this many pixels per output pixel, and it pays only on large pictures.
_SPARE_RESOLUTION, _SMALLEST_SHRUNK_SIDE = 3, 128


def resized(picture: Picture, size: tuple[int, int], interpolation: str) -> Picture:
    if picture.shape[:2] == size:
        return picture
    if max(picture.shape[0], size[0]) * size[1] > MAX_PIXELS:
        raise ValueError(f"resizing {picture.shape[:2]} to {size} needs more than {MAX_PIXELS:,} pixels")
    if interpolation == "nearest":
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(picture.shape, size, strict=False)
        )
        return np.asarray(pixels_of(picture, borrow=True).take(rows, 0).take(columns, 1))
    if isinstance(picture, JpegPart) and picture.box.width >= 2 * _SPARE_RESOLUTION * size[1]:
        for shrink in (8, 4, 2):
            needed = (max(_SPARE_RESOLUTION * new, _SMALLEST_SHRUNK_SIDE) * shrink for new in size)
            if all(old >= least for old, least in zip(picture.shape, needed, strict=False)):
                return _resized_from_shrunk(picture, size, interpolation, shrink)
    return _filtered(pixels_of(picture, borrow=True), size, interpolation)


def _filtered(pixels: Pixels, size: tuple[int, int], interpolation: str) -> Pixels:
    if pixels.ndim == 2:
        return _filtered(pixels[..., None], size, interpolation)[..., 0]
    # torch has a SIMD kernel for uint8 with interleaved channels, four times faster than Pillow's.
    # It looks at the stride of the batch axis too, which reshape sets and [None] leaves at zero.
    batch = torch.from_numpy(contiguous_copy(pixels).reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
    result: Pixels = torch.nn.functional.interpolate(batch, size, mode=interpolation, antialias=True).numpy()[
        0
    ]
    return result.transpose(1, 2, 0)


def _resized_from_shrunk(part: JpegPart, size: tuple[int, int], interpolation: str, shrink: int) -> Pixels:
    box, orientation = part.stored_box, part.jpeg.orientation
    rows = part.jpeg.rows(box.top + box.height, shrink, borrow=True)
    top, left = box.top / shrink, box.left / shrink
    bottom, right = top + box.height / shrink, left + box.width / shrink
    y, x = int(top), int(left)
    image = Image.fromarray(rows[y : math.ceil(bottom), x : math.ceil(right)].copy())
    # The box now ends between pixels, which Pillow's resize can take and torch's cannot.
    window = (left - x, top - y, right - x, bottom - y)
    return orientation.upright(
        np.array(image.resize(orientation.turned(size)[::-1], FILTERS[interpolation], window))
    )
