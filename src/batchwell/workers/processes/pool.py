"""A loader's workers: sends them tasks, waits for results and deaths, and replaces those that fail."""

from __future__ import annotations

import os
import pickle
import weakref
from collections import deque
from multiprocessing import util
from multiprocessing.context import BaseContext
from typing import Any, Literal

from batchwell.memory.containers import pickle_compactly
from batchwell.memory.limits import oom_kills
from batchwell.transport.channel import Channel
from batchwell.transport.parcel import Parcel
from batchwell.transport.unpacker import Unpacker
from batchwell.workers.failures.messages import dead_fork_server, main_script_line
from batchwell.workers.failures.start_errors import shortage_explained
from batchwell.workers.processes import locks
from batchwell.workers.processes.child import Ties
from batchwell.workers.processes.launchers import (
    ForkServerEnded,
    Launcher,
    make_launcher,
    private_socket_pair,
)
from batchwell.workers.processes.socket_set import SocketSet
from batchwell.workers.processes.status import KILL_SIGNAL, Status, resident_bytes
from batchwell.workers.task import Failure, Recipe, Result

_CLOSING_PATIENCE = 5.0  # for the running sample to end, as it may be writing something
_EVERYTHING = 1 << 62  # above any serial


class Worker:
    """The trainer's view of one worker process."""

    @shortage_explained()
    def __init__(self, number: int, launcher: Launcher) -> None:
        ours, theirs = private_socket_pair()
        ours.setblocking(False)
        self._lifeline, lifeline = private_socket_pair()
        self.number = number
        self.channel = Channel(ours)
        self.status = Status.create()
        self.unpacker = Unpacker()
        self.unanswered: deque[int] = deque()
        """The serials of the tasks that it has been sent, oldest first."""
        self.partial_reads = 0
        """Goes up while a long message arrives, which is a sign of life."""
        assert self.status.file is not None
        with theirs, lifeline:
            launcher.start(number, Ties(theirs, lifeline, self.status.file))

    @property
    def pid(self) -> int:
        """0 until the process exists."""
        return int(self.status.pid[0])

    def snapshot(self, kind: Literal["crash", "hang"]) -> Failure:
        """A failure at the place where it stands now."""
        return Failure(
            kind,
            self.status.cursor[0],
            worker=self.number,
            pid=self.pid,
            serial=self.status.serial[0],
            memory=self.status.memory[0],
            in_flight=self.status.rows_in_flight(),
        )

    def release(self) -> None:
        """Close our ends of all that joins us to it. The loss of its lifeline kills it."""
        self.channel.close()
        self._lifeline.close()
        self.unpacker.close()
        assert self.status.file is not None
        self.status.file.close()


class Pool:
    """Owns the processes and does all their I/O. What to do about a failure is for its caller to decide."""

    def __init__(self, recipe: Recipe, context: BaseContext | None) -> None:
        self.notices: list[str] = []
        """Warnings for the user, which the caller takes out."""
        self.workers: list[Worker] = []
        self.restarts = 0
        self.is_sound = True
        """False after an interruption in the middle of a message, when the pool must not be used again."""
        self.origin = main_script_line()
        """The line of the user's script that started the pool."""
        self._serial = 0
        self._sockets = SocketSet()
        self._oom_kills = oom_kills()
        self._launcher = make_launcher(recipe, context, self.notices)
        # Runs when the pool is collected, and before multiprocessing's own exit hook, which would wait for
        # ever for workers that outlive its SIGTERM. It does nothing in a forked child.
        self._stop = util.Finalize(self, _stop, (self.workers, self._launcher), exitpriority=100)
        try:
            for number in range(recipe.num_workers):
                self.workers.append(self._start(number))
        except BaseException as error:
            self.close()
            if isinstance(error, ForkServerEnded):
                raise RuntimeError(dead_fork_server(self.origin)) from None
            raise
        live_pools.add(self)

    def send(self, number: int, tasks: list[Any], most_bytes: int = 0) -> range:
        """Returns their serials.

        A worker that has made a batch above `most_bytes` declines all tasks but the one that it had first.
        """
        worker = self.workers[number]
        serials = range(self._serial + 1, self._serial + 1 + len(tasks))
        self._serial = serials[-1]
        requests = [(serial, most_bytes, task) for serial, task in zip(serials, tasks, strict=True)]
        if not worker.unanswered:
            requests[0] = (serials[0], 0, tasks[0])
        message = pickle.dumps(requests) if _has_plain_indices(tasks[0]) else pickle_compactly(requests)
        worker.unanswered.extend(serials)
        worker.channel.send(message)
        self._sockets.set_writing(number, worker.channel.has_unsent)
        return serials

    def cancel_all(self) -> None:
        """No task that has been sent so far will be answered."""
        for worker in self.workers:
            worker.status.cancelled_below[0] = self._serial + 1
            worker.unanswered.clear()

    def wait(self, seconds: float) -> list[Worker]:
        """The workers that have something to say, as soon as there is one. Safe to interrupt."""
        return [self.workers[number] for number in self._sockets.ready(max(seconds, 0))]

    def collect(self, ready: list[Worker]) -> list[tuple[int, Result | Failure]]:
        """(worker, event) pairs. After a Failure that worker is gone, until `replace` is called."""
        events: list[tuple[int, Result | Failure]] = []
        for worker in ready:
            channel = worker.channel
            if channel.has_unsent:
                channel.flush()
                self._sockets.set_writing(worker.number, channel.has_unsent)
            while channel.read() and not channel.messages:
                worker.partial_reads += 1
            while channel.messages:
                if (result := self._receive(worker)) is not None:
                    events.append((worker.number, result))
            if channel.ended:
                events.append((worker.number, self._examine_dead(worker)))
        return events

    def kill(self, worker: Worker) -> None:
        """It is gone, until `replace` is called."""
        self._launcher.end(worker.number, kill=True)
        self._bury(worker)

    def replace(self, number: int) -> None:
        """Start a worker in the place of one that is gone."""
        self.workers[number] = self._start(number)
        self.restarts += 1

    def close(self) -> None:
        """End the workers, after a short wait for their running samples."""
        self.is_sound = False
        live_pools.discard(self)
        self._stop()

    def abort(self) -> None:
        """Close without waiting for running samples."""
        for worker in self.workers:
            worker.release()
        self.close()

    def memory(self) -> dict[int, int]:
        """Resident bytes by pid."""
        started = (worker for worker in self.workers if worker.pid)
        return {worker.pid: resident_bytes(worker.pid) or worker.status.memory[0] for worker in started}

    def _start(self, number: int) -> Worker:
        worker = Worker(number, self._launcher)
        self._sockets.add(number, worker.channel.socket)
        return worker

    def _bury(self, worker: Worker) -> None:
        self._sockets.remove(worker.number)
        worker.release()
        locks.note_death()

    def _receive(self, worker: Worker) -> Result | None:
        """Its next message, or None if that answers a cancelled task."""
        message, content = worker.channel.messages.popleft()
        serial, values = pickle.loads(message)
        result = Result(*values)
        if result.has_batch:
            parcel = Parcel._make((*result.batch, content))
            result.batch = worker.unpacker.receive(parcel, worker.channel.take_fd)
        if not worker.unanswered or worker.unanswered[0] != serial:
            return None
        worker.unanswered.popleft()
        for failure in result.failures:
            failure.worker, failure.pid = worker.number, worker.pid
        return result

    def _examine_dead(self, worker: Worker) -> Failure:
        exit_code = self._launcher.end(worker.number, kill=False)
        failure = worker.snapshot("crash")
        failure.stack = worker.status.take_stack()
        failure.exit_code = exit_code
        if exit_code == -KILL_SIGNAL:
            before, self._oom_kills = self._oom_kills, oom_kills()
            if before is not None:
                failure.oom_killed = self._oom_kills != before
        self._bury(worker)
        return failure


def _has_plain_indices(task: object) -> bool:
    """Whether they are Python's own ints, for which the ordinary pickler is the quickest."""
    indices = getattr(task, "indices", None)
    return type(indices) is list and len(indices) > 0 and type(indices[0]) is int


def _stop(workers: list[Worker], launcher: Launcher) -> None:
    try:
        for worker in workers:
            worker.status.cancelled_below[0] = _EVERYTHING
            worker.channel.close()
        launcher.close(_CLOSING_PATIENCE)
    finally:
        while workers:
            workers.pop().release()


live_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=live_pools.clear)
