"""Rotating, shifting, zooming and shearing within the picture's own frame."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell.augment import arguments
from batchwell.augment.arguments import Bounds, Fill, between
from batchwell.augment.plan import Matrix, Plan, Warp, is_whole_shift
from batchwell.augment.step import Step
from batchwell.base.scope import rng


class WarpingStep(Step):
    """The base of the steps that warp. It holds what shows where the picture has moved away."""

    mask_fill: int | None = None  # for those that were pickled before it existed
    _bilinear = "bilinear_as_pillow"
    """What "bilinear" means to this step's reference."""

    def __init__(self, interpolation: Any, fill: Fill, mask_fill: int | None) -> None:
        self.interpolation = arguments.interpolation_name(interpolation)
        self.fill, self.mask_fill = arguments.checked_fills(fill, mask_fill)

    def _fill_for(self, plan: Plan) -> tuple[int, ...]:
        return arguments.for_each_channel("fill", self.fill, plan.channels)

    def _warp(self, matrix: Matrix, fill: tuple[int, ...]) -> Warp:
        interpolation = arguments.drawn_interpolation(self.interpolation)
        if is_whole_shift(matrix):
            interpolation = "nearest"
        elif interpolation == "bilinear":
            interpolation = self._bilinear
        return Warp(matrix, interpolation, fill, self.mask_fill)


class RandomAffine(WarpingStep):
    """Shears, turns clockwise and zooms about `center`, which is (x, y) or the middle, and then shifts.

    `degrees` and `shear` are a limit or (lowest, highest); four numbers shear along y too. `translate` is the
    largest shift as shares of (width, height), and `scale` is (lowest, highest).
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: Any = "nearest",
        fill: Fill = 0,
        center: Sequence[float] | None = None,
        *,
        mask_fill: int | None = None,
    ) -> None:
        self.degrees = arguments.bounds_around(0, "degrees", degrees)
        self.translate = (0.0, 0.0)
        if translate is not None:
            self.translate = _point("translate", translate)
            if min(self.translate) < 0 or max(self.translate) > 1:
                raise ValueError(f"translate must be shares from 0 to 1, not {translate!r}")
        self.scale = (1.0, 1.0)
        if scale is not None:
            self.scale = arguments.positive_bounds("scale", scale)
        self.shear = _shears(shear)
        self.center = None
        if center is not None:
            self.center = _point("center", center)
        super().__init__(interpolation, fill, mask_fill)

    def _extend(self, plan: Plan) -> Plan:
        height, width = plan.size
        centre = self.center or (width / 2, height / 2)
        matrix = _inverse_matrix(centre, *self._draw(height, width))
        return plan.then(self._warp(matrix, self._fill_for(plan)))

    def _draw(self, height: int, width: int) -> tuple[float, tuple[int, int], float, tuple[float, float]]:
        """The angle, the shift, the zoom and the shears."""
        angle, across, down, zoom, shear_x, shear_y = rng().random(6).tolist()
        shift_x = round((2 * across - 1) * self.translate[0] * width)
        shift_y = round((2 * down - 1) * self.translate[1] * height)
        shears = between(self.shear[0], shear_x), between(self.shear[1], shear_y)
        return between(self.degrees, angle), (shift_x, shift_y), between(self.scale, zoom), shears


def _inverse_matrix(
    centre: Sequence[float], degrees: float, shift: Sequence[float], zoom: float, shears: Sequence[float]
) -> Matrix:
    """Undoes the shift, the zoom, the rotation, the shear along y and the shear along x, in that order."""
    cos, sin = math.cos(math.radians(degrees)) / zoom, math.sin(math.radians(degrees)) / zoom
    slant_x, slant_y = (math.tan(math.radians(shear)) for shear in shears)
    d, e = -sin + slant_y * cos, cos + slant_y * sin
    a, b = cos + slant_x * d, sin + slant_x * e
    x, y = centre[0] + shift[0], centre[1] + shift[1]  # where the centre ends up
    return a, b, centre[0] - a * x - b * y, d, e, centre[1] - d * x - e * y


def _point(name: str, value: Sequence[float]) -> tuple[float, float]:
    if np.shape(value) != (2,) or not np.isfinite(value).all():
        raise ValueError(f"{name} must be an (x, y) pair, not {value!r}")
    return float(value[0]), float(value[1])


def _shears(shear: Any) -> tuple[Bounds, Bounds]:
    """The bounds along x, and along y."""
    if shear is None:
        shear = 0
    if np.shape(shear) == (4,):
        along_x, along_y = shear[:2], shear[2:]
    else:
        along_x, along_y = shear, 0
    return arguments.bounds_around(0, "shear", along_x), arguments.bounds_around(0, "shear", along_y)
