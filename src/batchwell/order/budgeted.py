"""The order whose batches are cut by a budget."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from torch.utils import data

from batchwell.order import sampler_chain
from batchwell.order.budget import Budget, Indices, Limits, Packing
from batchwell.order.budgeted_walk import BudgetedWalk, SizeIndex
from batchwell.order.order import NotRepeated, Order, Walk
from batchwell.order.permutation import Permutation
from batchwell.order.position import Position
from batchwell.order.sampler_run import SamplerRun

_UNORDERED_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
# Times the square root of an epoch's batches: over four standard deviations of their count, for uniform,
# long-tailed and bimodal sizes. A sampler may draw other samples in each epoch, so its count varies more.
_SHUFFLE_SPREAD, _SAMPLER_SPREAD = 0.75, 3.0
_DRAWN_AT_ONCE = 1 << 16


class _Drawn(NamedTuple):
    """An epoch's indices before they are packed. A sampler is run once for them, as it may move on."""

    epoch: int
    start: Position
    indices: Indices
    sampler_epoch: int | None = None
    """As the drawing left it. If it has changed before a pass begins, the user has chosen another."""


@dataclass(eq=False)
class BudgetedOrder(Order):
    """All samples or a sampler's, packed an epoch at a time into batches of varying length."""

    budget: Budget = field(kw_only=True)
    _drawn: _Drawn | None = field(default=None, init=False, repr=False)
    _packed: tuple[Limits, Packing] | None = field(default=None, init=False, repr=False)

    def count_steps(self, epoch: int, position: Position) -> int:
        return self._packing(epoch, position, self._limits_at(position)).count_steps(self.dealing.shard)

    def is_complete(self, epoch: int, position: Position) -> bool:
        if not position.done:
            return False
        needed = self.dealing.shard.world_size if self.dealing.drop_last else 1
        following = itertools.islice(self._remaining_batches(epoch, position), needed)
        return len(list(following)) < needed

    def walk(self, epoch: int, position: Position, snapshot_every: int = 1) -> Walk | None:
        start = self._draw(epoch, position).start
        if position.done and position.checksum and start.checksum not in (None, position.checksum):
            raise NotRepeated
        if self.is_complete(epoch, position):
            return None
        limits = position.packed_for or self.budget.limits
        position = start._replace(
            done=position.done, sampler_batches=position.sampler_batches, packed_for=limits, has_begun=True
        )
        packing = self._packing(epoch, position, limits)
        steps = packing.steps(self._remaining_batches(epoch, position), self.dealing.shard)
        sizes = SizeIndex(self.budget, packing.indices)
        return BudgetedWalk(position, steps, sizes.no_larger, sizes)

    def resting(self, epoch: int) -> Position:
        drawn = self._drawn_already(epoch, Position())
        if drawn is not None:  # for `len`, before any pass
            return drawn.start._replace(checksum=0)
        return super().resting(epoch)

    def restore(self, epoch: int, position: Position) -> None:
        super().restore(epoch, position)
        if self.sampler is not None:
            self._drawn = None
            if position.done:
                self._draw(epoch, position)  # which leaves the sampler as it was within that epoch

    def largest_batch(self, epoch: int) -> list[int]:
        """The indices of the batch that comes closest to the budget."""
        return self.budget.fullest(self._packing(epoch, Position(), self.budget.limits))

    def make_epochs_equal(self) -> None:
        """Give every epoch a few more batches than the first one needs."""
        budget = self.budget
        if budget.limits.least_batches:
            return
        sampler_epoch = sampler_chain.epoch_of(self.sampler)
        if sampler_epoch:  # a resumed run must find the same count
            sampler_chain.put_epoch(self.sampler, 0)
            self._drawn = None
        count = len(self._packing(0, Position(), budget.limits).ends)
        if sampler_epoch:
            sampler_chain.put_epoch(self.sampler, sampler_epoch)
            self._drawn = None
        budget.limits = replace(budget.limits, least_batches=count + self._spare_batches(count))

    def _spare_batches(self, count: int) -> int:
        sizes = self.budget.sizes
        if (sizes == sizes[:, :1]).all():
            return 0
        if self.sampler is not None:
            return math.ceil(math.sqrt(count) * _SAMPLER_SPREAD)
        return math.ceil(math.sqrt(count) * _SHUFFLE_SPREAD) if self.shuffle else 0

    def _kind(self) -> str:
        return f"{super()._kind()} with sizes {self.budget.identity:08x}"

    def _drawn_already(self, epoch: int, position: Position) -> _Drawn | None:
        drawn = self._drawn
        if drawn is None or drawn.epoch != epoch:
            return None
        if not position.has_begun and drawn.sampler_epoch != sampler_chain.epoch_of(self.sampler):
            return None
        return drawn

    def _draw(self, epoch: int, position: Position) -> _Drawn:
        drawn = self._drawn_already(epoch, position)
        if drawn is not None:
            return drawn
        drawn = self._draw_all(epoch) if self.sampler is None else self._draw_sampler(epoch, position)
        self._drawn, self._packed = drawn, None
        return drawn

    def _draw_all(self, epoch: int) -> _Drawn:
        indices = np.arange(len(self.dataset))
        if self.shuffle:
            indices = Permutation(len(indices), self.seed or 0, epoch)[indices]
        return _Drawn(epoch, Position(), indices)

    def _draw_sampler(self, epoch: int, position: Position) -> _Drawn:
        if position.done:
            self._back_to_start(position)
        start = super().resting(epoch)
        run = SamplerRun.seeded(self.sampler, self.seed or 0, epoch)
        parts = [np.array(run.take(_DRAWN_AT_ONCE), np.int64)]
        while len(parts[-1]) == _DRAWN_AT_ONCE:
            parts.append(np.array(run.take(_DRAWN_AT_ONCE), np.int64))
        indices = np.concatenate(parts)
        checksum = None if self.is_sharded_by_others else zlib.crc32(indices.astype("<i8").data)
        return _Drawn(epoch, start._replace(checksum=checksum), indices, sampler_chain.epoch_of(self.sampler))

    def _packing(self, epoch: int, position: Position, limits: Limits) -> Packing:
        indices = self._draw(epoch, position).indices
        if self._packed is None or self._packed[0] != limits:
            may_rearrange = self.shuffle or type(self.sampler) in _UNORDERED_SAMPLERS
            packing = self.budget.pack(indices, limits, (self.seed or 0, epoch) if may_rearrange else None)
            self._packed = limits, packing.split_to(limits.least_batches)
        return self._packed[1]

    def _limits_at(self, position: Position) -> Limits:
        """Today's, but a resumed epoch keeps its own count of batches unless the budget has changed."""
        now = self.budget.limits
        then = position.packed_for or now
        return then if (then.budgets, then.most_samples) == (now.budgets, now.most_samples) else now

    def _remaining_batches(self, epoch: int, position: Position) -> Iterator[tuple[int, int]]:
        packing = self._packing(epoch, position, position.packed_for or self.budget.limits)
        if position.packed_for in (None, self._limits_at(position)):
            return packing.remaining(position.done)
        return self.budget.recut(packing, position.done)
