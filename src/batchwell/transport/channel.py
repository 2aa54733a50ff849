"""Messages and descriptors over one socket between the trainer and one child process."""

from __future__ import annotations

import array
import errno
import os
import socket
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_HEADER = struct.Struct("<QQ")  # the sizes of a message and of its attachment
_READ_SIZE = 64 << 10
_MOST_FDS = 16
_PASSES_FDS = hasattr(socket.socket, "sendmsg")
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # scripts may have restored SIGPIPE's default action
_CLOSE_ON_EXEC = getattr(socket, "MSG_CMSG_CLOEXEC", 0)
_FDS_WERE_CUT = int(getattr(socket, "MSG_CTRUNC", 0))


class Channel:
    """One end. A message may have an attachment: large bytes, which are not copied on the way.

    On a non-blocking socket nothing here ever waits, whatever state the other process is in.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.messages: deque[tuple[bytes, memoryview | None]] = deque()
        """Whole messages that have arrived, each with its attachment or None."""
        self.ended = False
        """The other end is gone. A half-received message is never delivered."""
        self._fds: deque[int] = deque()
        self._unsent: deque[tuple[memoryview, Sequence[int]]] = deque()
        self._unparsed = bytearray()
        self._incomplete: _Arrival | None = None

    @property
    def has_unsent(self) -> bool:
        """Whether `flush` has more to do."""
        return bool(self._unsent)

    def send(self, message: bytes, fds: Sequence[int] = (), attachment: Any = None) -> None:
        """Queue a message, and send as much of it as the socket takes."""
        attached = memoryview(b"" if attachment is None else attachment)
        header = _HEADER.pack(len(message), len(attached))
        self._unsent.append((memoryview(header + message), fds))
        if attached:
            self._unsent.append((attached, ()))
        self.flush()

    def flush(self) -> None:
        """Send as much of what is queued as the socket takes."""
        try:
            while self._unsent:
                data, fds = self._unsent[0]
                if fds:
                    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))]
                    sent = self.socket.sendmsg([data], rights, _NO_SIGPIPE)
                else:
                    sent = self.socket.send(data, _NO_SIGPIPE)
                if sent == len(data):
                    self._unsent.popleft()
                else:
                    self._unsent[0] = (data[sent:], ())  # the descriptors went with the first byte
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()  # reading reports the end, after what was sent before it

    def read(self) -> bool:
        """Read once. False if nothing was there, or at the end."""
        try:
            if self._incomplete is None:
                count = self._read_messages()
            else:
                count = self._read_attachment(self._incomplete)
            self.ended = count == 0
        except BlockingIOError:
            return False
        except ConnectionError:
            self.ended = True
        return not self.ended

    def take_fd(self) -> int:
        """The oldest descriptor that has arrived. The caller must close it."""
        return self._fds.popleft()

    def close(self) -> None:
        """Also closes the descriptors that nobody took."""
        self.socket.close()
        self._unsent.clear()
        self.ended = True
        while self._fds:
            os.close(self._fds.pop())

    def _read_messages(self) -> int:
        data = self._receive()
        unparsed = self._unparsed
        unparsed += data
        while len(unparsed) >= _HEADER.size:
            message_size, attachment_size = _HEADER.unpack_from(unparsed)
            end = _HEADER.size + message_size
            if len(unparsed) < end:
                break
            message = bytes(unparsed[_HEADER.size : end])
            del unparsed[:end]
            if attachment_size:
                self._begin_attachment(message, attachment_size)
            else:
                self.messages.append((message, None))
        return len(data)

    def _receive(self) -> bytes:
        if not _PASSES_FDS:
            return self.socket.recv(_READ_SIZE)
        room = socket.CMSG_SPACE(4 * _MOST_FDS)
        data, rights, flags, _ = self.socket.recvmsg(_READ_SIZE, room, _CLOSE_ON_EXEC)
        for _, _, packed in rights:
            self._fds.extend(array.array("i", packed))
        if flags & _FDS_WERE_CUT:
            raise OSError(errno.EMFILE, "no descriptor is free to receive shared memory; raise `ulimit -n`")
        return data

    def _begin_attachment(self, message: bytes, size: int) -> None:
        """Its start may have come with the message."""
        attachment = np.empty(size, np.uint8).data
        here = min(size, len(self._unparsed))
        attachment[:here] = self._unparsed[:here]
        del self._unparsed[:here]
        self._note(_Arrival(message, attachment, here))

    def _read_attachment(self, arrival: _Arrival) -> int:
        count = self.socket.recv_into(arrival.attachment[arrival.filled :])
        self._note(_Arrival(arrival.message, arrival.attachment, arrival.filled + count))
        return count

    def _note(self, arrival: _Arrival) -> None:
        if arrival.filled < len(arrival.attachment):
            self._incomplete = arrival
        else:
            self._incomplete = None
            self.messages.append((arrival.message, arrival.attachment))


class _Arrival(NamedTuple):
    """A message, and its attachment as far as that has come."""

    message: bytes
    attachment: memoryview
    filled: int
