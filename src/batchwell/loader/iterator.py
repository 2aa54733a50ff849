"""The iterator: it runs one pass, hands batches over in order, and keeps the books."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from batchwell.base.errors import warn
from batchwell.base.offload import Refusal
from batchwell.base.wrappers import sample_name
from batchwell.device.stage import Stage
from batchwell.libraries import torch_private
from batchwell.loader import handover
from batchwell.loader.ordering import Order
from batchwell.loader.passes import MapPass, Seeding, StreamPass
from batchwell.loader.progress import Ledger, Place
from batchwell.loader.ranks import group_ranks
from batchwell.loader.samplers import OrderSampler
from batchwell.loader.settings import Settings
from batchwell.loader.stats import SampleError, Tally
from batchwell.workers import drivers
from batchwell.workers.failures import messages
from batchwell.workers.failures.report import write_report
from batchwell.workers.processes.pool import Pool
from batchwell.workers.processes.status import clock
from batchwell.workers.scheduling.allowance import Allowance
from batchwell.workers.scheduling.jobs import Job, Policy
from batchwell.workers.scheduling.scheduler import Scheduler, StreamScheduler
from batchwell.workers.stream_reading import is_stateful
from batchwell.workers.task import Failure, Recipe, Task


class LoaderIterator(torch_private.IteratorBase):
    def __init__(self, loader: Any, ledger: Ledger, tally: Tally) -> None:
        self.pool: Pool | None = None
        self._ledger, self._tally = ledger, tally
        self._driver: drivers.Driver | None = None
        self._allowance: Allowance | None = None
        self._pid = os.getpid()
        self._handed_over: float | None = None
        self._recipe: Recipe
        self._stage: Stage | None = None
        self.restart(loader)

    def restart(self, loader: Any) -> None:
        """Begin a new pass. Persistent workers are kept."""
        self._settings = settings = Settings.of(loader)
        self._order: Order | None = loader._order_for_pass()
        self._seed: int | None = loader._seed
        self._batched = loader.batch_sampler is not None
        if self._allowance is None and settings.num_workers:
            self._allowance = Allowance(settings.max_memory)
        self._offload = handover.choose_offload(settings)
        if self.pool is not None and self._offload != self._recipe.offload:
            self.close()  # these workers prepare pictures for another stage
        if self._stage is not None:
            self._stage.close()
        self._stage = handover.choose_stage(settings, self._offload)
        self._ledger.passes += 1
        self._number = self._ledger.passes
        self._begin()

    def close(self) -> None:
        self._driver = None
        if self._stage is not None:
            self._stage.close()
        if self.pool is not None:
            self.note_memory()
            pool, self.pool = self.pool, None
            pool.close()

    @property
    def is_running(self) -> bool:
        return self._driver is not None and self._number == self._ledger.passes

    def note_memory(self) -> None:
        if self.pool is not None and self.pool.workers:
            self._tally.worker_memory = self.pool.memory()

    def __iter__(self) -> LoaderIterator:
        return self

    def __len__(self) -> int:
        if self._order is None:
            raise TypeError("an iterator over an IterableDataset has no length")
        return self._order.count_steps(self._pass.place)

    def __reduce__(self) -> Any:
        raise NotImplementedError("a loader's iterator cannot be pickled; save loader.state_dict() instead")

    def __next__(self) -> Any:
        start = clock()
        if self._handed_over is not None:
            self._tally.loop += start - self._handed_over
        batch, error = self._advance()
        self._handed_over = now = clock()
        self._tally.wait += now - start
        if error is None:
            return batch
        self._handed_over = None
        del self  # a traceback that someone keeps must not keep the workers running
        try:
            raise error
        finally:
            del error

    def _begin(self) -> None:
        settings, ledger = self._settings, self._ledger
        self._follow_sampler_epoch()
        self._driver = None
        self._handed_over = None
        self._began_from, self._times_set = ledger.upcoming, ledger.times_set
        self._has_delivered = False
        if self.pool is not None and not self.pool.is_sound:
            self.close()
        kept_base_seed = None if self.pool is None else self._recipe.base_seed
        seeding = Seeding(
            self._seed,
            settings.generator,
            settings.num_workers > 0,
            settings.persistent_workers,
            kept_base_seed,
        )
        place = ledger.upcoming.copy()
        self._pass: MapPass | StreamPass = (
            StreamPass(settings, place, seeding)
            if self._order is None
            else MapPass(self._order, place, seeding)
        )
        ledger.seen_sampler_epoch = self._sampler_epoch()
        if self._number == ledger.passes:
            ledger.current = self._pass.place
        is_fresh = self.pool is None
        if is_fresh:
            self._recipe = Recipe(
                settings.dataset,
                settings.collate_fn,
                self._batched,
                settings.on_error,
                self._seed is not None,
                settings.worker_init_fn,
                settings.num_workers,
                self._pass.base_seed,
                group_ranks(),
                self._offload,
            )
            ledger.kept_base_seed = self._pass.base_seed
        if self.pool is not None:
            self.pool.cancel_all()
        elif settings.num_workers:
            self.pool = Pool(self._recipe, settings.multiprocessing_context, settings.sample_timeout)
        self._driver = self._make_driver(is_fresh)

    def _make_driver(self, is_fresh: bool) -> drivers.Driver:
        settings, this_pass = self._settings, self._pass
        prefetch = settings.prefetch_factor or 2
        scheduler: Scheduler | StreamScheduler
        if isinstance(this_pass, StreamPass):
            bookmarks, opening = this_pass.place.bookmarks, this_pass.opening
            if self.pool is None:
                return drivers.InlineStreamDriver(
                    self._recipe, opening._replace(bookmark=bookmarks[0]), self._ledger.loaded_once
                )
            turn = this_pass.place.turn
            scheduler = StreamScheduler(
                opening, bookmarks, turn, prefetch, settings.in_order, settings.retries
            )
            scheduler.starts_fresh = is_fresh and is_stateful(settings.dataset)
        else:
            is_sharded = this_pass.order.shard.world_size > 1
            has_peers = is_sharded or this_pass.order.is_sharded_by_others or group_ranks()[1] > 1
            policy = Policy(
                settings.on_error, settings.retries, settings.max_errors, has_peers, this_pass.substitute
            )
            if self.pool is None:
                return drivers.InlineDriver(self._recipe, this_pass.jobs(), policy)
            in_order = settings.in_order or is_sharded  # or the ranks' states would differ
            scheduler = Scheduler(this_pass.jobs(), settings.num_workers, prefetch, in_order, policy)
        assert self._allowance is not None
        return drivers.PoolDriver(
            self.pool,
            scheduler,
            self._allowance,
            settings.dataset,
            settings.retries,
            settings.timeout,
            self._tally.count_restart,
        )

    def _sampler_epoch(self) -> int | None:
        sampler = None if self._order is None else self._order.distributed_sampler
        epoch = None if isinstance(sampler, OrderSampler) else getattr(sampler, "epoch", None)
        return epoch if type(epoch) is int else None

    def _follow_sampler_epoch(self) -> None:
        """Scripts and frameworks tell the epoch to their DistributedSampler, and not to us."""
        epoch = self._sampler_epoch()
        if epoch is not None and epoch != (self._ledger.seen_sampler_epoch or 0):
            self._ledger.seen_sampler_epoch = epoch
            if not (self._ledger.upcoming.is_loaded and epoch == self._ledger.upcoming.sampler_epoch):
                self._ledger.adopt_epoch(epoch)

    def _advance(self) -> tuple[Any, BaseException | None]:
        if self._driver is not None and not self._has_delivered:
            self._catch_up()
        while self._driver is not None:
            if self.pool is not None and self._pid != os.getpid():
                raise RuntimeError("this iterator's workers belong to the process that called iter()")
            try:
                job = self._driver.take()
            except drivers.Halt as halt:
                return None, self._abandon(self._error_for(halt.args[0], None, halt.args[1]))
            if job is None:
                self._finish()
                break
            start = clock()
            batch = self._through_stage(job) if job.has_batch else None
            if isinstance(batch, Refusal):
                self._run_again(job, batch)
            elif (error := self._judge(job)) is not None:
                return None, error
            elif job.has_batch:
                return self._deliver(job, batch, start), None
            else:
                self._record(job)  # every sample was skipped
        return None, StopIteration()

    def _catch_up(self) -> None:
        """Before the first batch: the epoch may have been set since `iter()`, as Lightning does."""
        self._follow_sampler_epoch()
        ledger = self._ledger
        used_up = self._seed is not None and ledger.upcoming is not self._began_from
        if used_up or (ledger.times_set != self._times_set and self._number == ledger.passes):
            if self._order is None:
                self.close()  # these workers have read from the stream already
            self._begin()

    def _through_stage(self, job: Job) -> Any:
        """The job's batch on its device, or a `Refusal`. The next ones then travel while the loop trains."""
        assert self._stage is not None and self._driver is not None
        self._start_stage(job)
        ticket, job.ticket = job.ticket, None
        batch = self._stage.finish(ticket)
        if self._stage.ahead:
            for following in self._driver.finished_among_next(self._stage.ahead):
                self._start_stage(following)
        return batch

    def _start_stage(self, job: Job) -> None:
        assert self._stage is not None
        if job.ticket is None and job.result is not None and job.result.has_batch:
            reuse = not isinstance(self._driver, drivers.PoolDriver) or self._driver.may_reuse_slots
            job.ticket = self._stage.start(job.result.take_batch(), reuse)

    def _run_again(self, job: Job, refusal: Refusal) -> None:
        """A worker decodes what the engines failed on, so that a bad file takes the usual path."""
        assert isinstance(self._driver, drivers.PoolDriver | drivers.InlineDriver)  # streams use no engines
        job.refused(refusal)
        self._driver.take_back(job)

    def _deliver(self, job: Job, batch: Any, start: float) -> Any:
        assert job.result is not None
        if (transform := self._settings.batch_transform) is not None:
            is_seeded = self._seed is not None
            batch = handover.transformed(batch, transform, is_seeded, *self._pass.draw_inputs(job))
        info = self._record(job)
        self._pass.place.step += 1
        if self._number == self._ledger.passes:
            self._ledger.last_batch = info
        self._tally.count_batch(job.result, job.step and job.step.indices)
        self._tally.handover += clock() - start
        if self._settings.transform_on == "gpu" and self._tally.batches == 1:
            handover.warn_if_nothing_was_deferred(self._settings.dataset, self._tally.pictures)
        return batch

    def _record(self, job: Job) -> Any:
        self._use_up_epoch()
        if self._number == self._ledger.passes:
            self._ledger.current = self._ledger.newest_delivered = self._pass.place
        return self._pass.record(job)

    def _use_up_epoch(self) -> None:
        if not self._has_delivered:
            self._has_delivered = True
            if self._ledger.upcoming is self._began_from:
                self._ledger.upcoming = Place(self._pass.place.epoch + 1)
                self._ledger.left_unfinished = True

    def _finish(self) -> None:
        self._use_up_epoch()
        self._driver = None
        if self._number == self._ledger.passes:
            self._ledger.current = self._ledger.upcoming
            self._ledger.left_unfinished = False
        if not self._settings.persistent_workers:
            self.close()

    def _judge(self, job: Job) -> BaseException | None:
        """Book the samples that were passed over. Returns the error to raise, if there is one."""
        settings, place = self._settings, self._pass.place
        for failure in job.tolerated:
            cause = messages.describe_cause(failure)
            name = sample_name(settings.dataset, failure.index)
            self._tally.errors.append(SampleError(failure.index, name, failure.kind, cause, place.epoch))
            place.errors += 1
            if settings.max_errors is not None and place.errors > settings.max_errors:
                advice = (
                    f"That is bad sample number {place.errors} of this epoch, and max_errors is "
                    f"{settings.max_errors}. loader.stats().errors lists them."
                )
                alone = Task(job.task.key, [failure.position], [failure.index])
                return self._abandon(self._error_for(replace(failure, cursor=0), alone, advice))
            action = "Skipped" if settings.on_error == "skip" else "Replaced"
            sample = messages.describe_sample(settings.dataset, failure.index)
            warn(f"{action} {sample} in epoch {place.epoch}: {cause}")
        if job.fatal is None:
            return None
        return self._error_for(job.fatal, job.task if isinstance(job.task, Task) else None, "")

    def _error_for(self, failure: Failure, task: Task | None, advice: str) -> BaseException:
        facts = {**self._settings.plain(), "seed": self._seed, "epoch": self._pass.place.epoch}
        report = write_report(self._recipe, facts, task, failure)
        return messages.to_error(self._settings.dataset, failure, task and task.indices, report, advice)

    def _abandon(self, error: BaseException) -> BaseException:
        if self.pool is not None:
            self.pool.abort()
        self.close()
        return error
