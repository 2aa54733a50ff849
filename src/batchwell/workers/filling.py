"""Whole batches from batchwell's own sources, with no object for each sample."""

from __future__ import annotations

import operator
import struct
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, default_collate

from batchwell.base.source import BatchRequest, Source
from batchwell.base.wrappers import Indexed, unwrap
from batchwell.transport.collation import Allocate
from batchwell.workers.processes.status import Status
from batchwell.workers.task import Recipe, Result


class Filler:
    """Has the source within a dataset's plain wrappers write a batch by itself."""

    def __init__(self, dataset: Any) -> None:
        self._layers, self._leaf = unwrap(dataset)

    @classmethod
    def of(cls, recipe: Recipe) -> Filler | None:
        """None where the result might differ from reading each sample and collating them."""
        if recipe.collate_fn is default_collate and _is_unchanged_source(unwrap(recipe.dataset)[1]):
            return cls(recipe.dataset)
        return None

    @property
    def runs_user_code(self) -> bool:
        """If not, nothing draws from the global generators."""
        return bool(self._leaf.runs_user_code)

    def fill(self, wanted: Any, status: Status, allocate: Allocate | None, result: Result) -> bool:
        """Put the batch of these indices into `result`. False if it must be read sample by sample."""
        indices = _as_indices(wanted)
        inner, index_columns = wanted, []
        for layer in self._layers if indices is not None else ():
            if isinstance(layer, Indexed):
                index_columns.append(inner)
            else:
                inner = _through(layer, inner)
        indices = indices if inner is wanted else _as_indices(inner)
        if indices is None or np.maximum.reduce(indices.view(np.uint64)) >= len(self._leaf):  # or negative
            return False  # __getitem__ knows what to make of it
        marker = _Marker(status)
        batch = self._leaf.read_batch(BatchRequest(indices, allocate or np.empty, marker))
        if batch is None:
            return False
        for column in reversed(index_columns):
            batch = [batch, default_collate(list(column))]
        result.batch, result.has_batch, result.slowest = batch, True, _slowest(marker.times)
        return True


class _Marker:
    """A cursor for `BatchRequest.samples`, which also keeps the time."""

    def __init__(self, status: Status) -> None:
        self._status = status
        self.times: list[float] = []

    def __getitem__(self, _: int) -> int:
        return int(self._status.cursor[0])

    def __setitem__(self, _: int, row: int) -> None:
        self._status.raise_if_cancelled()
        self._status.enter(row)
        if row == 0:
            self.times.clear()
        self.times.append(self._status.since[0])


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


def _as_indices(indices: Any) -> Any:
    """An int64 array, or None if they are not all integers or there are none."""
    try:
        packed = bytearray(struct.pack(f"{len(indices)}q", *indices))  # twice as fast as NumPy's own ways
    except (TypeError, struct.error):
        return None
    return np.frombuffer(packed, np.int64) if packed else None


def _through(subset: Subset[Any], indices: Any) -> Any:
    chosen: Any = subset.indices
    if isinstance(chosen, np.ndarray | torch.Tensor):
        return chosen[list(indices)]
    return [chosen[index] for index in indices]


def _slowest(times: list[float]) -> tuple[float, int] | None:
    durations = list(map(operator.sub, times[1:], times))
    return (longest := max(durations), durations.index(longest)) if durations else None
