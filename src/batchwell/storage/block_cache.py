"""Blocks that a training process and all its workers share, under one bound.

They are HDF5's decoded chunks, Parquet's decoded row groups, and remote bytes that several batches need.

The cache is a ring in the family's anonymous file, with a hash table in front. A place in the ring is
named by a *stamp*, lap and position, and the *head* is the next stamp to be given out.

- A writer moves the head, writes key and bytes, and only then enters the stamp in the table, with one
  store. So an entry that was not finished cannot be found.
- A reader takes no lock. It copies, then checks that the head has not come round to its stamp.
- Writers use the kernel's record locks, which die with their process, and never wait long for one. The
  lock on an entry's bytes keeps a writer that was stopped for a lap from spoiling a newer entry.
- The head steps over an entry that is still in use, and gives it the stamp of the new lap. Otherwise a window
  of blocks that fits the cache would be decoded twice: the blocks are not done in the order that they came.
"""

from __future__ import annotations

import contextlib
import itertools
import mmap
import multiprocessing
import os
import struct
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from batchwell.base.scope import derive_seed
from batchwell.memory.limits import memory_of_rank
from batchwell.memory.shared_file import SharedFile, family_file, is_spawning, join_family
from batchwell.memory.sizes import parse_size

if sys.platform != "win32":
    import fcntl

Numbers = npt.NDArray[np.int64]
Stamps = TypeVar("Stamps", int, Numbers)
Buffer = bytes | bytearray | memoryview | npt.NDArray[np.uint8]
Token = tuple[int, int]
"""The name of one version of one dataset, from `token_of`."""

UNIT = 64  # bytes: entries are aligned to this, and start with one unit that holds their key
_LAP = 1 << 34  # in units: the largest ring is 1 TiB
# The header's words. _BOUND is one more, or 0 if unset. An entry that was last used after _IDLE is in use.
_HEAD, _BOUND, _LAPPED, _WARNED, _IDLE = range(5)
_HEADER_USED, _HEADER_BYTES = 8 * (_IDLE + 1), 1 << 16
_MOST_SLOTS = 1 << 23
_USES_START = _HEADER_BYTES + 8 * _MOST_SLOTS
_RING_START = _USES_START + 8 * _MOST_SLOTS  # the file is sparse: only what is used takes memory
_WAYS = 4  # slots in which a block may be entered
_SMALLEST = 1 << 16  # bytes: a smaller bound turns the cache off
_KEY = struct.Struct("qqqqq24x")  # two words of key; the entry's position, its length in units, and its slot
_IDLE_SHARES = (
    1 / 10,
    1 / 2,
)  # of the entries, which a lap may overwrite: as a rule, and if that gave no room
_CLAIMS = 1 << 61  # claims lock bytes from here on, far past the end of the file


def cache_size() -> int:
    """The most bytes that the workers' shared cache of chunks, row groups and remote bytes may take."""
    if (bound := _bound_in_force()) is not None:
        return bound
    if chosen := os.environ.get("BATCHWELL_HDF5_CACHE_SIZE"):
        try:
            return _allowed(chosen)
        except ValueError as error:
            raise ValueError(f"BATCHWELL_HDF5_CACHE_SIZE: {error}") from None
    return _allowed(memory_of_rank() // 4)


def set_cache_size(size: int | str) -> None:
    """Empty the cache and bound it anew, in this process and all its workers: bytes, or "512M", "8G".

    0 turns it off. More than half of this rank's share of the memory limit is cut to that.
    """
    bound = _allowed(size)
    if sys.platform != "win32" and not _configure(family_file().fd, bound, replace=True):
        raise TimeoutError("a stopped process holds the lock of the HDF5 chunk cache")


def token_of(*parts: str) -> Token:
    """The token of the dataset that these parts name. They must include its files' versions."""
    digest = derive_seed(*parts)
    return digest >> 68, digest & (2**60 - 1) | 1


class BlockCache:
    """This process's view of the cache at one bound. A key is (token of a dataset, number of a block)."""

    def __init__(self, fd: int, bound: int) -> None:
        self._fd = fd
        self.bound = bound
        self._slot_count = min(bound // 1024, _MOST_SLOTS)
        self._units = (bound - 16 * self._slot_count - 4 * mmap.PAGESIZE) // UNIT
        self._memory = mmap.mmap(fd, _RING_START + bound)
        self._header = memoryview(self._memory)[:_HEADER_USED].cast("q")
        self._slots = np.ndarray(self._slot_count, np.int64, self._memory, _HEADER_BYTES)
        self._last_uses = np.ndarray(self._slot_count, np.int64, self._memory, _USES_START)
        self._keys = np.ndarray(self._units, np.int64, self._memory, _RING_START, (UNIT,))
        self._tags = np.ndarray(self._units, np.int64, self._memory, _RING_START + 8, (UNIT,))
        self._positions = np.ndarray(self._units, np.int64, self._memory, _RING_START + 16, (UNIT,))

    def fits(self, size: int) -> bool:
        """Whether a block of `size` bytes can be kept at all."""
        return size + 2 * UNIT <= self._units * UNIT

    def find(self, token: Token, numbers: Numbers) -> Numbers:
        """The stamp of each block, or 0. What is read at a stamp counts only if it stays `intact`."""
        stamps = self._probe(token, numbers, 0)
        for way in range(1, _WAYS):
            if stamps.all():
                break
            missing = np.flatnonzero(stamps == 0)
            stamps[missing] = self._probe(token, numbers[missing], way)
        return stamps

    def entries(self, shape: tuple[int, ...], dtype: npt.DTypeLike) -> npt.NDArray[Any]:
        """The ring as an array whose `[position(stamp)]` is that stamp's block. Never `take` on it."""
        strides = [np.dtype(dtype).itemsize]
        for extent in reversed(shape):
            strides.insert(0, strides[0] * extent)
        count = self._units - _units_for(strides[0])
        return np.ndarray((count, *shape), dtype, self._memory, _RING_START + UNIT, (UNIT, *strides[1:]))

    @staticmethod
    def position(stamps: Stamps) -> Stamps:
        """Where in the ring each stamp lies, in units."""
        return stamps & (_LAP - 1)

    def intact(self, stamps: int | Numbers) -> Any:
        """For each stamp, whether the head has yet to come round to it."""
        return stamps >= self._header[_HEAD] - _LAP

    def put(self, token: Token, number: int, block: Buffer) -> None:
        """Keep a block's bytes, unless that would mean waiting for another process."""
        self.put_parts(token, number, len(block), [block])

    def put_parts(self, token: Token, number: int, size: int, parts: Iterable[Buffer]) -> None:
        """As `put`, for a block of `size` bytes that comes in parts."""
        units = 1 + _units_for(size)
        with _writing:
            stamp, slot = self._reserve(units), self._slot_for(token, number)
            key = _KEY.pack(token[0] ^ number, token[1], self.position(stamp), units, slot)
            if not stamp or not self._write_entry(stamp, UNIT + size, itertools.chain([key], parts)):
                return
            self._last_uses[slot] = time.monotonic_ns()
            self._slots[slot] = stamp

    @contextlib.contextmanager
    def claim(self, token: Token, number: int = 0) -> Iterator[bool]:
        """Gives True to one thread of one process at a time, so that a block is not made twice."""
        at, ticket = _CLAIMS + token[0] + number, object()
        try:
            if _claimed.setdefault(at, ticket) is not ticket:
                yield False
                return
            with _lock(self._fd, at, 1, tries=1) as locked:
                yield locked
        finally:
            if _claimed.get(at) is ticket:
                del _claimed[at]

    @property
    def is_current(self) -> bool:
        """False once the bound has been set anew; this view then finds nothing."""
        return bool(self._header[_BOUND] == self.bound + 1)

    @property
    def has_overflowed(self) -> bool:
        """Whether old blocks have had to make room."""
        return bool(self._header[_LAPPED])

    @property
    def is_half_empty(self) -> bool:
        """Whether more than half of the ring has never been used."""
        head: int = self._header[_HEAD]
        return not self.has_overflowed and self.position(head) < self._units // 2

    def _probe(self, token: Token, numbers: Numbers, way: int) -> Numbers:
        slots = (numbers + _first_slot(token, way) % self._slot_count) % self._slot_count
        stamps = self._slots.take(slots)
        positions = np.minimum(stamps & (_LAP - 1), self._units - 1)
        found = self._keys[positions] == numbers ^ token[0]
        found &= self._tags[positions] == token[1]
        found &= self.intact(stamps)
        if not self.is_current:
            return np.zeros_like(stamps)
        if not self.is_half_empty:  # until then nothing is about to be overwritten
            self._last_uses.put(slots[found], time.monotonic_ns())
        stamps *= found
        return stamps

    def _write_entry(self, stamp: int, size: int, parts: Iterable[Buffer]) -> bool:
        at = _RING_START + self.position(stamp) * UNIT
        with _lock(self._fd, at, size, tries=1) as locked:
            if not locked or not self.intact(stamp):
                return False
            for part in parts:
                if not _write(self._fd, part, at):
                    return False
                at += len(part)
        return True

    def _slot_for(self, token: Token, number: int) -> int:
        """The first of the block's slots that is free, or else the one with the oldest entry."""
        slots = [(_first_slot(token, way) + number) % self._slot_count for way in range(_WAYS)]
        for slot in slots:
            if not self.intact(self._slots[slot]):
                return slot
        return min(slots, key=self._slots.__getitem__)

    def _reserve(self, units: int) -> int:
        """Move the head past a new entry and give its stamp, or 0 if that cannot be done now."""
        with _head_lock(self._fd, tries=200) as locked:
            if not locked or not self.is_current:
                return 0
            shares = iter(_IDLE_SHARES)
            while True:
                stamp: int = self._header[_HEAD]
                if self.position(stamp) + units > self._units:
                    self._begin_lap(next(shares, None))
                elif not self.has_overflowed or not self._step_over_used(stamp, units):
                    self._header[_HEAD] = stamp + units
                    return stamp

    def _begin_lap(self, idle_share: float | None) -> None:
        """The lap may overwrite that share of the entries, those that were used longest ago. None: all."""
        head = self._header[_HEAD]
        self._header[_HEAD] = head + _LAP - self.position(head)
        self._header[_LAPPED] = 1
        uses = self._last_uses[self.intact(self._slots)]
        if idle_share is None or not len(uses):
            self._header[_IDLE] = sys.maxsize
            return
        rank = int(idle_share * len(uses))
        first_kept = int(np.partition(uses, rank)[rank])
        self._header[_IDLE] = max(first_kept - 1, int(uses.min()))  # one batch's blocks all have one time

    def _step_over_used(self, head: int, units: int) -> bool:
        """If an entry in use starts within so many units, move the head past it and keep it."""
        start = self.position(head)
        if self._keep_if_used(head):  # the usual case, and quicker than a search
            return True
        # Any unit that holds its own position may be a key. A block's bytes may do so too, by chance.
        maybe_keys = self._positions[start : start + units] == np.arange(start, start + units)
        return any(self._keep_if_used(head + offset) for offset in np.flatnonzero(maybe_keys).tolist())

    def _keep_if_used(self, stamp: int) -> bool:
        """`stamp` is not behind the head. Only the table proves that a last lap's entry starts there."""
        *_, units, slot = _KEY.unpack_from(self._memory, _RING_START + self.position(stamp) * UNIT)
        is_entry = 0 <= slot < self._slot_count and self._slots.item(slot) == stamp - _LAP
        if not is_entry or self._last_uses.item(slot) <= self._header[_IDLE]:
            return False
        self._header[_HEAD] = stamp + units  # first: if this process dies now, the entry is only lost
        self._slots[slot] = stamp
        return True


def shared_cache() -> BlockCache | None:
    """The cache at its present bound; None if it is off."""
    global _view
    # One view for all threads: closing a spare one would end every record lock of this process.
    with _viewing:
        if _view is None or not _view.is_current:
            _view = None  # first, so that its address space is free for the next
            _view = _open_view()
        return _view


def claim_warning() -> bool:
    """True for the first caller in the family since the bound was set."""
    if sys.platform == "win32":
        return False
    fd = family_file().fd
    with _writing, _head_lock(fd, tries=20) as locked:
        if not locked or _header_word(fd, _WARNED):
            return False
        return os.pwrite(fd, b"\1", 8 * _WARNED) == 1


class CacheTicket:
    """Held by a source, so that its workers share this process's cache under any loader and start method."""

    def __init__(self, family: SharedFile | None = None) -> None:
        if family is not None:
            join_family(family)
        elif not getattr(multiprocessing.current_process(), "_inheriting", False):
            family_file()  # not while a spawned child imports the script: its parent's is on the way

    def __reduce__(self) -> tuple[Any, ...]:
        if is_spawning():
            return CacheTicket, (family_file(),)
        return CacheTicket, ()


def _open_view() -> BlockCache | None:
    if sys.platform == "win32":
        return None
    fd, bound = family_file().fd, cache_size()
    if not bound or not _configure(fd, bound, replace=False):
        return None
    try:
        return BlockCache(fd, bound)
    except (OSError, ValueError):  # no address space left, or resized just now
        return None


def _bound_in_force() -> int | None:
    """None until some process of the family has set up the cache."""
    if sys.platform == "win32":
        return None
    word = _header_word(family_file().fd, _BOUND)
    return word - 1 if word else None


def _header_word(fd: int, word: int) -> int:
    """Read without a mapping, so it is 0 while the file is still empty."""
    return int.from_bytes(os.pread(fd, 8, 8 * word), sys.byteorder)


def _configure(fd: int, bound: int, replace: bool) -> bool:
    """Start an empty cache under `bound`, or keep one that exists unless `replace`. False if it is locked."""
    with _writing, _head_lock(fd, tries=20_000 if replace else 200) as locked:
        if not locked:
            return False
        head = _header_word(fd, _HEAD)
        exists = bool(_header_word(fd, _BOUND))
        if exists and not replace:
            return True
        if os.fstat(fd).st_size < _RING_START + bound:
            os.ftruncate(fd, _RING_START + bound)  # never smaller: others have it mapped
        size = 0 if exists else _HEADER_BYTES  # 0 maps the whole file
        with (
            mmap.mmap(fd, size) as memory,
            memoryview(memory) as whole,
            whole[:_HEADER_USED].cast("q") as header,
        ):
            header[_BOUND] = 0
            header[_HEAD] = (head // _LAP + 3) * _LAP  # every stamp so far is now out of date
            if exists:
                header[_LAPPED] = header[_WARNED] = 0
                with contextlib.suppress(AttributeError, OSError):  # only Linux takes the pages back
                    memory.madvise(mmap.MADV_REMOVE, _HEADER_BYTES)
            header[_BOUND] = bound + 1
    return True


def _head_lock(fd: int, tries: int) -> contextlib.AbstractContextManager[bool]:
    return _lock(fd, 0, 1, tries)


@contextlib.contextmanager
def _lock(fd: int, start: int, length: int, tries: int) -> Iterator[bool]:
    """Gives whether these bytes of the file could be locked."""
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


def _write(fd: int, part: Buffer, offset: int) -> bool:
    # Written, not mapped: that spares the page faults, and a full disk is an error and not SIGBUS.
    try:
        return os.pwrite(fd, part, offset) == len(part)  # type: ignore[arg-type]
    except OSError:
        return False  # no room: the reader has its bytes all the same


def _first_slot(token: Token, way: int) -> int:
    """A dataset's blocks take consecutive slots, from a different start in each way."""
    return token[0] + way * token[1]


def _units_for(size: int) -> int:
    return -(-size // UNIT)


def _allowed(size: int | str) -> int:
    """The bound in bytes that a user's wish comes to."""
    wanted = parse_size(size)
    if wanted is None:
        raise ValueError(f"{size!r} is not a cache size: give bytes, or a size such as '512M' or '8G'")
    allowed = min(wanted, memory_of_rank() // 2, (_LAP - 1) * UNIT)
    return allowed if allowed >= _SMALLEST else 0


def _renew_locks() -> None:
    global _viewing, _writing
    _viewing, _writing = threading.Lock(), threading.Lock()
    _claimed.clear()


_view: BlockCache | None = None
_claimed: dict[int, object] = {}  # by this process's threads
_viewing = threading.Lock()
_writing = threading.Lock()  # record locks do not keep the threads of one process apart
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
CacheTicket()  # workers that torch's loader forks may be the first to open a file
