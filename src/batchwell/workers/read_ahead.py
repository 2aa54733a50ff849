"""Asking batchwell's own sources what coming batches will read, and having that fetched meanwhile."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from batchwell.base.source import Source
from batchwell.base.wrappers import Leaves, leaves_of
from batchwell.storage.coldness import Coldness
from batchwell.transport.collation import Allocate
from batchwell.workers.task import Reader, Recipe, Result, Task

if TYPE_CHECKING:
    from batchwell.storage.read_ahead import Need
    from batchwell.storage.remote.forecast import Forecast

_SAMPLES_AHEAD = 256  # in each process: a few for each connection
_MOST_BATCHES_AHEAD = 64
_SHARE_OF_MAX_MEMORY = 0.25


class ReadAheadReader(Reader):
    """Reads as another reader does, and looks ahead: always for URLs, for local files while they are cold."""

    def __init__(self, reader: Reader, recipe: Recipe) -> None:
        self._reader = reader
        self._leaves = Leaves(recipe.dataset)
        self._is_remote = recipe.is_remote
        self._samples_in_a_block = recipe.samples_read_together
        self._most_bytes = None
        if recipe.read_ahead_bytes is not None:
            self._most_bytes = recipe.read_ahead_bytes // max(recipe.num_workers, 1)
        self._coldness = Coldness()
        self._forecasts: dict[int, Forecast | None] = {}  # by the id of its task
        weakref.finalize(self, _abandon, self._forecasts).atexit = False
        self._choose_whether_to_look_ahead()

    def expect(self, task: Task, serial: int) -> None:
        """Begin to fetch its bytes."""
        self._fetch(task)
        self._reader.expect(task, serial)

    def forget(self, task: Task) -> None:
        """Its requests are withdrawn."""
        self._drop(task)
        self._reader.forget(task)

    def read(self, task: Task, allocate: Allocate | None = None) -> Result:
        """Even a task that was not expected has all its reads in flight at once."""
        try:
            if self.looks_ahead and id(task) not in self._forecasts:
                self._fetch(task)
            result = self._reader.read(task, allocate)
        finally:
            if self._forecasts:
                self._drop(task)
        if self._coldness.changes_with(
            result.blocked_seconds, result.read_seconds + result.transform_seconds
        ):
            self._choose_whether_to_look_ahead()
        return result

    def batches_wanted(self, task: Task) -> int:
        """Enough to hide the waits, and as many as the other reader wants."""
        wanted = self._reader.batches_wanted(task)
        if self._is_remote or self._coldness.is_cold:
            return max(wanted, batches_to_hide_waits(task))
        return wanted

    def _choose_whether_to_look_ahead(self) -> None:
        self.looks_ahead = self._is_remote or self._coldness.is_cold or self._reader.looks_ahead

    def _fetch(self, task: Task) -> None:
        if not self._is_remote and not self._coldness.is_cold:
            return
        from batchwell.storage.read_ahead import begin_fetching  # `import batchwell` is timed

        self._forecasts[id(task)] = None
        # What is wrong shows again when the batch is read, and can then be blamed on its sample.
        with contextlib.suppress(Exception):
            needs = self._needs_of(task)
            self._forecasts[id(task)] = begin_fetching(needs, self._most_bytes, self._samples_in_a_block)

    def _needs_of(self, task: Task) -> Iterator[Need]:
        for source, _, indices in self._leaves.resolve(task.indices) or ():
            if isinstance(source, Source) and (self._coldness.is_cold or source.is_remote):
                yield from source.expect(indices)

    def _drop(self, task: Task) -> None:
        forecast = self._forecasts.pop(id(task), None)
        if forecast is not None:
            forecast.drop()


def with_read_ahead(reader: Reader, recipe: Recipe) -> Reader:
    """The reader itself, unless the dataset holds a source that can say what it will read."""
    if any(isinstance(leaf, Source) for leaf in leaves_of(recipe.dataset)):
        return ReadAheadReader(reader, recipe)
    return reader


def reads_urls(dataset: Any) -> bool:
    """Whether one of batchwell's sources within its plain wrappers does."""
    return any(isinstance(leaf, Source) and leaf.is_remote for leaf in leaves_of(dataset))


def batches_to_hide_waits(task: Task) -> int:
    """How many like `task` one process should know of, so that their bytes arrive before their turn."""
    ahead = math.ceil(_SAMPLES_AHEAD / max(len(task.positions), 1))
    return min(ahead, _MOST_BATCHES_AHEAD) + 2  # one is being read, and one is on its way to the trainer


def bytes_for_read_ahead(max_memory: int | None) -> int | None:
    """The part of a loader's `max_memory` that is kept for bytes from URLs."""
    if max_memory is None:
        return None
    return int(_SHARE_OF_MAX_MEMORY * max_memory)


def _abandon(forecasts: dict[int, Forecast | None]) -> None:
    """A pass without workers was left, and its process lives on."""
    for forecast in filter(None, forecasts.values()):
        forecast.abandon()
