"""Making the batches of a map-style dataset from samples that threads read, across batches too."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

from batchwell.base.scope import WHOLE_BATCH
from batchwell.libraries import torch_private
from batchwell.libraries.generators import generators_put_back, seed_generators
from batchwell.transport.collation import Allocate
from batchwell.workers.processes.status import Status, clock
from batchwell.workers.reading import (
    BatchReader,
    batch_seed,
    batches_to_keep_busy,
    collate,
    needs_the_cpu,
    seal,
)
from batchwell.workers.task import AMONG_THREADS, READING_BATCH, Failure, Reader, Recipe, Result, Task
from batchwell.workers.threads.hazards import DrawWatch, OffsetWatch
from batchwell.workers.threads.pending import PendingBatch
from batchwell.workers.threads.team import Team

_REPORT_EVERY = 0.01  # seconds between two reports of what the threads are doing


class ThreadedReader(Reader):
    """Threads begin on a batch when it is expected; `read` waits for them and collates."""

    looks_ahead = True

    def __init__(self, recipe: Recipe, status: Status, generators: Collection[str], in_trainer: bool) -> None:
        self._recipe, self._status, self._in_trainer = recipe, status, in_trainer
        self._one_thread = BatchReader(recipe, status, generators)
        self._draws, self._offsets = DrawWatch(recipe), OffsetWatch(recipe)
        self._expected: dict[int, PendingBatch] = {}  # by the id of its task
        self._held_back: deque[PendingBatch] = deque()  # from the first one that has suspects
        self._lock = threading.Lock()
        self._lanes = status.add_lanes(recipe.threads)
        stand_in_for_worker = functools.partial(_stand_in_for_worker, recipe)
        self._team = Team(self._lanes, stand_in_for_worker if in_trainer else lambda number: None)
        if not in_trainer:
            self._draws.begin_stretch()

    def batches_wanted(self, task: Task) -> int:
        """Enough for all its threads."""
        return batches_to_keep_busy(self._recipe, task)

    def expect(self, task: Task, serial: int) -> None:
        """Begin on its samples, as soon as threads are free."""
        if self._in_trainer:
            self._draws.begin_stretch()
        batch = self._new_batch(task, serial, may_defer=True)
        with self._lock:
            self._held_back.append(batch)
            self._submit_held_batches()
        self._expected[id(task)] = batch  # last, so that one which Ctrl-C has cut short is begun afresh

    def forget(self, task: Task) -> None:
        """Its samples that have not been begun are left out."""
        self._let_go(self._expected.pop(id(task)))

    def read(self, task: Task, allocate: Allocate | None = None) -> Result:
        """As `BatchReader.read`."""
        serial = self._status.serial[0]
        if id(task) not in self._expected:
            self.expect(task, serial)
        self._draws.begin_stretch()
        try:
            result = self._finish(self._expected.pop(id(task)), allocate)
            if needs_the_cpu(self._recipe, result):
                again = self._new_batch(task, serial, may_defer=False)
                if task.suspects is None:
                    self._submit(again)
                result = self._finish(again, allocate)
        finally:
            if self._in_trainer:  # the training loop makes draws of its own
                self._draws.drop_stretch()
        return result

    def _new_batch(self, task: Task, serial: int, may_defer: bool) -> PendingBatch:
        offload = self._recipe.offload
        deferral = offload.begin(task.refusal) if offload is not None and may_defer else None
        return PendingBatch(self._recipe, task, serial, self._one_thread.has_getitems, deferral)

    def _submit_held_batches(self) -> None:
        while self._held_back and self._held_back[0].task.suspects is None:
            self._submit(self._held_back.popleft())

    def _submit(self, batch: PendingBatch) -> None:
        for row in batch.rows:
            if row not in batch.readings:
                self._team.submit(functools.partial(batch.read_row, row))
        self._status.wants_work[0] = False

    def _let_go(self, batch: PendingBatch) -> None:
        batch.is_wanted = False
        with self._lock:
            if batch in self._held_back:
                self._held_back.remove(batch)
            self._submit_held_batches()

    def _finish(self, batch: PendingBatch, allocate: Allocate | None) -> Result:
        start = clock()
        try:
            if batch.task.suspects is not None:
                if self._one_thread.has_getitems:
                    return self._read_on_one_thread(batch.task, allocate)
                self._read_suspects(batch)
                self._submit(batch)
            self._wait_for(batch)
            return self._assemble(batch, clock() - start, allocate)
        finally:
            self._let_go(batch)

    def _read_suspects(self, batch: PendingBatch) -> None:
        """They were running when a worker died. Now nothing else runs, so another death has one cause."""
        serial, task = self._status.serial[0], batch.task
        for row in batch.rows:
            if task.positions[row] in (task.suspects or ()):
                self._status.raise_if_cancelled()
                batch.read_row(row, self._status)
                self._status.serial[0] = serial
                self._pass_on_exit(batch, row)

    def _wait_for(self, batch: PendingBatch) -> None:
        """Meanwhile the worker's status tells of the sample that has been running longest."""
        status = self._status
        serial = status.serial[0]
        status.enter(READING_BATCH)
        try:
            while not batch.is_finished_within(_REPORT_EVERY):
                status.raise_if_cancelled(serial)
                status.follow_oldest_of(self._lanes)
                status.wants_work[0] = not self._team.has_backlog and not self._held_back
        finally:
            status.serial[0] = serial
            status.wants_work[0] = False

    def _assemble(self, batch: PendingBatch, waited: float, allocate: Allocate | None) -> Result:
        refusal = self._offsets.refusal(reading.error for reading in batch.readings.values())
        if refusal is not None:
            return Result(failures=[Failure("exception", AMONG_THREADS, error=ValueError(refusal))])
        task, result = batch.task, Result()
        samples = self._samples_of(batch, result)
        if result.failures and self._one_thread.has_getitems and not result.failures[0].is_outage:
            with self._own_draws():
                result.failures = self._one_thread.locate(task) or result.failures
        _book_work(batch, waited, result)
        is_usable = not result.failures or (task.on_error == "skip" and bool(samples))
        with batch.scope:
            if is_usable:
                with self._own_draws():
                    seed_generators(batch_seed(task), self._one_thread.generators)
                    to_collate = samples if self._recipe.batched else samples[0]
                    collate(self._recipe, self._status, to_collate, allocate, result)
            seal(batch.scope, self._status, allocate, result)
        result.samples = len(task.positions) - len(result.failures)
        if result.has_batch:  # a notice reaches the user only with a batch
            result.notice = self._offsets.take_notice() or self._draws.take_notice()
        return result

    def _samples_of(self, batch: PendingBatch, result: Result) -> Any:
        samples = []
        for row in batch.rows:
            self._pass_on_exit(batch, row)
            reading = batch.readings[row]
            if reading.error is not None:
                result.failures.append(Failure("exception", row, error=reading.error))
                if batch.task.on_error == "raise" or result.failures[-1].is_outage:
                    break
            elif row == WHOLE_BATCH:
                return reading.value
            else:
                samples.append(reading.value)
        return samples

    def _pass_on_exit(self, batch: PendingBatch, row: int) -> None:
        """A sample that calls `sys.exit` ends the process, as it does on one thread."""
        error = batch.readings[row].error
        if error is not None and not isinstance(error, Exception):
            self._status.enter(row)
            raise error

    def _read_on_one_thread(self, task: Task, allocate: Allocate | None) -> Result:
        with self._own_draws():
            return self._one_thread.read(task, allocate)

    @contextlib.contextmanager
    def _own_draws(self) -> Iterator[None]:
        """For what this thread does with the global generators, which is no fault of the samples'."""
        is_trainers_state_at_stake = self._in_trainer and bool(self._one_thread.generators)
        kept = generators_put_back() if is_trainers_state_at_stake else contextlib.nullcontext()
        with self._draws.paused(), kept:
            yield


def _book_work(batch: PendingBatch, waited: float, result: Result) -> None:
    """The samples overlap, so the time that the batch was waited for is split as theirs is."""
    readings = batch.readings.values()
    seconds = sum(each.seconds for each in readings)
    transforming = sum(each.scope.transform_seconds for each in readings)
    result.transform_seconds = waited * transforming / (seconds or 1)
    result.read_seconds = waited - result.transform_seconds
    result.blocked_seconds = max(waited - sum(each.cpu_seconds for each in readings), 0)
    result.retries = sum(each.scope.retries for each in readings)
    batch.scope.pictures = sum(each.scope.pictures for each in readings)
    timed = [(reading.seconds, row) for row, reading in batch.readings.items() if row != WHOLE_BATCH]
    result.slowest = max(timed, default=None)


def _stand_in_for_worker(recipe: Recipe, thread: int) -> None:
    """Where the user's workers are threads, ours take their places, and so call `worker_init_fn`."""
    if recipe.worker_init_fn is None or not recipe.are_workers_threads:
        return
    worker = thread % recipe.num_workers
    info = torch_private.worker_info_shown(worker, recipe.num_workers, recipe.base_seed, recipe.dataset)
    with info, generators_put_back():
        recipe.worker_init_fn(worker)
