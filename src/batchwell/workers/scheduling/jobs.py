"""One batch on its way, and what happens to it when a sample fails. No I/O."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from batchwell.base.offload import Refusal
from batchwell.order.bookmark import Bookmark
from batchwell.order.order import LEAVE_OUT, Gap
from batchwell.order.shard import Step
from batchwell.storage.meter import StorageCounts
from batchwell.workers.task import READING_BATCH, Failure, Result, Task

_MOST_SUBSTITUTES = 100  # for one position; by then the dataset is at fault, not the sample


class Halt(Exception):
    """The pass cannot go on."""

    def __init__(self, failure: Failure, advice: str) -> None:
        self.failure, self.advice = failure, advice


@dataclass(frozen=True, slots=True)
class Policy:
    """What is done about bad samples."""

    on_error: str = "raise"
    retries: int = 2
    max_errors: int | None = 100
    keep_steps: bool = False
    """Other ranks wait for each step, so a batch that loses all its samples gets a stand-in."""
    substitute: Callable[[Gap], Any] = lambda gap: None
    """As `Walk.substitute`."""


@dataclass(slots=True, eq=False)
class Job:
    """One batch, from when it is planned until it is handed over."""

    task: Any
    """A `Task`, or for a stream a `Pull`."""
    step: Step | None = None
    policy: Policy = Policy()
    worker: int = 0
    bookmark: Bookmark | None = None
    """Where this batch leaves its worker's stream."""
    serial: int = -1
    number: int = 0
    """Its place among the jobs that its scheduler has drawn."""
    is_early: bool = False
    """It belongs to the next epoch, which has not been asked for."""
    result: Result | None = None
    fatal: Failure | None = None
    tolerated: list[Failure] = field(default_factory=list)
    """The samples that were skipped or replaced."""
    retries: int = 0
    """After errors of `retry_on`, in all its runs."""
    storage: StorageCounts | None = None
    """The traffic to URLs, in all its runs."""
    is_stand_in: bool = False
    ticket: Any = None
    """The device stage's, once it has started on the batch."""
    _attempts: dict[tuple[str, int | None], int] = field(default_factory=dict)
    """By kind, "death" or "substitute", and position."""

    @property
    def is_finished(self) -> bool:
        return self.result is not None or self.fatal is not None

    @property
    def has_batch(self) -> bool:
        return self.result is not None and self.result.has_batch

    def is_same_batch(self, other: Job) -> bool:
        """For the steps of our own orders, whose indices are lists of ints."""
        return self.step == other.step and self.task.key == other.task.key

    def answered(self, result: Result) -> None:
        """Afterwards the job is finished, or its task is to be run (again)."""
        self.retries += result.retries
        if result.storage is not None:
            self.storage = result.storage.plus(self.storage)
        if result.failures:
            self._blame(result.failures)
        if result.has_batch and self.fatal is None:
            self.result = result

    def pulled(self, result: Result, before: Bookmark) -> None:
        """A stream's batch is never made again, so any answer finishes the job."""
        self.result, self.storage = result, result.storage
        self.tolerated = [failure for failure in result.failures if failure.is_tolerated]
        self.fatal = next((failure for failure in result.failures if not failure.is_tolerated), None)
        if result.mark is not None:
            self.bookmark = before.after(result.mark)

    def refused(self, refusal: Refusal) -> None:
        """The JPEG engines failed on some of its files, so it is to be run again with a worker's decoder."""
        self.task = self.task._replace(refusal=refusal.after(self.task.refusal))
        self.result = None

    def ran_among_threads(self, rows: list[int]) -> None:
        """These rows were running when its worker died. Any sample in flight may be the cause."""
        task: Task = self.task
        running = {task.positions[row] for row in rows if 0 <= row < len(task.positions)}
        self.task = task._replace(suspects=frozenset(running).union(task.suspects or ()))

    def killed_its_worker(self, failure: Failure) -> None:
        """Counts against the sample that was running, or against the batch if none was."""
        task: Task = self.task
        if failure.cursor == READING_BATCH and not task.probe:
            self.task = task._replace(probe=True)  # finding the sample is not an attempt at it
            return
        is_in_a_sample = 0 <= failure.cursor < len(task.positions)
        position = task.positions[failure.cursor] if is_in_a_sample else None
        failure.attempts = self._count_attempt("death", position)
        if failure.attempts > self.policy.retries:
            del self._attempts["death", position]  # a substitute starts afresh
            self._blame([failure])

    def _blame(self, failures: list[Failure]) -> None:
        task: Task = self.task
        policy = self.policy
        indices = list(task.indices)
        for failure in failures:
            if 0 <= failure.cursor < len(indices):
                failure.index, failure.position = indices[failure.cursor], task.positions[failure.cursor]
        if outage := next((failure for failure in failures if failure.is_outage), None):
            self.fatal = outage
            return
        if policy.on_error == "raise" or failures[-1].cursor < 0:
            self.fatal = failures[-1]
            return
        self.tolerated += failures
        bad_rows = {failure.cursor for failure in failures}
        if policy.max_errors is not None and len(self.tolerated) > policy.max_errors:
            self.result = Result()  # the loader raises when it counts them
        elif policy.on_error == "skip":
            self._skip(bad_rows)
        else:
            self._substitute(bad_rows)

    def _skip(self, bad_rows: set[int]) -> None:
        good_rows = [row for row in range(len(self.task.positions)) if row not in bad_rows]
        if good_rows:
            self._keep_rows(good_rows)
        elif self.policy.keep_steps:
            self.is_stand_in = True
            self._keep_rows([0])
            self._substitute({0})
        else:
            self.result = Result()

    def _keep_rows(self, rows: list[int]) -> None:
        positions, indices = self.task.positions, list(self.task.indices)
        self.task = self.task._replace(
            positions=[positions[row] for row in rows], indices=[indices[row] for row in rows]
        )

    def _substitute(self, bad_rows: set[int]) -> None:
        positions, by_row = self.task.positions, dict(enumerate(self.task.indices))
        for row in sorted(bad_rows):
            attempt = self._count_attempt("substitute", positions[row])
            others = [index for other, index in by_row.items() if other != row]
            by_row[row] = self.policy.substitute(Gap(positions[row], attempt, by_row[row], others))
            if by_row[row] is None or attempt > _MOST_SUBSTITUTES:
                self.fatal = self.tolerated[-1]
                return
            if by_row[row] is LEAVE_OUT:
                del by_row[row]
        if len(by_row) < len(positions):
            positions = [positions[row] for row in by_row]
        self.task = self.task._replace(positions=positions, indices=list(by_row.values()))

    def _count_attempt(self, kind: str, position: int | None) -> int:
        count = self._attempts[kind, position] = self._attempts.get((kind, position), 0) + 1
        return count
