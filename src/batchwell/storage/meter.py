"""What this process asks of remote storage and how long it waits, as the loader gets to know it."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Callable
from typing import NamedTuple


class StorageCounts(NamedTuple):
    """The traffic to URLs."""

    requests: int = 0
    bytes: int = 0
    """That crossed the network."""
    retries: int = 0
    cache_hits: int = 0
    """Reads that the disk cache answered."""
    wait_seconds: float = 0.0
    """Summed over all threads that waited."""

    def plus(self, other: StorageCounts | None) -> StorageCounts:
        """The sum of both."""
        if other is None:
            return self
        return StorageCounts(*map(operator.add, self, other))


def add(counts: StorageCounts) -> None:
    """Count something that has happened."""
    global _untaken
    if _this_thread.reads_ahead:
        counts = counts._replace(wait_seconds=0.0)
    with _lock:
        _untaken = counts.plus(_untaken)


def take() -> StorageCounts | None:
    """All that was added since the last call, or None if nothing was."""
    global _untaken
    if _untaken is None:
        return None
    with _lock:
        counts, _untaken = _untaken, None
    return counts


def still_waiting() -> None:
    """Called several times a second by a thread that waits for storage."""
    if _on_waiting is not None and not _this_thread.reads_ahead:
        _on_waiting()


def watch_waiting(callback: Callable[[], None]) -> None:
    """Have `callback` told of all waiting in this process."""
    global _on_waiting
    _on_waiting = callback


def leave_waits_uncounted() -> None:
    """Called by a thread that only reads ahead, so that no sample waits when it does."""
    _this_thread.reads_ahead = True


class _ThisThread(threading.local):
    reads_ahead = False


def _start_afresh() -> None:
    global _untaken, _lock, _on_waiting
    _untaken, _lock, _on_waiting = None, threading.Lock(), None


_untaken: StorageCounts | None = None
_on_waiting: Callable[[], None] | None = None
_lock = threading.Lock()
_this_thread = _ThisThread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
