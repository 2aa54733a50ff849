"""Which worker's stream is pulled next, and where a replacement takes it up. A state machine with no I/O."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from batchwell.order.bookmark import Bookmark
from batchwell.workers.scheduling.jobs import Halt, Job
from batchwell.workers.scheduling.window import Window
from batchwell.workers.task import IDLE, STARTING, Failure, Opening, Pull, Result

_CANNOT_GO_ON = (
    "The rest of this worker's stream is lost with it, so the pass cannot go on. A stream that repeats its "
    "batches, or has state_dict() and load_state_dict(), is taken up by a new worker."
)


@dataclass(slots=True)
class _Lane:
    """One worker's stream."""

    bookmark: Bookmark
    """After the last batch that has arrived."""
    is_open: bool = False
    deaths: int = 0
    last_death: Failure | None = None
    arrived: deque[Job] = field(default_factory=deque)


class StreamScheduler:
    """Whole batches alternate between the workers, passing over finished ones, as in torch."""

    has_backlog = False
    has_work_to_give = True

    def __init__(
        self,
        opening: Opening,
        bookmarks: Sequence[Bookmark],
        turn: int,
        prefetch: int,
        in_order: bool,
        retries: int,
    ) -> None:
        self.window = Window(len(bookmarks), prefetch)
        self.running: list[deque[Job]] = [deque() for _ in bookmarks]
        self._opening = opening
        self._lanes = [_Lane(bookmark) for bookmark in bookmarks]
        self._turn = turn
        self._prefetch = prefetch
        self._in_order = in_order
        self._retries = retries

    @property
    def is_exhausted(self) -> bool:
        return not self._in_turn()

    def assign(self, most_in_flight: int) -> list[Job]:
        """Pull from each worker in turn, until all are `prefetch` deep or the memory is used up."""
        assigned = []
        depths = [len(lane.arrived) + len(jobs) for lane, jobs in zip(self._lanes, self.running, strict=True)]
        in_turn = self._in_turn()
        for depth in range(self._prefetch):
            for worker in in_turn:
                if depths[worker] != depth or self._lanes[worker].bookmark.ended:
                    continue
                is_awaited = depth == 0 and worker == in_turn[0]
                if is_awaited or sum(depths) < most_in_flight:
                    depths[worker] += 1
                    assigned.append(self._pull(worker))
        return assigned

    def straggler_met(self, most_batches: int, is_slow_sample: bool) -> bool:
        """That cannot be helped: each worker has its own stream."""
        return False

    def answered(self, worker: int, result: Result) -> None:
        """The worker has answered its oldest pull."""
        job, lane = self.running[worker].popleft(), self._lanes[worker]
        if result.declined or lane.bookmark.ended:
            return
        if result.lost_place is not None and lane.last_death is not None:
            raise Halt(lane.last_death, f"{result.lost_place} {_CANNOT_GO_ON}")
        lane.deaths, lane.last_death = 0, None
        job.pulled(result, lane.bookmark)
        if job.fatal is not None and job.fatal.cursor == STARTING:
            lane.bookmark = lane.bookmark._replace(ended=True)
        lane.bookmark = job.bookmark or lane.bookmark
        lane.arrived.append(job)

    def lost(self, worker: int, failure: Failure) -> None:
        """A new worker takes up the stream, unless that has killed too many."""
        lane = self._lanes[worker]
        self.running[worker].clear()
        lane.is_open = False
        if failure.cursor not in (IDLE, STARTING):
            lane.deaths += 1
        failure.attempts = max(lane.deaths, 1)
        lane.last_death = failure
        if lane.deaths > self._retries and not lane.bookmark.ended:
            raise Halt(failure, "")

    def peek(self) -> Job | None:
        """The job to deliver next, if it has arrived."""
        for worker in self._in_turn():
            if self._lanes[worker].arrived:
                return self._lanes[worker].arrived[0]
            if self._in_order:
                break
        return None

    def finished_among_next(self, count: int) -> list[Job]:
        lanes = (self._lanes[worker] for worker in self._in_turn()[:count])
        return [lane.arrived[0] for lane in lanes if lane.arrived]

    def deliver(self, job: Job) -> None:
        """Forget the job that `peek` gave, and move on to the next worker."""
        self._lanes[job.worker].arrived.popleft()
        self._turn = job.worker + 1

    def _pull(self, worker: int) -> Job:
        lane = self._lanes[worker]
        opening = None if lane.is_open else self._opening._replace(bookmark=lane.bookmark)
        lane.is_open = True
        job = Job(Pull(opening), worker=worker)
        self.running[worker].append(job)
        return job

    def _in_turn(self) -> list[int]:
        """The workers that still have something to give, the next one first."""
        workers = ((self._turn + step) % len(self._lanes) for step in range(len(self._lanes)))
        return [each for each in workers if self._lanes[each].arrived or not self._lanes[each].bookmark.ended]
