"""Running jobs in the training process, for a loader without workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

from batchwell.libraries import generators
from batchwell.order.bookmark import Bookmark
from batchwell.order.held_generators import Isolation
from batchwell.workers.drivers.driver import OneJobAtATime
from batchwell.workers.processes.status import Status
from batchwell.workers.reading import BatchReader
from batchwell.workers.scheduling.jobs import Job, Policy
from batchwell.workers.streams.dataset_copy import StreamCopy
from batchwell.workers.streams.reader import StreamReader
from batchwell.workers.task import Opening, Pull, Recipe

Answer = TypeVar("Answer")


class InlineDriver(OneJobAtATime):
    """For a map-style dataset. A batch that is interrupted is simply read again."""

    def __init__(self, recipe: Recipe, jobs: Iterator[Job], policy: Policy) -> None:
        super().__init__()
        self._reader = BatchReader(recipe, Status(), generators.ALL if recipe.seeded else ())
        self._jobs = jobs
        self._policy = policy

    def wait(self) -> Job | None:
        if self._job is None:
            self.is_sound = False
            self._job = next(self._jobs, None)
            self.is_sound = True
        job = self._job
        while job is not None and not job.is_finished:
            if self._reader.generators:
                with generators.generators_put_back():
                    result = self._reader.read(job.task)
            else:
                result = self._reader.read(job.task)
            self.is_sound = False
            job.answered(result, self._policy)
            self.is_sound = True
        return job


class InlineStreamDriver(OneJobAtATime):
    """For a stream. With a seed it draws as a single worker would, from generators of its own."""

    def __init__(self, recipe: Recipe, opening: Opening, copy: StreamCopy) -> None:
        super().__init__()
        self._reader = StreamReader(recipe, Status(), None, copy)
        self._isolation = Isolation() if recipe.seeded else None
        self._bookmark = opening.bookmark
        self._next_pull = Pull(opening)
        self.opened_at = opening.bookmark
        """From where the pass can be begun again."""
        # torch calls iter(dataset) now. A replay can wait until its batch is needed.
        if not opening.bookmark.has_begun:
            self._isolated(lambda: self._reader.open(opening))
            self._next_pull, self.opened_at = Pull(), Bookmark(start=self._reader.unreported_start)

    def wait(self) -> Job | None:
        if self._job is None and not self._bookmark.ended:
            self.is_sound = False
            job = Job(self._next_pull)
            job.pulled(self._isolated(lambda: self._reader.read(job.task)), self._bookmark)
            self._job, self._bookmark, self._next_pull = job, job.bookmark or self._bookmark, Pull()
            self.is_sound = True
        return self._job

    def _isolated(self, function: Callable[[], Answer]) -> Answer:
        return function() if self._isolation is None else self._isolation.run(function)
