"""Decoded chunks, shared by a training process and all its workers, under one bound.

The cache is a ring in the family's anonymous file, with a hash table in front. A place in the ring is
named by a *stamp*, lap and position, and the *head* is the next stamp to be given out.

- A writer moves the head, writes key and bytes, and only then enters the stamp in the table, with one
  store. So an entry that was not finished cannot be found.
- A reader takes no lock. It copies, then checks that the head has not come round to its stamp.
- Writers use the kernel's record locks, which die with their process, and never wait long for one. The
  lock on an entry's bytes keeps a writer that was stopped for a lap from spoiling a newer entry.
"""

from __future__ import annotations

import contextlib
import itertools
import mmap
import multiprocessing
import os
import re
import struct
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.memory.limits import local_ranks, memory_limit
from batchwell.memory.shared_file import SharedFile, family_file, is_spawning, join_family

if sys.platform != "win32":
    import fcntl

Numbers = npt.NDArray[np.int64]

UNIT = 64  # bytes: entries are aligned to this, and start with one unit that holds their key
_LAP = 1 << 34  # in units: the largest ring is 1 TiB
_HEAD, _BOUND, _LAPPED, _WARNED = range(4)  # the words of the header
_HEADER_BYTES = 1 << 16
_MOST_SLOTS = 1 << 23
_RING_START = _HEADER_BYTES + 8 * _MOST_SLOTS  # the file is sparse: only what is used takes memory
_WAYS = 4
_SMALLEST = 1 << 16


def cache_size() -> int:
    """The most bytes that the shared cache of decoded chunks may take."""
    fd = family_file().fd
    if sys.platform != "win32" and (word := os.pread(fd, 8, 8 * _BOUND)).strip(b"\0"):
        return int.from_bytes(word, sys.byteorder) - 1
    if chosen := os.environ.get("BATCHWELL_HDF5_CACHE_SIZE"):
        try:
            return _allowed(chosen)
        except ValueError as error:
            raise ValueError(f"BATCHWELL_HDF5_CACHE_SIZE: {error}") from None
    return _allowed(memory_limit() // 4 // local_ranks())


def set_cache_size(size: int | str) -> None:
    """Empty the cache and bound it anew, in this process and all its workers: bytes, or "512M", "8G".

    0 turns it off. More than half of this rank's share of the memory limit is cut to that.
    """
    bound = _allowed(size)
    if sys.platform != "win32" and not _configure(family_file().fd, bound, replace=True):
        raise TimeoutError("a stopped process holds the lock of the HDF5 chunk cache")


class ChunkCache:
    """This process's view of the cache at one bound. A key is (token of a dataset, number of a chunk)."""

    def __init__(self, fd: int, bound: int) -> None:
        self._fd = fd
        self.bound = bound
        self._slot_count = min(bound // 1024, _MOST_SLOTS)
        self._units = (bound - 8 * self._slot_count - 3 * mmap.PAGESIZE) // UNIT
        self._memory = mmap.mmap(fd, _RING_START + bound)
        self._header = memoryview(self._memory)[:32].cast("q")
        self._slots = np.ndarray(self._slot_count, np.int64, self._memory, _HEADER_BYTES)
        self._keys = np.ndarray(self._units, np.int64, self._memory, _RING_START, (UNIT,))
        self._tags = np.ndarray(self._units, np.int64, self._memory, _RING_START + 8, (UNIT,))

    def fits(self, size: int) -> bool:
        return size + 2 * UNIT <= self._units * UNIT

    def find(self, token: tuple[int, int], numbers: Numbers) -> Numbers:
        """The stamp of each chunk, or 0. What is read at a stamp counts only if it stays `intact`."""
        stamps = self._probe(token, numbers, 0)
        for way in range(1, _WAYS):
            if stamps.all():
                break
            missing = np.flatnonzero(stamps == 0)
            stamps[missing] = self._probe(token, numbers[missing], way)
        return stamps

    def entries(self, shape: tuple[int, ...], dtype: Any) -> npt.NDArray[Any]:
        """The ring as an array whose `[position(stamp)]` is that stamp's chunk. Never `take` on it."""
        strides = [np.dtype(dtype).itemsize]
        for extent in reversed(shape):
            strides.insert(0, strides[0] * extent)
        count = self._units - -(-strides[0] // UNIT)
        return np.ndarray((count, *shape), dtype, self._memory, _RING_START + UNIT, (UNIT, *strides[1:]))

    @staticmethod
    def position(stamps: Any) -> Any:
        return stamps & (_LAP - 1)

    def intact(self, stamps: Any) -> Any:
        return stamps >= self._header[_HEAD] - _LAP

    def put(self, token: tuple[int, int], number: int, chunk: Any) -> None:
        """Keep a chunk's bytes, unless that would mean waiting for another process."""
        self.put_parts(token, number, len(chunk), [chunk])

    def put_parts(self, token: tuple[int, int], number: int, size: int, parts: Iterable[Any]) -> None:
        with _writing:
            stamp = self._reserve(1 + -(-size // UNIT))
            at = start = _RING_START + self.position(stamp) * UNIT
            with _lock(self._fd, start, UNIT + size, tries=1 if stamp else 0) as locked:
                if not locked or not self.intact(stamp):
                    return
                for part in itertools.chain([struct.pack("qq48x", token[0] ^ number, token[1])], parts):
                    if not _write(self._fd, part, at):
                        return
                    at += len(part)
        slots = [(_first_slot(token, way) + number) % self._slot_count for way in range(_WAYS)]
        free = next((slot for slot in slots if not self.intact(self._slots[slot])), None)
        self._slots[min(slots, key=self._slots.__getitem__) if free is None else free] = stamp

    def claim(self, token: tuple[int, int]) -> contextlib.AbstractContextManager[bool]:
        """Gives True to one process at a time, so that a long entry is not written twice."""
        return _lock(self._fd, (1 << 61) + token[0], 1, tries=1)

    @property
    def is_current(self) -> bool:
        return bool(self._header[_BOUND] == self.bound + 1)

    @property
    def has_overflowed(self) -> bool:
        return bool(self._header[_LAPPED])

    @property
    def is_half_empty(self) -> bool:
        return not self.has_overflowed and self.position(self._header[_HEAD]) < self._units // 2

    def _probe(self, token: tuple[int, int], numbers: Numbers, way: int) -> Numbers:
        stamps = self._slots.take(numbers + _first_slot(token, way) % self._slot_count, mode="wrap")
        positions = np.minimum(stamps & (_LAP - 1), self._units - 1)
        found = self._keys[positions] == numbers ^ token[0]
        found &= self._tags[positions] == token[1]
        found &= self.intact(stamps)
        return stamps * found if self.is_current else np.zeros_like(stamps)

    def _reserve(self, units: int) -> int:
        with _head_lock(self._fd, tries=20) as locked:
            if not locked or not self.is_current:
                return 0
            stamp: int = self._header[_HEAD]
            if self.position(stamp) + units > self._units:
                stamp += _LAP - self.position(stamp)
                self._header[_LAPPED] = 1
            self._header[_HEAD] = stamp + units
            return stamp


def shared_cache() -> ChunkCache | None:
    """The cache at its present bound; None if it is off."""
    global _view
    if _view is None or not _view.is_current:
        _view, fd = None, family_file().fd
        if sys.platform != "win32" and (bound := cache_size()) and _configure(fd, bound, replace=False):
            with contextlib.suppress(OSError, ValueError):  # no address space left, or resized just now
                _view = ChunkCache(fd, bound)
    return _view


def claim_warning() -> bool:
    """True for the first caller in the family since the bound was set."""
    if sys.platform == "win32":
        return False
    fd = family_file().fd
    with _writing, _head_lock(fd, tries=20) as locked:
        first = locked and not os.pread(fd, 1, 8 * _WARNED).strip(b"\0")
        return first and os.pwrite(fd, b"\1", 8 * _WARNED) == 1


class CacheTicket:
    """Held by a source, so that its workers share this process's cache under any loader and start method."""

    def __init__(self, family: SharedFile | None = None) -> None:
        if family is not None:
            join_family(family)
        elif not getattr(multiprocessing.current_process(), "_inheriting", False):
            family_file()  # not while a spawned child imports the script: its parent's is on the way

    def __reduce__(self) -> tuple[Any, ...]:
        return CacheTicket, (family_file(),) if is_spawning() else ()


def _configure(fd: int, bound: int, replace: bool) -> bool:
    with _writing, _head_lock(fd, tries=20_000 if replace else 200) as locked:
        if not locked:
            return False
        head, current = struct.unpack("qq", os.pread(fd, 16, 0).ljust(16, b"\0"))
        if current and not replace:
            return True
        if os.fstat(fd).st_size < _RING_START + bound:
            os.ftruncate(fd, _RING_START + bound)  # never smaller: others have it mapped
        size = 0 if current else _HEADER_BYTES
        with mmap.mmap(fd, size) as memory, memoryview(memory) as whole, whole[:32].cast("q") as header:
            header[_BOUND] = 0
            header[_HEAD] = (head // _LAP + 3) * _LAP  # every stamp so far is now out of date
            if current:
                header[_LAPPED] = header[_WARNED] = 0
                with contextlib.suppress(AttributeError, OSError):  # only Linux takes the pages back
                    memory.madvise(mmap.MADV_REMOVE, _HEADER_BYTES)
            header[_BOUND] = bound + 1
    return True


def _head_lock(fd: int, tries: int) -> contextlib.AbstractContextManager[bool]:
    return _lock(fd, 0, 1, tries)


@contextlib.contextmanager
def _lock(fd: int, start: int, length: int, tries: int) -> Iterator[bool]:
    for attempt in range(tries):
        if attempt:
            time.sleep(20e-6)
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, length, start)
        except (BlockingIOError, PermissionError):
            continue
        try:
            yield True
        finally:
            fcntl.lockf(fd, fcntl.LOCK_UN, length, start)
        return
    yield False


def _write(fd: int, part: Any, offset: int) -> bool:
    # Written, not mapped: that spares the page faults, and a full disk is an error and not SIGBUS.
    try:
        return os.pwrite(fd, part, offset) == len(part)
    except OSError:
        return False  # no room: the reader has its bytes all the same


def _first_slot(token: tuple[int, int], way: int) -> int:
    """A dataset's chunks take consecutive slots, from a different start in each way."""
    return token[0] + way * token[1]


def _allowed(size: int | str) -> int:
    parsed = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT]?)(?:I?B)?", str(size).strip().upper())
    if not parsed:
        raise ValueError(f"{size!r} is not a cache size: give bytes, or a size such as '512M' or '8G'")
    wanted = int(float(parsed[1]) * 1024 ** " KMGT".index(parsed[2] or " "))
    allowed = min(wanted, memory_limit() // 2 // local_ranks(), (_LAP - 1) * UNIT)
    return allowed if allowed >= _SMALLEST else 0


def _renew_lock() -> None:
    global _writing
    _writing = threading.Lock()


_view: ChunkCache | None = None
_writing = threading.Lock()  # record locks do not keep the threads of one process apart
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
CacheTicket()  # workers that torch's loader forks may be the first to open a file
