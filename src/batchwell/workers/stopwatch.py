"""Telling time that is spent waiting, as on a disk or a network, from time spent computing."""

from __future__ import annotations

import functools
import sys
import time
from pathlib import Path

from batchwell.workers.processes.status import clock

if sys.platform == "win32":

    def _usage() -> tuple[float, float, float]:
        return time.process_time(), 0.0, clock()  # it may have slept at any time

else:
    import resource

    def _usage() -> tuple[float, float, float]:
        """Seconds on a processor, seconds in the queue for one, and a number that changes with each sleep."""
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return time.process_time(), _seconds_in_queue(usage.ru_nivcsw), usage.ru_nvcsw


class Stopwatch:
    """Runs from when it is made."""

    __slots__ = ("_cpu", "_queued", "_sleeps", "_start")

    def __init__(self) -> None:
        self._cpu, self._queued, self._sleeps = _usage()
        self._start = clock()

    def read(self) -> tuple[float, float]:
        """The seconds that have passed, and how many of them this process was blocked."""
        seconds = clock() - self._start
        cpu, queued, sleeps = _usage()
        if sleeps == self._sleeps:  # any time off the processor was another process's turn
            return seconds, 0.0
        ready_to_run = cpu - self._cpu + max(queued - self._queued, 0.0)
        return seconds, max(seconds - ready_to_run, 0.0)


@functools.lru_cache(maxsize=1)
def _seconds_in_queue(preemptions: int) -> float:
    """How long this thread has waited for a processor. The count only tells when to look again."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    except OSError:  # only Linux tells
        return 0.0
