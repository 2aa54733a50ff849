"""What a process and its courier say to each other, and how that crosses their socket."""

from __future__ import annotations

import enum
import pickle
import socket
import struct
import time
from typing import Any, NamedTuple

from batchwell.storage.meter import StorageCounts

SIGN_OF_LIFE_SECONDS = 5
"""A courier with work in hand sends something at least this often."""

_LENGTHS = struct.Struct("<QQ")  # of the pickle, and of the body that follows it


class Settings(NamedTuple):
    """Fixed for a courier's life."""

    connections: int
    patience: float
    """Seconds for which a failing request is tried again."""
    first_patience: float
    """The same, where no connection can be made and none ever was: the address is probably wrong."""
    cache_size: int
    cache_folder: str


class Facts(NamedTuple):
    """What tells one version of an object from another."""

    size: int
    etag: str | None
    """Only a strong one, which promises the same bytes."""
    modified: int
    """In seconds. 0 where there is an `etag`, which then decides."""


class Read(NamedTuple):
    """Asks for bytes, and gets them with the object's `Facts`."""

    address: str
    options: str
    start: int = 0
    end: int | None = None
    version: Facts | None = None
    """If given, any other version is a fault."""
    most_bytes: int | None = None


class Describe(NamedTuple):
    """Asks for an object's `Facts`."""

    address: str
    options: str


class ListFolder(NamedTuple):
    """Asks for a `Listing`."""

    address: str
    options: str


Request = Read | Describe | ListFolder


class Listing(NamedTuple):
    """The names of what lies directly in a folder."""

    folders: list[str]
    files: list[str]


class Dispatch(NamedTuple):
    """To the courier. Each request has a number, which its reply repeats."""

    requests: list[tuple[int, Request]]
    is_urgent: bool = False
    """Someone is waiting, so these go before what is read ahead."""
    cancelled: tuple[int, ...] = ()


class Trouble(enum.Enum):
    """Why a request failed."""

    MISSING = enum.auto()
    CHANGED = enum.auto()
    BAD_OBJECT = enum.auto()
    """Any other fault of this one object."""
    PAST_THE_END = enum.auto()
    NOT_MODIFIED = enum.auto()
    REFUSED = enum.auto()
    NO_RANGES = enum.auto()
    UNUSABLE = enum.auto()
    """A fault of the server or the options, which would strike every object alike."""
    UNREACHABLE = enum.auto()
    PASSING = enum.auto()


class Fault(Exception):
    """A failed request. The cause is for the user, and holds no secret."""

    def __init__(self, trouble: Trouble, cause: str) -> None:
        super().__init__(trouble, cause)
        self.trouble, self.cause = trouble, cause
        self.time = time.monotonic()  # the same clock in every process


class Reply(NamedTuple):
    """From the courier. Any bytes follow it as the message's body."""

    number: int
    value: Facts | Listing | Fault
    counts: StorageCounts


def send(connection: socket.socket, message: Dispatch | Reply | None, body: bytes | memoryview = b"") -> None:
    """One sender at a time."""
    pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    head = _LENGTHS.pack(len(pickled), len(body)) + pickled
    sent = connection.sendmsg([head, memoryview(body)[: 1 << 20]])
    if sent < len(head):
        connection.sendall(head[sent:])
        sent = len(head)
    if sent < len(head) + len(body):
        connection.sendall(memoryview(body)[sent - len(head) :])


def receive(connection: socket.socket) -> tuple[Any, bytes]:
    """A message and its body. Raises EOFError if the other end has closed."""
    pickle_size, body_size = _LENGTHS.unpack(_exactly(connection, _LENGTHS.size))
    return pickle.loads(_exactly(connection, pickle_size)), _exactly(connection, body_size)


def _exactly(connection: socket.socket, size: int) -> bytes:
    parts = []
    while size:
        part = connection.recv(size, socket.MSG_WAITALL)
        if not part:
            raise EOFError
        parts.append(part)
        size -= len(part)
    return b"".join(parts)
