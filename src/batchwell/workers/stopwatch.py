"""Telling time that is spent waiting, as on a disk or a network, from time spent computing."""

from __future__ import annotations

import sys
import time

from batchwell.workers.processes.status import clock

if sys.platform == "win32":

    def _usage() -> tuple[float, float]:
        return time.process_time(), clock()  # it may have slept at any time

else:
    import resource

    def _usage() -> tuple[float, float]:
        """This process's seconds of CPU, and a number that changes whenever it sleeps."""
        return time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


class Stopwatch:
    """Runs from when it is made."""

    __slots__ = ("_cpu", "_sleeps", "_start")

    def __init__(self) -> None:
        self._cpu, self._sleeps = _usage()
        self._start = clock()

    def read(self) -> tuple[float, float]:
        """The seconds that have passed, and how many of them this process was blocked."""
        seconds = clock() - self._start
        cpu, sleeps = _usage()
        if sleeps == self._sleeps:  # any time off the processor was another process's turn
            return seconds, 0.0
        return seconds, max(seconds - (cpu - self._cpu), 0.0)
