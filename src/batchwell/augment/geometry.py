"""Cropping, resizing and flipping, with the arguments and the arithmetic of torchvision's."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell.augment.cpu.resampling import INTERPOLATIONS, resized
from batchwell.augment.picture import Picture, as_picture, cropped, pixels_of
from batchwell.augment.step import Empty, Step, interpolation_name
from batchwell.base.scope import rng
from batchwell.images.orientation import Box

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

    def _apply(self, image: Any, empty: Empty) -> Picture:
        picture = as_picture(image)
        return resized(cropped(picture, self._draw(*picture.shape[:2])), self.size, self.interpolation)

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
        height = max(1, min(full_height, round(full_width / narrowest)))
        width = max(1, min(full_width, round(full_height * widest)))
        return Box((full_height - height) // 2, (full_width - width) // 2, height, width)


class Resize(Step):
    """To (height, width), or with one number so that the shorter side has that length."""

    def __init__(self, size: int | Sequence[int], interpolation: Any = "bilinear") -> None:
        pair = _size(size)
        self.size = pair if np.size(size) == 2 else pair[0]
        self.interpolation = interpolation_name(interpolation, INTERPOLATIONS)

    def _apply(self, image: Any, empty: Empty) -> Picture:
        picture = as_picture(image)
        size = self.size
        if isinstance(size, int):
            height, width = picture.shape[:2]
            size = (size, size * width // height) if height <= width else (size * height // width, size)
        return resized(picture, size, self.interpolation)


class CenterCrop(Step):
    """The middle of the image, padded with black where the image is smaller than `size`."""

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = _size(size)

    def _apply(self, image: Any, empty: Empty) -> Picture:
        picture = as_picture(image)
        spare = [have - want for have, want in zip(picture.shape, self.size, strict=False)]
        if min(spare) < 0:
            padding = [(-each // 2, (1 - each) // 2) if each < 0 else (0, 0) for each in spare]
            picture = np.pad(pixels_of(picture), padding + [(0, 0)] * (len(picture.shape) - 2))
        top, left = (round(max(each, 0) / 2) for each in spare)
        return cropped(picture, Box(top, left, *self.size))


class RandomHorizontalFlip(Step):
    """Mirrors left and right with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"p must be between 0 and 1, not {p!r}")
        self.p = p

    def _apply(self, image: Any, empty: Empty) -> Picture:
        picture = as_picture(image)
        return pixels_of(picture)[:, ::-1] if self._draw(rng()) else picture

    def _draw(self, generator: np.random.Generator) -> bool:
        return generator.random() < self.p


def _size(size: int | Sequence[int]) -> tuple[int, int]:
    sides = [operator.index(side) for side in np.ravel(size).tolist()]
    if len(sides) not in (1, 2) or min(sides) < 1:
        raise ValueError(f"size must be a positive integer or (height, width), not {size!r}")
    return sides[0], sides[-1]


def _bounds(name: str, bounds: Sequence[float]) -> tuple[float, float]:
    if np.shape(bounds) != (2,) or not 0 <= bounds[0] <= bounds[1] < math.inf:
        raise ValueError(f"{name} must be (lowest, highest), neither negative, not {bounds!r}")
    return float(bounds[0]), float(bounds[1])
