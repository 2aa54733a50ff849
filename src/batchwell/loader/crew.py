"""`Crew`: whoever reads for one iterator, a pool of workers or the training process itself."""

from __future__ import annotations

from batchwell.base.offload import Offload
from batchwell.loader.map_pass import MapPass
from batchwell.loader.settings import Settings
from batchwell.loader.stats import Tally
from batchwell.loader.stream_pass import StreamPass
from batchwell.order.ranks import group_ranks
from batchwell.workers.drivers.driver import Driver
from batchwell.workers.drivers.inline import InlineDriver, InlineStreamDriver
from batchwell.workers.drivers.pooled import PoolDriver
from batchwell.workers.processes.pool import Pool
from batchwell.workers.scheduling.allowance import Allowance
from batchwell.workers.scheduling.scheduler import Scheduler
from batchwell.workers.scheduling.stream_scheduler import StreamScheduler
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
        self._pool_terms: tuple[object, ...] = ()
        self._allowances: dict[int | None, Allowance] = {}

    @property
    def workers_seed(self) -> int | None:
        """The base seed of the running workers, if there are any."""
        return None if self.pool is None else self.recipe.base_seed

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
            this_pass.workers_seed,
            offload,
        )
        have_workers_state = settings.order is None or settings.tracks_copies
        is_their_state_outdated = have_workers_state and this_pass.start.is_loaded
        is_pool_broken = self.pool is not None and not self.pool.is_sound
        if is_their_state_outdated or is_pool_broken or terms != self._pool_terms:
            self.close()
        if self.pool is not None:
            self.pool.cancel_all()
            return self._pool_driver(self.pool, settings, this_pass)
        self.recipe, self._pool_terms = _recipe(settings, this_pass.workers_seed, offload), terms
        if not settings.num_workers:
            return self._inline_driver(this_pass)
        self.pool = Pool(self.recipe, settings.multiprocessing_context)
        return self._pool_driver(self.pool, settings, this_pass)

    def note_memory(self) -> None:
        """Put the workers' memory into the statistics."""
        if self.pool is not None and self.pool.workers:
            self._tally.worker_memory = self.pool.memory()

    def close(self) -> None:
        """Lets running samples end first."""
        if self.pool is not None:
            self.note_memory()
            pool, self.pool = self.pool, None
            pool.close()

    def abort(self) -> None:
        """Close without waiting for running samples."""
        if self.pool is not None:
            self.pool.abort()
        self.close()

    def _inline_driver(self, this_pass: MapPass | StreamPass) -> Driver:
        if isinstance(this_pass, MapPass):
            return InlineDriver(self.recipe, this_pass.jobs(), this_pass.policy)
        if this_pass.start.is_loaded:
            self._stream_copy.is_in_step = False
        opening = this_pass.opening._replace(bookmark=this_pass.start.bookmarks[0])
        return InlineStreamDriver(self.recipe, opening, self._stream_copy)

    def _pool_driver(self, pool: Pool, settings: Settings, this_pass: MapPass | StreamPass) -> Driver:
        options = settings.options
        if options.max_memory not in self._allowances:
            self._allowances[options.max_memory] = Allowance(options.max_memory)
        scheduler = _scheduler(settings, this_pass)
        return PoolDriver(
            pool,
            scheduler,
            self._allowances[options.max_memory],
            settings.dataset,
            options.retries,
            Watch(pool, scheduler, settings.dataset, options.sample_timeout, settings.timeout),
            self._tally.count_restart,
        )


def _scheduler(settings: Settings, this_pass: MapPass | StreamPass) -> Scheduler | StreamScheduler:
    start, prefetch = this_pass.start, settings.prefetch
    if isinstance(this_pass, StreamPass):
        retries = settings.options.retries
        return StreamScheduler(
            this_pass.opening, start.bookmarks, start.turn, prefetch, settings.in_order, retries
        )
    assert settings.order is not None
    is_sharded = settings.order.dealing.shard.world_size > 1
    in_order = settings.in_order or is_sharded  # otherwise the ranks' states would differ
    turn = start.turn if start.copies else start.step  # datasets can see which worker reads a batch
    scheduler = Scheduler(this_pass.jobs(), settings.num_workers, prefetch, in_order, this_pass.policy, turn)
    scheduler.know_copies(start.copies)
    return scheduler


def _recipe(settings: Settings, base_seed: int, offload: Offload | None) -> Recipe:
    return Recipe(
        dataset=settings.dataset,
        collate_fn=settings.collate_fn,
        batched=settings.is_batched,
        seeded=settings.seed is not None,
        worker_init_fn=settings.worker_init_fn,
        num_workers=settings.num_workers,
        base_seed=base_seed,
        ranks=group_ranks(),
        offload=offload,
        snapshot_every=settings.snapshot_every,
    )
