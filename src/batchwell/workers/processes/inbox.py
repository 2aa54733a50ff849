"""The tasks that a worker has been sent and has not begun."""

from __future__ import annotations

import os
import pickle
import queue
import socket
import struct
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from batchwell.memory.shared_file import has_memfd
from batchwell.transport.channel import Channel
from batchwell.workers.task import Reader

Request = tuple[int, int, Any]
"""A task's serial, the batch size in bytes above which it is to be declined (or 0), and the task."""

_IDLE_SECONDS = 2


def requests(channel: Channel, reader: Reader, when_idle: Callable[[], None]) -> Iterator[Request]:
    """Until the trainer hangs up. `when_idle` is called after every few seconds without one."""
    if reader.looks_ahead:
        return _received_on_a_thread(channel, reader, when_idle)
    if has_memfd():
        channel.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _IDLE_SECONDS, 0))
    return _received(channel, when_idle)


def _received(channel: Channel, when_idle: Callable[[], None]) -> Iterator[Request]:
    while not channel.ended:
        if not channel.read() and not channel.ended:
            when_idle()
        while channel.messages:
            message, _ = channel.messages.popleft()
            yield from pickle.loads(message)


def _received_on_a_thread(
    channel: Channel, reader: Reader, when_idle: Callable[[], None]
) -> Iterator[Request]:
    """So that the reader learns of each task at once, also while it waits for an earlier one's samples."""
    arrived: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
    threading.Thread(target=_announce, args=(channel, reader, arrived), daemon=True).start()
    while True:
        try:
            request = arrived.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            when_idle()
            continue
        if request is None:
            return
        yield request


def _announce(channel: Channel, reader: Reader, arrived: queue.SimpleQueue[Request | None]) -> None:
    try:
        for request in _received(channel, lambda: None):
            serial, _, task = request
            reader.expect(task, serial)
            arrived.put(request)
    except BaseException:  # the worker ends, as it would on one thread, and does not wait for ever
        traceback.print_exc()
        os._exit(1)
    arrived.put(None)
