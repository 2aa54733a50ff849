"""`retry_on`: reading a sample again after a passing error, with the same draws."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from typing import Any

from batchwell.base.scope import running_scope
from batchwell.libraries.generators import GeneratorStates
from batchwell.workers.processes.status import Lane, clock
from batchwell.workers.task import Recipe

FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
_jitter = random.SystemRandom()  # so that workers which failed together do not come back together


class RetryingDataset:
    """Reads as the recipe's dataset does. It counts its retries in the running `BatchScope`."""

    def __init__(self, recipe: Recipe, lane: Lane, rewinds_globals: bool) -> None:
        """The global generators can be rewound only where no other thread draws from them."""
        self._recipe = recipe
        self._lane = lane
        self._rewinds_globals = rewinds_globals

    def __getitem__(self, index: Any) -> Any:
        return self._persist(self._recipe.dataset.__getitem__, index)

    def __getitems__(self, indices: Any) -> Any:
        return self._persist(self._recipe.dataset.__getitems__, indices)

    def _persist(self, read: Callable[[Any], Any], what: Any) -> Any:
        generators = GeneratorStates.capture() if self._rewinds_globals else None
        while True:
            try:
                return read(what)
            except self._recipe.retry_on:
                if not pause_before_retry(self._recipe, self._lane):
                    raise
            if generators is not None:
                generators.restore()


def with_retries(recipe: Recipe, lane: Lane, rewinds_globals: bool) -> Any:
    """The dataset to read from."""
    if not recipe.retry_on:
        return recipe.dataset
    return RetryingDataset(recipe, lane, rewinds_globals)


def pause_before_retry(recipe: Recipe, lane: Lane) -> bool:
    """After a passing error of the running sample. False, at once, if it has had all its attempts."""
    scope = running_scope()
    assert scope is not None
    earlier = scope.retries_of_running_row
    if earlier >= recipe.retries:
        return False
    scope.begin_retry()
    seconds = pause_for(earlier)
    lane.since[0] = clock() + seconds  # a pause is no hang
    time.sleep(seconds)
    return True


def pause_for(earlier_retries: int) -> float:
    """Seconds. They double with each retry, up to a limit."""
    doublings = min(earlier_retries, 16)
    return min(FIRST_PAUSE * 2**doublings, _LONGEST_PAUSE) * _jitter.uniform(0.75, 1.25)
