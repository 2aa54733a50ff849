"""What each library means by "RandAugment", as tables."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from batchwell.augment.plan import Matrix


@dataclass(frozen=True, slots=True)
class Entry:
    """One of the operations that a policy chooses from."""

    kernel: str
    """Its name in `MATRICES`, or else in `cpu.colours`."""
    weakest: float = 0.0
    strongest: float = 0.0
    """The amounts at the first and the last magnitude bin."""
    signed: bool = False
    is_whole: bool = False
    """Whether its amount is rounded to an integer."""

    def amount(self, magnitude: float, bins: int, is_negated: bool) -> float:
        """At `magnitude`, one of `bins`."""
        amount = self.weakest + (self.strongest - self.weakest) * magnitude / max(bins - 1, 1)
        if is_negated:
            amount = -amount
        if self.is_whole:
            return round(amount)
        return amount


@dataclass(frozen=True, slots=True)
class Policy:
    """One library's operations, and its defaults for `RandAugment`'s options."""

    operations: dict[str, Entry]
    max_translate: float
    translate_is_relative: bool
    whole_pixel_translation: bool
    fill: int
    interpolation: str
    rounding: float
    """Added to a result before it is cut down to an integer."""


def _rotation(degrees: float, height: int, width: int) -> Matrix:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x, y = width / 2, height / 2  # the point that stays
    return cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y


MATRICES: dict[str, Callable[[float, int, int], Matrix]] = {
    "shear_x": lambda amount, height, width: (1, -amount, 0, 0, 1, 0),
    "shear_y": lambda amount, height, width: (1, 0, 0, -amount, 1, 0),
    "translate_x": lambda amount, height, width: (1, 0, -amount, 0, 1, 0),
    "translate_y": lambda amount, height, width: (1, 0, 0, 0, 1, -amount),
    "rotate": _rotation,
}


_TORCHVISION = Policy(
    {
        "identity": Entry("identity"),
        "shear_x": Entry("shear_x", 0, -0.3, signed=True),
        "shear_y": Entry("shear_y", 0, -0.3, signed=True),
        "translate_x": Entry("translate_x", 0, 1, signed=True),  # times the largest translation
        "translate_y": Entry("translate_y", 0, 1, signed=True),
        "rotate": Entry("rotate", 0, 30, signed=True),
        "brightness": Entry("brightness", 0, 0.9, signed=True),  # the factor is 1 + amount
        "color": Entry("color", 0, 0.9, signed=True),
        "contrast": Entry("contrast", 0, 0.9, signed=True),
        "sharpness": Entry("sharpen_inside", 0, 0.9, signed=True),
        "posterize": Entry("posterize", 8, 4, is_whole=True),  # bits kept
        "solarize": Entry("solarize", 255, 0),
        "auto_contrast": Entry("auto_contrast"),
        "equalize": Entry("equalize_as_pillow"),
    },
    max_translate=150 / 331,
    translate_is_relative=True,
    whole_pixel_translation=True,
    fill=0,
    interpolation="nearest",
    rounding=0.0,
)

_DALI = Policy(
    {
        **_TORCHVISION.operations,
        "shear_x": Entry("shear_x", 0, 0.3, signed=True),
        "shear_y": Entry("shear_y", 0, 0.3, signed=True),
        "sharpness": Entry("sharpen", 0, 0.9, signed=True),
        "solarize": Entry("solarize", 256, 0),
        "equalize": Entry("equalize_as_opencv"),
    },
    max_translate=100,
    translate_is_relative=False,
    whole_pixel_translation=False,
    fill=128,
    interpolation="bilinear",
    rounding=0.5,
)

_DALI_NON_MONOTONIC = replace(
    _DALI,
    operations={
        **_DALI.operations,
        "brightness": Entry("brightness", -0.9, 0.9),
        "color": Entry("color", -0.9, 0.9),
        "contrast": Entry("contrast", -0.9, 0.9),
        "sharpness": Entry("sharpen", -0.9, 0.9),
        "posterize": Entry("posterize", 0, 4, is_whole=True),
        "solarize": Entry("solarize", 0, 256),
    },
)

TRIVIAL_AUGMENT_WIDE = {
    **_TORCHVISION.operations,
    "shear_x": Entry("shear_x", 0, -0.99, signed=True),
    "shear_y": Entry("shear_y", 0, -0.99, signed=True),
    "translate_x": Entry("translate_x", 0, 32, signed=True),  # pixels
    "translate_y": Entry("translate_y", 0, 32, signed=True),
    "rotate": Entry("rotate", 0, 135, signed=True),
    "brightness": Entry("brightness", 0, 0.99, signed=True),
    "color": Entry("color", 0, 0.99, signed=True),
    "contrast": Entry("contrast", 0, 0.99, signed=True),
    "sharpness": Entry("sharpen_inside", 0, 0.99, signed=True),
    "posterize": Entry("posterize", 8, 2, is_whole=True),
}

POLICIES = {"torchvision": _TORCHVISION, "dali": _DALI, "dali-non-monotonic": _DALI_NON_MONOTONIC}
