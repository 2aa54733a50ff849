"""One pass over a map-style dataset: its jobs, and the place that each of them leads to."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

from batchwell.base.errors import warn
from batchwell.loader.samplers import OrderSampler
from batchwell.loader.seeding import Seeding, unspent_snapshot, would_repeat_an_epoch
from batchwell.loader.settings import Settings
from batchwell.order import sampler_chain
from batchwell.order.order import NotRepeated, Order, Walk
from batchwell.order.own_state import CopyState
from batchwell.order.position import Position
from batchwell.order.ranks import group_ranks
from batchwell.order.sampler_steps import checksum_of
from batchwell.order.shard import Step
from batchwell.progress.place import BatchInfo, Place
from batchwell.workers.scheduling.jobs import Job, Policy
from batchwell.workers.task import Task

_NOT_REPEATED = "the sampler does not repeat the order that it had before"


class MapPass:
    """Begins at `place`, or at the start of the next epoch if that turns out to be the end of its own."""

    def __init__(self, settings: Settings, order: Order, place: Place, seeding: Seeding) -> None:
        self._settings, self._order, self._seeding = settings, order, seeding
        self._is_sharded_by_others = order.is_sharded_by_others
        self.sampler_error: Exception | None = None
        """What the sampler raised. It is passed on after the batches that came before it."""
        place, self._walk = self._first_walk(place)
        self.start = self._with_copies(self._past_skipped_steps(place))
        self.workers_seed = seeding.workers_seed(place, order.dealing.shard.rank)
        self._key = seeding.key(place)

    def jobs(self) -> Iterator[Job]:
        """One for each step, drawn only when it is asked for."""
        policy = self._policy()
        workers = max(self._settings.num_workers, 1)
        first_turn = self.start.turn if self.start.copies else self.start.step
        try:
            for turn, step in enumerate(self._walk.steps, first_turn):
                task = Task(self._key_of(step), step.positions, step.indices, policy.on_error)
                yield Job(task, step, policy, turn % workers)
        except Exception as error:
            self.sampler_error = error

    def jobs_of_next_epoch(self) -> Iterator[Job]:
        """For `prefetch_epochs`. Nothing is computed before the first is asked for."""
        place = self.start.start_of(self.start.epoch + 1)
        for job in MapPass(self._settings, self._order, place, self._seeding).jobs():
            job.is_early = True
            yield job

    def after(self, place: Place, job: Job) -> Place:
        """The place that `job` leads to. One that has lost all its samples is not counted as a step."""
        assert job.step is not None
        copies, turn = place.copies, place.turn
        if copies:
            turn = job.worker + 1
        if copies and job.result is not None and job.result.copy_state is not None:
            copies = (*copies[: job.worker], job.result.copy_state, *copies[turn:])
        return place.moved(int(job.has_batch), place.position.after(job.step), (), copies, turn)

    def info(self, place: Place, job: Job) -> BatchInfo:
        """What `loader.last_batch` tells of this job."""
        step = job.step
        assert step is not None
        indices = list(job.task.indices)
        if job.task.positions is step.positions:
            padding = [False] * (len(indices) - step.padding) + [True] * step.padding
        else:  # some samples were skipped
            padded = set(step.positions[len(step.positions) - step.padding :])
            padding = [job.is_stand_in or position in padded for position in job.task.positions]
        return BatchInfo(place.epoch, place.step, indices, padding)

    def draw_inputs(self, place: Place, job: Job) -> tuple[tuple[int, ...], Sequence[int]]:
        """The key and the positions that the draws of `batch_transform` depend on."""
        assert job.step is not None
        return job.task.key, job.step.positions

    def _policy(self) -> Policy:
        options, walk, key = self._settings.options, self._walk, self._key
        is_sharded = self._order.dealing.shard.world_size > 1 or self._is_sharded_by_others
        return Policy(
            options.on_error,
            options.retries,
            options.max_errors,
            keep_steps=is_sharded or group_ranks()[1] > 1,
            substitute=functools.partial(walk.substitute, key),
        )

    def _key_of(self, step: Step) -> tuple[int, ...]:
        """Ranks that hold the same samples (tensor parallel) must draw alike; all others must differ."""
        if not self._is_sharded_by_others:
            return self._key
        distributed = self._order.distributed_sampler
        if distributed is None:
            return *self._key, checksum_of(step.indices) or group_ranks()[0]
        return *self._key, getattr(distributed, "rank", group_ranks()[0])

    def _first_walk(self, place: Place) -> tuple[Place, Walk]:
        try:
            begun, walk = self._walk_from(place)
        except NotRepeated:
            if self._settings.seed is not None:
                raise ValueError(f"Cannot resume: {_NOT_REPEATED}.") from None
            warn(f"Epoch {place.epoch} starts again: {_NOT_REPEATED}.")
            return self._first_walk(place.start_of(place.epoch))
        if walk is None:
            return self._first_walk(place.start_of(place.epoch + 1))
        return begun._replace(position=walk.start), walk

    def _walk_from(self, place: Place) -> tuple[Place, Walk | None]:
        order, seeding = self._order, self._seeding
        for sampler in sampler_chain.layers_of(order.sampler):
            if isinstance(sampler, OrderSampler):
                sampler.lap = place.epoch
        is_drawn_already = self._settings.seed is not None or "next" in (place.position.snapshots or ())
        if is_drawn_already:
            return seeding.settle(place), self._walk_at(place.epoch, place.position)
        place = seeding.marked(place)
        if would_repeat_an_epoch(place, order.sampler):
            place = seeding.settle(place)
            snapshots = {"next": unspent_snapshot(place, order.sampler)}
            return place, self._walk_at(place.epoch, order.resting(place.epoch)._replace(snapshots=snapshots))
        # torch's sequence: iter(sampler), the base seed, and iter(sampler) again if it starts workers.
        walk = self._walk_at(place.epoch, place.position)
        settled = seeding.settle(place)
        if seeding.starts_workers(place):
            walk = self._walk_at(place.epoch, place.position)
        return settled, walk

    def _walk_at(self, epoch: int, position: Position) -> Walk | None:
        return self._order.walk(epoch, position, self._settings.options.snapshot_every_n_steps or 0)

    def _past_skipped_steps(self, place: Place) -> Place:
        for step in itertools.islice(self._walk.steps, place.steps_to_skip):
            place = place._replace(step=place.step + 1, position=place.position.after(step))
        return place._replace(steps_to_skip=0)

    def _with_copies(self, place: Place) -> Place:
        settings = self._settings
        if not settings.tracks_copies:
            return place._replace(copies=(), turn=0)
        do_copies_live_on = place.step > 0 or self._seeding.do_workers_live_on(place)
        if do_copies_live_on and len(place.copies) == settings.num_workers:
            return place
        return place._replace(copies=(CopyState(),) * settings.num_workers)
