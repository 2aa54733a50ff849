"""Getting finished jobs one after another from a pool of workers."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from typing import Any

from batchwell.base.errors import warn
from batchwell.workers.failures import messages
from batchwell.workers.failures.stacks import readable_stack, waits_for_lock
from batchwell.workers.processes.pool import Pool, Worker
from batchwell.workers.processes.status import clock
from batchwell.workers.scheduling.allowance import Allowance
from batchwell.workers.scheduling.jobs import Halt, Job
from batchwell.workers.scheduling.scheduler import Scheduler
from batchwell.workers.scheduling.stream_scheduler import StreamScheduler
from batchwell.workers.task import IDLE, STARTING, Failure, Pull, Result, Task

_log = logging.getLogger("batchwell")
_MOST_IDLE_DEATHS = 10  # in a row, with no batch between them


class PoolDriver:
    """Joins a scheduler, which decides, to a pool, which does. A `Driver`."""

    def __init__(
        self,
        pool: Pool,
        scheduler: Scheduler | StreamScheduler,
        allowance: Allowance,
        dataset: Any,
        retries: int,
        timeout: float,
        on_restart: Callable[[], None],
    ) -> None:
        self._pool, self._scheduler, self._allowance = pool, scheduler, allowance
        self._dataset, self._retries, self._timeout, self._on_restart = dataset, retries, timeout, on_restart
        self._stall_seconds = float(os.environ.get("BATCHWELL_STALL_SECONDS") or 30)
        self._fruitless = [0] * len(pool.workers)  # deaths in a row outside any task
        self._slowest = 0.0
        self._halt: Halt | None = None
        self.is_sound = True
        self._dispatch()

    def wait(self) -> Job | None:
        self._warn()
        start = clock()
        next_look = start + self._stall_seconds
        while (job := self._scheduler.peek()) is None:
            if self._halt is not None:
                raise self._halt
            if self._scheduler.is_exhausted:
                return None
            now = clock()
            start = max(start, self._last_sign_of_replay(now))
            if self._timeout and now - start >= self._timeout:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds\n{self._situation()}")
            next_look = max(next_look, start + self._stall_seconds)
            if now >= next_look:
                self._look_into_stall(now - start)
                next_look = now + min(now - start, 10 * self._stall_seconds)
            deadline = min(next_look, start + self._timeout) if self._timeout else next_look
            self._listen(deadline - now)
            self._warn()
        return job

    def take(self, job: Job) -> None:
        self._scheduler.deliver(job)
        self._dispatch()

    def take_back(self, job: Job) -> None:
        assert isinstance(self._scheduler, Scheduler)
        self._scheduler.take_back(job)
        self._dispatch()

    def finished_among_next(self, count: int) -> list[Job]:
        self._listen(0)
        return self._scheduler.finished_among_next(count)

    @property
    def may_reuse_slots(self) -> bool:
        return self._allowance.fits(self._scheduler.window + 2 * len(self._pool.workers))

    def _listen(self, seconds: float) -> None:
        if self._halt is not None:
            return
        ready = self._pool.wait(seconds)
        self.is_sound = self._pool.is_sound = False
        try:
            for worker, event in self._pool.collect(ready):
                if isinstance(event, Result):
                    self._answered(worker, event)
                else:
                    self._lost(worker, event)
        except Halt as halt:
            self._halt = halt.with_traceback(None)  # the batches that have arrived come first
        self._pool.is_sound = self._halt is None
        if self._scheduler.peek() is None:  # otherwise the delivery does it
            self._dispatch()
        self.is_sound = True

    def _dispatch(self) -> None:
        if self._halt is not None:
            return
        window = self._scheduler.window
        assigned = self._scheduler.assign(self._allowance.most_in_flight(window))
        self._pool.is_sound = False
        for job in assigned:
            is_extra = job is not self._scheduler.running[job.worker][0]
            most_bytes = self._allowance.guard(window) if is_extra else 0
            job.serial = self._pool.send(job.worker, job.task, most_bytes)
        self._pool.is_sound = True

    def _last_sign_of_replay(self, now: float) -> float:
        """A stream that reads its way to a bookmark gives no batch for long, but is not stuck."""
        signs = [0.0]
        for worker, jobs in zip(self._pool.workers, self._scheduler.running, strict=True):
            opening = jobs[0].task.opening if jobs and isinstance(jobs[0].task, Pull) else None
            if opening is not None and opening.bookmark.has_begun:
                signs.append(now - worker.stuck_for(now))
        return max(signs)

    def _answered(self, worker: int, result: Result) -> None:
        self._fruitless[worker] = 0
        if result.has_batch:
            self._allowance.observe(result.batch.size)
            self._slowest = max(self._slowest, result.read_seconds + result.transform_seconds, 1e-9)
        self._scheduler.answered(worker, result)

    def _lost(self, worker: int, failure: Failure) -> None:
        self._identify(failure)
        advice = messages.unguarded_main_advice(failure, self._pool.origin)
        if failure.cursor in (IDLE, STARTING):
            self._fruitless[worker] += 1
        limit = self._retries if failure.cursor == STARTING else max(self._retries, _MOST_IDLE_DEATHS)
        if advice or self._fruitless[worker] > limit:
            failure.attempts = self._fruitless[worker]
            raise Halt(failure, advice)
        if failure.kind == "hang" and failure.after_restart and "synchronize.py" in failure.stack:
            raise Halt(failure, messages.HELD_LOCK)
        self._scheduler.lost(worker, failure)
        self._pool.replace(worker)
        self._on_restart()
        if failure.attempts <= self._retries or failure.cursor in (IDLE, STARTING):
            self._pool.notices.append(messages.restart_notice(self._dataset, failure))

    def _identify(self, failure: Failure) -> Failure:
        assert failure.worker is not None
        for job in self._scheduler.running[failure.worker]:
            if job.serial == failure.serial and isinstance(job.task, Task):
                indices = list(job.task.indices)
                failure.index = indices[failure.cursor] if 0 <= failure.cursor < len(indices) else None
        return failure

    def _warn(self) -> None:
        while self._pool.notices:
            warn(self._pool.notices.pop(0))

    def _busy_workers(self) -> list[tuple[Worker, Failure]]:
        busy = (worker for worker in self._pool.workers if worker.unanswered)
        return [(each, self._identify(each.snapshot("hang", each.status.dump_stack()))) for each in busy]

    def _situation(self, busy: list[tuple[Worker, Failure]] | None = None) -> str:
        lines = []
        for worker, failure in self._busy_workers() if busy is None else busy:
            activity = messages.describe_activity(self._dataset, failure)
            lines.append(
                f"Worker {worker.number} (pid {worker.pid}) has spent {failure.seconds:.1f} s {activity}."
            )
            lines += filter(None, [readable_stack(failure.stack)])
            if self._pool.restarts and waits_for_lock(failure.stack):
                lines.append(messages.HELD_LOCK)
        return "\n".join(lines)

    def _look_into_stall(self, waited: float) -> None:
        busy = self._busy_workers()
        _log.warning("No batch for %.0f s; still waiting.\n%s", waited, self._situation(busy))
        for worker, failure in busy if self._pool.restarts else ():
            unproven = worker.is_replacement and not worker.has_answered
            patience = max(0.9 * self._stall_seconds, 10 * self._slowest)
            if not waits_for_lock(failure.stack):
                patience = 10 * max(self._stall_seconds, self._slowest) if unproven else float("inf")
            if failure.seconds >= patience:
                self._halt = Halt(failure, messages.HELD_LOCK)
                raise self._halt
