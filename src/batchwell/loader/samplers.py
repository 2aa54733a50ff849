"""Our order as `loader.sampler` and `loader.batch_sampler`, in the classes that frameworks look for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils import data

from batchwell.loader.epochs import Epochs
from batchwell.order.budgeted import BudgetedOrder
from batchwell.order.order import Order


class OrderSampler(data.Sampler[Any]):
    """This rank's indices in the loader's upcoming epoch. Iterating over it uses nothing up."""

    def __init__(self, order: Order, epochs: Epochs) -> None:
        self.order = order
        self.epochs = epochs
        self.data_source = self.dataset = order.dataset
        self.lap: int | None = None
        """Set while a user's batch sampler iterates over this again and again: the next round's epoch."""

    @property
    def epoch(self) -> int:
        return self.epochs.progress.upcoming.epoch

    @property
    def has_even_batches(self) -> bool:
        """Whether torch's BatchSampler would cut its indices into the same batches."""
        return not self.order.gives_batches and not isinstance(self.order, BudgetedOrder)

    def set_epoch(self, epoch: int) -> None:
        self.epochs.choose(epoch)

    def batches(self) -> Iterator[list[Any]]:
        """This rank's, for one epoch."""
        epoch = self.epoch
        if self.lap is not None:
            epoch, self.lap = self.lap, self.lap + 1
        return (step.indices for step in self.order.whole_epoch(epoch))

    def count_batches(self) -> int:
        upcoming = self.epochs.progress.upcoming
        return self.order.count_steps(upcoming.epoch, upcoming.position)

    def __iter__(self) -> Iterator[Any]:
        return (index for batch in self.batches() for index in batch)

    def __len__(self) -> int:
        order, dealing = self.order, self.order.dealing
        if not self.has_even_batches:
            return sum(len(step.indices) for step in order.whole_epoch(self.epoch))
        if dealing.drop_last and dealing.shard_option:
            return self.count_batches() * (dealing.batch_size or 1)
        samples = len(order.dataset if order.sampler is None else order.sampler)
        return dealing.shard.count_units(samples, dealing.batch_size or 1)


class ShuffledSampler(OrderSampler, data.RandomSampler):
    """Frameworks tell by the class whether a loader shuffles."""

    replacement = False
    generator = None

    @property
    def num_samples(self) -> int:
        return len(self)


class UnshuffledSampler(OrderSampler, data.SequentialSampler):
    """Frameworks tell by the class that a loader does not shuffle."""


class ShardedSampler(OrderSampler, data.DistributedSampler[Any]):  # type: ignore[override]
    """Frameworks add no sharding of their own to a DistributedSampler."""

    rank = property(lambda self: self.order.dealing.shard.rank)
    num_replicas = property(lambda self: self.order.dealing.shard.world_size)
    num_samples = property(len)
    total_size = property(lambda self: len(self) * self.num_replicas)
    shuffle = property(lambda self: self.order.shuffle)
    seed = property(lambda self: self.order.seed)
    drop_last = property(lambda self: self.order.dealing.drop_last)


class OrderBatches(data.BatchSampler):
    """For batches of varying length. With BatchSampler's arguments, a framework can rebuild it."""

    def __iter__(self) -> Iterator[list[int]]:
        if isinstance(self.sampler, OrderSampler):
            return self.sampler.batches()
        return super().__iter__()

    def __len__(self) -> int:
        if isinstance(self.sampler, OrderSampler):
            return self.sampler.count_batches()
        return super().__len__()


def sampler_for(order: Order, epochs: Epochs) -> OrderSampler:
    """The order, in the class by which frameworks know its kind."""
    if order.dealing.shard_option:
        return ShardedSampler(order, epochs)
    if order.sampler is not None:
        return OrderSampler(order, epochs)
    if order.shuffle:
        return ShuffledSampler(order, epochs)
    return UnshuffledSampler(order, epochs)


def batch_sampler_for(sampler: OrderSampler) -> data.BatchSampler:
    """torch's class where it gives the same batches, since frameworks know how to rebuild that."""
    kind = data.BatchSampler if sampler.has_even_batches else OrderBatches
    return kind(sampler, sampler.order.dealing.batch_size or 1, sampler.order.dealing.drop_last)
