"""Getting finished jobs one after another: from a pool of workers, or in this process."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from batchwell.base import generators
from batchwell.base.errors import warn
from batchwell.workers.failures import messages
from batchwell.workers.failures.stacks import readable_stack, waits_for_lock
from batchwell.workers.processes.pool import Pool, Worker
from batchwell.workers.processes.status import Status, clock
from batchwell.workers.reading import BatchReader
from batchwell.workers.scheduling.allowance import Allowance
from batchwell.workers.scheduling.jobs import Job, Policy
from batchwell.workers.scheduling.scheduler import Scheduler, StreamScheduler
from batchwell.workers.stream_reading import LoadedOnce, StreamReader
from batchwell.workers.task import IDLE, STARTING, Failure, Opening, Pull, Recipe, Result, Task

_log = logging.getLogger("batchwell")
_MOST_IDLE_DEATHS = 10  # in a row, with no batch between them
_NOT_RESUMABLE = (
    "Part of this worker's stream is lost with it, so the pass cannot go on. An IterableDataset that has "
    "state_dict() and load_state_dict() is restarted from its last batch."
)


class Halt(Exception):
    """The pass cannot go on. Its arguments are the failure and advice on it."""


class Driver(Protocol):
    def take(self) -> Job | None:
        """The next finished job, or None after the last."""

    def finished_among_next(self, count: int) -> list[Job]:
        """Of the `count` jobs that `take` will give next, those that are finished already."""


class InlineDriver:
    def __init__(self, recipe: Recipe, jobs: Iterator[Job], policy: Policy) -> None:
        self._reader = BatchReader(recipe, Status(), generators.ALL if recipe.seeded else ())
        self._jobs = jobs
        self._policy = policy
        self._taken_back: Job | None = None

    def take(self) -> Job | None:
        job = self._taken_back or next(self._jobs, None)
        self._taken_back = None
        while job is not None and not job.is_finished:
            before = generators.GeneratorStates.capture() if self._reader.generators else None
            try:
                job.answered(self._reader.read(job.task), self._policy)
            finally:
                if before is not None:
                    before.restore()
        return job

    def take_back(self, job: Job) -> None:
        """Run the job that was taken last again."""
        self._taken_back = job

    def finished_among_next(self, count: int) -> list[Job]:
        return []


class InlineStreamDriver:
    def __init__(self, recipe: Recipe, opening: Opening, loaded: LoadedOnce) -> None:
        self._reader = StreamReader(recipe, Status(), None, loaded)
        self._states = generators.GeneratorStates.capture() if recipe.seeded else None
        self._with_own_generators(self._reader.open, opening)

    def _with_own_generators(self, function: Callable[[Any], Any], argument: Any) -> Any:
        if self._states is None:
            return function(argument)
        with generators.generators_put_back():
            self._states.restore()
            answer = function(argument)
            self._states = generators.GeneratorStates.capture()
        return answer

    def take(self) -> Job | None:
        result = self._with_own_generators(self._reader.read, Pull())
        if not result.has_batch and not result.failures:
            return None
        return Job(Pull(), result=result, fatal=result.failures[0] if result.failures else None)

    def finished_among_next(self, count: int) -> list[Job]:
        return []


class PoolDriver:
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
        self._is_sound = True
        self._halt: Halt | None = None
        self._dispatch()
        self._warn()

    def take(self) -> Job | None:
        if not self._is_sound:
            raise RuntimeError("this iterator was interrupted while it was being updated; start a new one")
        start = clock()
        next_look = start + self._stall_seconds
        self._warn()
        while (job := self._scheduler.peek()) is None:
            if self._halt is not None:
                raise self._halt
            if self._scheduler.is_exhausted:
                return None
            now = clock()
            if self._timeout and now - start >= self._timeout:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds\n{self._situation()}")
            if now >= next_look:
                self._look_into_stall(now - start)
                next_look = now + min(now - start, 10 * self._stall_seconds)
            self._listen(min(next_look, start + self._timeout if self._timeout else next_look) - now)
            self._warn()
        self._is_sound = False
        self._scheduler.deliver(job)
        self._dispatch()
        self._is_sound = True
        return job

    def take_back(self, job: Job) -> None:
        """Run the job that was taken last again."""
        assert isinstance(self._scheduler, Scheduler)
        self._is_sound = False
        self._scheduler.take_back(job)
        self._dispatch()
        self._is_sound = True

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
        self._is_sound, self._pool.is_sound = False, False
        for worker, event in self._pool.collect(ready):
            if isinstance(event, Result):
                self._answered(worker, event)
            elif self._halt is None:
                self._lost(worker, event)
        self._pool.is_sound = self._halt is None
        if self._scheduler.peek() is None:  # otherwise the delivery does it
            self._dispatch()
        self._is_sound = True

    def _dispatch(self) -> None:
        if self._halt is not None:
            return
        window = self._scheduler.window
        for job in self._scheduler.assign(self._allowance.most_in_flight(window)):
            is_extra = job is not self._scheduler.running[job.worker][0]
            job.serial = self._pool.send(
                job.worker, job.task, self._allowance.guard(window) if is_extra else 0
            )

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
            self._halt = Halt(failure, advice)
        elif failure.kind == "hang" and failure.after_restart and "synchronize.py" in failure.stack:
            self._halt = Halt(failure, messages.HELD_LOCK)
        elif not self._scheduler.lost(worker, failure):
            self._halt = Halt(failure, _NOT_RESUMABLE if failure.attempts <= max(self._retries, 1) else "")
        else:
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
