"""Cropping, resizing and flipping, with the arguments and the arithmetic of torchvision's."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell.augment.cpu.resampling import INTERPOLATIONS
from batchwell.augment.plan import Crop, Mirror, Pad, Plan, Scale
from batchwell.augment.step import Step, interpolation_name
from batchwell.base.scope import rng
from batchwell.images.pixels import Box

_ATTEMPTS = 10


class RandomResizedCrop(Step):
    """A random part of the image at `size`. `scale` bounds its share of the area, `ratio` width / height."""

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Any = "bilinear",
    ) -> None:
        self.size = _size(size)
        self.scale = _bounds("scale", scale)
        self.ratio = _bounds("ratio", ratio)
        self.interpolation = interpolation_name(interpolation, INTERPOLATIONS)
        if self.ratio[0] == 0:
            raise ValueError("ratio must be above 0")

    def _extend(self, plan: Plan) -> Plan:
        return plan.then(Crop(self._draw(*plan.size))).then(Scale(self.size, self.interpolation))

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


class Resize(Step):
    """To (height, width), or with one number so that the shorter side has that length."""

    def __init__(self, size: int | Sequence[int], interpolation: Any = "bilinear") -> None:
        self.size: int | tuple[int, int] = _size(size)
        if np.size(size) == 1:
            self.size = self.size[0]
        self.interpolation = interpolation_name(interpolation, INTERPOLATIONS)

    def _extend(self, plan: Plan) -> Plan:
        return plan.then(Scale(self._new_size(*plan.size), self.interpolation))

    def _new_size(self, height: int, width: int) -> tuple[int, int]:
        if not isinstance(self.size, int):
            return self.size
        if height <= width:
            return self.size, self.size * width // height
        return self.size * height // width, self.size


class CenterCrop(Step):
    """The middle of the image, padded with black where the image is smaller than `size`."""

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = _size(size)

    def _extend(self, plan: Plan) -> Plan:
        (height, width), (new_height, new_width) = plan.size, self.size
        kept_height, kept_width = min(height, new_height), min(width, new_width)
        top, left = round((height - kept_height) / 2), round((width - kept_width) / 2)
        plan = plan.then(Crop(Box(top, left, kept_height, kept_width)))
        if plan.size == self.size:
            return plan
        return plan.then(Pad(self.size, (new_height - kept_height) // 2, (new_width - kept_width) // 2))


class RandomHorizontalFlip(Step):
    """Mirrors left and right with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"p must be between 0 and 1, not {p!r}")
        self.p = p

    def _extend(self, plan: Plan) -> Plan:
        if rng().random() < self.p:
            return plan.then(Mirror())
        return plan


def _size(size: int | Sequence[int]) -> tuple[int, int]:
    sides = [operator.index(side) for side in np.ravel(size).tolist()]
    if len(sides) not in (1, 2) or min(sides) < 1:
        raise ValueError(f"size must be a positive integer or (height, width), not {size!r}")
    return sides[0], sides[-1]


def _bounds(name: str, bounds: Sequence[float]) -> tuple[float, float]:
    if np.shape(bounds) != (2,) or not 0 <= bounds[0] <= bounds[1] < math.inf:
        raise ValueError(f"{name} must be (lowest, highest), neither negative, not {bounds!r}")
    return float(bounds[0]), float(bounds[1])
