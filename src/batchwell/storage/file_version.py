"""One version of a file, and the few handles on it that this process keeps open."""

from __future__ import annotations

import os
import stat
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from batchwell.base.errors import DataError
from batchwell.hdf5.library import find, open_h5
from batchwell.storage.mapped_file import FileMapping

T = TypeVar("T")
AnyPath = str | os.PathLike[str]


class MissingFile(DataError, FileNotFoundError):
    """Also what code written for h5py catches."""


@dataclass(frozen=True, slots=True)
class FileVersion:
    """A file as it was at one moment. Offsets, indexes and cached chunks hold for one version only."""

    path: str
    inode: int
    size: int
    modified_ns: int
    changed_ns: int
    options: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """For `h5py.File`."""

    @classmethod
    def of(cls, path: AnyPath, **options: Any) -> FileVersion:
        path = absolute(path)
        status = _status(path)
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{path}: not an HDF5 file, but a folder or a device")
        # A write within the file system's current clock tick would go unnoticed, so let that tick pass.
        tick = 2.0 if status.st_ctime_ns % 10**9 == 0 else 0.011
        if 0 <= (age := time.time() - status.st_mtime) < tick:
            time.sleep(tick - age)
            status = _status(path)
        return cls(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, options)

    def check(self, name: str) -> None:
        """Raise unless the path still holds this version. Called after a read, it vouches for that read."""
        try:
            now = os.stat(self.path)
        except OSError as error:
            raise DataError(f"{self.path}: {name}: the file is gone ({error.strerror})") from None
        if now.st_mtime_ns == self.modified_ns and now.st_size == self.size and now.st_ino == self.inode:
            return
        if now.st_ino != self.inode:
            change = "replaced"
        elif self.options.get("swmr"):
            return  # its writer is expected to append
        elif now.st_size != self.size:
            change = f"{'truncated' if now.st_size < self.size else 'grown'} to {now.st_size} bytes"
        else:
            change = "modified"
        raise DataError(
            f"{self.path}: {name}: the file has changed since it was opened: it was {change}. "
            "Open it again to read what it holds now."
        )


class OpenFile:
    """A descriptor and an h5py handle, each made on first use and closed with this object."""

    def __init__(self, version: FileVersion) -> None:
        self.version = version
        self._objects: Recent[Any] = Recent(32)
        self.is_cold = True
        self._fd = -1
        self._h5: Any = None

    @property
    def fd(self) -> int:
        if self._fd < 0:
            self._fd = self._open()
            weakref.finalize(self, os.close, self._fd).atexit = False
        return self._fd

    def h5(self) -> Any:
        if not self._h5:
            self._h5 = open_h5(self.version.path, **self.version.options)
        return self._h5

    def find(self, name: str) -> Any:
        """An h5py object, kept open so that its chunk cache lasts."""
        return self._objects.get(name, lambda: find(self.h5(), name, self.version.path))

    def forget(self, name: str) -> None:
        self._objects.drop(name)

    def _open(self) -> int:
        try:
            fd = os.open(self.version.path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise DataError(f"{self.version.path}: {error.strerror}") from None
        if os.fstat(fd).st_ino != self.version.inode:
            os.close(fd)
            raise DataError(f"{self.version.path}: the file was replaced since it was opened")
        return fd


def opened(version: FileVersion) -> OpenFile:
    """Hold the result while reading: the pool may drop it at any time, and the last holder closes it."""
    file = _open_files.get(version.path, lambda: OpenFile(version))
    held = file.version
    if held is version or (held == version and (held.options.get("swmr") or not version.options.get("swmr"))):
        return file
    # HDF5 shares what it knows among all opens of an inode, so the other version's handle must go first.
    _open_files.drop(version.path)
    return OpenFile(version)


def mapped(version: FileVersion) -> FileMapping | None:
    def make() -> FileMapping | None:
        file = opened(version)
        return FileMapping.of(file.fd, version.size)

    return _mappings.get(version, make)


def release(versions: Iterable[FileVersion]) -> None:
    """Close this process's handles on these files. Whoever still reads them opens them again."""
    for version in versions:
        _open_files.drop(version.path)
        _mappings.drop(version)


def absolute(path: AnyPath) -> str:
    """Unlike `os.path.abspath`, this leaves `link/..` to mean what it means to the system."""
    path = os.fsdecode(path)
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


class Recent(Generic[T]):
    """The values used last, at most `limit` of them. Lock-free, so safe across threads and forks."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._values: OrderedDict[Hashable, T] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        try:
            self._values.move_to_end(key)
            return self._values[key]
        except KeyError:
            pass
        value = self._values[key] = make()
        try:
            while len(self._values) > self._limit:
                self._values.popitem(last=False)
        except KeyError:
            pass  # another thread emptied it
        return value

    def drop(self, key: Hashable) -> None:
        self._values.pop(key, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self._limit,)


def _status(path: str) -> os.stat_result:
    try:
        return os.stat(path)
    except FileNotFoundError:
        raise MissingFile(f"{path}: no such file") from None
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}") from None


def _most_open_files() -> int:
    """Each takes up to two descriptors: together a quarter of the process's limit."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 512
    return max(2, min(limit // 8, 128)) if limit > 0 else 128


_open_files: Recent[OpenFile] = Recent(_most_open_files())
_mappings: Recent[FileMapping | None] = Recent(8192)  # these need no descriptor
