"""Checks of the arguments that several steps take, in the spellings of torchvision, Pillow and timm."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchwell.augment.plan import Plan, Size
from batchwell.base.scope import rng

Bounds = tuple[float, float]
"""The lowest and the highest."""
Fill = int | Sequence[int] | Mapping[Any, Any] | None
"""A level, a colour, or torchvision's dict of them by the type of input. None is black."""

_INTERPOLATIONS: dict[str | int, str] = {
    **{name: name for name in ("nearest", "bilinear", "bicubic", "random")},
    "nearest-exact": "nearest",
    # Pillow's constants.
    0: "nearest",
    2: "bilinear",
    3: "bicubic",
}


def checked_size(size: int | Sequence[int], name: str = "size") -> Size:
    """One number stands for both sides."""
    sides = [operator.index(side) for side in np.ravel(size).tolist()]
    if len(sides) not in (1, 2) or min(sides) < 1:
        raise ValueError(f"{name} must be a positive integer or a pair of them, not {size!r}")
    return sides[0], sides[-1]


def checked_bounds(name: str, bounds: Any, least: float = 0, most: float = math.inf) -> Bounds:
    """Two finite numbers in order, from `least` to `most`."""
    is_pair = np.shape(bounds) == (2,) and np.isfinite(bounds).all()
    if not is_pair or not least <= bounds[0] <= bounds[1] <= most:
        raise ValueError(f"{name} must be (lowest, highest), from {least} to {most}, not {bounds!r}")
    return float(bounds[0]), float(bounds[1])


def positive_bounds(name: str, bounds: Any) -> Bounds:
    """As `checked_bounds`, where 0 makes no sense."""
    lowest, highest = checked_bounds(name, bounds)
    if lowest == 0:
        raise ValueError(f"{name} must be above 0")
    return lowest, highest


def bounds_around(
    centre: float, name: str, value: Any, least: float = -math.inf, most: float = math.inf
) -> Bounds:
    """A pair is the bounds themselves, and one number is how far they lie from `centre`."""
    if np.ndim(value) == 0:
        if value < 0:
            raise ValueError(f"{name} must not be negative where it is one number, not {value!r}")
        value = max(centre - value, least), centre + value
    return checked_bounds(name, value, least, most)


def checked_probability(p: float) -> float:
    """From 0 to 1."""
    if not 0 <= p <= 1:
        raise ValueError(f"p must be between 0 and 1, not {p!r}")
    return p


def check_inplace(inplace: object) -> None:
    """torchvision's argument has no effect here, so it must not swallow a value meant for another."""
    if inplace not in (True, False):
        raise TypeError(f"inplace must be True or False, not {inplace!r}; give the options after it by name")


def checked_weights(name: str, weights: Sequence[float], count: int) -> tuple[float, ...]:
    """`count` weights, scaled so that their sum is 1."""
    numbers = np.asarray(weights, float)
    if numbers.shape != (count,) or numbers.min() < 0 or not 0 < numbers.sum() < math.inf:
        raise ValueError(f"{name} must be {count} weights, none negative and not all 0, not {weights!r}")
    return tuple((numbers / numbers.sum()).tolist())


def interpolation_name(interpolation: Any) -> str:
    """For a name, torchvision's `InterpolationMode` or Pillow's constant. timm writes "random" as a pair."""
    if isinstance(interpolation, list | tuple) and sorted(map(interpolation_name, interpolation)) == [
        "bicubic",
        "bilinear",
    ]:
        return "random"
    key = getattr(interpolation, "value", interpolation)
    if not isinstance(key, str | int) or key not in _INTERPOLATIONS:
        raise ValueError(f"interpolation must be nearest, bilinear, bicubic or random, not {interpolation!r}")
    return _INTERPOLATIONS[key]


def drawn_interpolation(name: str) -> str:
    """timm's "random" is bilinear or bicubic, with equal chances."""
    if name != "random":
        return name
    if rng().random() < 0.5:
        return "bilinear"
    return "bicubic"


def checked_fills(fill: Fill, mask_fill: int | None) -> tuple[tuple[int, ...], int | None]:
    """The picture's levels, and the mask's index if either argument gives one."""
    if isinstance(fill, Mapping):
        # By name, so that torchvision need not be imported.
        by_kind = {str(getattr(kind, "__name__", kind)).lower(): value for kind, value in fill.items()}
        others = by_kind.get("others")
        fill = by_kind.get("image", by_kind.get("tensor", others))
        if mask_fill is None:
            mask_fill = by_kind.get("mask")
    if mask_fill is not None:
        mask_fill = operator.index(mask_fill)
    if fill is None:
        fill = 0
    levels = np.ravel(np.asarray(fill)).tolist()
    if len(levels) not in (1, 3, 4) or not all(level in range(256) for level in levels):
        raise ValueError(f"fill must be a level or a colour, in integers from 0 to 255, not {fill!r}")
    return tuple(map(int, levels)), mask_fill


def for_each_channel(name: str, values: tuple[Any, ...], channels: int) -> tuple[Any, ...]:
    """One value stands for all channels."""
    if len(values) == channels:
        return values
    if len(set(values)) > 1:
        kind = "is grey" if channels == 1 else f"has {channels} channels"
        raise ValueError(f"{name} is the colour {values}, but the image {kind}")
    return values[:1] * channels


def require_grey_or_rgb(step: object, plan: Plan) -> None:
    """Colour operations would treat an alpha channel as a colour."""
    if plan.channels not in (1, 3):
        raise ValueError(f"{type(step).__name__} takes grey or RGB images, not {plan.channels} channels")


def between(bounds: Bounds, draw: float) -> float:
    """A uniform draw from 0 to 1, spread over `bounds`."""
    return bounds[0] + (bounds[1] - bounds[0]) * draw
