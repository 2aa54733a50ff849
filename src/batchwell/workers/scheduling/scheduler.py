"""What is in flight, what is tried again and what comes next. A state machine with no I/O."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections import deque
from collections.abc import Iterator, Sequence

from batchwell.order.own_state import CopyState
from batchwell.workers.scheduling.jobs import Halt, Job
from batchwell.workers.scheduling.window import Window
from batchwell.workers.task import IDLE, STARTING, Failure, Result

_MOST_UNEXPLAINED_DEATHS = 10  # among threads, with no undisturbed batch between them
_NOT_SAFE_FOR_THREADS = (
    "None of the samples that were running fails when it is read alone. So the dataset is not safe for "
    "threads, or too many samples at once exhaust the memory: lower threads=."
)


class Scheduler:
    """For map-style datasets. A worker answers its tasks in the order in which they were assigned.

    Each job comes with the worker whose turn it is, as in torch. Once a slow sample has held others up, or
    from the start if order does not matter, a job goes to whichever worker is free.
    """

    def __init__(self, jobs: Iterator[Job], window: Window, in_order: bool, may_leave_turns: bool) -> None:
        self.window = window
        self.running: list[deque[Job]] = [deque() for _ in range(window.workers)]
        self._jobs = jobs
        self._numbers = itertools.count()
        self._in_order = in_order
        self._goes_by_turn = in_order
        self._may_leave_turns = may_leave_turns
        self._undelivered: deque[Job] = deque()
        self._early: deque[Job] = deque()
        self._waiting: deque[Job] = deque()  # those of both that no worker has, oldest first
        self._arrived: deque[Job] = deque()  # where order does not matter
        self._copy_states: dict[int, CopyState] = {}
        self._owed_state: set[int] = set()
        self._unexplained_deaths = 0

    def know_copies(self, states: Sequence[CopyState]) -> None:
        """The dataset's own state for each worker, which gets it with its first task."""
        self._copy_states = dict(enumerate(states))
        self._owed_state = set(self._copy_states)

    @property
    def is_exhausted(self) -> bool:
        """Whether all jobs of this pass have been delivered."""
        return not self._undelivered

    @property
    def has_backlog(self) -> bool:
        """Whether jobs wait for a worker to become free."""
        return bool(self._waiting) and not self._goes_by_turn

    @property
    def has_work_to_give(self) -> bool:
        """If not, `assign` need not be called."""
        return bool(self._waiting) or self._room() > 0

    def assign(self, most_in_flight: int) -> list[Job]:
        """Draw jobs until the window is full, and give out those that may start. Each has its `worker`."""
        self._draw()
        assigned: list[Job] = []
        in_flight = len(self._undelivered) + len(self._early) - len(self._waiting)
        while self._waiting:
            # The oldest always runs, or finished later ones would fill the memory and wait for it for ever.
            is_awaited = bool(self._undelivered) and self._waiting[0] is self._undelivered[0]
            room = max(most_in_flight - in_flight - len(assigned), is_awaited)
            jobs = self._next_by_turn(room) if self._goes_by_turn else self._next_for_free_worker(room)
            if not jobs:
                break
            for job in jobs:
                if self._copy_states:
                    self._hand_state_to(job)
                self.running[job.worker].append(job)
            assigned += jobs
        return assigned

    def straggler_met(self, most_batches: int, is_slow_sample: bool) -> bool:
        """Workers are idle while the next batch is awaited. False if that cannot be helped.

        A dataset may have state that nobody can see, so mere jitter is no reason to leave the turns.
        """
        if is_slow_sample and self._may_leave_turns and self.window.may_widen:
            self._goes_by_turn = False
        return self.window.widen(most_batches)

    def answered(self, worker: int, result: Result) -> None:
        """The worker has answered its oldest task."""
        job = self.running[worker].popleft()
        if result.copy_state is not None:
            self._copy_states[worker] = result.copy_state
        if result.is_tied_to_worker:
            self._goes_by_turn, self._may_leave_turns = self._in_order, False
        if job.task.suspects is None:
            self._unexplained_deaths = 0
        job.answered(result)
        self._settle(job)

    def lost(self, worker: int, failure: Failure) -> None:
        """The worker's tasks will run again, but for one that has killed too many."""
        if worker in self._copy_states:
            self._owed_state.add(worker)
        self._count_if_unexplained(failure)
        while self.running[worker]:
            job = self.running[worker].popleft()
            if job.serial in failure.in_flight:
                job.ran_among_threads(failure.in_flight[job.serial])
            elif job.serial == failure.serial and failure.cursor not in (IDLE, STARTING):
                job.killed_its_worker(failure)
            self._settle(job)

    def peek(self) -> Job | None:
        """The job to deliver next, if it is finished."""
        if not self._in_order:
            return self._arrived[0] if self._arrived else None
        return self._undelivered[0] if self._undelivered and self._undelivered[0].is_finished else None

    def finished_among_next(self, count: int) -> list[Job]:
        """Of the `count` jobs that will be delivered next."""
        upcoming = self._undelivered if self._in_order else self._arrived
        return [job for job in itertools.islice(upcoming, count) if job.is_finished]

    def deliver(self, job: Job) -> None:
        """Forget the job that `peek` gave."""
        self._undelivered.remove(job)
        if not self._in_order:
            self._arrived.remove(job)

    def take_back(self, job: Job) -> None:
        """The job that was delivered last is to be run again, and keeps its turn."""
        bisect.insort(self._undelivered, job, key=_AGE)
        self._settle(job)

    def go_on_with(self, jobs: Iterator[Job], first: Sequence[Job]) -> bool:
        """Begin the next pass, if its `first` jobs are those that were begun early. `jobs` are the rest."""
        if self._undelivered or not first or len(first) != len(self._early):
            return False
        if not all(map(Job.is_same_batch, self._early, first)):
            return False
        self._jobs, self._undelivered, self._early = jobs, self._early, deque()
        for job in self._undelivered:
            job.is_early = False
            if job.is_finished:
                self._settle(job)
        return True

    @property
    def early_jobs(self) -> int:
        """How many of the next epoch's have been drawn."""
        return len(self._early)

    def _room(self) -> int:
        """For new jobs. There is none until each worker can have a whole group."""
        window = self.window
        room = window.size - len(self._undelivered) - len(self._early)
        return room if room > window.workers * (window.group - 1) else 0

    def _draw(self) -> None:
        for job in itertools.islice(self._jobs, self._room()):
            job.number = next(self._numbers)
            (self._early if job.is_early else self._undelivered).append(job)
            self._waiting.append(job)

    def _next_by_turn(self, room: int) -> list[Job]:
        return [self._waiting.popleft() for _ in range(min(room, len(self._waiting)))]

    def _next_for_free_worker(self, room: int) -> list[Job]:
        loads = list(map(len, self.running))
        worker = loads.index(min(loads))
        if loads[worker] + self.window.group > self.window.depth:
            return []
        jobs = self._next_by_turn(min(room, self.window.group))
        for job in jobs:
            job.worker = worker
        return jobs

    def _hand_state_to(self, job: Job) -> None:
        owed = self._copy_states[job.worker] if job.worker in self._owed_state else None
        self._owed_state.discard(job.worker)
        job.task = job.task._replace(copy_state=owed)

    def _count_if_unexplained(self, failure: Failure) -> None:
        if not failure.in_flight:
            self._unexplained_deaths = 0
            return
        self._unexplained_deaths += 1
        if self._unexplained_deaths >= _MOST_UNEXPLAINED_DEATHS:
            failure.attempts = self._unexplained_deaths
            raise Halt(failure, _NOT_SAFE_FOR_THREADS)

    def _settle(self, job: Job) -> None:
        if not job.is_finished:
            bisect.insort(self._waiting, job, key=_AGE)
        elif not self._in_order and not job.is_early:
            self._arrived.append(job)


_AGE = operator.attrgetter("number")
