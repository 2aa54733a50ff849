"""The trainer's end: it lends a slot's arrays to the training loop, and frees the slot when they die."""

from __future__ import annotations

import os
import pickle
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.memory.mapping import Mapping, Span
from batchwell.transport.parcel import FREE, HEADER, RETIRED, SMALL, Parcel

_MOST_LENT = 8  # per worker; a batch that the loop holds for longer is being kept, and leaves the rotation
_MOST_KEPT = 4096  # per process, far below vm.max_map_count; past it, batches are copied out instead


class Unpacker:
    """Knows the slots of one worker."""

    def __init__(self) -> None:
        self._slots: dict[int, Slot] = {}
        self._lent: deque[weakref.ref[Lease]] = deque()
        _unpackers.add(self)

    def receive(self, parcel: Parcel, take_fd: Callable[[], int]) -> Lease:
        """Call for every parcel, in the order of sending."""
        for number in parcel.dropped:
            self.forget(number)
        if parcel.content is not None:
            return Lease(parcel, None, self)
        if parcel.is_new:
            fd = take_fd()
            try:
                self._slots[parcel.slot] = Slot(fd, parcel.capacity)
            finally:
                os.close(fd)
        return Lease(parcel, self._slots[parcel.slot], self)

    def close(self) -> None:
        """Batches that the loop still holds stay valid, and keep only their own pages."""
        for reference in self._lent:
            if (lease := reference()) is not None:
                lease.retire()
        self._lent.clear()
        self._slots.clear()

    def note_lent(self, lease: Lease) -> None:
        """The loop has been given arrays in this slot. If it holds too many, the oldest is retired."""
        self._lent.append(weakref.ref(lease))
        if len(self._lent) <= _MOST_LENT:
            return
        self._lent = deque(reference for reference in self._lent if reference() is not None)
        if len(self._lent) > _MOST_LENT and (oldest := self._lent.popleft()()) is not None:
            oldest.retire()

    def forget(self, number: int) -> None:
        """The slot will get no more batches, so it is unmapped once its lease has died."""
        self._slots.pop(number, None)


class Slot:
    """A worker's slot as mapped here."""

    def __init__(self, fd: int, capacity: int) -> None:
        self.memory = Mapping(fd, capacity)
        self.content = self.memory.bytes().data
        self.state = self.content[:1]


class Lease:
    """One batch's hold on its slot. Each large array refers to it, and the slot is free when it dies."""

    def __init__(self, parcel: Parcel, slot: Slot | None, unpacker: Unpacker) -> None:
        self.slot = slot
        self.size = parcel.size
        self._parcel = parcel
        self._unpacker = unpacker
        self._pid = os.getpid()
        self._forks_at_opening: int | None = None
        self._retired = False
        self._alive: dict[int, int] = {}  # offset to size, for the arrays that were handed out
        self._content: memoryview
        self.address: int
        if slot is None:
            self._content = parcel.content
            self.address = np.asarray(parcel.content).ctypes.data
        else:
            self._content = slot.content
            self.address = slot.memory.address

    @property
    def has_views(self) -> bool:
        """Whether any array that lies in the slot is alive."""
        return bool(self._alive)

    def open(self, reuse: bool = True) -> Any:
        """The batch. Without `reuse`, the slot's memory goes back to the system instead of the worker."""
        self._forks_at_opening = _forks
        start = self._parcel.pickle_offset
        batch = pickle.loads(self._content[start : self.size], buffers=self._arrays())
        if self.slot is not None and not reuse:
            self.retire()
        elif self._alive:
            self._unpacker.note_lent(self)
        return batch

    def retire(self) -> None:
        """Take the slot out of the rotation, and free all of it but the arrays that are alive."""
        if self.slot is None or self._retired or not self._is_in_owner():
            return
        self._retired = True
        _kept.add(self)
        self.slot.state[0] = RETIRED
        self._unpacker.forget(self._parcel.slot)
        if self._is_ours_alone():
            start = HEADER
            for offset, size in sorted(self._alive.copy().items()):  # an array may die meanwhile
                self.slot.memory.discard(start, offset)
                start = offset + size
            self.slot.memory.discard(start, self.slot.memory.size)

    def _arrays(self) -> Iterator[Any]:
        """The bytes of each, as the pickle asks for them."""
        parcel, content = self._parcel, self._content
        table = iter(content[parcel.table_offset : parcel.pickle_offset].cast("q"))
        for offset, size in zip(table, table, strict=True):
            if size < SMALL or self._must_copy(size):
                yield bytearray(content[offset : offset + size])
            else:
                yield self._view(offset, size)

    def _must_copy(self, size: int) -> bool:
        if self.slot is None:
            return 2 * size < self.size  # a private buffer cannot be freed in parts
        return len(_kept) >= _MOST_KEPT

    def _view(self, offset: int, size: int) -> npt.NDArray[np.uint8]:
        """Bytes that keep this lease alive."""
        if self.slot is None:
            return np.asarray(Span(self, self.address + offset, size))
        self._alive[offset] = size
        span = _LentSpan(self, self.address + offset, size)
        span.offset = offset
        return np.asarray(span)

    def _give_back(self, offset: int) -> None:
        size = self._alive.pop(offset)
        if self._retired and self.slot is not None and self._is_ours_alone():
            self.slot.memory.discard(offset, offset + size)

    def _is_ours_alone(self) -> bool:
        """A process forked while the batch was alive still sees this memory."""
        return self._is_in_owner() and self._forks_at_opening in (None, _forks)

    def _is_in_owner(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> bool:
        return not finalizing() and self._pid == os.getpid()  # module globals may be gone at exit

    def __del__(self) -> None:
        if self.slot is None or not self._is_in_owner():
            return
        if self._forks_at_opening not in (None, _forks):
            self.slot.state[0] = RETIRED
        elif self._retired:
            self.slot.memory.discard(HEADER, self.slot.memory.size)
        else:
            self.slot.state[0] = FREE


class _LentSpan(Span):
    """The memory of one array, which tells its lease when the last view of it dies."""

    __slots__ = ("offset",)
    offset: int
    owner: Lease

    def __del__(self) -> None:
        self.owner._give_back(self.offset)


def _count_fork() -> None:
    """Both before and after a fork, for a batch that another thread opens in between."""
    global _forks
    _forks += 1


def _forget_slots() -> None:
    """A child keeps the batches that it inherited, but must not keep its parent's spare slots in memory."""
    for unpacker in list(_unpackers):
        unpacker._slots.clear()


_forks = 0
_kept: weakref.WeakSet[Lease] = weakref.WeakSet()  # the retired ones that are alive
_unpackers: weakref.WeakSet[Unpacker] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_parent=_count_fork, after_in_child=_forget_slots)
