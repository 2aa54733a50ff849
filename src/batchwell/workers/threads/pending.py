"""A batch whose samples are being read by several threads."""

from __future__ import annotations

import queue
import threading
import time
from typing import Any, NamedTuple

from batchwell.base.errors import is_outage
from batchwell.base.offload import Deferral
from batchwell.base.scope import WHOLE_BATCH, BatchScope
from batchwell.workers.processes.status import Lane, clock
from batchwell.workers.retrying import with_retries
from batchwell.workers.task import Recipe, Task


class Reading(NamedTuple):
    """What came of one call into the dataset."""

    value: Any
    error: BaseException | None
    scope: BatchScope
    seconds: float
    cpu_seconds: float


class PendingBatch:
    """Each of its `rows` is one call: a sample, or `WHOLE_BATCH` for a dataset with `__getitems__`."""

    def __init__(
        self, recipe: Recipe, task: Task, serial: int, is_one_call: bool, deferral: Deferral | None
    ) -> None:
        self.task = task
        self.scope = BatchScope(task.key, task.positions, [WHOLE_BATCH], deferral)
        """For what runs for the batch as a whole."""
        self.readings: dict[int, Reading] = {}
        self.is_wanted = True
        self._recipe = recipe
        self._serial = serial
        self._indices = [] if is_one_call else list(task.indices)
        self.rows = [WHOLE_BATCH] if is_one_call else list(range(len(self._indices)))
        self._outage: Reading | None = None  # it ends the batch, so the other rows need not wait it out
        self._booking = threading.Lock()
        self._finished: queue.SimpleQueue[None] = queue.SimpleQueue()

    def read_row(self, row: int, lane: Lane) -> None:
        """Make that call on this thread, unless the batch is no longer wanted."""
        if not self.is_wanted:
            return
        lane.serial[0] = self._serial
        lane.enter(row)
        reading = self._outage or self._call(row, with_retries(self._recipe, lane, rewinds_globals=False))
        if is_outage(reading.error):
            self._outage = reading
        lane.rest()
        with self._booking:
            self.readings[row] = reading
            if len(self.readings) == len(self.rows):
                self._finished.put(None)

    def is_finished_within(self, seconds: float) -> bool:
        """Waits that long at most for all its rows."""
        if len(self.readings) == len(self.rows):
            return True
        try:
            self._finished.get(timeout=seconds)
        except queue.Empty:
            return False
        return True

    def _call(self, row: int, dataset: Any) -> Reading:
        scope = self.scope
        if row != WHOLE_BATCH:
            scope = BatchScope(scope.key, scope.positions, [row], scope.deferral)
        value, error = None, None
        start, cpu_start = clock(), time.thread_time()
        try:
            with scope:
                if row == WHOLE_BATCH:
                    value = dataset.__getitems__(self.task.indices)
                else:
                    value = dataset[self._indices[row]]
        except BaseException as raised:  # SystemExit too, which would end this thread alone
            error = raised
        return Reading(value, error, scope, clock() - start, time.thread_time() - cpu_start)
