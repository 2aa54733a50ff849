"""Threads that work ahead of the training loop."""

from __future__ import annotations

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Value = TypeVar("Value")
_Job = tuple[Callable[[], Any], Future[Any]]


class HelperThreads:
    """As a `ThreadPoolExecutor`, which refuses work once the main thread has returned.

    A program may go on training on another thread after that.
    """

    def __init__(self, count: int, prepare: Callable[[], None]) -> None:
        """Each thread calls `prepare` first. If that raises, so do its jobs."""
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        threads: list[threading.Thread] = []
        # Also at exit, once the program's own threads have ended: Python aborts if a daemon is within torch.
        self._end = weakref.finalize(self, _end, self._jobs, threads)
        for _ in range(count):
            thread = threading.Thread(
                target=_serve, args=(self._jobs, prepare), name="batchwell-device", daemon=True
            )
            thread.start()
            threads.append(thread)

    def submit(self, function: Callable[[], Value]) -> Future[Value]:
        """Have the next free thread call `function`."""
        if not self._end.alive:
            raise RuntimeError("the loader's threads have ended, as Python is exiting")
        outcome: Future[Value] = Future()
        self._jobs.put((function, outcome))
        return outcome

    def close(self) -> None:
        """Waits for the jobs that were submitted."""
        self._end()


def _serve(jobs: queue.SimpleQueue[_Job | None], prepare: Callable[[], None]) -> None:
    is_prepared = False
    while (job := jobs.get()) is not None:
        function, outcome = job
        try:
            if not is_prepared:
                prepare()
                is_prepared = True
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)
        del job, function, outcome  # or the batch would stay alive while this thread waits


def _end(jobs: queue.SimpleQueue[_Job | None], threads: list[threading.Thread]) -> None:
    for _ in threads:
        jobs.put(None)
    for thread in threads:
        if thread is not threading.current_thread():  # a job may have held the last reference to them
            thread.join()
