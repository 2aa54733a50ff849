"""RandAugment and TrivialAugment: operations that are drawn at random from a table."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from batchwell.augment.affine import WarpingStep
from batchwell.augment.arguments import Fill, require_grey_or_rgb
from batchwell.augment.plan import Matrix, Plan, Recolour, Warp
from batchwell.augment.policies import MATRICES, POLICIES, TRIVIAL_AUGMENT_WIDE
from batchwell.augment.timm_augment import TimmRandAugment, options_in
from batchwell.base.scope import rng

Choice = tuple[str, bool]
"""The name of an operation, and whether its amount is negated."""


class RandAugment(WarpingStep):
    """`num_ops` of the fourteen operations of `variant`, at `magnitude`, one of `num_magnitude_bins`.

    Options left at None are the variant's own. The largest translation is `max_translate_rel` of the image
    that enters this step, or `max_translate_abs` pixels; each is a number or an (x, y) pair. `fill` is a
    grey level or a colour, and `excluded` names operations.
    """

    _bilinear = "bilinear"  # as in DALI, and in torchvision on tensors

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        variant: str = "torchvision",
        *,
        max_translate_rel: float | Sequence[float] | None = None,
        max_translate_abs: float | Sequence[float] | None = None,
        fill: Fill = None,
        interpolation: Any = None,
        excluded: Iterable[str] | None = None,
        mask_fill: int | None = None,
    ) -> None:
        if variant not in POLICIES:
            raise ValueError(
                f"variant must be one of {', '.join(POLICIES)}, not {variant!r}; give other options by name"
            )
        if operator.index(num_ops) < 0:
            raise ValueError(f"num_ops must not be negative, not {num_ops}")
        if not 0 <= magnitude <= operator.index(num_magnitude_bins) - 1:
            raise ValueError(f"magnitude must be from 0 to {num_magnitude_bins - 1}, not {magnitude}")
        if max_translate_rel is not None and max_translate_abs is not None:
            raise ValueError("give max_translate_rel or max_translate_abs, not both")
        policy = POLICIES[variant]
        if max_translate_rel is None and max_translate_abs is None:
            if policy.translate_is_relative:
                max_translate_rel = policy.max_translate
            else:
                max_translate_abs = policy.max_translate
        if fill is None:
            fill = policy.fill
        if interpolation is None:
            interpolation = policy.interpolation
        self.num_ops = num_ops
        self.magnitude = magnitude
        self.num_magnitude_bins = num_magnitude_bins
        self.variant = variant
        self.max_translate_rel = _pair("max_translate_rel", max_translate_rel, 1)
        self.max_translate_abs = _pair("max_translate_abs", max_translate_abs, 1 << 30)
        super().__init__(interpolation, fill, mask_fill)
        self.excluded = _operation_names(excluded or (), policy.operations)
        self._names = [name for name in policy.operations if name not in self.excluded]
        if not self._names:
            raise ValueError("every operation is excluded")

    @staticmethod
    def from_timm(config: str, hparams: Mapping[str, Any] | None = None, **options: Any) -> TimmRandAugment:
        """What timm's `rand_augment_transform` makes of a string such as "rand-m9-mstd0.5-inc1".

        `options` are those of `TimmOperation`, such as `fill` and `interpolation`. `hparams` are timm's.
        """
        return TimmRandAugment.from_string(config, **{**options_in(hparams or {}), **options})

    def _extend(self, plan: Plan) -> Plan:
        require_grey_or_rgb(self, plan)
        fill = self._fill_for(plan)
        for choice in self._draw(rng()):
            plan = plan.then(self._operation(choice, plan.size, fill))
        return plan

    def _draw(self, generator: np.random.Generator) -> list[Choice]:
        operations = POLICIES[self.variant].operations
        choices = []
        for which, sign in generator.random((self.num_ops, 2)).tolist():
            name = self._names[int(which * len(self._names))]
            is_negated = operations[name].signed and sign < 0.5
            choices.append((name, is_negated))
        return choices

    def _operation(self, choice: Choice, size: tuple[int, int], fill: tuple[int, ...]) -> Warp | Recolour:
        name, is_negated = choice
        policy = POLICIES[self.variant]
        entry = policy.operations[name]
        amount = entry.amount(self.magnitude, self.num_magnitude_bins, is_negated)
        if entry.kernel not in MATRICES:
            return Recolour(entry.kernel, amount, policy.rounding)
        return self._warp(self._matrix(entry.kernel, amount, *size), fill)

    def _matrix(self, kernel: str, amount: float, height: int, width: int) -> Matrix:
        if kernel.startswith("translate"):
            axis = kernel == "translate_y"
            if self.max_translate_rel is not None:
                amount *= self.max_translate_rel[axis] * (width, height)[axis]
            elif self.max_translate_abs is not None:
                amount *= self.max_translate_abs[axis]
            amount = round(amount, 6)  # or 29.999999999999996 would be cut to 29
            if POLICIES[self.variant].whole_pixel_translation:
                amount = math.trunc(amount)
        return MATRICES[kernel](amount, height, width)


class TrivialAugmentWide(WarpingStep):
    """One of RandAugment's fourteen operations, at a magnitude that is drawn too, and over wider ranges."""

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: Any = "nearest",
        fill: Fill = None,
        *,
        mask_fill: int | None = None,
    ) -> None:
        if operator.index(num_magnitude_bins) < 2:
            raise ValueError(f"num_magnitude_bins must be 2 or more, not {num_magnitude_bins}")
        self.num_magnitude_bins = num_magnitude_bins
        super().__init__(interpolation, fill, mask_fill)

    def _extend(self, plan: Plan) -> Plan:
        require_grey_or_rgb(self, plan)
        fill = self._fill_for(plan)
        entries, bins = list(TRIVIAL_AUGMENT_WIDE.values()), self.num_magnitude_bins
        which, magnitude, sign = rng().random(3).tolist()
        entry = entries[int(which * len(entries))]
        amount = entry.amount(int(magnitude * bins), bins, is_negated=entry.signed and sign < 0.5)
        if entry.kernel not in MATRICES:
            return plan.then(Recolour(entry.kernel, amount, 0.0))
        if entry.kernel.startswith("translate"):
            amount = math.trunc(amount)
        return plan.then(self._warp(MATRICES[entry.kernel](amount, *plan.size), fill))


def _pair(name: str, value: float | Sequence[float] | None, most: float) -> tuple[float, float] | None:
    if value is None:
        return None
    numbers = np.ravel(value).tolist()
    if len(numbers) not in (1, 2) or not all(0 <= number <= most for number in numbers):
        raise ValueError(f"{name} must be a number or an (x, y) pair from 0 to {most}, not {value!r}")
    return numbers[0], numbers[-1]


def _operation_names(names: Iterable[str], known: Iterable[str]) -> tuple[str, ...]:
    """`names` as the tables spell them: "TranslateX" and "translate_x" are the same."""
    spellings = {name.replace("_", ""): name for name in known}
    if isinstance(names, str):
        names = [names]
    try:
        return tuple(spellings[name.replace("_", "").lower()] for name in names)
    except KeyError as error:
        raise ValueError(f"no operation is called {error}; choose from {', '.join(known)}") from None
