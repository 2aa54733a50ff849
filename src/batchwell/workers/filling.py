"""Whole batches from batchwell's own sources, with no object for each sample."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch.utils.data import default_collate

from batchwell.base.joined import Joined
from batchwell.base.source import BatchRequest, Source
from batchwell.base.wrappers import Leaves, leaves_of
from batchwell.transport.collation import Allocate
from batchwell.workers.processes.status import Status
from batchwell.workers.task import Recipe, Result


class Filler:
    """Has the sources within a dataset's plain wrappers write a batch by themselves."""

    def __init__(self, leaves: Leaves) -> None:
        self._leaves = leaves
        first = leaves.datasets[0]
        self._source: Source | Joined = first
        if len(leaves.datasets) > 1:
            self._source = first.joined(leaves) or Joined(leaves)

    @classmethod
    def of(cls, recipe: Recipe) -> Filler | None:
        """None where the result might differ from reading each sample and collating them."""
        if recipe.collate_fn is not default_collate:
            return None
        if not all(map(_is_unchanged_source, leaves_of(recipe.dataset))):
            return None
        return cls(Leaves(recipe.dataset))

    @property
    def runs_user_code(self) -> bool:
        """If not, nothing draws from the global generators."""
        return any(source.runs_user_code for source in self._leaves.datasets)

    def fill(self, wanted: Any, status: Status, allocate: Allocate | None, result: Result) -> bool:
        """Put the batch of these indices into `result`. False if it must be read sample by sample."""
        places = self._leaves.places(wanted)
        if places is None or self._leaves.indexed_depth is None:
            return False
        marker = _Marker(status)
        batch = self._source.read_batch(BatchRequest(places, allocate or np.empty, marker))
        if batch is None:
            return False
        for column in reversed(self._leaves.added_indices(wanted)):
            batch = [batch, default_collate(list(column))]
        result.batch, result.has_batch, result.slowest = batch, True, marker.slowest
        return True


class _Marker:
    """A cursor for `BatchRequest.samples`, which also keeps the time."""

    def __init__(self, status: Status) -> None:
        self._status = status
        self.slowest: tuple[float, int] | None = None
        """(seconds, row)"""

    def __getitem__(self, _: int) -> int:
        return int(self._status.cursor[0])

    def __setitem__(self, _: int, row: int) -> None:
        status = self._status
        status.raise_if_cancelled()
        ended_row, began = status.cursor[0], status.since[0]
        status.enter(row)
        seconds = status.since[0] - began
        if ended_row >= 0 and (self.slowest is None or seconds > self.slowest[0]):
            self.slowest = seconds, ended_row


def _is_unchanged_source(dataset: Any) -> bool:
    """Whether `read_batch` still stands for the way that samples are read: no subclass has changed that."""
    if not isinstance(dataset, Source):
        return False
    for kind in type(dataset).__mro__:
        if "read_batch" in vars(kind):
            return kind is not Source
        if "__getitem__" in vars(kind) or "__getitems__" in vars(kind):
            return False
    return False
