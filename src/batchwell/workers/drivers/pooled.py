"""Getting finished jobs one after another from a pool of workers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from batchwell.base.errors import warn
from batchwell.workers.failures import messages
from batchwell.workers.processes.pool import Pool
from batchwell.workers.scheduling.allowance import Allowance
from batchwell.workers.scheduling.jobs import Halt, Job
from batchwell.workers.scheduling.scheduler import Scheduler
from batchwell.workers.scheduling.stream_scheduler import StreamScheduler
from batchwell.workers.task import IDLE, STARTING, Failure, Result
from batchwell.workers.watch import Watch, name_sample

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
        watch: Watch,
        on_restart: Callable[[], None],
    ) -> None:
        self._pool, self._scheduler, self._allowance = pool, scheduler, allowance
        self._dataset, self._retries, self._watch, self._on_restart = dataset, retries, watch, on_restart
        self._fruitless = [0] * len(pool.workers)  # deaths in a row outside any task
        self._halt: Halt | None = None
        self.is_sound = True
        self._dispatch()

    def wait(self) -> Job | None:
        self._warn()
        self._watch.begin_wait()
        while (job := self._scheduler.peek()) is None:
            if self._halt is not None:
                raise self._halt
            if self._scheduler.is_exhausted:
                return None
            self._listen(self._watch.check_wait())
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
            for worker, failure in self._watch.end_hung_workers():
                self._lost(worker, failure)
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

    def _answered(self, worker: int, result: Result) -> None:
        self._fruitless[worker] = 0
        if result.has_batch:
            self._allowance.observe(result.batch.size)
        self._scheduler.answered(worker, result)

    def _lost(self, worker: int, failure: Failure) -> None:
        name_sample(failure, self._scheduler.running[worker])
        advice = messages.unguarded_main_advice(failure, self._pool.origin)
        if failure.cursor in (IDLE, STARTING):
            self._fruitless[worker] += 1
        limit = self._retries if failure.cursor == STARTING else max(self._retries, _MOST_IDLE_DEATHS)
        if advice or self._fruitless[worker] > limit:
            failure.attempts = self._fruitless[worker]
            raise Halt(failure, advice)
        self._scheduler.lost(worker, failure)
        self._pool.replace(worker)
        self._on_restart()
        if failure.attempts <= self._retries or failure.cursor in (IDLE, STARTING):
            self._pool.notices.append(messages.restart_notice(self._dataset, failure))

    def _warn(self) -> None:
        while self._pool.notices:
            warn(self._pool.notices.pop(0))
