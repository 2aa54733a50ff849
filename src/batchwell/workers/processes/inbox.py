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
    if has_memfd():
        channel.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _IDLE_SECONDS, 0))
    while not channel.ended:
        if reader.looks_ahead:
            yield from _received_on_a_thread(channel, reader, when_idle)
        else:
            yield from _received(channel, reader, when_idle, looks_ahead=False)


def _received(
    channel: Channel, reader: Reader, when_idle: Callable[[], None], looks_ahead: bool
) -> Iterator[Request]:
    """For as long as the reader `looks_ahead`, or as it does not."""
    while not channel.ended and reader.looks_ahead == looks_ahead:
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
        for request in _received(channel, reader, lambda: None, looks_ahead=True):
            serial, _, task = request
            reader.expect(task, serial)
            arrived.put(request)
    except BaseException:  # the worker ends, as it would on one thread, and does not wait for ever
        traceback.print_exc()
        os._exit(1)
    arrived.put(None)
