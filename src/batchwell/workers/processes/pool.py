"""A loader's workers: sends them tasks, waits for results and deaths, and replaces those that fail."""

from __future__ import annotations

import os
import pickle
import select
import signal
import socket
import weakref
from collections import deque
from multiprocessing import connection, util
from typing import Any

from batchwell.memory.containers import pickle_compactly
from batchwell.memory.limits import oom_kills
from batchwell.transport.channel import Channel
from batchwell.transport.unpacker import Unpacker
from batchwell.workers.failures.messages import dead_fork_server, main_script_line
from batchwell.workers.processes.child import Ties
from batchwell.workers.processes.launchers import (
    ForkServerEnded,
    Launcher,
    make_launcher,
    private_socket_pair,
)
from batchwell.workers.processes.status import Status, clock, is_stopped, resident_bytes
from batchwell.workers.task import IDLE, STARTING, Failure, Recipe, Result

_CLOSING_PATIENCE = 5.0  # for the running sample to end, as it may be writing something
_STARTUP_TIMEOUT = 300.0  # imports and worker_init_fn are not samples
_EVERYTHING = 1 << 62


class Worker:
    """The trainer's view of one worker process."""

    def __init__(self, number: int, launcher: Launcher) -> None:
        ours, theirs = private_socket_pair()
        ours.setblocking(False)
        self._lifeline, lifeline = private_socket_pair()
        self.number = number
        self.channel = Channel(ours)
        self.status = Status.create()
        self.unpacker = Unpacker()
        self.unanswered: deque[int] = deque()
        self.heard = clock()
        """When it was last given a reason to work, or showed that it does."""
        self.has_answered = False
        self.is_replacement = False
        assert self.status.file is not None
        with theirs, lifeline:
            launcher.start(number, Ties(theirs, lifeline, self.status.file))

    @property
    def pid(self) -> int:
        return int(self.status.pid[0])

    def stuck_for(self, now: float) -> float:
        if not self.unanswered:
            return 0.0
        since: float = self.status.since[0]
        return now - max(since, self.heard)

    def snapshot(self, kind: Any, stack: str) -> Failure:
        status = self.status
        failure = Failure(kind, status.cursor[0], stack, worker=self.number, pid=self.pid)
        failure.serial, failure.memory, failure.seconds = (
            status.serial[0],
            status.memory[0],
            self.stuck_for(clock()),
        )
        return failure

    def release(self) -> None:
        self.channel.close()
        self._lifeline.close()
        self.unpacker.close()
        assert self.status.file is not None
        self.status.file.close()


class Pool:
    def __init__(self, recipe: Recipe, context: Any, sample_timeout: float | None) -> None:
        self.notices: list[str] = []
        self.workers: list[Worker] = []
        self.restarts = 0
        self.is_sound = True
        """False after an interruption in the middle of a message, when the pool must not be used again."""
        self.origin = main_script_line()
        self._sample_timeout = sample_timeout
        self._serial = 0
        self._oom_kills = oom_kills()
        self._launcher = make_launcher(recipe, context, self.notices)
        # Runs when the pool is collected, and before multiprocessing's own exit hook, which would wait for
        # ever for workers that outlive its SIGTERM. It does nothing in a forked child.
        self._stop = util.Finalize(self, _stop, (self.workers, self._launcher), exitpriority=100)
        try:
            for number in range(recipe.num_workers):
                self.workers.append(Worker(number, self._launcher))
        except BaseException as error:
            self.close()
            if isinstance(error, ForkServerEnded):
                raise RuntimeError(dead_fork_server(self.origin)) from None
            raise
        live_pools.add(self)

    def send(self, number: int, task: Any, most_bytes: int = 0) -> int:
        """Returns the task's serial. A worker that has made a batch above `most_bytes` declines it."""
        worker = self.workers[number]
        self._serial += 1
        indices = getattr(task, "indices", None)
        is_plain = type(indices) is list and indices and type(indices[0]) is int
        message = (pickle.dumps if is_plain else pickle_compactly)((self._serial, most_bytes, task))
        if not worker.unanswered:
            worker.heard = clock()
        worker.unanswered.append(self._serial)
        worker.channel.send(message)
        return self._serial

    def cancel_all(self) -> None:
        for worker in self.workers:
            worker.status.cancelled_below[0] = self._serial + 1
            worker.unanswered.clear()

    def wait(self, seconds: float) -> list[Worker]:
        """The workers that have something to say, as soon as there is one. Safe to interrupt."""
        if self._sample_timeout is not None:
            now = clock()
            longest = max(worker.stuck_for(now) for worker in self.workers)
            seconds = min(seconds, max(self._sample_timeout - longest, self._sample_timeout / 20))
        by_socket = {worker.channel.socket: worker for worker in self.workers}
        writing = [worker.channel.socket for worker in self.workers if worker.channel.has_unsent]
        return [by_socket[ready] for ready in _ready(list(by_socket), writing, max(seconds, 0))]

    def collect(self, ready: list[Worker]) -> list[tuple[int, Result | Failure]]:
        """(worker, event) pairs. After a Failure that worker is gone, until `replace` is called."""
        events: list[tuple[int, Result | Failure]] = []
        for worker in ready:
            channel = worker.channel
            channel.flush()
            while channel.read() and not channel.messages:
                worker.heard = clock()
            while channel.messages:
                if (result := self._receive(worker)) is not None:
                    events.append((worker.number, result))
            if channel.ended:
                events.append((worker.number, self._bury(worker)))
        if self._sample_timeout is not None:
            hung = [worker for worker in self.workers if worker not in ready and self._is_hung(worker)]
            events += [(worker.number, self._put_down(worker)) for worker in hung]
        return events

    def replace(self, number: int) -> None:
        self.workers[number] = Worker(number, self._launcher)
        self.workers[number].is_replacement = True
        self.restarts += 1

    def close(self) -> None:
        self.is_sound = False
        live_pools.discard(self)
        self._stop()

    def abort(self) -> None:
        """Close without waiting for running samples."""
        for worker in self.workers:
            worker.release()  # closing its lifeline kills it
        self.close()

    def memory(self) -> dict[int, int]:
        """Resident bytes by pid."""
        return {
            each.pid: resident_bytes(each.pid) or each.status.memory[0] for each in self.workers if each.pid
        }

    def _receive(self, worker: Worker) -> Result | None:
        message, content = worker.channel.messages.popleft()
        serial, result = pickle.loads(message)
        if result.has_batch:
            parcel = result.batch if content is None else result.batch._replace(content=content)
            result.batch = worker.unpacker.receive(parcel, worker.channel.take_fd)
        worker.has_answered = True
        if not worker.unanswered or worker.unanswered[0] != serial:
            return None  # cancelled
        worker.unanswered.popleft()
        for failure in result.failures:
            failure.worker, failure.pid = worker.number, worker.pid
        return result  # type: ignore[no-any-return]

    def _is_hung(self, worker: Worker) -> bool:
        assert self._sample_timeout is not None
        stuck = worker.stuck_for(clock())
        if stuck < self._sample_timeout:
            return False
        if worker.status.cursor[0] in (STARTING, IDLE):  # on a busy machine it may just be waiting its turn
            return stuck > _STARTUP_TIMEOUT or is_stopped(worker.pid)
        return True

    def _put_down(self, worker: Worker) -> Failure:
        failure = worker.snapshot("hang", "")
        failure.stack = worker.status.dump_stack()
        self._launcher.end(worker.number, kill=True)
        return self._release(worker, failure)

    def _bury(self, worker: Worker) -> Failure:
        exit_code = self._launcher.end(worker.number, kill=False)
        failure = worker.snapshot("crash", worker.status.take_stack())
        failure.exit_code = exit_code
        if exit_code == -getattr(signal, "SIGKILL", 9):
            before, self._oom_kills = self._oom_kills, oom_kills()
            failure.oom_killed = None if before is None else self._oom_kills != before
        return self._release(worker, failure)

    def _release(self, worker: Worker, failure: Failure) -> Failure:
        failure.after_restart = self.restarts > 0
        worker.release()
        return failure


def _stop(workers: list[Worker], launcher: Launcher) -> None:
    try:
        for worker in workers:
            worker.status.cancelled_below[0] = _EVERYTHING
            worker.channel.close()
        launcher.close(_CLOSING_PATIENCE)
    finally:
        while workers:
            workers.pop().release()


def _ready(reading: list[socket.socket], writing: list[socket.socket], seconds: float) -> list[Any]:
    if not hasattr(select, "poll"):
        return [*{*connection.wait(reading, min(seconds, 0.002) if writing else seconds), *writing}]
    poller, by_fd = select.poll(), {}
    for each in reading:
        by_fd[each.fileno()] = each
        poller.register(each, select.POLLIN | select.POLLOUT if each in writing else select.POLLIN)
    return [by_fd[fd] for fd, _ in poller.poll(seconds * 1000)]


live_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=live_pools.clear)
