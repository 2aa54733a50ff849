"""Nameless memory that worker processes share, and that vanishes with its last user."""

from __future__ import annotations

import ctypes
import os
import sys
import tempfile
import threading
import weakref
from multiprocessing import context, reduction
from typing import Any

if sys.platform == "win32":
    import msvcrt

_libc: Any = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
_CLOSE_ON_EXEC = 1


def has_memfd() -> bool:
    """Whether anonymous shared memory is available. BATCHWELL_NO_MEMFD=1 makes Linux act like macOS."""
    return _KERNEL_HAS_MEMFD and os.environ.get("BATCHWELL_NO_MEMFD", "0") in ("", "0")


def is_spawning() -> bool:
    """Whether the running pickler is preparing a child process, which can be handed descriptors."""
    return context.get_spawning_popen() is not None


class SharedFile:
    """An anonymous file: a memfd, or else an unlinked temporary file. Map it with `mmap.mmap(file.fd, …)`.

    Forked children inherit it. It can be pickled while `is_spawning()`, and at no other time.
    """

    def __init__(self, purpose: str, fd: int | None = None) -> None:
        if fd is None:
            fd = _create_file(purpose)
        self.fd = fd
        self.purpose = purpose
        self.close = weakref.finalize(self, os.close, fd)
        self.close.atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        if not is_spawning():
            raise TypeError("a SharedFile can be pickled only to start a child process")
        if sys.platform == "win32":
            handle = context.get_spawning_popen().duplicate_for_child(msvcrt.get_osfhandle(self.fd))
            return _attach, (self.purpose, handle)
        return _attach, (self.purpose, reduction.DupFd(self.fd))


def family_file() -> SharedFile:
    """The one file that a training process shares with all workers of all its loaders. It starts empty.

    batchwell's loader makes it before it starts workers and hands it to them, whatever the start method.
    """
    global _family
    with _family_lock:
        if _family is None:
            _family = SharedFile("cache")
        return _family


def join_family(file: SharedFile) -> None:
    """In a spawned process: use the parent's `family_file()`, unless this process has one already."""
    global _family
    with _family_lock:
        if _family is None:
            _family = file


def _attach(purpose: str, handle: Any) -> SharedFile:
    if sys.platform == "win32":
        return SharedFile(purpose, msvcrt.open_osfhandle(handle, os.O_BINARY))
    fd = handle.detach()
    os.set_inheritable(fd, False)
    return SharedFile(purpose, fd)


def _create_file(purpose: str) -> int:
    if has_memfd():
        return _create_memfd(purpose)
    with tempfile.TemporaryFile(prefix=f"batchwell-{purpose}-") as file:
        return os.dup(file.fileno())


def _create_memfd(purpose: str) -> int:
    # Through the C library, since Python as conda builds it has no os.memfd_create.
    fd: int = _libc.memfd_create(f"batchwell-{purpose}".encode(), _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), f"cannot make shared memory: {os.strerror(ctypes.get_errno())}")
    return fd


def _probe_memfd() -> bool:
    try:
        os.close(_create_memfd("probe"))
    except (AttributeError, OSError):  # another system, or a sandbox that forbids the call
        return False
    return True


def _renew_lock() -> None:
    global _family_lock
    _family_lock = threading.Lock()


_KERNEL_HAS_MEMFD = _probe_memfd()
_family: SharedFile | None = None
_family_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
