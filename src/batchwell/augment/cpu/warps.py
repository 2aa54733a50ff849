"""Shearing, shifting and rotating one picture."""

from __future__ import annotations

import numpy as np

from batchwell.augment.cpu import warp_kernel
from batchwell.augment.cpu.warp_kernel import MARGIN
from batchwell.augment.plan import Warp, is_whole_shift
from batchwell.images.pixels import Pixels


def warped(planes: Pixels, warp: Warp) -> Pixels:
    """For contiguous uint8 channels x height x width."""
    if is_whole_shift(warp.matrix):
        return _shifted(planes, int(warp.matrix[2]), int(warp.matrix[5]), warp.fill)
    result = np.empty(planes.shape, np.uint8)
    matrix, fill = tuple(map(np.float32, warp.matrix)), np.array(warp.fill, np.uint8)
    if warp.interpolation == "nearest":
        warp_kernel.warp_nearest(planes, matrix, fill, result)
    elif warp.interpolation == "bilinear":  # the fill is blended in up to half a pixel outside
        warp_kernel.warp(_framed(planes, fill), matrix, False, 0.5, 0.5, fill, result)
    else:  # Pillow's repeat the outermost pixels, and round down
        warp_kernel.warp(_extended(planes), matrix, warp.interpolation == "bicubic", 0, 0, fill, result)
    return result


def _framed(planes: Pixels, fill: Pixels) -> Pixels:
    """With a margin of `fill`."""
    channels, height, width = planes.shape
    padded = np.empty((channels, height + 2 * MARGIN, width + 2 * MARGIN), np.uint8)
    padded[...] = fill[:, None, None]
    padded[:, MARGIN:-MARGIN, MARGIN:-MARGIN] = planes
    return padded


def _extended(planes: Pixels) -> Pixels:
    """With a margin that repeats the outermost pixels."""
    padded = _framed(planes, np.zeros(1, np.uint8))
    for offset in range(MARGIN):
        padded[:, MARGIN:-MARGIN, offset] = planes[..., 0]
        padded[:, MARGIN:-MARGIN, -1 - offset] = planes[..., -1]
    padded[:, :MARGIN] = padded[:, MARGIN, None]
    padded[:, -MARGIN:] = padded[:, -1 - MARGIN, None]
    return padded


def _shifted(planes: Pixels, x: int, y: int, fill: tuple[int, ...]) -> Pixels:
    result = np.empty_like(planes)
    result[...] = np.array(fill, np.uint8)[:, None, None]
    result[:, _kept(-y), _kept(-x)] = planes[:, _kept(y), _kept(x)]
    return result


def _kept(shift: int) -> slice:
    """An axis without its first `shift` pixels, or without its last ones if that is negative."""
    if shift < 0:
        return slice(None, shift)
    return slice(shift, None)
