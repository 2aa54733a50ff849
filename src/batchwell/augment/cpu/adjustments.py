"""Colour changes that need nothing but the pixel itself. Any number of them take one pass over a picture."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import numpy as np

from batchwell.images.pixels import Pixels
from batchwell.libraries.compiled import compiled, helper, numba, read_only

GREY_WEIGHTS = (0.299, 0.587, 0.114)
HUE_STRETCH = 255.999 / 255
"""torchvision turns hues on the 0..1 scale, and comes back to levels with this factor."""
_RED, _GREEN, _BLUE = map(np.float32, GREY_WEIGHTS)
_BLACK, _WHITE, _STRETCH = np.float32(0), np.float32(255), np.float32(HUE_STRETCH)
_TWO, _THREE, _FOUR, _FIVE, _SIX = map(np.float32, range(2, 7))
_BLOCK = 4096  # pixels, which stay in the fastest cache while all adjustments go over them


class Rule(enum.IntEnum):
    """What an `Adjustment` does, and what its numbers mean."""

    SCALE = 0  # times `value`, plus `offset`
    KEEP_BITS = 1  # those that are set in `value`
    INVERT_FROM = 2  # the levels from `value` up
    RAISE_DARK = 3  # adds `value` to the levels below 128
    # From here on the channels mix, and grey pictures stay as they are.
    SATURATE = 4  # times `value`, plus `offset`, less `grey_share` of the pixel's grey
    TURN_HUE = 5  # by `value` sixths of the circle, from 0 to 6


class Adjustment(NamedTuple):
    """One change. Its result is cut down to a level before the next begins, as if each ran on its own."""

    rule: Rule
    value: float
    offset: float = 0.0
    grey_share: float = 0.0


def adjusted(planes: Pixels, adjustments: list[Adjustment]) -> Pixels:
    """For contiguous uint8 channels x height x width. With no adjustments, it is `planes` itself."""
    if not adjustments:
        return planes
    result = np.empty(planes.shape, np.uint8)
    table = np.array(adjustments, np.float32)
    _adjust(planes.reshape(len(planes), -1), table, result.reshape(len(planes), -1))
    return result


@helper
def to_byte(value: Any) -> Any:
    """Clamped, and cut down to an integer."""
    return np.uint8(np.int32(min(max(value, _BLACK), _WHITE)))


@helper
def _adjust_channel(levels: Any, rule: int, value: Any, offset: Any) -> None:
    byte = np.uint8(np.int32(value))
    if rule == Rule.SCALE:
        for at in range(len(levels)):
            levels[at] = to_byte(np.float32(levels[at]) * value + offset)
    elif rule == Rule.KEEP_BITS:
        for at in range(len(levels)):
            levels[at] &= byte
    elif rule == Rule.INVERT_FROM:
        for at in range(len(levels)):
            levels[at] = np.uint8(~levels[at]) if levels[at] >= byte else levels[at]
    else:
        for at in range(len(levels)):
            levels[at] = np.uint8(levels[at] + byte) if levels[at] < 128 else levels[at]


@helper
def _saturate(reds: Any, greens: Any, blues: Any, factor: Any, offset: Any, grey_share: Any) -> None:
    for at in range(len(reds)):
        red, green, blue = np.float32(reds[at]), np.float32(greens[at]), np.float32(blues[at])
        shift = offset - grey_share * (red * _RED + green * _GREEN + blue * _BLUE)
        reds[at] = to_byte(red * factor + shift)
        greens[at] = to_byte(green * factor + shift)
        blues[at] = to_byte(blue * factor + shift)


@helper
def _turn_hue(reds: Any, greens: Any, blues: Any, sixths: Any) -> None:
    """A sixth of the circle is measured as the span of the pixel's levels, which saves a division."""
    for at in range(len(reds)):
        red, green, blue = np.float32(reds[at]), np.float32(greens[at]), np.float32(blues[at])
        high = max(red, max(green, blue))
        span = high - min(red, min(green, blue))
        hue = red - green + _FOUR * span
        if high == green:
            hue = blue - red + _TWO * span
        if high == red:
            hue = green - blue
        hue = _wrapped(hue + sixths * span, span)
        reds[at] = _level_at(hue + _FIVE * span, high, span)
        greens[at] = _level_at(hue + _THREE * span, high, span)
        blues[at] = _level_at(hue + span, high, span)


@helper
def _wrapped(hue: Any, span: Any) -> Any:
    circle = _SIX * span
    return hue - circle if hue >= circle else hue


@helper
def _level_at(hue: Any, high: Any, span: Any) -> Any:
    """Round the circle, a channel falls for one sixth, stays low for two, rises for one and stays high."""
    hue = _wrapped(hue, span)
    drop = min(max(min(hue, _FOUR * span - hue), _BLACK), span)
    return np.uint8(np.int32((high - drop) * _STRETCH))


@compiled(numba.void(read_only(numba.uint8, 2), read_only(numba.float32, 2), numba.uint8[:, ::1]))
def _adjust(planes: Any, table: Any, out: Any) -> None:
    channels, count = planes.shape
    for start in range(0, count, _BLOCK):
        end = min(start + _BLOCK, count)
        for channel in range(channels):
            source, target = planes[channel, start:end], out[channel, start:end]
            for at in range(end - start):
                target[at] = source[at]
        for row in table:
            rule, value, offset, grey_share = int(row[0]), row[1], row[2], row[3]
            if rule < Rule.SATURATE:
                for channel in range(channels):
                    _adjust_channel(out[channel, start:end], rule, value, offset)
            elif channels == 3:
                reds, greens, blues = out[0, start:end], out[1, start:end], out[2, start:end]
                if rule == Rule.SATURATE:
                    _saturate(reds, greens, blues, value, offset, grey_share)
                else:
                    _turn_hue(reds, greens, blues, value)
