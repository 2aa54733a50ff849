"""This process's courier: starting it, sending it requests, and waiting for their replies."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import json
import os
import select
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Sequence

from batchwell.libraries.extras import require
from batchwell.storage import meter
from batchwell.storage.courier import launch, messages
from batchwell.storage.courier.messages import Dispatch, Facts, Fault, Listing, Request, Trouble
from batchwell.storage.meter import StorageCounts
from batchwell.storage.settings import settings_in

_POLL_SECONDS = 0.1
_MOST_SILENT_POLLS = 600  # counted, not timed, so that a job which was suspended loses nothing
_MOST_COURIERS = 3  # for one request
# A courier is replaced when a variable that starts so has changed.
_SETTINGS = (
    "BATCHWELL_STORAGE_",
    "AWS_",
    "AZURE_",
    "GOOGLE_",
    "SSL_CERT_",
    "HTTP_",
    "HTTPS_",
    "http_",
    "https_",
)


class Delivery:
    """A request, and in time its answer."""

    __slots__ = ("answer", "connection", "number", "request")

    def __init__(self, request: Request) -> None:
        self.request = request
        self.number = next(_numbers)
        self.connection: Connection | None = None
        self.answer: tuple[Facts | Listing | Fault, bytes] | None = None


def send(deliveries: Sequence[Delivery], is_urgent: bool) -> None:
    """Have these requests begun."""
    if deliveries:
        _current().send(deliveries, is_urgent)


def cancel(deliveries: Sequence[Delivery]) -> None:
    """Withdraw these requests, as far as they are not yet carried out."""
    for delivery in deliveries:
        if (connection := delivery.connection) is not None and delivery.answer is None:
            connection.cancel(delivery)


def wait(delivery: Delivery) -> tuple[Facts | Listing | Fault, bytes]:
    """The answer. A request that has no courier, or whose courier has died, is sent first."""
    if delivery.answer is not None:
        return delivery.answer
    start = time.perf_counter()
    try:
        for _ in range(_MOST_COURIERS):
            connection = delivery.connection  # read once, since another thread may cancel it
            if connection is None or connection.is_closed:
                connection = _current()
                connection.send([delivery], is_urgent=True)
            connection.wait(delivery)
            if delivery.answer is not None:
                return delivery.answer
    finally:
        meter.add(StorageCounts(wait_seconds=time.perf_counter() - start))
    return Fault(Trouble.UNUSABLE, "the process that makes the requests dies or hangs again and again"), b""


def close() -> None:
    """End this process's courier. The next request starts another."""
    if _connection is not None:
        _connection.close()


class Connection:
    """One courier. It has no thread: whichever thread waits takes the replies for all."""

    def __init__(self, variables: dict[str, str]) -> None:
        self.variables = variables
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)
        with theirs:
            self._process = _start_courier(theirs.fileno(), variables)
        self._end = weakref.finalize(self, _end_courier, self._process, self._socket)
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        self._pending: dict[int, Delivery] = {}
        self._sending = threading.Lock()
        self._turn = threading.Condition()
        self._receiver: int | None = None
        self._silent_polls = 0
        self.is_closed = False

    def send(self, deliveries: Sequence[Delivery], is_urgent: bool) -> None:
        """If the courier is dead, `wait` will find out."""
        for delivery in deliveries:
            self._pending[delivery.number] = delivery
            delivery.connection = self
        self._send(Dispatch([(each.number, each.request) for each in deliveries], is_urgent))

    def cancel(self, delivery: Delivery) -> None:
        """Whoever still waits for it sends it again."""
        if self._pending.pop(delivery.number, None) is not None:
            delivery.connection, number, delivery.number = None, delivery.number, next(_numbers)
            self._send(Dispatch([], cancelled=(number,)))

    def wait(self, delivery: Delivery) -> None:
        """Until it has its answer, or will get none from this courier."""
        while self._is_due(delivery):
            try:
                if self._take_turn(delivery):
                    self._receive()
            finally:
                self._end_turn()
            meter.still_waiting()

    def close(self) -> None:
        """End the courier. The socket stays open while this object lives, since a thread may be using it."""
        self.is_closed = True
        self._pending.clear()
        self._process.kill()
        self._process.wait()

    def disown(self) -> None:
        """In a forked child: the courier is the parent's, and must see its end of the socket close."""
        self.is_closed = True
        self._end.detach()
        self._socket.close()
        self._process.returncode = 0  # so that nothing here signals it or waits for it

    def _is_due(self, delivery: Delivery) -> bool:
        return delivery.answer is None and delivery.connection is self and not self.is_closed

    def _take_turn(self, delivery: Delivery) -> bool:
        """True if this thread is to receive. If another does, wait until it has had a reply."""
        with self._turn:
            if not self._is_due(delivery):  # the last receiver has just had its answer
                return False
            if self._receiver is not None:
                self._turn.wait(_POLL_SECONDS)
                return False
            self._receiver = threading.get_ident()
            return True

    def _end_turn(self) -> None:
        with self._turn:
            if self._receiver == threading.get_ident():
                self._receiver = None
                self._turn.notify_all()

    def _receive(self) -> None:
        if not self._poller.poll(1000 * _POLL_SECONDS):
            self._silent_polls += 1
            if self._silent_polls > _MOST_SILENT_POLLS:
                self.close()
            return
        self._silent_polls = 0
        with self._closing_on_failure():
            reply, body = messages.receive(self._socket)
            if reply is None:
                return
            meter.add(reply.counts)
            if (delivery := self._pending.pop(reply.number, None)) is not None:
                delivery.answer = reply.value, body

    def _send(self, dispatch: Dispatch) -> None:
        with self._sending, self._closing_on_failure():
            if not self.is_closed:
                messages.send(self._socket, dispatch)

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        """After half a message, as Ctrl-C may leave it, nothing more can be understood."""
        try:
            yield
        except (EOFError, ConnectionError):
            self.close()
        except BaseException:
            self.close()
            raise


def _current() -> Connection:
    global _connection
    variables = {name: os.environ.get(name, "") for name in os.environ if name.startswith(_SETTINGS)}
    with _lock:
        if _connection is None or _connection.is_closed or _connection.variables != variables:
            _connection = Connection(variables)  # the last one ends when its requests are done with
            _all_connections.add(_connection)
        return _connection


def _start_courier(descriptor: int, variables: dict[str, str]) -> subprocess.Popen[bytes]:
    if importlib.util.find_spec("obstore") is None:
        require("obstore", "remote")
    settings = json.dumps(settings_in(variables))
    search_path = [entry for entry in sys.path if isinstance(entry, str) and entry]
    command = [sys.executable, "-S", launch.__file__, str(descriptor), settings, *search_path]
    with _starting:
        # Sessions of their own keep the terminal's signals from couriers.
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=[descriptor], start_new_session=True
        )


def _end_courier(process: subprocess.Popen[bytes], connection: socket.socket) -> None:
    connection.close()
    process.kill()
    process.wait()


def _start_afresh() -> None:
    global _connection, _lock, _starting
    for connection in _all_connections:
        connection.disown()
    _all_connections.clear()
    _connection, _lock, _starting = None, threading.Lock(), threading.RLock()


_numbers = itertools.count()
_connection: Connection | None = None
_all_connections: weakref.WeakSet[Connection] = weakref.WeakSet()
_lock = threading.Lock()
# `Popen` waits for a pipe to close. A worker that another thread forked meanwhile would hold it open.
_starting = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _starting.acquire(),
        after_in_parent=lambda: _starting.release(),
        after_in_child=_start_afresh,
    )
