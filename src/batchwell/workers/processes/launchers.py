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
import weakref
from collections.abc import Callable
from multiprocessing import forkserver, resource_tracker
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any, Protocol

from batchwell.memory.shared_file import SharedFile, family_file, join_family
from batchwell.transport.channel import Channel
from batchwell.workers.processes import locks, settling
from batchwell.workers.processes.child import Ties, run_worker
from batchwell.workers.processes.inherited_files import OpenFile, reopen, survey_open_files
from batchwell.workers.processes.status import Status, clock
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
        """Start a process. It gets its own copies of `ties`."""

    def end(self, worker: int, kill: bool) -> int | None:
        """Wait until the worker is gone. Returns its exit code, negative for a signal, or None if unknown."""

    def close(self, patience: float) -> None:
        """Give the workers `patience` seconds to leave, then kill them."""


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
            process.join(_EXIT_PATIENCE)
        process.kill()
        process.join(_EXIT_PATIENCE)  # one in uninterruptible I/O is left to go in its own time
        code = process.exitcode
        if code is not None:
            process.close()
        return code

    def close(self, patience: float) -> None:
        deadline = clock() + patience
        try:
            for process in self._processes.values():
                process.join(max(deadline - clock(), 0))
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
            self.close(0)
            self._fork()
            self._notices.append(
                "The process from which workers are forked was killed, so a new one was forked. "
                "New workers see the dataset as it is now, not as it was when the first ones started."
            )
        self._ask(("start", worker), (ties.connection.fileno(), ties.lifeline.fileno(), ties.status_file.fd))

    def end(self, worker: int, kill: bool) -> int | None:
        self._ask(("end", worker, kill))
        try:
            while not self._channel.messages and self._channel.read():
                pass
        except TimeoutError:
            self._channel.close()
        if not self._channel.messages:
            return None
        message, _ = self._channel.messages.popleft()
        exit_code: int | None = pickle.loads(message)
        return exit_code

    def close(self, patience: float) -> None:
        if self._process is None:
            return
        try:
            self._ask(("close", patience))
            self._process.join(patience + _EXIT_PATIENCE)
        finally:
            self._channel.close()
            self._lifeline.close()
            self._process.kill()
            self._process.join(_EXIT_PATIENCE)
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
            its_channel, its_lifeline = os.dup(theirs.fileno()), os.dup(lifeline.fileno())
            try:
                arguments = (its_channel, self._context, self._recipe, files, settling.signals_handled_here())
                self._process = self._context.Process(
                    target=_run_template, args=arguments, name="batchwell-template", daemon=True
                )
                self._process.start()
            finally:
                os.close(its_channel)
                os.close(its_lifeline)
            settling.arm_lifeline(lifeline, self._process.pid)

    def _ask(self, request: tuple[Any, ...], fds: tuple[int, ...] = ()) -> None:
        if not self._channel.ended and self._process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGCONT)  # a stopped one would never answer
            self._channel.send(pickle.dumps(request), fds)


def _run_template(
    fd: int, context: BaseContext, recipe: Recipe, files: list[OpenFile], signals: tuple[int, ...]
) -> None:
    """The template process's life: it carries out the requests of `_Template`."""
    gc.freeze()  # a collection would copy every page, and finalize garbage that is the trainer's
    settling.outlive_job_signals(signals)
    settling.use_one_thread()
    multiprocessing.current_process().daemon = False  # a daemon may have no children
    channel = Channel(socket.socket(fileno=fd))
    channel.socket.setblocking(True)
    _closed_in_children.add(channel.socket)
    workers = _Processes(context)
    get_recipe = functools.partial(_inherit, recipe, files)
    while True:
        match _next_request(channel):
            case "start", worker:
                ties = _received_ties(channel)
                with ties.connection, ties.lifeline:
                    workers.launch(worker, ties, run_worker, signals, get_recipe)
                ties.status_file.close()
            case "end", worker, kill:
                channel.send(pickle.dumps(workers.end(worker, kill)))
            case "close", patience:
                workers.close(patience)
                os._exit(0)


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
