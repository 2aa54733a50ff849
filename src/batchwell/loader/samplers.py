"""Our order as `loader.sampler` and `loader.batch_sampler`, in the classes that frameworks look for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils import data

from batchwell.loader.ordering import Order, whole_epoch
from batchwell.loader.progress import Ledger


class OrderSampler(data.Sampler[Any]):
    """This rank's indices in the loader's upcoming epoch. Iterating over it uses nothing up."""

    def __init__(self, order: Order, ledger: Ledger) -> None:
        self.order = order
        self.ledger = ledger
        self.set_epoch = ledger.set_epoch
        self.data_source = self.dataset = order.dataset

    @property
    def epoch(self) -> int:
        return self.ledger.upcoming.epoch

    def batches(self) -> Iterator[list[Any]]:
        epoch = self.epoch if self.order.lap is None else self.order.lap
        if self.order.lap is not None:
            self.order.lap += 1
        return (step.indices for step in whole_epoch(self.order, epoch))

    def __iter__(self) -> Iterator[Any]:
        return (index for batch in self.batches() for index in batch)

    def __len__(self) -> int:
        order = self.order
        if order.budget is not None or order.batch_sampler is not None:
            return sum(len(step.indices) for step in whole_epoch(order, self.epoch))
        if order.drop_last and order.shard_option:
            return order.count_steps(self.ledger.upcoming) * (order.batch_size or 1)
        units, shard = len(order.dataset if order.source is None else order.source), order.shard
        return -(-units // shard.world_size) if shard.pad else len(range(shard.rank, units, shard.world_size))


class ShuffledSampler(OrderSampler, data.RandomSampler):
    replacement = False
    generator = None

    @property
    def num_samples(self) -> int:
        return len(self)


class UnshuffledSampler(OrderSampler, data.SequentialSampler):
    pass


class ShardedSampler(OrderSampler, data.DistributedSampler[Any]):  # type: ignore[override]
    """Frameworks add no sharding of their own to a DistributedSampler."""

    rank = property(lambda self: self.order.shard.rank)
    num_replicas = property(lambda self: self.order.shard.world_size)
    num_samples = property(len)
    total_size = property(lambda self: len(self) * self.num_replicas)
    shuffle = property(lambda self: self.order.shuffle)
    seed = property(lambda self: self.order.seed)
    drop_last = property(lambda self: self.order.drop_last)


class OrderBatches(data.BatchSampler):
    """For batches of varying length. With BatchSampler's arguments, a framework can rebuild it."""

    def __iter__(self) -> Iterator[list[int]]:
        return self.sampler.batches() if self._is_over_ours() else super().__iter__()  # type: ignore[union-attr]

    def __len__(self) -> int:
        sampler: Any = self.sampler
        return (
            sampler.order.count_steps(sampler.ledger.upcoming) if self._is_over_ours() else super().__len__()
        )

    def _is_over_ours(self) -> bool:
        return isinstance(self.sampler, OrderSampler)


def expose(order: Order, ledger: Ledger) -> OrderSampler:
    if order.shard_option:
        return ShardedSampler(order, ledger)
    if order.source is not None:
        return OrderSampler(order, ledger)
    return (ShuffledSampler if order.shuffle else UnshuffledSampler)(order, ledger)
