"""Making one batch of a map-style dataset. The same code runs in workers, without them, and in a replay."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from batchwell.base.errors import is_outage
from batchwell.base.offload import Deferral, PictureCounts
from batchwell.base.scope import BatchScope, derive_seed, transforming
from batchwell.base.wrappers import unwrap
from batchwell.libraries.generators import seed_generators
from batchwell.transport.collation import Allocate, collate_into
from batchwell.workers.filling import Filler
from batchwell.workers.processes.status import Status, clock
from batchwell.workers.retrying import pause_before_retry, with_retries
from batchwell.workers.stopwatch import Stopwatch
from batchwell.workers.task import COLLATING, READING_BATCH, SEALING, Failure, Reader, Recipe, Result, Task

_SIGN_OF_LIFE_EVERY = 0.001


class BatchReader(Reader):
    """Makes the batches of a map-style dataset, in a worker or in the trainer."""

    def __init__(self, recipe: Recipe, status: Status, generators: Collection[str]) -> None:
        """`generators` names the global generators to seed for each batch."""
        self._recipe = recipe
        self.status = status
        self._filler = Filler.of(recipe)
        self.has_getitems = calls_getitems(recipe)
        self.generators = generators if self._filler is None or self._filler.runs_user_code else ()
        self._dataset = with_retries(recipe, status, rewinds_globals=True)

    def read(self, task: Task, allocate: Allocate | None = None) -> Result:
        offload = self._recipe.offload
        if offload is None:
            return self._attempt(task, allocate, None)
        result = self._attempt(task, allocate, offload.begin(task.refusal))
        if needs_the_cpu(self._recipe, result):
            return self._attempt(task, allocate, None)
        return result

    def locate(self, task: Task) -> list[Failure]:
        """Read the samples one by one, to find those that make the read of a whole batch fail."""
        with BatchScope(task.key, task.positions, self.status.cursor) as scope:
            return self._try_singly(task, scope)

    def _attempt(self, task: Task, allocate: Allocate | None, deferral: Deferral | None) -> Result:
        result = Result()
        stopwatch = Stopwatch()
        with BatchScope(task.key, task.positions, self.status.cursor, deferral) as scope:
            if task.probe:
                result.failures = self._try_singly(task, scope)
            if not result.failures:
                self._read(task, scope, allocate, result)
            seal(scope, self.status, allocate, result)
        seconds, result.blocked_seconds = stopwatch.read()
        result.transform_seconds, result.retries = scope.transform_seconds, scope.retries
        result.read_seconds = seconds - scope.transform_seconds - result.collate_seconds
        result.samples = len(task.positions) - len(result.failures)
        return result

    def _read(self, task: Task, scope: BatchScope, allocate: Allocate | None, result: Result) -> None:
        self._seed(task, scope)
        self.status.enter(READING_BATCH)
        try:
            if self._fill(task, scope, allocate, result):
                return
            samples: Any = self._dataset.__getitems__(task.indices) if self.has_getitems else None
        except Exception as error:
            row = self.status.cursor[0]
            if is_outage(error) or (row >= 0 and task.on_error == "raise"):
                result.failures = [Failure("exception", row, error=error)]
            else:
                located = self._try_singly(task, scope)
                result.failures = located or [Failure("exception", row, error=error)]
            return
        if not self.has_getitems:
            samples = self._each(task, result)
            if result.failures and (task.on_error != "skip" or not samples):
                return
        collate(self._recipe, self.status, samples if self._recipe.batched else samples[0], allocate, result)

    def _fill(self, task: Task, scope: BatchScope, allocate: Allocate | None, result: Result) -> bool:
        """False if the batch is to be read sample by sample, as it is after a passing error."""
        if self._filler is None or not self._recipe.batched:
            return False
        try:
            return self._filler.fill(task.indices, self.status, allocate, result)
        except self._recipe.retry_on:
            if not pause_before_retry(self._recipe, self.status):
                raise
        self._seed(task, scope)
        return False

    def _seed(self, task: Task, scope: BatchScope) -> None:
        scope.rewind()
        if self.generators:
            seed_generators(batch_seed(task), self.generators)

    def _each(self, task: Task, result: Result) -> list[Any]:
        dataset, status = self._dataset, self.status
        cursor = status.cursor
        samples: list[Any] = []
        longest, slowest_row = -1.0, 0
        before = next_sign = clock()
        for cursor[0], index in enumerate(task.indices):
            try:
                samples.append(dataset[index])
            except Exception as error:
                result.failures.append(Failure("exception", cursor[0], error=error))
                if task.on_error == "raise" or is_outage(error):
                    break
            now = clock()
            if now - before > longest:
                longest, slowest_row = now - before, cursor[0]
            if now > next_sign:
                status.since[0], next_sign = now, now + _SIGN_OF_LIFE_EVERY
                status.raise_if_cancelled()
            before = now
        result.slowest = (longest, slowest_row) if longest >= 0 else None
        return samples

    def _try_singly(self, task: Task, scope: BatchScope) -> list[Failure]:
        self._seed(task, scope)
        dataset, failures = self._dataset, []
        for row, index in enumerate(task.indices):
            self.status.enter(row)
            try:
                dataset.__getitems__([index]) if self.has_getitems else dataset[index]
            except Exception as error:
                failures.append(Failure("exception", row, error=error))
                if task.on_error == "raise" or is_outage(error):
                    break
        return failures


def calls_getitems(recipe: Recipe) -> bool:
    """Whether a batch is one call of the user's `__getitems__`."""
    has_getitems = bool(getattr(unwrap(recipe.dataset)[1], "__getitems__", None))
    return recipe.batched and has_getitems and Filler.of(recipe) is None


def batches_to_keep_busy(recipe: Recipe, task: Task) -> int:
    """How many like `task` one process should hold: enough for all its threads, and one to follow."""
    calls = 1 if calls_getitems(recipe) else max(len(task.positions), 1)
    return math.ceil(recipe.threads / calls) + 1


def needs_the_cpu(recipe: Recipe, result: Result) -> bool:
    """Whether a failed batch is to be made again with no placeholders.

    One that collate_fn uses is decoded only there, too late to name its sample.
    """
    if recipe.offload is None or recipe.offload.is_required:
        return False
    return any(failure.cursor < 0 for failure in result.failures)


def collate(recipe: Recipe, status: Status, samples: Any, allocate: Allocate | None, result: Result) -> None:
    """Put the batch into `result`, or the failure of `collate_fn`."""
    status.enter(COLLATING)
    try:
        result.batch = collate_into(allocate, recipe.collate_fn, samples)
        result.has_batch = True
    except Exception as error:
        result.failures.append(Failure("exception", COLLATING, error=error))
    result.collate_seconds = clock() - status.since[0]


def seal(scope: BatchScope, status: Status, allocate: Allocate | None, result: Result) -> None:
    """Gather the batch's placeholders, if pictures are finished on the GPU, and count its pictures."""
    deferral = scope.deferral
    if deferral is None:
        result.pictures = PictureCounts(cpu=scope.pictures) if scope.pictures else None
        return
    for failure in result.failures:
        deferral.examine(failure.error)
    error = deferral.misuse
    if error is None and result.has_batch:
        status.enter(SEALING)
        try:
            with transforming():
                result.batch, deferred = deferral.seal(result.batch, allocate or np.empty)
            result.pictures = deferred._replace(cpu=max(scope.pictures - sum(deferred), 0))
        except Exception as raised:
            error = raised
    if error is not None:
        result.batch, result.has_batch = None, False
        result.failures = [Failure("exception", SEALING, error=error)]


def batch_seed(task: Task) -> int:
    """What the global generators are seeded with for this task."""
    return derive_seed(*task.key, "globals", *task.positions[:1], *task.positions[-1:], len(task.positions))
