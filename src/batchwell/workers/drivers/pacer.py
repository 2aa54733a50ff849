"""Fitting a pool's window to how its batches come: held up by a straggler, or in quick succession."""

from __future__ import annotations

import math
import time

from batchwell.workers.processes.pool import Pool
from batchwell.workers.processes.status import clock
from batchwell.workers.scheduling.allowance import Allowance
from batchwell.workers.scheduling.scheduler import Scheduler
from batchwell.workers.scheduling.stream_scheduler import StreamScheduler
from batchwell.workers.task import IDLE, STARTING

_PATIENCE = 0.01  # seconds that workers are idle behind a batch before it counts as a straggler
_SLOW_SAMPLE = 0.1
_LONGEST_NAP = 0.001


class Pacer:
    """Holds the clock that `Window` does without. For one pass."""

    def __init__(
        self, pool: Pool, scheduler: Scheduler | StreamScheduler, allowance: Allowance, has_threads: bool
    ) -> None:
        self._pool, self._scheduler, self._allowance = pool, scheduler, allowance
        self._window = scheduler.window
        self._has_threads = has_threads
        self._idle_since: float | None = None
        self._reviewed_at = clock()
        self._delivered = 0

    def batch_delivered(self) -> None:
        """Now and then, this reviews the window."""
        self._delivered += 1
        if self._delivered >= self._window.review_every:
            now = clock()
            pace = (now - self._reviewed_at) / self._delivered
            self._window.review(pace, self._allowance.batch_bytes, self._most_batches())
            self._reviewed_at, self._delivered = now, 0

    def nap(self) -> None:
        """Let a few quick batches gather, since being woken for each costs more than the batch itself."""
        window = self._window
        time.sleep(min(window.seconds_per_batch * window.workers * window.group / 2, _LONGEST_NAP))

    def begin_wait(self) -> None:
        """The trainer begins to wait for a batch."""
        self._idle_since = None

    def check_wait(self) -> float:
        """Returns for how many seconds the trainer may sleep: 0 if there is new work to give out."""
        if not self._has_idle_worker():
            return _PATIENCE if self._has_threads else math.inf  # idle threads send no message
        now = clock()
        if self._idle_since is None or self._is_starting():
            self._idle_since = now
        if now - self._idle_since < _PATIENCE:
            return _PATIENCE
        if not self._scheduler.straggler_met(self._most_batches(), self._has_slow_sample()):
            return math.inf
        for worker in self._pool.workers:
            worker.status.wants_work[0] = False
        return 0.0

    def seconds_behind_straggler(self) -> float:
        """Of the wait that has just ended."""
        if self._idle_since is None:
            return 0.0
        return max(clock() - self._idle_since - _PATIENCE, 0.0)

    def _has_idle_worker(self) -> bool:
        if not all(self._scheduler.running):
            return True
        return self._has_threads and any(worker.status.wants_work[0] for worker in self._pool.workers)

    def _has_slow_sample(self) -> bool:
        long_ago = clock() - _SLOW_SAMPLE
        statuses = (worker.status for worker in self._pool.workers)
        return any(status.cursor[0] != IDLE and status.since[0] < long_ago for status in statuses)

    def _is_starting(self) -> bool:
        return any(worker.status.cursor[0] == STARTING for worker in self._pool.workers)

    def _most_batches(self) -> int:
        """Leaving the room in which workers keep their slots for the next batches."""
        return self._allowance.most_in_flight(self._window.size) - 2 * self._window.workers
