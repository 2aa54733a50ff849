"""The steps that change colours and sharpness, with torchvision's arguments. No pixel moves."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from batchwell.augment import arguments
from batchwell.augment.arguments import Bounds, between
from batchwell.augment.plan import Blur, Plan, Recolour
from batchwell.augment.step import Sometimes, Step
from batchwell.base.scope import rng

GREY = Recolour("color", -1.0, 0.5)
"""No saturation at all, rounded to the nearest level as Pillow's grey is."""
_Jitter = float | Sequence[float] | None
_BLUR_REACH = 3.5
"""In sigmas. All that lies farther moves a result by less than an eighth of a level."""


class ColorJitter(Step):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order.

    The first three are factors, (lowest, highest) or how far they may lie from 1. `hue` is a share of the
    colour circle, (lowest, highest) or a limit, and at most 0.5.
    """

    def __init__(
        self,
        brightness: _Jitter = None,
        contrast: _Jitter = None,
        saturation: _Jitter = None,
        hue: _Jitter = None,
    ) -> None:
        self.brightness = _jitter_bounds("brightness", brightness, 1, 0, math.inf)
        self.contrast = _jitter_bounds("contrast", contrast, 1, 0, math.inf)
        self.saturation = _jitter_bounds("saturation", saturation, 1, 0, math.inf)
        self.hue = _jitter_bounds("hue", hue, 0, -0.5, 0.5)

    def _extend(self, plan: Plan) -> Plan:
        arguments.require_grey_or_rgb(self, plan)
        changes = (  # each with the value that changes nothing
            ("brightness", self.brightness, 1),
            ("contrast", self.contrast, 1),
            ("color", self.saturation, 1),
            ("hue", self.hue, 0),
        )
        turns, draws = rng().random((2, 4)).tolist()
        for _, draw, (kernel, bounds, neutral) in sorted(zip(turns, draws, changes, strict=True)):
            if bounds is not None:
                plan = plan.then(Recolour(kernel, between(bounds, draw) - neutral, 0.0))
        return plan


class RandomGrayscale(Sometimes):
    """Makes the picture grey with probability `p`. It keeps its number of channels."""

    def __init__(self, p: float = 0.1) -> None:
        super().__init__(p)

    def _extend(self, plan: Plan) -> Plan:
        arguments.require_grey_or_rgb(self, plan)
        return self._perhaps(plan, GREY)


class RandomSolarize(Sometimes):
    """With probability `p`, inverts every level from `threshold` up. Levels go from 0 to 255."""

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        if not 0 <= threshold <= 256:
            raise ValueError(f"threshold must be a level from 0 to 256, not {threshold!r}")
        if 0 < threshold < 1:
            raise ValueError(f"threshold is on the 0..255 scale; multiply {threshold!r} by 255")
        self.threshold = threshold
        super().__init__(p)

    def _extend(self, plan: Plan) -> Plan:
        arguments.require_grey_or_rgb(self, plan)
        return self._perhaps(plan, Recolour("solarize", self.threshold, 0.0))


class GaussianBlur(Step):
    """Blurs with a `sigma` that is given, or drawn from (lowest, highest).

    `kernel_size` is an odd number or (width, height). Beyond its edges the picture is mirrored.
    """

    def __init__(self, kernel_size: int | Sequence[int], sigma: float | Sequence[float] = (0.1, 2.0)) -> None:
        self.kernel_size = arguments.checked_size(kernel_size, "kernel_size")
        if not all(side % 2 for side in self.kernel_size):
            raise ValueError(f"kernel_size must be odd, not {kernel_size!r}")
        sigmas = np.ravel(sigma).tolist()
        if len(sigmas) == 1:
            sigmas *= 2
        self.sigma = arguments.positive_bounds("sigma", sigmas)

    def _extend(self, plan: Plan) -> Plan:
        sigma = between(self.sigma, rng().random())
        across, down = (min(side // 2, math.ceil(_BLUR_REACH * sigma)) for side in self.kernel_size)
        return plan.then(Blur((down, across), decay=math.exp(-0.5 / sigma / sigma)))


def _jitter_bounds(name: str, value: _Jitter, neutral: float, least: float, most: float) -> Bounds | None:
    """None where it would change nothing."""
    if value is None:
        return None
    bounds = arguments.bounds_around(neutral, name, value, least, most)
    if bounds == (neutral, neutral):
        return None
    return bounds
