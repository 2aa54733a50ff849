"""Keeping a loader's epoch in step with that of the user's sampler or stream."""

from __future__ import annotations

import numbers
import operator
import weakref
from typing import Any

import torch

from batchwell.order import sampler_chain
from batchwell.order.order import Order
from batchwell.progress.progress import Progress

_left_by_us: dict[int, dict[str, Any]] = {}
"""By the id of a stream, which several loaders may share: its epoch as we last saw it."""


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


def watch_stream(stream: Any) -> None:
    """Note a stream's epoch, to tell later whether the user sets it."""
    if not callable(getattr(stream, "set_epoch", None)) or id(stream) in _left_by_us:
        return
    epoch = _signs_of_epoch(stream)
    if epoch.get("epoch", epoch.get("_epoch", 0)) <= 0:  # otherwise the user has set it already
        _left_by_us[id(stream)] = epoch
        weakref.finalize(stream, _left_by_us.pop, id(stream))


def pass_on_to_stream(stream: Any, epoch: int) -> bool:
    """Call its `set_epoch`, unless someone else has since we last did. Returns whether it was called."""
    watch_stream(stream)
    if _left_by_us.get(id(stream)) != _signs_of_epoch(stream):
        return False
    stream.set_epoch(epoch)
    _left_by_us[id(stream)] = _signs_of_epoch(stream)
    return True


def _signs_of_epoch(stream: Any) -> dict[str, Any]:
    """Its numbers that are named for the epoch. If it has none, all its numbers."""
    values = {name: _as_number(value) for name, value in vars(stream).items()}
    all_numbers = {name: value for name, value in values.items() if value is not None}
    return {name: value for name, value in all_numbers.items() if "epoch" in name.lower()} or all_numbers


def _as_number(value: Any) -> Any:
    """Streams share their epoch with workers in a tensor or a `multiprocessing.Value`."""
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else None
    value = getattr(value, "value", value)
    return value if isinstance(value, numbers.Real) else None
