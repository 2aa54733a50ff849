"""Cropping, resizing and flipping, with the arguments and the arithmetic of torchvision's."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell.augment import arguments
from batchwell.augment.arguments import Fill
from batchwell.augment.plan import PAD_MODES, Crop, Mirror, Pad, Plan, Scale, Size, UpsideDown
from batchwell.augment.step import Sometimes, Step
from batchwell.base.scope import rng
from batchwell.images.pixels import Box

_ATTEMPTS = 10


class ResizingStep(Step):
    """The base of the steps that resize."""

    antialias = True  # for those that were pickled before it existed

    def __init__(self, interpolation: Any, antialias: bool | None) -> None:
        self.interpolation = arguments.interpolation_name(interpolation)
        self.antialias = antialias is None or bool(antialias)  # as torchvision takes None for PIL images

    def _scale(self, size: Size) -> Scale:
        return Scale(size, arguments.drawn_interpolation(self.interpolation), self.antialias)


class RandomResizedCrop(ResizingStep):
    """A random part of the image at `size`. `scale` bounds its share of the area, `ratio` width / height."""

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        self.size = arguments.checked_size(size)
        self.scale = arguments.checked_bounds("scale", scale)
        self.ratio = arguments.positive_bounds("ratio", ratio)
        super().__init__(interpolation, antialias)

    def _extend(self, plan: Plan) -> Plan:
        return plan.then(Crop(self._draw(*plan.size))).then(self._scale(self.size))

    def _draw(self, full_height: int, full_width: int) -> Box:
        down, across, *draws = rng().random(2 + 2 * _ATTEMPTS).tolist()
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for area_draw, ratio_draw in zip(draws[::2], draws[1::2], strict=True):
            area = full_height * full_width * (least + (most - least) * area_draw)
            ratio = narrowest * (widest / narrowest) ** ratio_draw
            height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < height <= full_height and 0 < width <= full_width:
                top, left = int(down * (full_height - height + 1)), int(across * (full_width - width + 1))
                return Box(top, left, height, width)
        # No attempt fits, so take the middle at the nearest ratio that is allowed.
        height = max(1, min(full_height, round(full_width / narrowest)))
        width = max(1, min(full_width, round(full_height * widest)))
        return Box((full_height - height) // 2, (full_width - width) // 2, height, width)


class Resize(ResizingStep):
    """To (height, width), or with one number so that the shorter side has that length.

    The longer side is then kept within `max_size`. If `size` is None, it gets exactly that length.
    """

    max_size: int | None = None  # for those that were pickled before it existed

    def __init__(
        self,
        size: int | Sequence[int] | None,
        interpolation: Any = "bilinear",
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        self.size: int | Size | None = None
        if size is not None:
            self.size = arguments.checked_size(size)
            if np.size(size) == 1:
                self.size = self.size[0]
        elif max_size is None:
            raise ValueError("give size or max_size")
        if max_size is not None:
            if isinstance(self.size, tuple) or operator.index(max_size) <= (self.size or 0):
                raise ValueError(f"max_size={max_size} needs a size that is one smaller number, or None")
            self.max_size = operator.index(max_size)
        super().__init__(interpolation, antialias)

    def _extend(self, plan: Plan) -> Plan:
        return plan.then(self._scale(self._new_size(*plan.size)))

    def _new_size(self, height: int, width: int) -> Size:
        if isinstance(self.size, tuple):
            return self.size
        short, long = sorted((height, width))
        if self.size is not None:
            short, long = self.size, self.size * long // short
        if self.max_size is not None and (self.size is None or long > self.max_size):
            short, long = max(self.max_size * short // long, 1), self.max_size
        if height <= width:
            return short, long
        return long, short


class CenterCrop(Step):
    """The middle of the image, padded with black where the image is smaller than `size`."""

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = arguments.checked_size(size)

    def _extend(self, plan: Plan) -> Plan:
        (height, width), (new_height, new_width) = plan.size, self.size
        kept_height, kept_width = min(height, new_height), min(width, new_width)
        top, left = round((height - kept_height) / 2), round((width - kept_width) / 2)
        plan = plan.then(Crop(Box(top, left, kept_height, kept_width)))
        return plan.then(Pad(self.size, (new_height - kept_height) // 2, (new_width - kept_width) // 2))


class RandomCrop(Step):
    """A part of `size` at a random place, after `padding` has been added round the picture.

    `padding` is one number, (left and right, top and bottom) or (left, top, right, bottom). A picture that is
    still too small is an error, unless `pad_if_needed`. `padding_mode` is as in `np.pad`.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: Fill = 0,
        padding_mode: str = "constant",
        *,
        mask_fill: int | None = None,
    ) -> None:
        if padding_mode not in PAD_MODES:
            raise ValueError(f"padding_mode must be one of {', '.join(PAD_MODES)}, not {padding_mode!r}")
        self.size = arguments.checked_size(size)
        self.padding = _padding(padding)
        self.pad_if_needed = pad_if_needed
        self.fill, self.mask_fill = arguments.checked_fills(fill, mask_fill)
        self.padding_mode = padding_mode

    def _extend(self, plan: Plan) -> Plan:
        pad = self._pad_for(plan)
        down, across = rng().random(2).tolist()
        (height, width), (padded_height, padded_width) = self.size, pad.size
        top, left = int(down * (padded_height - height + 1)), int(across * (padded_width - width + 1))
        if self.padding_mode == "constant":
            # Cropping first gives the same, and then only what shows is decoded.
            rows = range(plan.size[0])[max(top - pad.top, 0) : max(top - pad.top + height, 0)]
            columns = range(plan.size[1])[max(left - pad.left, 0) : max(left - pad.left + width, 0)]
            if rows and columns:
                plan = plan.then(Crop(Box(rows.start, columns.start, len(rows), len(columns))))
                top, left = max(pad.top - top, 0), max(pad.left - left, 0)
                return plan.then(pad._replace(size=self.size, top=top, left=left))
        return plan.then(pad).then(Crop(Box(top, left, height, width)))

    def _pad_for(self, plan: Plan) -> Pad:
        left, top, right, bottom = self.padding
        height, width = top + plan.size[0] + bottom, left + plan.size[1] + right
        missing_rows, missing_columns = max(self.size[0] - height, 0), max(self.size[1] - width, 0)
        if (missing_rows or missing_columns) and not self.pad_if_needed:
            raise ValueError(
                f"cannot crop {self.size} out of {(height, width)}; resize first, or pass pad_if_needed=True"
            )
        # What is missing is added on both sides, so that the picture's place in the crop is random.
        size = height + 2 * missing_rows, width + 2 * missing_columns
        fill = arguments.for_each_channel("fill", self.fill, plan.channels)
        return Pad(size, top + missing_rows, left + missing_columns, fill, self.padding_mode, self.mask_fill)


class RandomHorizontalFlip(Sometimes):
    """Mirrors left and right with probability `p`."""

    def _extend(self, plan: Plan) -> Plan:
        return self._perhaps(plan, Mirror())


class RandomVerticalFlip(Sometimes):
    """Mirrors top and bottom with probability `p`."""

    def _extend(self, plan: Plan) -> Plan:
        return self._perhaps(plan, UpsideDown())


def _padding(padding: int | Sequence[int] | None) -> tuple[int, ...]:
    """Left, top, right and bottom."""
    if padding is None:
        padding = 0
    sides = [operator.index(side) for side in np.ravel(padding).tolist()]
    if len(sides) not in (1, 2, 4) or min(sides) < 0:
        raise ValueError(f"padding must be one, two or four integers, none negative, not {padding!r}")
    return tuple(sides * (4 // len(sides)))
