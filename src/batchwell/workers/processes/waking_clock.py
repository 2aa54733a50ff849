"""A clock for deadlines, which all but stands still while the job is suspended."""

from __future__ import annotations

from collections.abc import Iterator

from batchwell.workers.processes.status import clock

_STEPS_IN_A_DEADLINE = 10
_LONGEST_STEP = 1.0


class WakingClock:
    """Counts the seconds in which this process was there to look.

    The system's clocks run on through SIGSTOP and a cgroup freeze, and a process is told of neither. So a
    long gap between two readings counts as one short step, whatever its cause.
    """

    def __init__(self, shortest_deadline: float) -> None:
        self._step = min(shortest_deadline / _STEPS_IN_A_DEADLINE, _LONGEST_STEP)
        self.interval = self._step / 2
        """Read at least this often, it keeps true time."""
        self._seconds = 0.0
        self._last_reading = clock()

    def read(self) -> float:
        """Waking seconds since it was made."""
        now = clock()
        self._seconds += min(now - self._last_reading, self._step)
        self._last_reading = now
        return self._seconds


def waking_slices(seconds: float) -> Iterator[float]:
    """Short times to wait for, one after another, until so many waking seconds have passed."""
    waking = WakingClock(seconds)
    while waking.read() < seconds:
        yield waking.interval
