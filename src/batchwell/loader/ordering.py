"""From a loader's arguments to the steps of one pass, whichever kind of order they ask for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch.utils import data

from batchwell.base import generators
from batchwell.base.scope import derive_seed
from batchwell.loader import sampler_draws
from batchwell.loader.progress import Place
from batchwell.loader.ranks import InBlocks, group_ranks, resolve_shard
from batchwell.order.budget import Budget, Limits, Packing
from batchwell.order.permutation import Permutation
from batchwell.order.seeded import seeded_steps
from batchwell.order.shard import Shard, Step
from batchwell.order.streamed import SamplerStream

_UNORDERED_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_WHOLE_DATASET_SAMPLERS = (data.RandomSampler, data.SequentialSampler, data.DistributedSampler)
# Times the square root of an epoch's batches: over four standard deviations of their count, for uniform,
# long-tailed and bimodal sizes. A sampler may draw other samples in each epoch, so its count varies more.
_SHUFFLE_SPREAD, _SAMPLER_SPREAD = 0.75, 3.0


@dataclass(slots=True)
class Plan:
    """One pass."""

    steps: Iterator[Step]
    candidates: Callable[[Any], Sequence[Any]]
    """The indices that may stand in for a bad one. A sampler may exist to hold others back."""
    stream: SamplerStream | None = None


@dataclass(eq=False)
class Order:
    dataset: Any
    batch_size: int | None
    """None: unbatched, or as `batch_sampler` or `budget` decide."""
    drop_last: bool = False
    shuffle: bool = False
    sampler: Any = None
    batch_sampler: Any = None
    seed: int | None = None
    shard_option: Any = False
    tail: str = "pad"
    budget: Budget | None = None
    lap: int | None = None
    """Set while a user's batch sampler iterates over ours again and again: the epoch of the next round."""
    _packed: tuple[Any, Packing] | None = field(default=None, repr=False)

    @property
    def source(self) -> Any:
        """The user's or torch's sampler; None when the order is all our own."""
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    @property
    def shard(self) -> Shard:
        in_blocks = isinstance(self.shard_option, InBlocks)
        return Shard(*resolve_shard(self.shard_option), self.tail == "pad", self.drop_last, in_blocks)

    @property
    def distributed_sampler(self) -> Any:
        chain = sampler_draws.sampler_chain(self.source)
        return next((each for each in chain if isinstance(each, data.DistributedSampler)), None)

    @property
    def is_sharded_by_others(self) -> bool:
        """Or may be: under a process group, a user's sampler can do anything."""
        if self.shard_option or self.source is None or type(self.source) in _WHOLE_DATASET_SAMPLERS[:2]:
            return False
        return self.distributed_sampler is not None or group_ranks()[1] > 1

    def identity(self) -> dict[str, Any]:
        """What must be the same for positions to mean the same."""
        if self.source is None:
            kind = "shuffled" if self.shuffle else "sequential"
        else:
            kind = (
                f"{'sampler' if self.batch_sampler is None else 'batch sampler'} {type(self.source).__name__}"
            )
        if (distributed := self.distributed_sampler) is not None:
            kind += f" over {getattr(distributed, 'num_replicas', group_ranks()[1])} ranks"
        if self.budget is not None:
            kind += f" with sizes {self.budget.identity:08x}"
        length = len(self.dataset) if hasattr(self.dataset, "__len__") else None
        return {"order": kind, "seed": self.seed, "dataset length": length}

    def count_steps(self, place: Place) -> int:
        if self.budget is not None:
            return self.packing(place.epoch, self._limits_at(place)).count_steps(self.shard)
        units = len(self.dataset if self.source is None else self.source)
        return self.shard.count_steps(units, self.batch_size or 1)

    def is_complete(self, place: Place) -> bool:
        """Whether the last step of the epoch has been delivered, as far as can be known without drawing."""
        if not place.done:
            return False
        world_size = self.shard.world_size
        if self.budget is not None:
            left = len(self._remaining_batches(place))
            return left == 0 or (self.drop_last and left < world_size)
        try:
            with generators.generators_put_back():  # some samplers draw a whole epoch to tell their length
                units = len(self.dataset if self.source is None else self.source)
        except Exception:  # it has no length
            return False
        left = units - (place.done.count if self.batch_sampler is None else place.sampler_batches)
        return 0 <= left < ((self.batch_size or 1) * world_size if self.drop_last else 1)

    def plan(self, place: Place, items: Iterator[Any] | None = None) -> Plan:
        """`items` is the sampler's output where the caller has had to draw it, as torch would."""
        if self.budget is not None:
            place.packed_for = place.packed_for or self.budget.limits
            packing = self.packing(place.epoch, place.packed_for)
            steps = packing.steps(self._remaining_batches(place), self.shard)
            return Plan(steps, lambda index: self._no_larger(packing, index))
        if self.source is None:
            length = len(self.dataset)
            shuffle = Permutation(length, self._seed(), place.epoch) if self.shuffle else None
            steps = seeded_steps(length, self.batch_size or 1, shuffle, self.shard, place.done)
            return Plan(steps, lambda index: range(length))
        size = None if self.batch_sampler is not None else self.batch_size or 1
        if items is None:
            at_once = (size or 1) * self.shard.world_size
            items = sampler_draws.seeded_draws(self.source, at_once, self._seed(), place.epoch)
        stream = SamplerStream(items, size, self.shard)
        if type(self.source) in _WHOLE_DATASET_SAMPLERS:
            is_distributed = isinstance(self.source, data.DistributedSampler)
            pool = range(len(self.source.dataset if is_distributed else self.source.data_source))
            return Plan(stream.steps(place.done), lambda index: pool, stream)
        return Plan(stream.steps(place.done), lambda index: stream.first_indices(), stream)

    def packing(self, epoch: int, limits: Limits) -> Packing:
        assert self.budget is not None
        if self._packed is None or self._packed[0] != (epoch, limits):
            key = (self._seed(), epoch)
            if self.sampler is not None:
                indices = np.fromiter(sampler_draws.seeded_draws(self.sampler, 1 << 16, *key), np.int64)
            else:
                indices = np.arange(len(self.dataset))
                indices = Permutation(len(indices), *key)[indices] if self.shuffle else indices
            rearrange = self.shuffle or type(self.sampler) in _UNORDERED_SAMPLERS
            packing = self.budget.pack(indices, limits, key if rearrange else None)
            self._packed = (epoch, limits), packing.split_to(limits.least_batches)
        return self._packed[1]

    def make_epochs_equal(self) -> None:
        """Give every epoch a few more batches than the first one needs."""
        budget = self.budget
        if budget is None or budget.limits.least_batches:
            return
        if sampler_epoch := sampler_draws.epoch_of(self.sampler):  # a resumed run must find the same count
            sampler_draws.put_epoch(self.sampler, 0)
            self._packed = None
        first = self.packing(0, budget.limits)
        count = len(first.ends)
        if (self.shuffle or self.sampler is not None) and (budget.sizes != budget.sizes[:, :1]).any():
            count += math.ceil(
                math.sqrt(count) * (_SHUFFLE_SPREAD if self.sampler is None else _SAMPLER_SPREAD)
            )
        budget.limits = replace(budget.limits, least_batches=count)
        if sampler_epoch:
            sampler_draws.put_epoch(self.sampler, sampler_epoch)
        else:  # some samplers move on with each draw
            self._packed = (0, budget.limits), first.split_to(count)

    def _seed(self) -> int:
        return self.seed or 0

    def _limits_at(self, place: Place) -> Limits:
        """Today's, but a resumed epoch keeps its own count of batches unless the budget has changed."""
        assert self.budget is not None
        then, now = place.packed_for or self.budget.limits, self.budget.limits
        return then if (then.budgets, then.most_samples) == (now.budgets, now.most_samples) else now

    def _remaining_batches(self, place: Place) -> list[tuple[int, int]]:
        assert self.budget is not None
        packing = self.packing(place.epoch, place.packed_for or self.budget.limits)
        if place.packed_for in (None, self._limits_at(place)):
            return packing.remaining(place.done)
        return self.budget.recut(packing, place.done)

    def _no_larger(self, packing: Packing, index: int) -> list[int]:
        assert self.budget is not None
        return [int(each) for each in np.intersect1d(self.budget.no_larger_than(index), packing.indices)]


def substitute_from(plan: Plan, key: tuple[int, ...]) -> Callable[[int, int, Any], Any]:
    def substitute(position: int, attempt: int, index: Any) -> Any:
        candidates = plan.candidates(index)
        first = derive_seed(*key, "substitute", position, attempt)
        for offset in range(min(len(candidates), 1024)):
            candidate = candidates[(first + offset) % len(candidates)]
            if not np.array_equal(candidate, index):
                return candidate
        return None

    return substitute


def whole_epoch(order: Order, epoch: int) -> Iterator[Step]:
    return order.plan(Place(epoch)).steps
