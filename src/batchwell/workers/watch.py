"""Watching a pool for workers that hang, and for a wait that lasts too long."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from batchwell.workers.failures import messages
from batchwell.workers.failures.stacks import readable_stack
from batchwell.workers.processes import locks
from batchwell.workers.processes.pool import Pool, Worker, live_pools
from batchwell.workers.processes.status import clock, is_stopped
from batchwell.workers.processes.waking_clock import WakingClock
from batchwell.workers.scheduling.jobs import Halt, Job
from batchwell.workers.scheduling.scheduler import Scheduler
from batchwell.workers.scheduling.stream_scheduler import StreamScheduler
from batchwell.workers.task import IDLE, STARTING, Failure, Pull, Task

_log = logging.getLogger("batchwell")
_STARTUP_TIMEOUT = 300.0  # imports and worker_init_fn are not samples
_MOST_STALLS_BETWEEN_NOTICES = 10


class _Sighting(NamedTuple):
    """Where a worker was seen to stand, and the waking time at which it was first seen there."""

    mark: tuple[float, ...]
    since: float


class Watch:
    """Keeps the deadlines of one pass: `sample_timeout`, torch's `timeout` and the notice of a stall.

    All run on a waking clock, so that a suspension of the job is no hang. The workers are looked at only
    once in each of its intervals; between looks, a call costs one reading of the clock.
    """

    def __init__(
        self,
        pool: Pool,
        scheduler: Scheduler | StreamScheduler,
        dataset: Any,
        sample_timeout: float | None,
        timeout: float,
    ) -> None:
        self._pool, self._scheduler, self._dataset = pool, scheduler, dataset
        self._sample_timeout, self._timeout = sample_timeout, timeout
        self._stall_seconds = float(os.environ.get("BATCHWELL_STALL_SECONDS") or 30)
        self._clock = WakingClock(min(filter(None, (sample_timeout, timeout, self._stall_seconds))))
        self._sightings: dict[int, _Sighting] = {}
        self._last_look = 0.0
        self._wait_began = 0.0
        self._next_notice = self._stall_seconds

    def begin_wait(self) -> None:
        """The trainer begins to wait for a batch."""
        self._wait_began = self._clock.read()
        self._next_notice = self._stall_seconds

    def check_wait(self) -> float:
        """Returns for how many seconds the trainer may sleep. Logs a stall, and raises torch's timeout.

        Raises Halt if the wait can never end.
        """
        now = self._clock.read()
        waited = now - self._wait_began
        if self._timeout and waited >= self._timeout:
            raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds\n{self._situation()}")
        if waited >= self._next_notice:
            self._next_notice = waited + min(waited, _MOST_STALLS_BETWEEN_NOTICES * self._stall_seconds)
            self._halt_if_deadlocked()
            _log.warning("No batch for %.0f s; still waiting.\n%s", waited, self._situation())
        return max(self._last_look + self._clock.interval - now, 0.0)

    def end_hung_workers(self) -> Iterable[tuple[int, Failure]]:
        """(worker, failure) for each that is past `sample_timeout`, which is killed as its turn comes.

        Call it after the pool's messages have been collected. Raises Halt if a new worker would hang too.
        """
        now = self._clock.read()
        if now < self._last_look + self._clock.interval:
            return ()
        self._look(now)
        return self._end([worker for worker in self._pool.workers if self._is_hung(worker)])

    def _look(self, now: float) -> None:
        self._last_look = now
        locks.forget_released()
        for worker in self._pool.workers:
            status = worker.status
            words = (status.serial, status.cursor, status.since, status.storage_waits)
            mark = (*(word[0] for word in words), worker.partial_reads)
            last = self._sightings.get(worker.number)
            has_moved = last is None or last.mark != mark
            is_pausing = status.since[0] > clock()  # before it tries a sample again
            if has_moved or is_pausing or not worker.unanswered:
                self._sightings[worker.number] = _Sighting(mark, now)
            if has_moved and _seeks_bookmark(self._scheduler.running[worker.number]):
                self._wait_began = now

    def _stuck_for(self, worker: Worker) -> float:
        """For how many waking seconds it had had work and shown no progress, at the last look."""
        sighting = self._sightings.get(worker.number)
        if sighting is None:
            return 0.0
        return self._last_look - sighting.since

    def _is_hung(self, worker: Worker) -> bool:
        stuck = self._stuck_for(worker)
        if self._sample_timeout is None or stuck < self._sample_timeout:
            return False
        if worker.status.cursor[0] in (STARTING, IDLE):  # on a busy machine it may just be waiting its turn
            return stuck > _STARTUP_TIMEOUT or is_stopped(worker.pid)
        if stuck < 2 * self._sample_timeout:
            # If it waits for another worker's lock, that one's sample is to blame, and is soon overdue.
            others = {other.pid for other in self._pool.workers if other is not worker}
            return others.isdisjoint(_survey_locks().awaited_processes(worker.pid))
        return True

    def _end(self, hung: list[Worker]) -> Iterator[tuple[int, Failure]]:
        for worker in hung:
            survey = _survey_locks()
            if survey.is_deadlocked(worker.pid):
                raise Halt(self._examine(worker), messages.HELD_LOCK)
            if survey.may_be_deadlocked(
                worker.pid
            ):  # `on_error` would pass over one good sample after another
                raise Halt(self._examine(worker), messages.MAYBE_HELD_LOCK)
            failure = self._examine(worker)
            self._pool.kill(worker)
            yield worker.number, failure

    def _halt_if_deadlocked(self) -> None:
        survey = _survey_locks()
        for worker in self._pool.workers:
            if worker.unanswered and survey.is_deadlocked(worker.pid):
                raise Halt(self._examine(worker), messages.HELD_LOCK)

    def _examine(self, worker: Worker) -> Failure:
        """Where a living worker stands."""
        failure = worker.snapshot("hang")
        failure.stack = worker.status.dump_stack()
        failure.seconds = self._stuck_for(worker)
        failure.restarts_before = self._pool.restarts
        name_sample(failure, self._scheduler.running[worker.number])
        return failure

    def _situation(self) -> str:
        """What each busy worker is doing."""
        lines = []
        for failure in [self._examine(worker) for worker in self._pool.workers if worker.unanswered]:
            activity = messages.describe_activity(self._dataset, failure)
            lines.append(
                f"Worker {failure.worker} (pid {failure.pid}) has spent {failure.seconds:.1f} s {activity}."
            )
            if stack := readable_stack(failure.stack):
                lines.append(stack)
        if self._pool.restarts:
            lines.append(messages.MAYBE_HELD_LOCK)
        return "\n".join(lines)


def name_sample(failure: Failure, jobs: Iterable[Job]) -> None:
    """Give a death or a hang the index of the sample that was running. `jobs` are its worker's."""
    for job in jobs:
        if job.serial == failure.serial and isinstance(job.task, Task):
            indices = list(job.task.indices)
            if 0 <= failure.cursor < len(indices):
                failure.index = indices[failure.cursor]


def _seeks_bookmark(jobs: Iterable[Job]) -> bool:
    """A stream that reads its way to a bookmark gives no batch for long, but is not stuck."""
    oldest = next(iter(jobs), None)
    if oldest is None or not isinstance(oldest.task, Pull):
        return False
    opening = oldest.task.opening
    return opening is not None and opening.bookmark.has_begun


def _survey_locks() -> locks.LockSurvey:
    """The workers of other loaders may share a lock with ours."""
    workers = [worker for pool in list(live_pools) for worker in pool.workers]
    return locks.LockSurvey({worker.pid: worker.status.lock_addresses() for worker in workers})
