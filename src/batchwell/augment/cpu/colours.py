"""RandAugment's colour operations on one image: (uint8 channels x height x width, amount, rounding)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from batchwell.augment.cpu import loops
from batchwell.images.pixels import Pixels

GREY_WEIGHTS = (0.299, 0.587, 0.114)
_LEVELS = np.arange(256, dtype=np.float32)


def kept_bits_mask(bits: float) -> int:
    """The highest `bits` of a byte, and at least one."""
    return (0xFF00 >> max(int(bits), 1)) & 0xFF


def _brightness(planes: Pixels, amount: float, rounding: float) -> Pixels:
    return _made_by(loops.scale, planes, 1 + amount, rounding)


def _color(planes: Pixels, amount: float, rounding: float) -> Pixels:
    if len(planes) != 3:
        return planes
    return _made_by(loops.saturate, planes, GREY_WEIGHTS, 1 + amount, amount, rounding)


def _contrast(planes: Pixels, amount: float, rounding: float) -> Pixels:
    column_type = np.uint32 if planes.shape[1] < 2**24 else np.uint64  # the narrower one sums faster
    totals = planes.sum(1, column_type).sum(1, np.uint64)
    weights = GREY_WEIGHTS if len(planes) == 3 else (1.0,)
    mean = float(np.dot(totals, weights)) / planes[0].size
    return _made_by(loops.scale, planes, 1 + amount, rounding - amount * mean)


def _sharpen(planes: Pixels, amount: float, rounding: float) -> Pixels:
    return _made_by(loops.sharpen, planes, amount / 13, rounding)


def _sharpen_inside(planes: Pixels, amount: float, rounding: float) -> Pixels:
    result = _sharpen(planes, amount, rounding)
    result[:, [0, -1]] = planes[:, [0, -1]]  # the outermost rows and columns stay as they were
    result[..., [0, -1]] = planes[..., [0, -1]]
    return result


def _solarize(planes: Pixels, threshold: float, rounding: float) -> Pixels:
    if threshold > 255:
        return planes
    is_inverted = planes >= math.ceil(threshold)
    return planes ^ -is_inverted.view(np.uint8)  # -1 has all eight bits


def _auto_contrast(planes: Pixels, amount: float, rounding: float) -> Pixels:
    def table(plane: Pixels) -> Pixels:
        low, high = int(plane.min()), int(plane.max())
        if high - low in (0, 255):
            return _LEVELS
        return (_LEVELS - low) * 255 / (high - low) + rounding

    return _looked_up(planes, [table(plane) for plane in planes])


def _equalize(table_for: Callable[[Pixels], Pixels]) -> Callable[[Pixels, float, float], Pixels]:
    def equalized(planes: Pixels, amount: float, rounding: float) -> Pixels:
        counts = np.zeros((len(planes), 256), np.int64)
        loops.count_levels(planes, counts)
        return _looked_up(planes, [table_for(each) for each in counts])

    return equalized


def _looked_up(planes: Pixels, tables: list[Pixels]) -> Pixels:
    if all(table is _LEVELS for table in tables):
        return planes
    return _made_by(loops.look_up, planes, np.array(tables).clip(0, 255).astype(np.uint8))


def _pillow_table(counts: Pixels) -> Pixels:
    step = (counts.sum() - counts[counts > 0][-1]) // 255
    if not step:
        return _LEVELS
    return np.asarray((counts.cumsum() - counts + step // 2) // step)


def _opencv_table(counts: Pixels) -> Pixels:
    darkest = counts[counts > 0][0]
    others = counts.sum() - darkest
    if not others:
        return _LEVELS
    return np.asarray(((counts.cumsum() - darkest) * 255 + others // 2) // others)


def _made_by(loop: Callable[..., None], planes: Pixels, *arguments: Any) -> Pixels:
    result = np.empty(planes.shape, np.uint8)
    loop(planes, *arguments, result)
    return result


KERNELS: dict[str, Callable[[Pixels, float, float], Pixels]] = {
    "identity": lambda planes, amount, rounding: planes,
    "brightness": _brightness,
    "color": _color,
    "contrast": _contrast,
    "sharpen": _sharpen,
    "sharpen_inside": _sharpen_inside,
    "posterize": lambda planes, bits, rounding: planes & kept_bits_mask(bits),
    "solarize": _solarize,
    "auto_contrast": _auto_contrast,
    "equalize_as_pillow": _equalize(_pillow_table),
    "equalize_as_opencv": _equalize(_opencv_table),
}
