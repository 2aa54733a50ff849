"""Running jobs in the training process, for a loader without workers."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

from batchwell.libraries import generators
from batchwell.order.bookmark import Bookmark
from batchwell.order.held_generators import Isolation
from batchwell.storage import meter
from batchwell.workers.drivers.driver import OneJobAtATime
from batchwell.workers.holdings.stored_generators import GeneratorWatch
from batchwell.workers.processes.status import Status
from batchwell.workers.read_ahead import with_read_ahead
from batchwell.workers.reading import BatchReader
from batchwell.workers.scheduling.jobs import Job
from batchwell.workers.streams.dataset_copy import StreamCopy
from batchwell.workers.streams.reader import StreamReader
from batchwell.workers.task import Opening, Pull, Reader, Recipe

Answer = TypeVar("Answer")


class InlineDriver(OneJobAtATime):
    """For a map-style dataset. A batch that is interrupted is simply read again."""

    def __init__(self, recipe: Recipe, jobs: Iterator[Job], may_draw_ahead: bool) -> None:
        super().__init__()
        ours_to_seed = generators.ALL if recipe.seeded else ()
        self._reader: Reader
        if recipe.threads > 1 or recipe.are_workers_threads:
            from batchwell.workers.threads.reader import ThreadedReader  # `import batchwell` is timed

            self._reader = ThreadedReader(recipe, Status(), ours_to_seed, in_trainer=True)
            self._reseeds = False  # it sees to that itself
        else:
            self._reader = BatchReader(recipe, Status(), ours_to_seed)
            self._reseeds = bool(self._reader.generators)
        self._reader = with_read_ahead(self._reader, recipe)
        self._held = GeneratorWatch.of(recipe) if recipe.warns_of_generators else GeneratorWatch(None)
        self._jobs = jobs
        self._may_draw_ahead = may_draw_ahead
        self._upcoming: deque[Job] = deque()
        meter.take()  # what the script has read so far is not this loader's

    def wait(self) -> Job | None:
        if self._job is None:
            self.is_sound = False
            self._job = self._next_job()
            self.is_sound = True
        job = self._job
        while job is not None and not job.is_finished:
            if self._reseeds:
                with generators.generators_put_back():
                    result = self._reader.read(job.task)
            else:
                result = self._reader.read(job.task)
            self._held.look_after(result)
            result.storage = meter.take()
            self.is_sound = False
            job.answered(result)
            self.is_sound = True
        return job

    def _next_job(self) -> Job | None:
        if self._reader.looks_ahead and self._may_draw_ahead:
            return self._next_with_look_ahead()
        if self._upcoming:
            return self._upcoming.popleft()
        return next(self._jobs, None)

    def _next_with_look_ahead(self) -> Job | None:
        known = len(self._upcoming)
        if not known:
            self._upcoming.extend(itertools.islice(self._jobs, 1))
        if not self._upcoming:
            return None
        wanted = self._reader.batches_wanted(self._upcoming[0].task)
        self._upcoming.extend(itertools.islice(self._jobs, max(wanted - len(self._upcoming), 0)))
        for job in itertools.islice(self._upcoming, known, None):  # only now, as the sampler may make draws
            self._reader.expect(job.task, 0)
        return self._upcoming.popleft()


class InlineStreamDriver(OneJobAtATime):
    """For a stream. With a seed it draws as a single worker would, from generators of its own."""

    def __init__(self, recipe: Recipe, opening: Opening, copy: StreamCopy) -> None:
        super().__init__()
        self._reader = StreamReader(recipe, Status(), None, copy)
        self._isolation = Isolation() if recipe.seeded else None
        self._bookmark = opening.bookmark
        meter.take()  # what the script has read so far is not this loader's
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
            result = self._isolated(lambda: self._reader.read(job.task))
            result.storage = meter.take()
            job.pulled(result, self._bookmark)
            self._job, self._bookmark, self._next_pull = job, job.bookmark or self._bookmark, Pull()
            self.is_sound = True
        return self._job

    def _isolated(self, function: Callable[[], Answer]) -> Answer:
        return function() if self._isolation is None else self._isolation.run(function)
