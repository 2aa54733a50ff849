"""Waiting on all workers' sockets at once, with no work in Python for those that have nothing to say."""

from __future__ import annotations

import select
import socket
from multiprocessing import connection

_WRITING_RETRY = 0.002


class SocketSet:
    """Sockets by number. Unlike epoll, it holds no descriptor that a forked child would share."""

    def __init__(self) -> None:
        self._poller = select.poll() if hasattr(select, "poll") else None
        self._sockets: dict[int, socket.socket] = {}
        self._numbers: dict[int, int] = {}  # by descriptor
        self._writing: set[int] = set()

    def add(self, number: int, member: socket.socket) -> None:
        """It must be removed before it is closed, unless the set is not used again."""
        self._sockets[number] = member
        self._numbers[member.fileno()] = number
        if self._poller is not None:
            self._poller.register(member, select.POLLIN)

    def remove(self, number: int) -> None:
        """The opposite of `add`."""
        member = self._sockets.pop(number)
        del self._numbers[member.fileno()]
        self._writing.discard(number)
        if self._poller is not None:
            self._poller.unregister(member)

    def set_writing(self, number: int, is_writing: bool) -> None:
        """Whether room to write makes this socket ready too."""
        if is_writing == (number in self._writing):
            return
        self._writing ^= {number}
        if self._poller is not None:
            events = select.POLLIN | select.POLLOUT if is_writing else select.POLLIN
            self._poller.modify(self._sockets[number], events)

    def ready(self, seconds: float) -> list[int]:
        """The numbers of those that are ready, as soon as there is one."""
        if self._poller is None:
            return self._ready_on_windows(seconds)
        return [self._numbers[fd] for fd, _ in self._poller.poll(seconds * 1000)]

    def _ready_on_windows(self, seconds: float) -> list[int]:
        """There only reading can be waited for, so writing is tried again and again."""
        if self._writing:
            seconds = min(seconds, _WRITING_RETRY)
        readable = connection.wait(list(self._sockets.values()), seconds)
        return [
            number for number, each in self._sockets.items() if each in readable or number in self._writing
        ]
