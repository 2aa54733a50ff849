"""Getting finished jobs one after another from a pool of workers."""

from __future__ import annotations

from typing import Protocol

from batchwell.base.errors import warn
from batchwell.workers.drivers.pacer import Pacer
from batchwell.workers.failures import messages
from batchwell.workers.processes.pool import Pool
from batchwell.workers.scheduling.allowance import Allowance
from batchwell.workers.scheduling.jobs import Halt, Job
from batchwell.workers.scheduling.scheduler import Scheduler
from batchwell.workers.scheduling.stream_scheduler import StreamScheduler
from batchwell.workers.task import AMONG_THREADS, IDLE, STARTING, Failure, Recipe, Result
from batchwell.workers.watch import Watch, name_sample

_MOST_IDLE_DEATHS = 10  # in a row, with no batch between them


class Records(Protocol):
    """The statistics that only a driver can keep."""

    def count_restart(self) -> None: ...
    def count_straggling(self, seconds: float) -> None: ...


class PoolDriver:
    """Joins a scheduler, which decides, to a pool, which does. A `Driver`."""

    def __init__(
        self,
        pool: Pool,
        scheduler: Scheduler | StreamScheduler,
        allowance: Allowance,
        recipe: Recipe,
        watch: Watch,
        records: Records,
    ) -> None:
        self.scheduler = scheduler
        self._pool, self._allowance, self._recipe = pool, allowance, recipe
        self._watch, self._records = watch, records
        self._pacer = Pacer(pool, scheduler, allowance, has_threads=recipe.threads > 1)
        self._fruitless = [0] * len(pool.workers)  # deaths in a row outside any task
        self._halt: Halt | None = None
        self.is_sound = True
        self._dispatch()

    def wait(self) -> Job | None:
        if self._pool.notices:
            self._warn()
        job = self.scheduler.peek()
        if job is None and self.scheduler.window.group > 1:
            job = self._gather_quick_batches()
        return job or self._wait_for_job()

    def take(self, job: Job) -> None:
        self.is_sound = False
        self.scheduler.deliver(job)
        self._pacer.batch_delivered()
        self._dispatch()
        self.is_sound = True
        if self.scheduler.has_backlog:  # a worker may have become free
            self._listen(0)
            self._dispatch()

    def take_back(self, job: Job) -> None:
        assert isinstance(self.scheduler, Scheduler)
        self.scheduler.take_back(job)
        self._dispatch()

    def finished_among_next(self, count: int) -> list[Job]:
        self._listen(0)
        return self.scheduler.finished_among_next(count)

    @property
    def may_reuse_slots(self) -> bool:
        return self._allowance.fits(self.scheduler.window.size + 2 * len(self._pool.workers))

    def _gather_quick_batches(self) -> Job | None:
        self._listen(0)
        if self.scheduler.peek() is None and not self.scheduler.is_exhausted:
            self._pacer.nap()
            self._listen(0)
        return self.scheduler.peek()

    def _wait_for_job(self) -> Job | None:
        self._watch.begin_wait()
        self._pacer.begin_wait()
        while (job := self.scheduler.peek()) is None:
            if self.scheduler.is_exhausted:
                return None
            if self._halt is not None:
                raise self._halt
            self._listen(min(self._watch.check_wait(), self._pacer.check_wait()))
            self._warn()
        self._records.count_straggling(self._pacer.seconds_behind_straggler())
        return job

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
        if self.scheduler.peek() is None:  # otherwise the delivery does it
            self._dispatch()
        self.is_sound = True

    def _dispatch(self) -> None:
        scheduler = self.scheduler
        if self._halt is not None or not scheduler.has_work_to_give:
            return
        window = scheduler.window.size
        by_worker: dict[int, list[Job]] = {}
        for job in scheduler.assign(self._allowance.most_in_flight(window)):
            by_worker.setdefault(job.worker, []).append(job)
        self._pool.is_sound = False
        for worker, jobs in by_worker.items():
            serials = self._pool.send(worker, [job.task for job in jobs], self._allowance.guard(window))
            for job, serial in zip(jobs, serials, strict=True):
                job.serial = serial
        self._pool.is_sound = True

    def _answered(self, worker: int, result: Result) -> None:
        self._fruitless[worker] = 0
        if result.has_batch:
            self._allowance.observe(result.batch.size)
        self.scheduler.answered(worker, result)

    def _lost(self, worker: int, failure: Failure) -> None:
        if failure.in_flight:
            failure.cursor, failure.attempts = AMONG_THREADS, 0  # it counts against no sample
        name_sample(failure, self.scheduler.running[worker])
        advice = messages.unguarded_main_advice(failure, self._pool.origin)
        if failure.cursor in (IDLE, STARTING):
            self._fruitless[worker] += 1
        if advice or self._fruitless[worker] > self._most_fruitless_deaths(failure):
            failure.attempts = self._fruitless[worker]
            raise Halt(failure, advice)
        self.scheduler.lost(worker, failure)
        self._pool.replace(worker)
        self._records.count_restart()
        if failure.attempts <= self._recipe.retries or failure.cursor in (IDLE, STARTING):
            self._pool.notices.append(messages.restart_notice(self._recipe.dataset, failure))

    def _most_fruitless_deaths(self, failure: Failure) -> int:
        if failure.cursor == STARTING:
            return self._recipe.retries
        return max(self._recipe.retries, _MOST_IDLE_DEATHS)

    def _warn(self) -> None:
        while self._pool.notices:
            warn(self._pool.notices.pop(0))
