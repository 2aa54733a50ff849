"""The colour operations, by name, on one picture of contiguous uint8 channels x height x width."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from batchwell.augment.cpu import histograms, loops
from batchwell.augment.cpu.adjustments import GREY_WEIGHTS, Adjustment, Rule, adjusted
from batchwell.augment.plan import Recolour
from batchwell.images.pixels import Pixels


def recoloured(planes: Pixels, recolours: Iterable[Recolour]) -> Pixels:
    """Neighbouring operations share one pass, up to one that looks at more than the pixel itself."""
    waiting: list[Adjustment] = []
    for recolour in recolours:
        kernel, amount, rounding = recolour
        if changes_nothing(recolour, len(planes)):
            continue
        if kernel in _ADJUSTMENTS:
            waiting.append(_ADJUSTMENTS[kernel](amount, rounding))
            continue
        planes, waiting = adjusted(planes, waiting), []
        if kernel == "contrast":  # which is an adjustment once the mean is known
            waiting.append(Adjustment(Rule.SCALE, 1 + amount, rounding - amount * _mean_grey(planes)))
        else:
            planes = _WHOLE_PICTURE[kernel](planes, amount, rounding)
    return adjusted(planes, waiting)


def changes_nothing(recolour: Recolour, channels: int) -> bool:
    """Whether it can be left out, whatever the pixels are."""
    if recolour.kernel in ("color", "hue"):
        return channels == 1
    if recolour.kernel == "solarize":
        return recolour.amount > 255
    return recolour.kernel == "identity"


def kept_bits_mask(bits: float) -> int:
    """The highest `bits` of a byte, and at least one."""
    return (0xFF00 >> max(int(bits), 1)) & 0xFF


def hue_sixths(turns: float) -> float:
    """A share of the colour circle, as sixths of it from 0 to 6."""
    return 6 * (turns % 1)


def _mean_grey(planes: Pixels) -> float:
    totals = [loops.total(plane) for plane in planes.reshape(len(planes), -1)]
    if len(totals) == 3:
        totals = [total * weight for total, weight in zip(totals, GREY_WEIGHTS, strict=True)]
    return float(sum(totals) / planes[0].size)


def _sharpen(planes: Pixels, amount: float, rounding: float) -> Pixels:
    return _made_by(loops.sharpen, planes, amount / 13, rounding)


def _sharpen_inside(planes: Pixels, amount: float, rounding: float) -> Pixels:
    result = _sharpen(planes, amount, rounding)
    for edge in (0, -1):  # the outermost rows and columns stay as they were
        result[:, edge] = planes[:, edge]
        result[..., edge] = planes[..., edge]
    return result


def _made_by(loop: Callable[..., None], planes: Pixels, *arguments: Any) -> Pixels:
    result = np.empty(planes.shape, np.uint8)
    loop(planes, *arguments, result)
    return result


# Each takes a `Recolour`'s amount and rounding.
_ADJUSTMENTS: dict[str, Callable[[float, float], Adjustment]] = {
    "brightness": lambda amount, rounding: Adjustment(Rule.SCALE, 1 + amount, rounding),
    "color": lambda amount, rounding: Adjustment(Rule.SATURATE, 1 + amount, rounding, amount),
    "hue": lambda turns, rounding: Adjustment(Rule.TURN_HUE, hue_sixths(turns)),
    "posterize": lambda bits, rounding: Adjustment(Rule.KEEP_BITS, kept_bits_mask(bits)),
    "solarize": lambda threshold, rounding: Adjustment(Rule.INVERT_FROM, math.ceil(threshold)),
    "solarize_add": lambda levels, rounding: Adjustment(Rule.RAISE_DARK, levels),  # at most 128
}
_WHOLE_PICTURE: dict[str, Callable[[Pixels, float, float], Pixels]] = {
    "sharpen": _sharpen,
    "sharpen_inside": _sharpen_inside,
    "auto_contrast": lambda planes, amount, rounding: _made_by(histograms.auto_contrast, planes, rounding),
    "equalize_as_pillow": lambda planes, amount, rounding: _made_by(histograms.equalize, planes, False),
    "equalize_as_opencv": lambda planes, amount, rounding: _made_by(histograms.equalize, planes, True),
}
