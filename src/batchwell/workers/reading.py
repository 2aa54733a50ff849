"""Making one batch of a map-style dataset. The same code runs in workers, without them, and in a replay."""

from __future__ import annotations

import operator
import struct
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, default_collate

from batchwell.base.offload import Deferral, PictureCounts
from batchwell.base.scope import BatchScope, derive_seed, transforming
from batchwell.base.source import BatchRequest, Source
from batchwell.base.wrappers import Indexed, unwrap
from batchwell.libraries.generators import seed_generators
from batchwell.transport.collation import Allocate, collate_into
from batchwell.workers.processes.status import Status, clock
from batchwell.workers.task import COLLATING, READING_BATCH, SEALING, Failure, Recipe, Result, Task

_SIGN_OF_LIFE_EVERY = 0.001


class Cancelled(BaseException):
    """The trainer no longer wants the batch that is being made."""


class BatchReader:
    """Makes the batches of a map-style dataset, in a worker or in the trainer."""

    def __init__(self, recipe: Recipe, status: Status, generators: Collection[str]) -> None:
        """`generators` names the global generators to seed for each batch."""
        self._recipe = recipe
        self.status = status
        self._layers, self._leaf = unwrap(recipe.dataset)
        self._has_getitems = recipe.batched and bool(getattr(self._leaf, "__getitems__", None))
        ours = _is_unchanged_source(self._leaf) and recipe.collate_fn is default_collate
        self._fills_batches = ours and recipe.batched
        self._has_getitems &= not ours
        self.generators = generators if not ours or self._leaf.runs_user_code else ()

    def read(self, task: Task, allocate: Allocate | None = None) -> Result:
        """The batch, or the failures that kept it from being made. `allocate` gives shared memory."""
        offload = self._recipe.offload
        if offload is None:
            return self._attempt(task, allocate, None)
        result = self._attempt(task, allocate, offload.begin(task.refusal))
        if not offload.is_required and any(failure.cursor < 0 for failure in result.failures):
            # A placeholder that collate_fn uses is decoded only there, too late to name its sample.
            return self._attempt(task, allocate, None)
        return result

    def _attempt(self, task: Task, allocate: Allocate | None, deferral: Deferral | None) -> Result:
        result = Result()
        start = clock()
        with BatchScope(task.key, task.positions, self.status.cursor, deferral) as scope:
            if task.probe:
                result.failures = self._try_singly(task, scope)
            if not result.failures:
                self._read(task, scope, allocate, result)
            seal(scope, self.status, allocate, result)
        result.transform_seconds = scope.transform_seconds
        result.read_seconds = clock() - start - scope.transform_seconds - result.collate_seconds
        result.samples = len(task.positions) - len(result.failures)
        return result

    def _read(self, task: Task, scope: BatchScope, allocate: Allocate | None, result: Result) -> None:
        self._seed(task, scope)
        self.status.enter(READING_BATCH)
        try:
            if self._fills_batches and (batch := self._fill(task, allocate, result)) is not None:
                result.batch, result.has_batch = batch, True
                return
            samples: Any = self._recipe.dataset.__getitems__(task.indices) if self._has_getitems else None
        except Exception as error:
            row = self.status.cursor[0]
            if row >= 0 and task.on_error == "raise":
                result.failures = [Failure("exception", row, error=error)]
            else:
                located = self._try_singly(task, scope)
                result.failures = located or [Failure("exception", row, error=error)]
            return
        if not self._has_getitems:
            samples = self._each(task, result)
            if result.failures and (task.on_error != "skip" or not samples):
                return
        collate(self._recipe, self.status, samples if self._recipe.batched else samples[0], allocate, result)

    def _seed(self, task: Task, scope: BatchScope) -> None:
        scope.rewind()
        if self.generators:
            seed_generators(batch_seed(task), self.generators)

    def _each(self, task: Task, result: Result) -> list[Any]:
        dataset, status = self._recipe.dataset, self.status
        cursor = status.cursor
        samples: list[Any] = []
        longest, slowest_row = -1.0, 0
        before = next_sign = clock()
        for cursor[0], index in enumerate(task.indices):
            try:
                samples.append(dataset[index])
            except Exception as error:
                result.failures.append(Failure("exception", cursor[0], error=error))
                if task.on_error == "raise":
                    break
            now = clock()
            if now - before > longest:
                longest, slowest_row = now - before, cursor[0]
            if now > next_sign:
                status.since[0], next_sign = now, now + _SIGN_OF_LIFE_EVERY
                _raise_if_cancelled(status)
            before = now
        result.slowest = (longest, slowest_row) if longest >= 0 else None
        return samples

    def _fill(self, task: Task, allocate: Allocate | None, result: Result) -> Any:
        indices = _as_indices(task.indices)
        inner, index_columns = task.indices, []
        for layer in self._layers if indices is not None else ():
            if isinstance(layer, Indexed):
                index_columns.append(inner)
            else:
                inner = _through(layer, inner)
        indices = indices if inner is task.indices else _as_indices(inner)
        if indices is None or np.maximum.reduce(indices.view(np.uint64)) >= len(self._leaf):  # or negative
            return None  # __getitem__ knows what to make of it
        marker = _Marker(self.status)
        batch = self._leaf.read_batch(BatchRequest(indices, allocate or np.empty, marker))
        if batch is not None:
            result.slowest = _slowest(marker.times)
            for column in reversed(index_columns):
                batch = [batch, default_collate(list(column))]
        return batch

    def _try_singly(self, task: Task, scope: BatchScope) -> list[Failure]:
        self._seed(task, scope)
        dataset, failures = self._recipe.dataset, []
        for row, index in enumerate(task.indices):
            self.status.enter(row)
            try:
                dataset.__getitems__([index]) if self._has_getitems else dataset[index]
            except Exception as error:
                failures.append(Failure("exception", row, error=error))
                if task.on_error == "raise":
                    break
        return failures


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


class _Marker:
    """A cursor for `BatchRequest.samples`, which also keeps the time."""

    def __init__(self, status: Status) -> None:
        self._status = status
        self.times: list[float] = []

    def __getitem__(self, _: int) -> int:
        return int(self._status.cursor[0])

    def __setitem__(self, _: int, row: int) -> None:
        _raise_if_cancelled(self._status)
        self._status.enter(row)
        if row == 0:
            self.times.clear()
        self.times.append(self._status.since[0])


def _raise_if_cancelled(status: Status) -> None:
    if status.cancelled_below[0] > status.serial[0]:
        raise Cancelled


def _is_unchanged_source(dataset: Any) -> bool:
    """Whether `read_batch` still stands for the way that samples are read: no subclass has changed that."""
    if not isinstance(dataset, Source):
        return False
    for kind in type(dataset).__mro__:
        if "read_batch" in vars(kind):
            return kind is not Source
        if "__getitem__" in vars(kind) or "__getitems__" in vars(kind):
            return False
    return False


def _as_indices(indices: Any) -> Any:
    """An int64 array, or None if they are not all integers or there are none."""
    try:
        packed = bytearray(struct.pack(f"{len(indices)}q", *indices))  # twice as fast as NumPy's own ways
    except (TypeError, struct.error):
        return None
    return np.frombuffer(packed, np.int64) if packed else None


def _through(subset: Subset[Any], indices: Any) -> Any:
    chosen: Any = subset.indices
    if isinstance(chosen, np.ndarray | torch.Tensor):
        return chosen[list(indices)]
    return [chosen[index] for index in indices]


def _slowest(times: list[float]) -> tuple[float, int] | None:
    durations = list(map(operator.sub, times[1:], times))
    return (longest := max(durations), durations.index(longest)) if durations else None
