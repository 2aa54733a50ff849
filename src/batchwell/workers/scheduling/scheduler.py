"""What is in flight, what is tried again and what comes next. A state machine with no I/O."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Sequence

from batchwell.order.own_state import CopyState
from batchwell.workers.scheduling.jobs import Job, Policy
from batchwell.workers.task import IDLE, STARTING, Failure, Result


class Scheduler:
    """For map-style datasets. A worker answers its tasks in the order in which they were assigned."""

    def __init__(
        self, jobs: Iterator[Job], workers: int, prefetch: int, in_order: bool, policy: Policy, turn: int = 0
    ) -> None:
        self.window = workers * prefetch
        self.running: list[deque[Job]] = [deque() for _ in range(workers)]
        self._jobs = jobs
        self._in_order = in_order
        self._policy = policy
        self._turns = itertools.cycle([(turn + step) % workers for step in range(workers)])
        self._undelivered: list[Job] = []
        self._waiting: set[Job] = set()
        self._arrived: deque[Job] = deque()
        self._copy_states: dict[int, CopyState] = {}
        self._owed_state: set[int] = set()

    def know_copies(self, states: Sequence[CopyState]) -> None:
        """The dataset's own state for each worker, which gets it with its first task."""
        self._copy_states = dict(enumerate(states))
        self._owed_state = set(self._copy_states)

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
                if self._copy_states:
                    self._hand_state_to(job)
                self._waiting.remove(job)
                self.running[job.worker].append(job)
                assigned.append(job)
        return assigned

    def answered(self, worker: int, result: Result) -> None:
        """The worker has answered its oldest task."""
        job = self.running[worker].popleft()
        if result.copy_state is not None:
            self._copy_states[worker] = result.copy_state
        job.answered(result, self._policy)
        self._settle(job)

    def lost(self, worker: int, failure: Failure) -> None:
        """The worker's tasks will run again, but for one that has killed too many."""
        if worker in self._copy_states:
            self._owed_state.add(worker)
        while self.running[worker]:
            job = self.running[worker].popleft()
            if job.serial == failure.serial and failure.cursor not in (IDLE, STARTING):
                job.killed_its_worker(failure, self._policy)
            self._settle(job)

    def peek(self) -> Job | None:
        """The job to deliver next, if it is finished."""
        if not self._in_order:
            return self._arrived[0] if self._arrived else None
        return self._undelivered[0] if self._undelivered and self._undelivered[0].is_finished else None

    def finished_among_next(self, count: int) -> list[Job]:
        upcoming = self._undelivered if self._in_order else self._arrived
        return [job for job in itertools.islice(upcoming, count) if job.is_finished]

    def deliver(self, job: Job) -> None:
        """Forget the job that `peek` gave."""
        self._undelivered.remove(job)
        self._arrived.remove(job)

    def take_back(self, job: Job) -> None:
        """The job that was delivered last is to be run again, and keeps its turn."""
        self._undelivered.insert(0, job)
        self._waiting.add(job)

    def _hand_state_to(self, job: Job) -> None:
        owed = self._copy_states[job.worker] if job.worker in self._owed_state else None
        self._owed_state.discard(job.worker)
        job.task = job.task._replace(copy_state=owed)

    def _settle(self, job: Job) -> None:
        if job.is_finished:
            self._arrived.append(job)
        else:
            self._waiting.add(job)
