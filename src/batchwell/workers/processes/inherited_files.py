"""Open files under fork: each worker gets its own offset in them, and none can damage an HDF5 file."""

from __future__ import annotations

import contextlib
import io
import itertools
import logging
import os
import stat
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from batchwell.base.errors import warn

_MOST_INSPECTED = 2000
_FIRST_ITEMS = 32
_ADVICE = "Open it read-only ({}), or open it inside the worker."


class OpenFile(NamedTuple):
    fd: int
    flags: int
    position: int
    inode: int


def survey_open_files(dataset: Any) -> tuple[list[OpenFile], list[str]]:
    """In the trainer: the files that workers should open anew, and a warning for each writable handle."""
    held_writable, warnings = set(), []
    for place, item in held_objects(dataset):
        if (problem := writable_handle(item)) is not None:
            warnings.append(f"{place} is {problem[0]}, and workers share it. {_ADVICE.format(problem[1])}")
            if isinstance(item, io.IOBase) and item.readable():
                held_writable.add(item.fileno())
    if sys.platform != "linux":
        return [], warnings
    import fcntl

    files, hdf5_writers = [], _hdf5_writers()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own descriptor, or one that a thread has closed
            facts, flags = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
            if (facts.st_dev, facts.st_ino) in hdf5_writers:
                flags &= ~os.O_ACCMODE  # HDF5 flushes while it reads, and would do so from every worker
            if stat.S_ISREG(facts.st_mode) and (flags & os.O_ACCMODE == os.O_RDONLY or fd in held_writable):
                files.append(OpenFile(fd, flags, os.lseek(fd, 0, os.SEEK_CUR), facts.st_ino))
    return files, warnings


def reopen(files: list[OpenFile]) -> None:
    """In a forked worker. Going through /proc also finds files that were renamed or deleted."""
    for file in files:
        try:
            if os.fstat(file.fd).st_ino != file.inode or file.fd == 0:
                continue
        except OSError:
            continue  # closed since the survey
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


def writable_handle(item: Any) -> tuple[str, str] | None:
    """(what it is, how to open it read-only) if `item` is a handle that is open for writing."""
    kind = type(item)
    if kind.__module__.startswith("h5py") and hasattr(kind, "file") and item and item.file.mode != "r":
        return f"an HDF5 file open for writing ({item.file.filename})", 'mode "r"'
    if is_lmdb_environment(item):
        with contextlib.suppress(sys.modules["lmdb"].Error):  # it is closed
            if not item.flags()["readonly"]:
                return f"an LMDB database open for writing ({item.path()})", "readonly=True, lock=False"
    if isinstance(item, io.IOBase):
        with contextlib.suppress(OSError, ValueError):  # closed, or not a file of the system's
            if item.writable() and item.fileno() > 2 and stat.S_ISREG(os.fstat(item.fileno()).st_mode):
                return f"a file open for writing ({getattr(item, 'name', item)})", 'mode "rb"'
    return None


def is_lmdb_environment(item: Any) -> bool:
    return type(item) is getattr(sys.modules.get("lmdb"), "Environment", None)


def held_objects(dataset: Any) -> Iterator[tuple[str, Any]]:
    """A bounded walk over what a dataset holds, nearest first, with the expression that leads to each."""
    pending, seen = [("dataset", dataset)], {id(dataset)}
    for place, item in pending:
        yield place, item
        if isinstance(item, types.ModuleType | type | logging.Logger | io.IOBase):
            continue
        parts: Iterator[tuple[str, Any]]
        if type(item) in (list, tuple):
            parts = ((f"{place}[{number}]", part) for number, part in enumerate(item[:_FIRST_ITEMS]))
        elif isinstance(item, dict):
            first = itertools.islice(dict.items(item), _FIRST_ITEMS)
            parts = ((f"{place}[{key!r}]", part) for key, part in first)
        elif type(item).__dictoffset__ and not type(item).__module__.startswith("h5py"):
            parts = ((f"{place}.{name}", part) for name, part in list(getattr(item, "__dict__", {}).items()))
        else:
            continue
        for entry in parts:
            plain = type(entry[1]) in (str, bytes, int, float, bool, type(None))
            is_proxy = not plain and _is_proxy(entry[1])
            if not (plain or is_proxy) and id(entry[1]) not in seen and len(pending) < _MOST_INSPECTED:
                seen.add(id(entry[1]))
                pending.append(entry)


def _is_proxy(item: Any) -> bool:
    """Merely asking such an object for its class can raise, or run the user's code."""
    kind = type(item)
    return isinstance(kind.__getattribute__, types.FunctionType) or kind in weakref.ProxyTypes


def _hdf5_writers() -> set[tuple[int, int]]:
    h5py, found = sys.modules.get("h5py"), set()
    for file in (
        h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_DATASET | h5py.h5f.OBJ_GROUP)
        if h5py
        else ()
    ):
        with contextlib.suppress(OSError, ValueError, RuntimeError, TypeError):  # no file on disk behind it
            file = h5py.h5i.get_file_id(file)  # type: ignore[union-attr]
            if file.get_intent() & h5py.h5f.ACC_RDWR:  # type: ignore[union-attr]
                facts = os.stat(file.name)
                found.add((facts.st_dev, facts.st_ino))
    return found
