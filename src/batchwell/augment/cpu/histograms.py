"""Colour changes that depend on which levels a whole channel has."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell.augment.cpu.adjustments import to_byte
from batchwell.libraries.compiled import compiled, helper, numba, read_only

_Planes, _Out = read_only(numba.uint8, 3), numba.uint8[:, :, ::1]


@compiled(numba.void(_Planes, numba.float32, _Out))
def auto_contrast(planes: Any, rounding: float, out: Any) -> None:
    """Stretch each channel so that its darkest level is 0 and its brightest 255."""
    for channel in range(len(planes)):
        levels, target = planes[channel].ravel(), out[channel].ravel()
        darkest, brightest = np.uint8(255), np.uint8(0)
        for at in range(len(levels)):
            darkest, brightest = min(darkest, levels[at]), max(brightest, levels[at])
        low, span = np.float32(darkest), np.float32(brightest - darkest)
        if not span:
            low, span = np.float32(0), np.float32(255)
        for at in range(len(levels)):
            target[at] = to_byte((np.float32(levels[at]) - low) * np.float32(255) / span + rounding)


@helper
def _counted(levels: Any) -> Any:
    """How often each level occurs."""
    banks = np.zeros((4, 256), np.int64)  # equal neighbours would wait for each other in one
    for at in range(len(levels)):
        banks[at & 3, levels[at]] += 1
    for level in range(256):
        banks[0, level] += banks[1, level] + banks[2, level] + banks[3, level]
    return banks[0]


@helper
def _pillow_table(counts: Any, pixels: int, table: Any) -> None:
    brightest = 255
    while not counts[brightest]:
        brightest -= 1
    step, darker = (pixels - counts[brightest]) // 255, 0
    for level in range(256):
        table[level] = min((darker + step // 2) // step, 255) if step else level
        darker += counts[level]


@helper
def _opencv_table(counts: Any, pixels: int, table: Any) -> None:
    darkest = 0
    while not counts[darkest]:
        darkest += 1
    others, so_far = pixels - counts[darkest], -counts[darkest]
    for level in range(darkest, 256):
        so_far += counts[level]
        table[level] = (so_far * 255 + others // 2) // others if others else level


@compiled(numba.void(_Planes, numba.boolean, _Out))
def equalize(planes: Any, as_opencv: bool, out: Any) -> None:
    """Spread each channel's levels evenly, by OpenCV's formula or else by Pillow's."""
    table = np.empty(256, np.uint8)
    for channel in range(len(planes)):
        levels, target = planes[channel].ravel(), out[channel].ravel()
        if as_opencv:
            _opencv_table(_counted(levels), len(levels), table)
        else:
            _pillow_table(_counted(levels), len(levels), table)
        for at in range(len(levels)):
            target[at] = table[levels[at]]
