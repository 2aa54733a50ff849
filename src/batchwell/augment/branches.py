"""Steps that choose among other steps."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from batchwell.augment import arguments
from batchwell.augment.compose import Compose
from batchwell.augment.foreign import Transform
from batchwell.augment.plan import Plan
from batchwell.augment.step import Ending, Step
from batchwell.base.scope import rng


class Branching(Step):
    """Runs one of its branches, as if that stood in its place.

    The branches follow from the public attributes at each call, since schedules change those between epochs.
    """

    def _branches(self) -> list[Compose]:
        """All that it may choose."""
        raise NotImplementedError

    def _choose(self) -> Compose:
        """One of them, drawn from `rng()`."""
        raise NotImplementedError

    def _require_one_result_count(self) -> None:
        if len({branch._result_count() for branch in self._branches()}) > 1:
            raise ValueError(f"{type(self).__name__} must give the same number of views whatever it draws")

    def _apply(self, image: Any, ending: Ending) -> Any:
        if isinstance(image, np.ndarray) and not self.runs_user_code:
            image = Plan.of(image)  # so that an empty branch gives a result of the same kind as the others
        return self._choose()._apply(image, ending)

    def _extend(self, plan: Plan) -> Plan:
        return self._choose()._extend(plan)

    def _keeps_tensors(self) -> bool:
        return all(branch._keeps_tensors() for branch in self._branches())

    def _foreign_steps(self) -> Iterator[Any]:
        for branch in self._branches():
            yield from branch._foreign_steps()

    def _result_count(self) -> int:
        return self._branches()[0]._result_count()


class RandomApply(Branching):
    """Runs all of `transforms` with probability `p`, and otherwise none."""

    def __init__(self, transforms: Iterable[Transform], p: float = 0.5) -> None:
        self.transforms = _listed(transforms)
        self.p = arguments.checked_probability(p)
        self._require_one_result_count()

    def _branches(self) -> list[Compose]:
        return [Compose(self.transforms), Compose([])]

    def _choose(self) -> Compose:
        if rng().random() < self.p:
            return Compose(self.transforms)
        return Compose([])


class RandomChoice(Branching):
    """Runs one of `transforms`. `p` gives each a weight; without it they are equally likely."""

    def __init__(self, transforms: Iterable[Transform], p: Sequence[float] | None = None) -> None:
        self.transforms = _listed(transforms)
        if p is None:
            p = [1] * len(self.transforms)
        self.p = arguments.checked_weights("p", p, len(self.transforms))
        self._require_one_result_count()

    def _branches(self) -> list[Compose]:
        return [Compose([transform]) for transform in self.transforms]

    def _choose(self) -> Compose:
        limits = list(itertools.accumulate(self.p))
        if len(limits) != len(self.transforms):
            raise ValueError(f"p has {len(limits)} weights for {len(self.transforms)} transforms")
        return Compose([self.transforms[bisect.bisect(limits, rng().random() * limits[-1])]])


def _listed(transforms: Iterable[Transform]) -> list[Transform]:
    if not isinstance(transforms, Iterable):
        raise TypeError(f"expected a list of transforms, not {transforms!r}; put it in brackets")
    listed = list(transforms)
    if not listed:
        raise ValueError("the list of transforms is empty")
    return listed
