"""RandAugment: a few operations, drawn at random and applied at one magnitude."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from batchwell.augment.cpu import colours, loops
from batchwell.augment.cpu.warps import MATRICES, Matrix, warp_batch, warp_planes
from batchwell.augment.gpu import torch_colours
from batchwell.augment.picture import as_picture, pixels_of, planes_of
from batchwell.augment.policies import POLICIES
from batchwell.augment.step import Empty, Step, interpolation_name
from batchwell.base.scope import rng
from batchwell.images.orientation import Pixels

Choice = tuple[str, bool]
"""The name of an operation, and whether its amount is negated."""


class RandAugment(Step):
    """`num_ops` of the fourteen operations of `variant`, at `magnitude`, one of `num_magnitude_bins`.

    Options left at None are the variant's own. The largest translation is `max_translate_rel` of the image
    that enters this step, or `max_translate_abs` pixels; each is a number or an (x, y) pair. `fill` is a
    grey level or a colour, `interpolation` "nearest" or "bilinear", and `excluded` names operations.
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        variant: str = "torchvision",
        *,
        max_translate_rel: float | Sequence[float] | None = None,
        max_translate_abs: float | Sequence[float] | None = None,
        fill: int | Sequence[int] | None = None,
        interpolation: Any = None,
        excluded: Iterable[str] | None = None,
    ) -> None:
        if variant not in POLICIES:
            raise ValueError(f"variant must be one of {', '.join(POLICIES)}, not {variant!r}")
        if operator.index(num_ops) < 0:
            raise ValueError(f"num_ops must not be negative, not {num_ops}")
        if not 0 <= magnitude <= operator.index(num_magnitude_bins) - 1:
            raise ValueError(f"magnitude must be from 0 to {num_magnitude_bins - 1}, not {magnitude}")
        if max_translate_rel is not None and max_translate_abs is not None:
            raise ValueError("give max_translate_rel or max_translate_abs, not both")
        policy = POLICIES[variant]
        if max_translate_rel is None and max_translate_abs is None:
            max_translate_rel = policy.max_translate if policy.translate_is_relative else None
            max_translate_abs = None if policy.translate_is_relative else policy.max_translate
        self.num_ops = num_ops
        self.magnitude = magnitude
        self.num_magnitude_bins = num_magnitude_bins
        self.variant = variant
        self.max_translate_rel = _pair("max_translate_rel", max_translate_rel, 1)
        self.max_translate_abs = _pair("max_translate_abs", max_translate_abs, 1 << 30)
        self.fill = _fill(policy.fill if fill is None else fill)
        interpolation = policy.interpolation if interpolation is None else interpolation
        self.interpolation = interpolation_name(interpolation, ("nearest", "bilinear"))
        self.excluded = _operation_names(excluded or (), policy.operations)
        self._names = [name for name in policy.operations if name not in self.excluded]
        if not self._names:
            raise ValueError("every operation is excluded")

    def _apply(self, image: Any, empty: Empty) -> Pixels:
        pixels = pixels_of(as_picture(image), borrow=True)
        borrowed = planes_of(pixels)
        planes = np.empty(borrowed.shape, np.uint8)
        loops.copy(borrowed, planes)
        fill = self._fill_for(len(planes))
        for choice in self._draw(rng()):
            planes = self._operate(planes, choice, fill)
        return planes[0] if pixels.ndim == 2 else planes.transpose(1, 2, 0)

    def _draw(self, generator: np.random.Generator) -> list[Choice]:
        operations = POLICIES[self.variant].operations
        draws = generator.random((self.num_ops, 2)).tolist()
        choices = ((self._names[int(which * len(self._names))], sign < 0.5) for which, sign in draws)
        return [(name, negated and operations[name].signed) for name, negated in choices]

    def _operate(self, images: Any, choice: Choice, fill: tuple[int, ...]) -> Any:
        """One operation on an array of planes, or on a tensor of several images."""
        policy = POLICIES[self.variant]
        operation = policy.operations[choice[0]]
        span = operation.strongest - operation.weakest
        amount = operation.weakest + span * self.magnitude / max(self.num_magnitude_bins - 1, 1)
        amount = -amount if choice[1] else amount
        is_batch = isinstance(images, torch.Tensor)
        if operation.kernel not in MATRICES:
            table = torch_colours.KERNELS if is_batch else colours.KERNELS
            return table[operation.kernel](images, amount, policy.rounding)
        matrix = self._matrix(operation.kernel, amount, *images.shape[-2:])
        is_whole_shift = all(float(entry).is_integer() for entry in matrix)
        interpolation = "nearest" if is_whole_shift else self.interpolation
        return (warp_batch if is_batch else warp_planes)(images, matrix, interpolation, fill)

    def _matrix(self, kernel: str, amount: float, height: int, width: int) -> Matrix:
        if kernel.startswith("translate"):
            axis = kernel == "translate_y"
            if self.max_translate_rel is not None:
                amount *= self.max_translate_rel[axis] * (width, height)[axis]
            elif self.max_translate_abs is not None:
                amount *= self.max_translate_abs[axis]
            amount = round(amount, 6)  # or 29.999999999999996 would be cut to 29
            amount = math.trunc(amount) if POLICIES[self.variant].whole_pixel_translation else amount
        return MATRICES[kernel](amount, height, width)

    def _fill_for(self, channels: int) -> tuple[int, ...]:
        if channels not in (1, 3):
            raise ValueError(f"RandAugment takes grey or RGB images, not {channels} channels")
        if len(self.fill) > channels:
            raise ValueError(f"fill is the colour {self.fill}, but the image is grey")
        return self.fill * (channels // len(self.fill))


def _pair(name: str, value: float | Sequence[float] | None, most: float) -> tuple[float, float] | None:
    if value is None:
        return None
    numbers = np.ravel(value).tolist()
    if len(numbers) not in (1, 2) or not all(0 <= number <= most for number in numbers):
        raise ValueError(f"{name} must be a number or an (x, y) pair from 0 to {most}, not {value!r}")
    return numbers[0], numbers[-1]


def _fill(fill: int | Sequence[int]) -> tuple[int, ...]:
    levels = np.ravel(fill).tolist()
    if len(levels) not in (1, 3) or not all(level in range(256) for level in levels):
        raise ValueError(f"fill must be one or three integers from 0 to 255, not {fill!r}")
    return tuple(map(int, levels))


def _operation_names(names: Iterable[str], known: Iterable[str]) -> tuple[str, ...]:
    """`names` as the tables spell them: "TranslateX" and "translate_x" are the same."""
    spellings = {name.replace("_", ""): name for name in known}
    try:
        return tuple(
            spellings[name.replace("_", "").lower()]
            for name in ([names] if isinstance(names, str) else names)
        )
    except KeyError as error:
        raise ValueError(f"no operation is called {error}; choose from {', '.join(known)}") from None
