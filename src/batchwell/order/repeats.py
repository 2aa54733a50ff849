"""Repeated augmentation of a sampler's indices, and the orders that cannot have it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

from batchwell.base.errors import warn
from batchwell.order import sampler_chain
from batchwell.order.order import Order


def repeated(sampler: Any, repeats: int) -> Any:
    """A sampler of the same length, which gives each of this one's first indices so many times in a row."""
    if repeats == 1:
        return sampler
    return _Repeated(sampler, repeats)


def check_repeats(order: Order) -> None:
    """Raises if the indices of this order cannot be repeated."""
    sampler, repeats = order.sampler, order.dealing.repeats
    if sampler is None:
        if not order.shuffle:
            warn(f"With repeats={repeats} and no shuffle, only the first 1/{repeats} of the data is read.")
        return
    name = type(sampler).__name__
    if order.gives_batches:
        raise ValueError(f"repeats cannot go with a batch sampler ({name}), which makes the batches itself")
    if order.distributed_sampler is not None:
        raise ValueError(
            "With a DistributedSampler, repeats would stay on one rank. Use shuffle=True and shard=True in "
            "place of the sampler."
        )
    if not isinstance(sampler, Sized):
        raise ValueError(f"repeats keeps the length of an epoch, so {name} needs a __len__")
    if sampler_chain.holder_of_state(sampler) is not None:
        raise ValueError(f"repeats cannot go with a sampler that has a state_dict(), as {name} has")


@dataclass(eq=False)
class _Repeated:
    sampler: Any
    repeats: int

    def __iter__(self) -> Iterator[Any]:
        copies = (index for index in self.sampler for _ in range(self.repeats))
        return itertools.islice(copies, len(self.sampler))
