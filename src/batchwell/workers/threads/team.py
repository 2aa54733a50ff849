"""The threads of one process that read samples."""

from __future__ import annotations

import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import torch

from batchwell.workers.processes.status import Lane, clock
from batchwell.workers.threads import fork_gate

Errand = Callable[[Lane], None]
"""Is given the lane of the thread that runs it. It must not raise."""

_CLOSING_PATIENCE = 5.0  # for the running samples to end, as they may be writing something


class Team:
    """A thread for each lane. They take errands in the order of `submit`, and end when it is dropped."""

    def __init__(self, lanes: Sequence[Lane], prepare: Callable[[int], None]) -> None:
        """One thread after another calls `prepare` with its number. An error of that is raised here."""
        self._errands: queue.SimpleQueue[Errand | None] = queue.SimpleQueue()
        threads: list[threading.Thread] = []
        # Also at exit: Python aborts if a daemon thread is within torch then.
        self.close = weakref.finalize(self, _end, self._errands, threads)
        torch_threads, has_grad = torch.get_num_threads(), torch.is_grad_enabled()
        try:
            for number, lane in enumerate(lanes):
                prepared: Future[None] = Future()
                arguments = (self._errands, lane, number, has_grad, prepare, prepared)
                thread = threading.Thread(target=_serve, args=arguments, name="batchwell-reader", daemon=True)
                thread.start()
                threads.append(thread)
                prepared.result()
        finally:
            torch.set_num_threads(torch_threads)  # theirs has become the default for all new threads

    @property
    def has_backlog(self) -> bool:
        """Whether any errand waits for a thread."""
        return not self._errands.empty()

    def submit(self, errand: Errand) -> None:
        """Have the next free thread run it."""
        self._errands.put(errand)


def _serve(
    errands: queue.SimpleQueue[Errand | None],
    lane: Lane,
    number: int,
    has_grad: bool,
    prepare: Callable[[int], None],
    prepared: Future[None],
) -> None:
    try:
        torch.get_num_threads()  # first, or its first operation would take the default again
        torch.set_num_threads(1)  # or each of them would start a thread for every core
        torch.set_grad_enabled(has_grad)
        prepare(number)
    except BaseException as error:
        prepared.set_exception(error)
        return
    prepared.set_result(None)
    while (errand := errands.get()) is not None:
        with fork_gate.passed():
            errand(lane)
        del errand  # or its samples would stay alive while this thread waits


def _end(errands: queue.SimpleQueue[Errand | None], threads: list[threading.Thread]) -> None:
    try:
        while True:
            errands.get_nowait()
    except queue.Empty:
        pass
    for _ in threads:
        errands.put(None)
    deadline = clock() + _CLOSING_PATIENCE
    for thread in threads:
        if thread is not threading.current_thread():  # a collection can run on any thread
            thread.join(max(deadline - clock(), 0))
