"""Keeping a loader's epoch in step with that of the user's sampler."""

from __future__ import annotations

import operator
from typing import Any

from batchwell.order import sampler_chain
from batchwell.order.order import Order
from batchwell.progress.progress import Progress


class Epochs:
    """Shared by a loader, its samplers and its iterators, so that none of them has to refer to the loader."""

    def __init__(self) -> None:
        self.progress = Progress()
        self._follower: Any = None
        self._seen_in_sampler: int | None = None

    def lead(self, sampler: Any) -> None:
        """From now on, an epoch that is chosen is passed on to this sampler."""
        layers = sampler_chain.layers_of(sampler)
        self._follower = next((each for each in layers if hasattr(each, "set_epoch")), None)

    def choose(self, epoch: int) -> None:
        """Set the next pass's epoch, in the loader and in the sampler that follows it."""
        epoch = operator.index(epoch)
        if epoch < 0:
            raise ValueError(f"the epoch must not be negative, but is {epoch}")
        if self._follower is not None:
            self._follower.set_epoch(epoch)
        self.progress.epoch_chosen(epoch)

    def follow_sampler(self, order: Order | None) -> None:
        """Scripts and frameworks tell the epoch to their DistributedSampler, and not to us."""
        epoch = _epoch_of_distributed_sampler(order)
        if epoch is None or epoch == (self._seen_in_sampler or 0):
            return
        upcoming = self.progress.upcoming
        if not (upcoming.is_loaded and epoch == upcoming.position.sampler_epoch):
            self.progress.epoch_chosen(epoch)
        self._seen_in_sampler = epoch

    def note_sampler(self, order: Order | None) -> None:
        """After we may have set the sampler's epoch ourselves."""
        self._seen_in_sampler = _epoch_of_distributed_sampler(order)


def _epoch_of_distributed_sampler(order: Order | None) -> int | None:
    sampler = None if order is None else order.distributed_sampler
    if isinstance(getattr(sampler, "epochs", None), Epochs):  # one of ours, which has no epoch of its own
        return None
    epoch = getattr(sampler, "epoch", None)
    return epoch if type(epoch) is int else None
