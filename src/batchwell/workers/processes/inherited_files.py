"""Open files under fork: each worker gets its own offset in them, and none can damage an HDF5 file."""

from __future__ import annotations

import contextlib
import io
import os
import stat
import sys
from typing import Any, NamedTuple

from batchwell.base.errors import warn
from batchwell.workers.holdings.walk import held_objects


class OpenFile(NamedTuple):
    """A descriptor of the trainer's, and how a worker should have it."""

    fd: int
    flags: int
    position: int
    inode: int


class WritableHandle(NamedTuple):
    """What to tell the user about a handle that is open for writing."""

    description: str
    read_only_arguments: str

    @property
    def advice(self) -> str:
        """What to change."""
        return f"Open it read-only ({self.read_only_arguments}), or open it inside the worker."


def survey_open_files(dataset: Any) -> tuple[list[OpenFile], list[str]]:
    """In the trainer: the files that workers should open anew, and a warning for each writable handle."""
    read_and_written, warnings = set(), []
    for place, item in held_objects(dataset):
        if (handle := writable_handle(item)) is not None:
            warnings.append(f"{place} is {handle.description}, and workers share it. {handle.advice}")
            if isinstance(item, io.IOBase) and item.readable():
                read_and_written.add(item.fileno())
    return _files_to_reopen(read_and_written), warnings


def reopen(files: list[OpenFile]) -> None:
    """In a forked worker. Going through /proc also finds files that were renamed or deleted."""
    for file in files:
        if file.fd == 0 or not _is_still_open(file):  # 0 is standard input
            continue
        kept_flags = file.flags & (os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | getattr(os, "O_DIRECT", 0))
        try:
            fresh = os.open(f"/proc/self/fd/{file.fd}", kept_flags)
        except OSError as error:  # it was opened with rights that this process no longer has
            name = os.readlink(f"/proc/self/fd/{file.fd}")
            warn(f"Workers share one offset in {name} ({error.strerror}). The dataset must not read it.")
            continue
        os.lseek(fresh, file.position, os.SEEK_SET)
        os.dup2(fresh, file.fd, os.get_inheritable(file.fd))
        os.close(fresh)


def writable_handle(item: Any) -> WritableHandle | None:
    """None unless `item` is a handle that is open for writing."""
    kind = type(item)
    is_hdf5 = kind.__module__.startswith("h5py") and hasattr(kind, "file")
    if is_hdf5 and item and item.file.mode != "r":  # a closed one is false
        return WritableHandle(f"an HDF5 file open for writing ({item.file.filename})", 'mode "r"')
    if is_lmdb_environment(item):
        with contextlib.suppress(sys.modules["lmdb"].Error):  # it is closed
            if not item.flags()["readonly"]:
                description = f"an LMDB database open for writing ({item.path()})"
                return WritableHandle(description, "readonly=True, lock=False")
    if isinstance(item, io.IOBase):
        with contextlib.suppress(OSError, ValueError):  # closed, or not a file of the system's
            if item.writable() and item.fileno() > 2 and stat.S_ISREG(os.fstat(item.fileno()).st_mode):
                return WritableHandle(f"a file open for writing ({getattr(item, 'name', item)})", 'mode "rb"')
    return None


def is_lmdb_environment(item: Any) -> bool:
    """Without importing lmdb."""
    return type(item) is getattr(sys.modules.get("lmdb"), "Environment", None)


def _files_to_reopen(read_and_written: set[int]) -> list[OpenFile]:
    """Every regular file that this process reads. Others that it writes, such as logs, keep one offset."""
    if sys.platform != "linux":
        return []
    import fcntl

    files, hdf5_writers = [], _hdf5_writers()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own descriptor, or one that a thread has closed
            facts, flags = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
            if (facts.st_dev, facts.st_ino) in hdf5_writers:
                flags &= ~os.O_ACCMODE  # HDF5 flushes while it reads, and would do so from every worker
            is_read = flags & os.O_ACCMODE == os.O_RDONLY or fd in read_and_written
            if is_read and stat.S_ISREG(facts.st_mode):
                files.append(OpenFile(fd, flags, os.lseek(fd, 0, os.SEEK_CUR), facts.st_ino))
    return files


def _is_still_open(file: OpenFile) -> bool:
    try:
        return os.fstat(file.fd).st_ino == file.inode
    except OSError:
        return False


def _hdf5_writers() -> set[tuple[int, int]]:
    """The device and inode of each file that HDF5 has open for writing."""
    h5py = sys.modules.get("h5py")
    if h5py is None:
        return set()
    found = set()
    for opened in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_DATASET | h5py.h5f.OBJ_GROUP):
        with contextlib.suppress(OSError, ValueError, RuntimeError, TypeError):  # no file on disk behind it
            file = h5py.h5i.get_file_id(opened)
            if file.get_intent() & h5py.h5f.ACC_RDWR:
                facts = os.stat(file.name)
                found.add((facts.st_dev, facts.st_ino))
    return found
