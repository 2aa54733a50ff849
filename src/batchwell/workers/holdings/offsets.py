"""File handles whose one position several threads would move."""

from __future__ import annotations

import _thread
import functools
import io
import mmap
import multiprocessing.synchronize
import os
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from batchwell.workers.holdings.user_code import reached_by_code
from batchwell.workers.holdings.walk import CACHE_TYPE, Held, first_entries, walk

_LOCKS = (_thread.LockType, type(threading.RLock()), multiprocessing.synchronize.SemLock, threading.Condition)
_NO_GUARDS = ("._instantiation_lock",)  # every fsspec file system has it, and no read takes it
_SAFE_CLASSES = frozenset(["ZipFile", "NpzFile", "_local"])  # the last is `threading.local`
_READERS_METHODS = [
    ("seek", "read"),  # soundfile, and all that imitates a file
    ("getmember", "extractfile"),  # tarfile
    ("setpos", "readframes"),  # wave
    ("grab", "retrieve"),  # OpenCV's VideoCapture
    ("seek", "demux"),  # PyAV
    ("seek", "get_batch"),  # decord
]
_READS_BY_OFFSET = frozenset(["pread", "preadv", "mmap", "memmap"])


class SharedOffset(NamedTuple):
    """A handle that threads would share."""

    place: str
    kind: str
    lock: str | None
    """The place of a lock that may guard it."""


def shared_offset(dataset: Any) -> SharedOffset | None:
    """The first one with no lock beside it, or else the first with one."""
    hides_handles = functools.partial(_hides_handles, _names_of_threads())
    holdings = list(walk(dataset, stops_at=hides_handles, further=reached_by_code))
    handles = [held for held in holdings if _is_read_by_position(held, holdings)]
    found = [SharedOffset(each.place, type(each.item).__name__, _lock_of(each, holdings)) for each in handles]
    return min(found, key=lambda shared: shared.lock is not None, default=None)


def _hides_handles(threads: set[object], item: Any) -> bool:
    """Whether it is a handle itself, or keeps threads apart on those that it holds."""
    kind: type = type(item)
    if _is_safe_class(kind) or _is_reader_class(kind):
        return True
    return issubclass(kind, dict | CACHE_TYPE) and _is_keyed_by(threads, item)


def _is_keyed_by(threads: set[object], mapping: Any) -> bool:
    keys = [key for key, _ in first_entries(mapping)]
    parts = [part for key in keys for part in (key if type(key) is tuple else [key])]
    return not threads.isdisjoint(parts)


def _names_of_threads() -> set[object]:
    names: set[object] = {
        name for each in threading.enumerate() for name in (each, each.ident, each.native_id, each.name)
    }
    return names - {None, os.getpid()}  # the first thread has that number, but all threads would use it


@functools.lru_cache(maxsize=256)
def _is_safe_class(kind: type) -> bool:
    return any(base.__name__ in _SAFE_CLASSES for base in kind.__mro__)


@functools.lru_cache(maxsize=256)
def _is_reader_class(kind: type) -> bool:
    return any(all(hasattr(kind, name) for name in methods) for methods in _READERS_METHODS)


def _is_read_by_position(held: Held, holdings: list[Held]) -> bool:
    try:
        return _has_offset(held.item) and not (_is_only_a_descriptor(held, holdings) or _is_only_bytes(held))
    except ValueError:  # another thread has just closed it
        return False


def _has_offset(item: Any) -> bool:
    """Whether it is open for reading, and reads go by its position."""
    kind: type = type(item)
    if not _is_reader_class(kind) or getattr(item, "closed", False) is True:
        return False
    if any(item is stream for stream in (sys.stdin, sys.stdout, sys.stderr)):
        return False
    if isinstance(item, mmap.mmap):
        return item.tell() != 0  # slices and arrays over it leave that alone
    if isinstance(item, io.IOBase):
        return item.readable() and item.seekable()  # sockets and pipes belong to clients of their own
    mode = getattr(item, "mode", "r")
    return not isinstance(mode, str) or "r" in mode or "+" in mode


def _is_only_bytes(held: Held) -> bool:
    """One of a list of buffers that is still unread, as `getvalue` leaves it."""
    return isinstance(held.item, io.BytesIO) and held.parent is not held.holder and held.item.tell() == 0


def _is_only_a_descriptor(held: Held, holdings: list[Held]) -> bool:
    """A file that has not been read, held by a class or by code that maps files or reads by offset."""
    if not isinstance(held.item, io.BufferedReader | io.BufferedRandom | io.FileIO) or held.holder is None:
        return False
    if held.item.tell() != 0:
        return False
    kind: type = type(held.holder.item)
    is_held_by_code = issubclass(kind, types.FunctionType | CACHE_TYPE | type)
    if is_held_by_code:  # which may hand it to any function
        return any(_names_a_read_by_offset(each.item) for each in holdings)
    return _reads_by_offset(kind)


@functools.lru_cache(maxsize=256)
def _reads_by_offset(kind: type) -> bool:
    return any(_names_a_read_by_offset(member) for base in kind.__mro__ for member in vars(base).values())


def _names_a_read_by_offset(item: Any) -> bool:
    return type(item) is types.FunctionType and not _READS_BY_OFFSET.isdisjoint(item.__code__.co_names)


def _lock_of(held: Held, holdings: list[Held]) -> str | None:
    """The place of a lock that one of the objects or modules on the way to it also holds."""
    scopes = {_scope_of(holder) for holder in _holders_of(held)}
    locks = (each for each in holdings if issubclass(type(each.item), _LOCKS))
    places = (lock.place for lock in locks if lock.holder is not None and _scope_of(lock.holder) in scopes)
    return next((place for place in places if not place.endswith(_NO_GUARDS)), None)


def _scope_of(holder: Held) -> int:
    """The functions of one module hold its variables together."""
    if type(holder.item) is types.FunctionType:
        return id(holder.item.__globals__)
    return id(holder.item)


def _holders_of(held: Held) -> Iterator[Held]:
    holder = held.holder
    while holder is not None:
        yield holder
        holder = holder.holder
