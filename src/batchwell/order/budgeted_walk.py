"""Substitutes for bad samples that keep a batch within its budget."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.order.budget import Budget, Indices
from batchwell.order.order import LEAVE_OUT, Gap, Walk, choose_among

_ATTEMPTS_OF_EACH_KIND = 2  # the smallest samples may all be bad, as empty files are


@dataclass(frozen=True)
class BudgetedWalk(Walk):
    """A substitute is no larger than the bad sample. Failing that, it fits the room that the batch has."""

    sizes: SizeIndex

    def substitute(self, key: tuple[int, ...], gap: Gap) -> Any:
        """If nothing fits, the batch is one sample shorter. It is never empty."""
        choice = None
        if gap.attempt <= _ATTEMPTS_OF_EACH_KIND:
            choice = super().substitute(key, gap)
        if choice is None and (gap.attempt <= 2 * _ATTEMPTS_OF_EACH_KIND or not gap.others):
            choice = choose_among(self.sizes.fitting_beside(gap.others), key, gap)
        if choice is None and gap.others:
            return LEAVE_OUT
        return choice


class SizeIndex:
    """Lists an epoch's samples up to a size. It is built at the first question."""

    def __init__(self, budget: Budget, indices: Indices) -> None:
        self._budget, self._indices = budget, indices

    def no_larger(self, position: int, index: int) -> Sequence[int]:
        """Than the sample `index`, in any size."""
        return _UpTo(self._shelves, self._budget.sizes[:, index])

    def fitting_beside(self, others: list[int]) -> Sequence[int]:
        """In one batch with these."""
        return _UpTo(self._shelves, self._budget.room_beside(others))

    @functools.cached_property
    def _shelves(self) -> _Shelves:
        is_in_epoch = np.zeros(self._budget.sizes.shape[1], bool)
        is_in_epoch[self._indices] = True
        return _Shelves(np.where(is_in_epoch, self._budget.sizes, np.inf))


class _Shelves:
    """The samples in runs of about the root of their number, so that a question looks into one run only."""

    def __init__(self, sizes: npt.NDArray[np.float64]) -> None:
        kinds, count = sizes.shape
        self.length = math.isqrt(count) + 1
        padded = np.pad(sizes, ((0, 0), (0, -count % self.length)), constant_values=np.inf)
        self.sizes = padded.reshape(kinds, -1, self.length)
        self._sorted = np.sort(self.sizes[0]) if kinds == 1 else None

    def counts_up_to(self, bounds: npt.NDArray[np.float64]) -> Any:
        """For each shelf."""
        if self._sorted is None:  # no order serves several sizes at once
            return (self.sizes <= bounds[:, None, None]).all(axis=0).sum(axis=1)
        return [shelf.searchsorted(bounds[0], "right") for shelf in self._sorted]


class _UpTo(Sequence[int]):
    """The indices of the samples within these bounds, in ascending order."""

    def __init__(self, shelves: _Shelves, bounds: npt.NDArray[np.float64]) -> None:
        self._shelves, self._bounds = shelves, bounds
        self._ends = np.cumsum(shelves.counts_up_to(bounds))

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, number: Any) -> Any:
        shelf = int(self._ends.searchsorted(number, "right"))
        fits = (self._shelves.sizes[:, shelf] <= self._bounds[:, None]).all(axis=0)
        from_the_end = number - self._ends[shelf]
        return shelf * self._shelves.length + int(np.flatnonzero(fits)[from_the_end])
