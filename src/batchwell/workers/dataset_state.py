"""Keeping track of the own state of a worker's copy of a map-style dataset."""

from __future__ import annotations

from batchwell.order import own_state
from batchwell.order.own_state import CopyState
from batchwell.transport.collation import Allocate
from batchwell.workers.reading import BatchReader
from batchwell.workers.task import READING_BATCH, Failure, Reader, Recipe, Result, Task


class StatefulReader(Reader):
    """Reads as `BatchReader` does, and reports the state that each batch leaves."""

    def __init__(self, reader: BatchReader, recipe: Recipe) -> None:
        self._reader = reader
        self._dataset = recipe.dataset
        self._snapshot_every = recipe.snapshot_every
        self._copy = CopyState()
        self._gives_state = True

    def read(self, task: Task, allocate: Allocate | None = None) -> Result:
        try:
            if task.copy_state is not None:
                self._restore(task.copy_state)
        except Exception as error:  # of the dataset's load_state_dict
            return Result(failures=[Failure("exception", READING_BATCH, error=error)])
        result = self._reader.read(task, allocate)
        try:
            if self._gives_state:
                result.copy_state = self._copy = self._after(task)
        except Exception as error:
            result.notice = own_state.notice_of_failure(self._dataset, error)
            self._gives_state = not result.has_batch  # a notice reaches the user only with a batch
        return result

    def _restore(self, copy: CopyState) -> None:
        if copy.state == self._copy.state and len(copy.batches_since) == len(self._copy.batches_since):
            return  # a persistent worker, which is there already
        own_state.give(self._dataset, copy.state)
        for key, positions, indices in copy.batches_since:
            self._reader.read(Task(key, positions, indices, on_error="skip"))
        self._copy = copy

    def _after(self, task: Task) -> CopyState:
        since = (*self._copy.batches_since, (task.key, list(task.positions), list(task.indices)))
        if len(since) < self._snapshot_every:
            return self._copy._replace(batches_since=since)
        return CopyState(own_state.ask(self._dataset))
