"""One pass over a dataset: its place, its random key, and the jobs that it consists of."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe

from batchwell.base.errors import warn
from batchwell.base.scope import derive_seed
from batchwell.libraries import torch_private
from batchwell.loader import sampler_draws
from batchwell.loader.ordering import Order, Plan, substitute_from
from batchwell.loader.progress import BatchInfo, Place
from batchwell.loader.ranks import group_ranks
from batchwell.loader.samplers import OrderSampler
from batchwell.order.shard import Step
from batchwell.order.streamed import CHECKSUM_MODULUS, checksum_of
from batchwell.workers.scheduling.jobs import Job
from batchwell.workers.task import Bookmark, Opening, Task


@dataclass(frozen=True, slots=True)
class Seeding:
    seed: int | None
    generator: torch.Generator | None
    has_workers: bool
    is_persistent: bool
    kept_base_seed: int | None
    """That of persistent workers that are running already."""

    def draw(self) -> int:
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self.generator).item())

    def key(self, base_seed: int, epoch: int) -> tuple[int, ...]:
        """Without a seed, equal base seeds give equal draws as in torch, but persistent workers keep one."""
        if self.seed is not None:
            return self.seed, epoch
        return base_seed, epoch * self.is_persistent

    def base_seed(self, place: Place, *salt: int) -> int:
        if self.seed is not None:
            return derive_seed(self.seed, place.epoch, "base", *salt) >> 66
        if place.draws.base_seed is None:
            place.draws.base_seed = self.draw() if self.kept_base_seed is None else self.kept_base_seed
        return place.draws.base_seed


class MapPass:
    def __init__(self, order: Order, place: Place, seeding: Seeding) -> None:
        self.order, self.place = order, place
        self._seeding = seeding
        self._is_apart = order.is_sharded_by_others
        self._restore_sampler_epoch()
        self._begin()
        if place.is_loaded and place.done:
            self._check_resumed()
        for step in itertools.islice(self._plan.steps, place.steps_to_skip):
            self.record(Job(Task(self.key, step.positions, step.indices), step))
            self.place.step += 1
        place.steps_to_skip = 0

    def jobs(self) -> Iterator[Job]:
        distributed = self.order.distributed_sampler
        rank = getattr(distributed, "rank", group_ranks()[0])
        for step in self._plan.steps:
            key = self.key
            if self._is_apart:
                # Ranks with the same samples (tensor parallel) need the same draws; others must differ.
                key = (*key, (distributed is None and checksum_of(step.indices)) or rank)
            yield Job(Task(key, step.positions, step.indices), step)

    def substitute(self, position: int, attempt: int, index: Any) -> Any:
        return substitute_from(self._plan, self.key)(position, attempt, index)

    def record(self, job: Job) -> BatchInfo:
        place, step = self.place, job.step
        place.done = place.done.plus(step.covers)
        place.sampler_batches += len(step.covers)
        if place.checksum is not None:
            place.checksum = (place.checksum + step.checksum) % CHECKSUM_MODULUS
        indices = list(job.task.indices)
        if job.task.positions is step.positions:
            padding = [False] * (len(indices) - step.padding) + [True] * step.padding
        else:
            padded = set(step.positions[len(step.positions) - step.padding :])
            padding = [job.is_stand_in or position in padded for position in job.task.positions]
        return BatchInfo(place.epoch, place.step, indices, padding)

    def draw_inputs(self, job: Job) -> tuple[tuple[int, ...], Sequence[int]]:
        return job.task.key, job.step.positions

    def _begin(self) -> None:
        order, place, seeding = self.order, self.place, self._seeding
        order.lap = None
        for sampler in sampler_draws.sampler_chain(order.source):
            if isinstance(sampler, OrderSampler):
                sampler.order.lap = place.epoch
        items, snapshots = None, place.draws.snapshots
        if order.seed is None and "next" in snapshots:
            items = sampler_draws.replayed_draws(order.source, snapshots, order.batch_size or 1)
        elif order.seed is None:
            # torch's sequence: iter(sampler), the base seed, and iter(sampler) again if it starts workers.
            lazy = order.batch_size is not None
            items = sampler_draws.recorded_draws(order.source, snapshots, lazy)
            seeding.base_seed(place)
            if seeding.has_workers and seeding.kept_base_seed is None:
                items = sampler_draws.recorded_draws(order.source, snapshots, lazy)
        self.base_seed = seeding.base_seed(place, order.shard.rank)
        self.key = seeding.key(self.base_seed, place.epoch)
        self._plan: Plan = order.plan(place, items)
        if self._is_apart:
            place.checksum = None  # every rank has other indices, but gets rank 0's state

    def _restore_sampler_epoch(self) -> None:
        place, source = self.place, self.order.source
        if place.is_loaded and place.done and place.sampler_epoch is not None:
            sampler_draws.put_epoch(source, place.sampler_epoch)  # an earlier iter() may have moved it on
        else:
            place.sampler_epoch = sampler_draws.epoch_of(source)

    def _check_resumed(self) -> None:
        place, stream = self.place, self._plan.stream
        if stream is None:
            if self.order.is_complete(place):
                self._start_over(place.epoch + 1)
            return
        first: list[Step] = list(itertools.islice(self._plan.steps, 1))
        self._plan.steps = itertools.chain(first, self._plan.steps)
        is_prefix = len(place.done.spans) == 1 and place.done.holds(0)
        if place.checksum is not None and is_prefix and stream.skipped_checksum != place.checksum:
            problem = "the sampler does not repeat the order that it had when the state was saved"
            if self.order.seed is not None:
                raise ValueError(f"Cannot resume: {problem}.")
            warn(f"Epoch {place.epoch} starts again: {problem}.")
            self._start_over(place.epoch)
        elif not stream.has_more:
            self._start_over(place.epoch + 1)

    def _start_over(self, epoch: int) -> None:
        self.place = Place(epoch)
        self._restore_sampler_epoch()
        self._begin()


class StreamPass:
    """Over an iterable dataset."""

    order = None

    def __init__(self, loader: Any, place: Place, seeding: Seeding) -> None:
        self.place = place
        rank, world_size = group_ranks()
        shared_seed = None
        if isinstance(loader.dataset, IterDataPipe):
            shared = [
                seeding.draw() if seeding.seed is None else derive_seed(seeding.seed, place.epoch) >> 66
            ]
            if world_size > 1:
                group: Any = dist.new_group(backend="gloo")
                dist.broadcast_object_list(shared, src=0, group=group)
            shared_seed = shared[0]
        if torch_private.is_datapipe(loader.dataset) and not loader.num_workers:
            torch_private.shard_datapipe(loader.dataset, world_size, rank)
        self.base_seed = seeding.base_seed(place, rank)
        self.key = (*seeding.key(self.base_seed, place.epoch), rank)
        self.opening = Opening(
            self.key, self.base_seed, shared_seed, loader.batch_size, loader.drop_last, Bookmark()
        )
        place.bookmarks = place.bookmarks or [Bookmark()] * max(loader.num_workers, 1)

    def record(self, job: Job) -> BatchInfo:
        assert job.result is not None and job.result.bookmark is not None
        self.place.bookmarks[job.worker] = job.result.bookmark
        self.place.turn = job.worker + 1
        return BatchInfo(self.place.epoch, self.place.step, None, None)

    def draw_inputs(self, job: Job) -> tuple[tuple[int, ...], Sequence[int]]:
        return self.key, [self.place.step]
