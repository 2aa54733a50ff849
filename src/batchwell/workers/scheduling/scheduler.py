"""What is in flight, what is tried again and what comes next. State machines with no I/O."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from batchwell.workers.scheduling.jobs import Job, Policy
from batchwell.workers.task import IDLE, STARTING, Bookmark, Failure, Opening, Pull, Result


class Scheduler:
    """For map-style datasets. A worker answers its tasks in the order in which they were assigned."""

    def __init__(
        self, jobs: Iterator[Job], workers: int, prefetch: int, in_order: bool, policy: Policy
    ) -> None:
        self.window = workers * prefetch
        self.running: list[deque[Job]] = [deque() for _ in range(workers)]
        self._jobs = jobs
        self._in_order = in_order
        self._policy = policy
        self._turns = itertools.cycle(range(workers))
        self._undelivered: list[Job] = []
        self._waiting: set[Job] = set()
        self._arrived: deque[Job] = deque()

    @property
    def is_exhausted(self) -> bool:
        return not self._undelivered

    def assign(self, most_in_flight: int) -> list[Job]:
        """Draw jobs until the window is full, and give out those that may start. Each has its `worker`."""
        while len(self._undelivered) < self.window and (job := next(self._jobs, None)) is not None:
            job.worker = next(self._turns)  # as torch does, since datasets can see their worker's id
            self._undelivered.append(job)
            self._waiting.add(job)
        assigned = []
        for job in self._undelivered if self._waiting else ():
            in_flight = len(self._undelivered) - len(self._waiting)
            # The oldest always runs, or finished later ones would fill the memory and wait for it for ever.
            if job in self._waiting and (in_flight < most_in_flight or job is self._undelivered[0]):
                if not self._in_order:
                    job.worker = min(range(len(self.running)), key=lambda number: len(self.running[number]))
                self._waiting.remove(job)
                self.running[job.worker].append(job)
                assigned.append(job)
        return assigned

    def answered(self, worker: int, result: Result) -> None:
        job = self.running[worker].popleft()
        job.answered(result, self._policy)
        self._settle(job)

    def lost(self, worker: int, failure: Failure) -> bool:
        """The worker's tasks will run again, but for one that has killed too many. Always recoverable."""
        while self.running[worker]:
            job = self.running[worker].popleft()
            if job.serial == failure.serial and failure.cursor not in (IDLE, STARTING):
                job.killed_its_worker(failure, self._policy)
            self._settle(job)
        return True

    def peek(self) -> Job | None:
        """The job to deliver next, if it is finished."""
        if not self._in_order:
            return self._arrived[0] if self._arrived else None
        return self._undelivered[0] if self._undelivered and self._undelivered[0].is_finished else None

    def finished_among_next(self, count: int) -> list[Job]:
        upcoming = self._undelivered if self._in_order else self._arrived
        return [job for job in itertools.islice(upcoming, count) if job.is_finished]

    def deliver(self, job: Job) -> None:
        self._undelivered.remove(job)
        self._arrived.remove(job)

    def take_back(self, job: Job) -> None:
        """The job that was delivered last is to be run again, and keeps its turn."""
        self._undelivered.insert(0, job)
        self._waiting.add(job)

    def _settle(self, job: Job) -> None:
        if job.is_finished:
            self._arrived.append(job)
        else:
            self._waiting.add(job)


@dataclass(slots=True)
class _Lane:
    bookmark: Bookmark
    """After the last batch that has arrived."""
    is_open: bool = False
    deaths: int = 0
    arrived: deque[Job] = field(default_factory=deque)


class StreamScheduler:
    """For iterable datasets: whole batches alternate between the workers, passing over finished ones."""

    def __init__(
        self,
        opening: Opening,
        bookmarks: list[Bookmark],
        turn: int,
        prefetch: int,
        in_order: bool,
        retries: int,
    ) -> None:
        self.window = len(bookmarks) * prefetch
        self.running: list[deque[Job]] = [deque() for _ in bookmarks]
        self.starts_fresh = False
        """A new process would begin this pass just as the old one did."""
        self._opening = opening
        self._lanes = [_Lane(bookmark) for bookmark in bookmarks]
        self._turn = turn
        self._prefetch = prefetch
        self._in_order = in_order
        self._retries = retries

    @property
    def is_exhausted(self) -> bool:
        return all(lane.bookmark.ended and not lane.arrived for lane in self._lanes)

    def assign(self, most_in_flight: int) -> list[Job]:
        assigned = []
        depths = [len(lane.arrived) + len(jobs) for lane, jobs in zip(self._lanes, self.running, strict=True)]
        for depth in range(self._prefetch):
            for rank, worker in enumerate(self._in_turn()):
                lane, is_next = self._lanes[worker], rank == depth == 0
                if (
                    depths[worker] == depth
                    and not lane.bookmark.ended
                    and (sum(depths) < most_in_flight or is_next)
                ):
                    opening = None if lane.is_open else self._opening._replace(bookmark=lane.bookmark)
                    lane.is_open = True
                    depths[worker] += 1
                    self.running[worker].append(Job(Pull(opening), worker=worker))
                    assigned.append(self.running[worker][-1])
        return assigned

    def answered(self, worker: int, result: Result) -> None:
        job, lane = self.running[worker].popleft(), self._lanes[worker]
        if result.declined or lane.bookmark.ended:
            return
        lane.deaths = 0
        lane.bookmark = result.bookmark or lane.bookmark
        job.result, job.fatal = result, result.failures[0] if result.failures else None
        if job.fatal is not None and job.fatal.cursor == STARTING:
            lane.bookmark = lane.bookmark._replace(ended=True)
        if result.has_batch or result.failures:
            lane.arrived.append(job)

    def lost(self, worker: int, failure: Failure) -> bool:
        """Whether a new worker can go on from exactly where this one was."""
        lane = self._lanes[worker]
        self.running[worker].clear()
        lane.is_open = False
        lane.deaths += failure.cursor not in (IDLE, STARTING)
        failure.attempts = max(lane.deaths, 1)
        if lane.bookmark.ended or failure.cursor == STARTING:
            return True
        resumable = lane.bookmark.dataset_state is not None or (
            self.starts_fresh and not lane.bookmark.samples
        )
        return resumable and lane.deaths <= self._retries

    def peek(self) -> Job | None:
        for worker in self._in_turn():
            if self._lanes[worker].arrived:
                return self._lanes[worker].arrived[0]
            if self._in_order:
                break
        return None

    def finished_among_next(self, count: int) -> list[Job]:
        """Looks at one only: whose turn comes after it depends on which workers have ended."""
        job = self.peek()
        return [] if job is None else [job]

    def deliver(self, job: Job) -> None:
        self._lanes[job.worker].arrived.popleft()
        self._turn = job.worker + 1

    def _in_turn(self) -> list[int]:
        workers = ((self._turn + step) % len(self._lanes) for step in range(len(self._lanes)))
        return [each for each in workers if self._lanes[each].arrived or not self._lanes[each].bookmark.ended]
