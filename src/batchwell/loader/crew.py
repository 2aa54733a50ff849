"""`Crew`: whoever reads for one iterator, a pool of workers or the training process itself."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from batchwell.base.offload import Offload
from batchwell.loader.map_pass import MapPass
from batchwell.loader.settings import Settings
from batchwell.loader.stats import Tally
from batchwell.loader.stream_pass import StreamPass
from batchwell.order.own_state import is_stateful
from batchwell.order.ranks import group_ranks
from batchwell.workers.drivers.driver import Driver
from batchwell.workers.drivers.inline import InlineDriver, InlineStreamDriver
from batchwell.workers.drivers.pooled import PoolDriver
from batchwell.workers.processes.pool import Pool
from batchwell.workers.read_ahead import batches_to_hide_waits, bytes_for_read_ahead, reads_urls
from batchwell.workers.reading import batches_to_keep_busy
from batchwell.workers.scheduling.allowance import Allowance
from batchwell.workers.scheduling.jobs import Job
from batchwell.workers.scheduling.scheduler import Scheduler
from batchwell.workers.scheduling.stream_scheduler import StreamScheduler
from batchwell.workers.scheduling.window import Window
from batchwell.workers.streams.dataset_copy import StreamCopy
from batchwell.workers.task import Recipe
from batchwell.workers.watch import Watch


class Crew:
    """Owns the pool, and keeps it for the next pass unless new workers would give other batches."""

    def __init__(self, tally: Tally, stream_copy: StreamCopy) -> None:
        self.pool: Pool | None = None
        self.recipe: Recipe
        self._tally = tally
        self._stream_copy = stream_copy
        self._driver: PoolDriver | None = None  # the newest, while it may hold the next epoch's first batches
        self._driver_terms: tuple[object, ...] = ()
        self._pool_terms: tuple[object, ...] = ()
        self._allowances: dict[int | None, Allowance] = {}

    @property
    def workers_seed(self) -> int | None:
        """The base seed of the running workers, if there are any."""
        return None if self.pool is None else self.recipe.base_seed

    @property
    def is_bound_to_process(self) -> bool:
        """Whether it has workers or threads, which a forked child would lack."""
        return self.pool is not None or self.recipe.threads > 1 or self.recipe.are_workers_threads

    def driver_for(
        self, settings: Settings, this_pass: MapPass | StreamPass, offload: Offload | None
    ) -> Driver:
        """What runs the jobs of this pass. Workers are started if none that fit are running."""
        terms = (
            settings.num_workers,
            settings.collate_fn,
            settings.worker_init_fn,
            settings.multiprocessing_context,
            settings.snapshot_every,
            settings.threads,
            settings.options.retry_on,
            settings.options.retries,
            reads_urls(settings.dataset) and settings.options.max_memory,
            this_pass.workers_seed,
            offload,
        )
        have_workers_state = settings.order is None or settings.tracks_copies
        is_their_state_outdated = have_workers_state and this_pass.start.is_loaded
        is_pool_broken = self.pool is not None and not self.pool.is_sound
        if is_their_state_outdated or is_pool_broken or terms != self._pool_terms:
            self.close()
        if self.pool is not None:
            return self._pool_driver(self.pool, settings, this_pass)
        self.recipe = _recipe(settings, this_pass.workers_seed, offload, is_first=not self._tally.batches)
        self._pool_terms = terms
        if not settings.num_workers:
            return self._inline_driver(settings, this_pass)
        self.pool = Pool(self.recipe, settings.multiprocessing_context)
        return self._pool_driver(self.pool, settings, this_pass)

    def note_memory(self) -> None:
        """Put the workers' memory into the statistics."""
        if self.pool is not None and self.pool.workers:
            self._tally.worker_memory = self.pool.memory()

    def close(self) -> None:
        """Lets running samples end first."""
        self._driver = None
        if self.pool is not None:
            self.note_memory()
            pool, self.pool = self.pool, None
            pool.close()

    def abort(self) -> None:
        """Close without waiting for running samples."""
        if self.pool is not None:
            self.pool.abort()
        self.close()

    def _inline_driver(self, settings: Settings, this_pass: MapPass | StreamPass) -> Driver:
        if isinstance(this_pass, MapPass):
            assert settings.order is not None
            may_draw_ahead = settings.threads > 1 or self.recipe.is_remote or settings.order.is_fixed
            return InlineDriver(self.recipe, this_pass.jobs(), may_draw_ahead)
        if this_pass.start.is_loaded:
            self._stream_copy.is_in_step = False
        opening = this_pass.opening._replace(bookmark=this_pass.start.bookmarks[0])
        return InlineStreamDriver(self.recipe, opening, self._stream_copy)

    def _pool_driver(self, pool: Pool, settings: Settings, this_pass: MapPass | StreamPass) -> Driver:
        options = settings.options
        for_batches = options.max_memory and options.max_memory - (self.recipe.read_ahead_bytes or 0)
        if for_batches not in self._allowances:
            self._allowances[for_batches] = Allowance(for_batches)
        scheduler: Scheduler | StreamScheduler
        if isinstance(this_pass, StreamPass):
            pool.cancel_all()
            scheduler = _stream_scheduler(settings, this_pass)
        else:
            scheduler = self._map_scheduler(pool, settings, this_pass)
        watch = Watch(pool, scheduler, settings.dataset, options.sample_timeout, settings.timeout)
        allowance = self._allowances[for_batches]
        driver = PoolDriver(pool, scheduler, allowance, self.recipe, watch, self._tally)
        if options.prefetch_epochs:
            self._driver = driver
        return driver

    def _map_scheduler(self, pool: Pool, settings: Settings, this_pass: MapPass) -> Scheduler:
        """That of the last pass, if it has begun this one's batches. Otherwise all its work is cancelled."""
        jobs = this_pass.jobs()
        if settings.options.prefetch_epochs:
            jobs = itertools.chain(jobs, this_pass.jobs_of_next_epoch())
        last, self._driver = self._driver, None
        terms = (settings.options, settings.in_order, settings.prefetch_factor)
        last_terms, self._driver_terms = self._driver_terms, terms
        if last is not None and last.is_sound and terms == last_terms:
            assert isinstance(last.scheduler, Scheduler)
            first = list(itertools.islice(jobs, last.scheduler.early_jobs))
            if last.scheduler.go_on_with(jobs, first):
                return last.scheduler
            jobs = itertools.chain(first, jobs)
        pool.cancel_all()
        scheduler = _new_map_scheduler(settings, self.recipe, jobs)
        scheduler.know_copies(this_pass.start.copies)
        return scheduler


def _stream_scheduler(settings: Settings, this_pass: StreamPass) -> StreamScheduler:
    start, retries = this_pass.start, settings.options.retries
    return StreamScheduler(
        this_pass.opening, start.bookmarks, start.turn, settings.prefetch, settings.in_order, retries
    )


def _new_map_scheduler(settings: Settings, recipe: Recipe, jobs: Iterator[Job]) -> Scheduler:
    order = settings.order
    assert order is not None
    window = Window(settings.num_workers, settings.prefetch)
    if not settings.is_prefetch_chosen:
        first = list(itertools.islice(jobs, 1))
        jobs = itertools.chain(first, jobs)
        prefetch = batches_to_keep_busy(recipe, first[0].task) if first else settings.prefetch
        if first and recipe.is_remote:
            harmless = order.most_steps_ahead // settings.num_workers
            prefetch = max(prefetch, min(batches_to_hide_waits(first[0].task), harmless))
        window = Window(
            settings.num_workers, prefetch, settings.may_widen_window, order.is_fixed, order.most_steps_ahead
        )
    in_order = settings.in_order or order.needs_order_kept
    return Scheduler(jobs, window, in_order, may_leave_turns=_are_workers_alike(settings))


def _are_workers_alike(settings: Settings) -> bool:
    """Whether any of them may be given any batch. Those with threads go on beside a straggler anyway."""
    return settings.worker_init_fn is None and not settings.tracks_copies and settings.threads == 1


def _recipe(settings: Settings, base_seed: int, offload: Offload | None, is_first: bool) -> Recipe:
    is_remote = reads_urls(settings.dataset)
    return Recipe(
        dataset=settings.dataset,
        collate_fn=settings.collate_fn,
        batched=settings.is_batched,
        seeded=settings.seed is not None,
        worker_init_fn=settings.worker_init_fn,
        num_workers=settings.num_workers or settings.thread_workers,
        base_seed=base_seed,
        ranks=group_ranks(),
        offload=offload,
        snapshot_every=settings.snapshot_every,
        threads=settings.threads,
        retry_on=settings.options.passing_errors,
        retries=settings.options.retries,
        is_remote=is_remote,
        samples_read_together=settings.order.samples_read_together if is_remote and settings.order else 1,
        read_ahead_bytes=bytes_for_read_ahead(settings.options.max_memory) if is_remote else None,
        are_workers_threads=settings.thread_workers > 0,
        warns_of_generators=is_first and _would_a_held_generator_mislead(settings),
    )


def _would_a_held_generator_mislead(settings: Settings) -> bool:
    """A stream's replay is checked, and a dataset with a state of its own can save its generator."""
    if settings.order is None or is_stateful(settings.dataset):
        return False
    return settings.num_workers > 0 or settings.seed is not None
