"""Messages and descriptors over one socket between the trainer and one child process."""

from __future__ import annotations

import array
import errno
import os
import socket
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

_HEADER = struct.Struct("<QQ")  # the sizes of a message and of its attachment
_READ_SIZE = 64 << 10
_MOST_FDS = 16
_PASSES_FDS = hasattr(socket.socket, "sendmsg")
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # scripts may have restored SIGPIPE's default action
_CLOSE_ON_EXEC = getattr(socket, "MSG_CMSG_CLOEXEC", 0)


class Channel:
    """On a non-blocking socket nothing here ever waits, whatever state the other process is in."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.messages: deque[tuple[bytes, Any]] = deque()
        """Whole messages that have arrived, each with its attachment or None."""
        self.ended = False
        """The other end is gone. A half-received message is never delivered."""
        self._fds: deque[int] = deque()
        self._unsent: deque[tuple[memoryview, Sequence[int]]] = deque()
        self._partial = bytearray()
        self._filling: tuple[bytes, Any, memoryview] | None = None

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def send(self, message: bytes, fds: Sequence[int] = (), attachment: Any = None) -> None:
        extra = memoryview(b"" if attachment is None else attachment)
        self._unsent.append((memoryview(_HEADER.pack(len(message), len(extra)) + message), fds))
        if extra:
            self._unsent.append((extra, ()))
        self.flush()

    def flush(self) -> None:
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
                    self._unsent[0] = (data[sent:], ())
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()  # reading reports the end, after what was sent before it

    def read(self) -> bool:
        """Read once. False if nothing was there, or at the end."""
        try:
            self.ended = not (self._read_attachment() if self._filling else self._read_messages())
        except BlockingIOError:
            return False
        except ConnectionError:
            self.ended = True
        return not self.ended

    def take_fd(self) -> int:
        return self._fds.popleft()

    def close(self) -> None:
        self.socket.close()
        self._unsent.clear()
        self.ended = True
        while self._fds:
            os.close(self._fds.pop())

    def _read_messages(self) -> int:
        if _PASSES_FDS:
            room = socket.CMSG_SPACE(4 * _MOST_FDS)
            data, rights, flags, _ = self.socket.recvmsg(_READ_SIZE, room, _CLOSE_ON_EXEC)
            for _, _, packed in rights:
                self._fds.extend(array.array("i", packed))
            if flags & _TRUNCATED:
                raise OSError(errno.EMFILE, "no descriptor is free to receive a batch; raise `ulimit -n`")
        else:
            data = self.socket.recv(_READ_SIZE)
        pending = self._partial
        pending += data
        while len(pending) >= _HEADER.size:
            size, extra = _HEADER.unpack_from(pending)
            end = _HEADER.size + size
            if len(pending) < end:
                break
            message, attachment = bytes(pending[_HEADER.size : end]), None
            if extra:
                attachment = np.empty(extra, np.uint8).data
                here = min(extra, len(pending) - end)
                attachment[:here] = pending[end : end + here]
                end += here
                self._filling = (message, attachment, attachment[here:]) if here < extra else None
            del pending[:end]
            if not self._filling:
                self.messages.append((message, attachment))
        return len(data)

    def _read_attachment(self) -> int:
        assert self._filling is not None
        message, attachment, rest = self._filling
        count = self.socket.recv_into(rest)
        self._filling = (message, attachment, rest[count:]) if count < len(rest) else None
        if not self._filling:
            self.messages.append((message, attachment))
        return count


_TRUNCATED = int(getattr(socket, "MSG_CTRUNC", 0))
