"""What the loader asks of whatever runs its jobs."""

from __future__ import annotations

from typing import Protocol

from batchwell.workers.scheduling.jobs import Job


class Driver(Protocol):
    """Runs the jobs of one pass."""

    is_sound: bool
    """False if `wait` was interrupted where it cannot go on. The pass then needs a new driver."""

    @property
    def may_reuse_slots(self) -> bool:
        """Whether there is memory enough for workers to keep the slots of delivered batches."""

    def wait(self) -> Job | None:
        """The next finished job, or None after the last. It stays the next until it is taken.

        Raises `Halt` if the pass cannot go on.
        """

    def take(self, job: Job) -> None:
        """Move on from the job that `wait` gave."""

    def take_back(self, job: Job) -> None:
        """Run the job that was taken last again."""

    def finished_among_next(self, count: int) -> list[Job]:
        """Of the `count` jobs that `wait` will give next, those that are finished already."""


class OneJobAtATime:
    """The part of a `Driver` that is the same for all that have no workers."""

    may_reuse_slots = True

    def __init__(self) -> None:
        self.is_sound = True
        self._job: Job | None = None

    def take(self, job: Job) -> None:
        self._job = None

    def take_back(self, job: Job) -> None:
        self._job = job

    def finished_among_next(self, count: int) -> list[Job]:
        return []


class NoJobs(OneJobAtATime):
    """The driver of a pass that has been closed."""

    def wait(self) -> None:
        return None
