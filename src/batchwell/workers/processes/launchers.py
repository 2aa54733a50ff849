"""Starting and ending worker processes, so that a replacement sees the dataset as its predecessor did."""

from __future__ import annotations

import contextlib
import functools
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable
from multiprocessing import connection, forkserver, resource_tracker
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any, Protocol

from batchwell.memory.shared_file import SharedFile, family_file, join_family
from batchwell.transport.channel import Channel
from batchwell.workers.failures.exceptions import PackedError, pack_error, unpack_error
from batchwell.workers.failures.start_errors import shortage_explained
from batchwell.workers.processes import locks, settling
from batchwell.workers.processes.child import Ties, run_worker
from batchwell.workers.processes.inherited_files import OpenFile, reopen, survey_open_files
from batchwell.workers.processes.status import Status
from batchwell.workers.processes.waking_clock import waking_slices
from batchwell.workers.task import Recipe

if TYPE_CHECKING:
    from batchwell.workers.processes.shipment import Delivery

WORKER_NAME = "batchwell-worker"
UNGUARDED_MAIN = 87  # the exit status of a worker that ran into a loader while importing the main script
_TEMPLATE_PATIENCE = 60.0
_EXIT_PATIENCE = 1.0


class ForkServerEnded(Exception):
    """multiprocessing's fork server ended before it could start a worker."""


class Launcher(Protocol):
    """One way to make worker processes, which it knows by their numbers."""

    def start(self, worker: int, ties: Ties) -> None:
        """Start a process. It gets its own copies of `ties`.

        If the system refuses, either this raises, or the ties close and `end` raises.
        """

    def end(self, worker: int, kill: bool) -> int | None:
        """Wait until the worker is gone. Returns its exit code, negative for a signal, or None if unknown."""

    def close(self, patience: float) -> None:
        """Give the workers `patience` seconds to leave, then kill them."""


@shortage_explained()
def make_launcher(recipe: Recipe, context: BaseContext | None, notices: list[str]) -> Launcher:
    """The one for the context's start method. What the user should be warned of is added to `notices`."""
    process = multiprocessing.current_process()
    is_importing_main = getattr(process, "_inheriting", False)
    if is_importing_main and process.name.startswith(WORKER_NAME):
        os._exit(UNGUARDED_MAIN)
    family_file()  # made now, so that all workers share it
    context = context or multiprocessing.get_context()
    if context.get_start_method() == "fork":
        return _Template(recipe, context, notices)
    return _Spawner(recipe, context)


def private_socket_pair() -> tuple[socket.socket, socket.socket]:
    """(ours, theirs). No forked process keeps a copy of ours, so the peer sees it close when we go."""
    ours, theirs = socket.socketpair()
    ours.setblocking(True)  # whatever socket.setdefaulttimeout says
    theirs.setblocking(True)
    _closed_in_children.update((ours, theirs))
    return ours, theirs


class _Processes:
    """Worker processes that are this process's own children."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._processes: dict[int, BaseProcess] = {}

    def launch(self, worker: int, ties: Ties, target: Callable[..., None], *arguments: Any) -> None:
        """Run `target(worker, ties, *arguments)` in a new process."""
        name = f"{WORKER_NAME}-{worker}"
        process = self._context.Process(
            target=target, args=(worker, ties, *arguments), name=name, daemon=True
        )
        process.start()
        self._processes[worker] = process
        settling.arm_lifeline(ties.lifeline, process.pid)
        Status(ties.status_file).pid[0] = process.pid

    def end(self, worker: int, kill: bool) -> int | None:
        process = self._processes.pop(worker, None)
        if process is None:
            return None
        if not kill:
            _join([process], _EXIT_PATIENCE)
        process.kill()
        _join([process], _EXIT_PATIENCE)  # one in uninterruptible I/O is left to go in its own time
        code = process.exitcode
        if code is not None:
            process.close()
        return code

    def close(self, patience: float) -> None:
        try:
            _join(list(self._processes.values()), patience)
        finally:
            for process in self._processes.values():
                process.kill()
            for worker in list(self._processes):
                self.end(worker, kill=True)


class _Spawner(_Processes):
    """For "spawn" and "forkserver": every worker unpickles the same shipment."""

    def __init__(self, recipe: Recipe, context: BaseContext) -> None:
        from batchwell.workers.processes.shipment import Shipment  # loads cloudpickle

        super().__init__(context)
        self._shipment = Shipment(recipe)

    def start(self, worker: int, ties: Ties) -> None:
        has_server = self._context.get_start_method() == "forkserver"
        if os.name == "posix":  # these must not start while signals are held, as they would keep them so
            resource_tracker.ensure_running()
            if has_server:
                forkserver.ensure_running()
        arguments = (settling.signals_handled_here(), family_file(), self._shipment)
        try:
            with settling.job_signals_held():
                self.launch(worker, ties, _run_spawned, *arguments)
        except (EOFError, ConnectionError) as error:
            if has_server:
                _raise_if_no_process_starts()
                raise ForkServerEnded from error
            raise


class _Template:
    """For "fork": a process forked when the pool starts, which does nothing but fork workers."""

    def __init__(self, recipe: Recipe, context: Any, notices: list[str]) -> None:
        self._recipe = recipe
        self._context = context
        self._notices = notices
        self._process: Any = None
        self._fork()

    def start(self, worker: int, ties: Ties) -> None:
        if self._channel.ended or not self._process.is_alive():
            self._answer()  # raises if it ended because it could not start a worker
            self.close(0)
            self._fork()
            self._notices.append(
                "The process from which workers are forked was killed, so a new one was forked. "
                "New workers see the dataset as it is now, not as it was when the first ones started."
            )
        self._ask(("start", worker), (ties.connection.fileno(), ties.lifeline.fileno(), ties.status_file.fd))

    @shortage_explained()
    def end(self, worker: int, kill: bool) -> int | None:
        self._ask(("end", worker, kill))
        return self._answer()

    def close(self, patience: float) -> None:
        if self._process is None:
            return
        try:
            if not self._channel.has_unsent:  # one that Ctrl-C cut short has descriptors that are gone
                self._ask(("close", patience))
                _join([self._process], patience + _EXIT_PATIENCE)
        finally:
            self._channel.close()
            self._lifeline.close()
            self._process.kill()
            _join([self._process], _EXIT_PATIENCE)
            if self._process.exitcode is not None:
                self._process.close()
            self._process = None

    def _fork(self) -> None:
        files, problems = survey_open_files(self._recipe.dataset)
        self._notices += problems
        ours, theirs = private_socket_pair()
        self._lifeline, lifeline = private_socket_pair()
        ours.settimeout(_TEMPLATE_PATIENCE)
        self._channel = Channel(ours)
        with theirs, lifeline, settling.job_signals_held():
            # The new process closes both sockets as it is forked, so it is given duplicates.
            with theirs.dup() as its_connection, lifeline.dup() as its_lifeline:
                signals = settling.signals_handled_here()
                arguments = (its_connection, its_lifeline, self._context, self._recipe, files, signals)
                process = self._context.Process(
                    target=_run_template, args=arguments, name="batchwell-template", daemon=True
                )
                process.start()
            self._process = process
            settling.arm_lifeline(lifeline, process.pid)

    def _ask(self, request: tuple[Any, ...], fds: tuple[int, ...] = ()) -> None:
        if not self._channel.ended and self._process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGCONT)  # a stopped one would never answer
            self._channel.send(pickle.dumps(request), fds)

    def _answer(self) -> int | None:
        """A worker's exit code, or None if the template is gone. Raises the error that it ended with."""
        channel = self._channel
        for seconds in waking_slices(_TEMPLATE_PATIENCE):
            if channel.messages or channel.ended:
                break
            if connection.wait([channel.socket], seconds):
                channel.read()
        if not channel.messages:
            channel.close()
            return None
        message, _ = channel.messages.popleft()
        answer: int | PackedError | None = pickle.loads(message)
        if isinstance(answer, PackedError):
            raise unpack_error(answer)
        return answer


def _join(processes: list[BaseProcess], patience: float) -> None:
    """Wait until all have ended, for at most so many waking seconds."""
    for seconds in waking_slices(patience):
        running = [process for process in processes if process.exitcode is None]
        if not running:
            return
        running[0].join(seconds)


def _raise_if_no_process_starts() -> None:
    """A fork server that cannot fork just ends, and tells us no cause. So try what it tried."""
    with contextlib.ExitStack() as running:
        for _ in ("a server", "a worker"):
            running.enter_context(subprocess.Popen([sys.executable, "-I", "-S", "-c", ""]))


def _run_template(
    to_trainer: socket.socket,
    lifeline: socket.socket,
    context: BaseContext,
    recipe: Recipe,
    files: list[OpenFile],
    signals: tuple[int, ...],
) -> None:
    """The template process's life. If it fails, the error is its last message, and its workers end too."""
    to_trainer.setblocking(True)
    _closed_in_children.update((to_trainer, lifeline))
    channel, workers = Channel(to_trainer), _Processes(context)
    try:
        settling.arm_lifeline(lifeline, os.getpid())
        gc.freeze()  # a collection would copy every page, and finalize garbage that is the trainer's
        settling.outlive_job_signals(signals)
        settling.use_one_thread()
        multiprocessing.current_process().daemon = False  # a daemon may have no children
        _serve_requests(channel, lifeline, workers, (signals, functools.partial(_inherit, recipe, files)))
    except Exception as error:
        channel.send(pickle.dumps(pack_error(error)))
        workers.close(0)
    finally:
        os._exit(0)  # multiprocessing's exit hook would wait for ever for workers that outlive its SIGTERM


def _serve_requests(
    channel: Channel, lifeline: socket.socket, workers: _Processes, worker_arguments: tuple[Any, ...]
) -> None:
    """Carry out the requests of `_Template`, up to "close"."""
    while True:
        match _next_request(channel):
            case "start", worker:
                ties = _received_ties(channel)
                with ties.connection, ties.lifeline, settling.death_put_off(lifeline):
                    workers.launch(worker, ties, run_worker, *worker_arguments)
                ties.status_file.close()
            case "end", worker, kill:
                channel.send(pickle.dumps(workers.end(worker, kill)))
            case "close", patience:
                workers.close(patience)
                return


def _next_request(channel: Channel) -> tuple[Any, ...]:
    while not channel.messages:
        if not channel.read():  # the trainer is gone
            return "close", 0.0
    message, _ = channel.messages.popleft()
    request: tuple[Any, ...] = pickle.loads(message)
    return request


def _received_ties(channel: Channel) -> Ties:
    connection = socket.socket(fileno=channel.take_fd())
    lifeline = socket.socket(fileno=channel.take_fd())
    return Ties(connection, lifeline, SharedFile("status", channel.take_fd()))


def _inherit(recipe: Recipe, files: list[OpenFile]) -> Recipe:
    reopen(files)
    return recipe


def _run_spawned(
    worker: int, ties: Ties, signals: tuple[int, ...], family: SharedFile, delivery: Delivery
) -> None:
    def unpack() -> Recipe:
        join_family(family)
        recipe: Recipe = delivery.open()
        settling.use_one_thread()
        Status(ties.status_file).tell_lock_addresses(locks.lock_addresses())
        return recipe

    run_worker(worker, ties, signals, unpack)


def _close_private_sockets() -> None:
    for private in list(_closed_in_children):
        private.close()


_closed_in_children: weakref.WeakSet[socket.socket] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_private_sockets)
