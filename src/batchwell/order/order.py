"""What every kind of order offers the loader."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils import data

from batchwell.base.scope import derive_seed
from batchwell.order import sampler_chain
from batchwell.order.position import Position
from batchwell.order.ranks import InBlocks, ShardOption, group_ranks, resolve_shard
from batchwell.order.shard import Shard, Step

_MOST_CANDIDATES_TRIED = 1024


class NotRepeated(Exception):
    """A sampler gives another order than it gave before the state was saved."""


class Gap(NamedTuple):
    """The place of a bad sample in a batch."""

    position: int
    attempt: int
    """1 for the first substitute, 2 if that was bad too, and so on."""
    index: Any
    others: list[Any]
    """The rest of the batch."""


LEAVE_OUT = object()
"""In place of a substitute: the batch is to do without this sample."""


@dataclass(frozen=True)
class Walk:
    """One pass through an epoch."""

    start: Position
    steps: Iterator[Step]
    candidates: Callable[[int, Any], Sequence[Any]]
    """The indices that may stand in for the bad one at a position. A sampler may hold others back."""

    def substitute(self, key: tuple[int, ...], gap: Gap) -> Any:
        """Another index for the bad one, None if there is none, or `LEAVE_OUT`."""
        return choose_among(self.candidates(gap.position, gap.index), key, gap)


def choose_among(candidates: Sequence[Any], key: tuple[int, ...], gap: Gap) -> Any:
    """Any but the bad one, by the key, the position and the attempt alone. None if there is no other."""
    first = derive_seed(*key, "substitute", gap.position, gap.attempt)
    for offset in range(min(len(candidates), _MOST_CANDIDATES_TRIED)):
        candidate = candidates[(first + offset) % len(candidates)]
        if not np.array_equal(candidate, gap.index):
            return candidate
    return None


@dataclass(frozen=True, slots=True)
class Dealing:
    """How an epoch's samples are dealt into batches, and the batches to ranks."""

    batch_size: int | None
    """None: unbatched, or as a batch sampler decides."""
    drop_last: bool = False
    shard_option: ShardOption = False
    tail: str = "pad"
    repeats: int = 1
    """Each chosen index fills so many positions in a row."""

    @property
    def shard(self) -> Shard:
        """Found anew for each pass, since frameworks start their ranks after the loader is made."""
        block = 0
        if isinstance(self.shard_option, InBlocks):
            block = self.batch_size or 1
        rank, world_size = resolve_shard(self.shard_option)
        return Shard(rank, world_size, self.tail == "pad", self.drop_last, block, self.repeats > 1)


@dataclass(eq=False)
class Order(ABC):
    """A map-style dataset's steps in any epoch, from any position."""

    dataset: Any
    dealing: Dealing
    seed: int | None = None
    shuffle: bool = False
    sampler: Any = None
    """The user's or torch's sampler; None when the order is all our own."""
    gives_batches: bool = False
    """Whether `sampler` is a batch sampler."""

    @abstractmethod
    def count_steps(self, epoch: int, position: Position) -> int:
        """How many batches the whole epoch has on this rank."""

    @abstractmethod
    def is_complete(self, epoch: int, position: Position) -> bool:
        """Whether the last step has been delivered, as far as can be known without drawing."""

    @abstractmethod
    def walk(self, epoch: int, position: Position, snapshot_every: int = 1) -> Walk | None:
        """The steps from `position` on, or None if it is the epoch's end. May raise `NotRepeated`.

        Every `snapshot_every`-th step holds the sampler's own state, and so does the last. 0 means only that.
        """

    def resting(self, epoch: int) -> Position:
        """The start of an epoch that no pass has begun."""
        if self.sampler is None:
            return Position()
        start = sampler_chain.state_before_pass(self.sampler, with_generators=self.seed is None)
        return Position(sampler_epoch=sampler_chain.epoch_of(self.sampler), sampler_start=start)

    def check(self, position: Position) -> None:  # noqa: B027
        """Raises ValueError if a saved position cannot be one of this order's."""

    def restore(self, epoch: int, position: Position) -> None:
        """Put the sampler as it was at a saved position, also for the case that another epoch is chosen."""
        state = position.sampler_state or position.sampler_start
        if state is not None:
            sampler_chain.load_before_pass(self.sampler, state)
        elif position.done and position.sampler_epoch is None:
            sampler_chain.put_epoch(self.sampler, epoch)
        if position.sampler_epoch is not None and position.sampler_state is None:
            sampler_chain.put_epoch(self.sampler, position.sampler_epoch)

    def identity(self) -> dict[str, Any]:
        """What must be the same for positions to mean the same. Part of the stored state."""
        length = len(self.dataset) if hasattr(self.dataset, "__len__") else None
        kind = self._kind()
        if self.dealing.repeats > 1:
            kind += f", each sample {self.dealing.repeats} times"
        return {"order": kind, "seed": self.seed, "dataset length": length}

    def whole_epoch(self, epoch: int) -> Iterator[Step]:
        """This rank's steps from the epoch's start."""
        walk = self.walk(epoch, Position())
        assert walk is not None  # only a position after the start can be the end
        return walk.steps

    @property
    def distributed_sampler(self) -> data.DistributedSampler[Any] | None:
        """The DistributedSampler within the sampler, if there is one."""
        layers = sampler_chain.layers_of(self.sampler)
        return next((each for each in layers if isinstance(each, data.DistributedSampler)), None)

    @property
    def is_fixed(self) -> bool:
        """Whether nothing can steer it during a pass, and it makes no difference when its steps are drawn."""
        if self.sampler is None:
            return True
        if type(self.sampler) not in sampler_chain.STOCK_SAMPLERS:
            return False
        return self.seed is not None or getattr(self.sampler, "generator", None) is None

    @property
    def needs_order_kept(self) -> bool:
        """Whether `in_order=False` must be ignored. With several ranks, their states would differ."""
        return self.dealing.shard.world_size > 1

    @property
    def most_steps_ahead(self) -> int:
        """How many batches may be in flight before reading further ahead does harm."""
        return sys.maxsize

    @property
    def samples_read_together(self) -> int:
        """How many neighbours in storage are all read while they can still be in the shared cache."""
        return 1

    @property
    def is_sharded_by_others(self) -> bool:
        """Or may be: under a process group, a user's sampler can do anything."""
        if self.dealing.shard_option or self.sampler is None:
            return False
        if type(self.sampler) in (data.RandomSampler, data.SequentialSampler):
            return False
        return self.distributed_sampler is not None or group_ranks()[1] > 1

    def _kind(self) -> str:
        if self.sampler is None:
            return "shuffled" if self.shuffle else "sequential"
        role = "batch sampler" if self.gives_batches else "sampler"
        kind = f"{role} {type(getattr(self.sampler, '__wrapped__', self.sampler)).__name__}"
        if (distributed := self.distributed_sampler) is not None:
            kind += f" over {getattr(distributed, 'num_replicas', group_ranks()[1])} ranks"
        return kind

    def _is_nothing_left(self, units_left: int) -> bool:
        """Of samples, or of a batch sampler's batches."""
        if not self.dealing.drop_last:
            return units_left == 0
        return 0 <= units_left < (self.dealing.batch_size or 1) * self.dealing.shard.world_size

    def _back_to_start(self, position: Position) -> None:
        """Put the sampler as it was when the epoch began. An earlier `iter()` may have moved it on."""
        if position.sampler_start is not None:
            sampler_chain.load_before_pass(self.sampler, position.sampler_start)
        if position.sampler_epoch is not None:
            sampler_chain.put_epoch(self.sampler, position.sampler_epoch)
