"""The few files that this process keeps open, however many its sources read.

Sources reach them through `FileVersion.opened` and `FileVersion.mapped`.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from batchwell.base.errors import DataError
from batchwell.storage.mapped_file import MappedFile
from batchwell.storage.recent import Recent
from batchwell.storage.url import Url

Handle = TypeVar("Handle")

# Without blocking, or a pipe that took the file's place would hang us.
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
_MOST_OPEN_FILES = 128
_MOST_MAPPED_FILES = 8192  # these need no descriptor


class OpenFile:
    """A descriptor and a library's handle on one file. Each is made on first use, and closed with this."""

    def __init__(self, path: str, stamp: Hashable) -> None:
        self.path = path
        self.stamp = stamp
        """Tells this file from others that the path held earlier, or will hold later."""
        self.is_cold = True
        """Whether the last reads had to wait for the device."""
        self._fd: int | None = None
        self._handle: Any = None

    @property
    def fd(self) -> int:
        """A read-only descriptor. Read it by offset, since threads and forked workers share it."""
        if self._fd is None:
            try:
                fd = os.open(self.path, _OPEN_FLAGS)
            except OSError as error:
                raise DataError(f"{self.path}: {error.strerror}") from None
            weakref.finalize(self, os.close, fd).atexit = False
            self._fd = fd
        return self._fd

    def handle(self, make: Callable[[], Handle]) -> Handle:
        """The handle of the library that knows the file's format. `make` is called for the first."""
        if self._handle is None:
            if not isinstance(self.path, Url):
                _ = self.fd  # so that `status` can tell which file the library reads
            self._handle = make()
        return self._handle  # type: ignore[no-any-return]

    def status(self) -> os.stat_result | None:
        """Of the file that is open, which may have left the path. None if none is, or it no longer exists."""
        if self._fd is None:
            return None
        try:
            return os.fstat(self._fd)
        except OSError:  # deleted on a network file system, where reads fail too
            return None


def opened(path: str, stamp: Hashable) -> OpenFile:
    """Hold the result while reading: the pool may drop it at any time, and the last holder closes it."""
    file = _open_files.get(path, lambda: OpenFile(path, stamp))
    if file.stamp == stamp:
        return file
    # A library may share what it knows among all opens of an inode, as HDF5 does. So the other goes first.
    _open_files.drop(path)
    return OpenFile(path, stamp)


def mapped(path: str, stamp: Hashable, size: int) -> MappedFile | None:
    """The file's first `size` bytes as a mapping, or None where the system does not allow one."""

    def make() -> MappedFile | None:
        file = opened(path, stamp)
        return MappedFile.of(file.fd, size)

    return _mapped_files.get((path, stamp), make)


def close(path: str, stamp: Hashable) -> None:
    """Give up this process's handles on a file. Whoever still reads it opens it again."""
    _open_files.drop(path)
    _mapped_files.drop((path, stamp))


def _most_open_files() -> int:
    """Each takes up to two descriptors: together a quarter of the process's limit."""
    if not hasattr(os, "sysconf"):
        return _MOST_OPEN_FILES // 2  # Windows allows 512
    limit = os.sysconf("SC_OPEN_MAX")
    if limit <= 0:  # unlimited
        return _MOST_OPEN_FILES
    return max(2, min(limit // 8, _MOST_OPEN_FILES))


_open_files: Recent[OpenFile] = Recent(_most_open_files())
_mapped_files: Recent[MappedFile | None] = Recent(_MOST_MAPPED_FILES)
