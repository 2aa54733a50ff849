"""Keeping a fork away from running samples: a lock that one of them holds would stay held in the child."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator

_PATIENCE = 5.0


@contextlib.contextmanager
def passed() -> Iterator[None]:
    """Around each sample on one of our threads. None begins while the process is about to fork."""
    me = threading.get_ident()
    _running.add(me)
    while not _is_open.is_set():
        _running.discard(me)
        _is_open.wait()
        _running.add(me)
    try:
        yield
    finally:
        _running.discard(me)


def _close() -> None:
    if threading.get_ident() in _running:  # the sample itself forks
        return
    _is_open.clear()
    deadline = time.monotonic() + _PATIENCE
    while _running and time.monotonic() < deadline:
        time.sleep(0.001)


def _open() -> None:
    _is_open.set()


def _renew() -> None:
    global _is_open
    _running.clear()
    _is_open = threading.Event()
    _open()


_running: set[int] = set()
_is_open = threading.Event()
_open()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close, after_in_parent=_open, after_in_child=_renew)
