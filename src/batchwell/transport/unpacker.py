"""The trainer's end: it lends a slot's arrays to the training loop, and frees the slot when they die."""

from __future__ import annotations

import ctypes
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from batchwell.memory.mapping import Mapping, Span
from batchwell.transport.parcel import FREE, HEADER, RETIRED, SMALL, Parcel
from batchwell.transport.pickles import load_batch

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
            self._slots.pop(number, None)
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

    def _lend(self, lease: Lease) -> None:
        self._lent = deque(reference for reference in self._lent if reference() is not None)
        self._lent.append(weakref.ref(lease))
        if len(self._lent) > _MOST_LENT and (oldest := self._lent.popleft()()) is not None:
            oldest.retire()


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
        self._forks: int | None = None  # how many there had been when the arrays were handed out
        self._retired = False
        self._alive: dict[int, int] = {}  # offset to size, for the arrays that were handed out
        self._content: Any = parcel.content if slot is None else slot.content
        self.address: int = slot.memory.address if slot else np.asarray(self._content).ctypes.data

    @property
    def has_views(self) -> bool:
        """Whether any array that lies in the slot is alive."""
        return bool(self._alive)

    def open(self, reuse: bool = True) -> Any:
        """The batch. Without `reuse`, the slot's memory goes back to the system instead of the worker."""
        self._forks = _forks[0]
        start = self._parcel.pickle_offset
        batch = load_batch(self._content[start : self.size], self)
        if self.slot is not None and not reuse:
            self.retire()
        elif self._alive:
            self._unpacker._lend(self)
        return batch

    def tensor(self, offset: int, size: int, dtype: torch.dtype, shape: Any, strides: Any) -> Any:
        """`strides` is None for a contiguous one."""
        if not size:
            return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        copied = size < SMALL or self._must_copy(size)
        memory = bytearray(self._content[offset : offset + size]) if copied else self._lend(offset, size)
        flat = torch.frombuffer(memory, dtype=dtype)
        if strides is None:
            return flat if len(shape) == 1 else flat.view(shape).detach()
        return flat.as_strided(shape, strides).detach()  # autograd treats views differently

    def array(self, offset: int, size: int, dtype: Any, shape: Any) -> Any:
        if size < SMALL or self._must_copy(size):
            array = np.empty(shape, dtype)
            ctypes.memmove(array.ctypes.data, self.address + offset, size)
            return array
        return np.ndarray(shape, dtype, self._lend(offset, size))

    def retire(self) -> None:
        """Take the slot out of the rotation, and free all of it but the arrays that are alive."""
        if self.slot is None or self._retired or not self._is_in_owner():
            return
        self._retired = True
        _kept.add(self)
        self.slot.state[0] = RETIRED
        self._unpacker._slots.pop(self._parcel.slot, None)
        if self._is_ours_alone():
            start = HEADER
            for offset, size in sorted(self._alive.copy().items()):
                self.slot.memory.discard(start, offset)
                start = offset + size
            self.slot.memory.discard(start, self.slot.memory.size)

    def _must_copy(self, size: int) -> bool:
        if self.slot is None:
            return 2 * size < self.size  # a private buffer cannot be freed in parts
        return len(_kept) >= _MOST_KEPT

    def _lend(self, offset: int, size: int) -> Any:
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
        return self._is_in_owner() and self._forks in (None, _forks[0])

    def _is_in_owner(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> bool:
        return not finalizing() and self._pid == os.getpid()  # module globals may be gone at exit

    def __del__(self) -> None:
        if self.slot is None or not self._is_in_owner():
            return
        if self._retired and self._is_ours_alone():
            self.slot.memory.discard(HEADER, self.slot.memory.size)
        elif not self._retired:
            self.slot.state[0] = FREE if self._is_ours_alone() else RETIRED


class _LentSpan(Span):
    __slots__ = ("offset",)
    offset: int
    owner: Lease

    def __del__(self) -> None:
        self.owner._give_back(self.offset)


def _count_fork() -> None:
    _forks[0] += 1


def _forget_slots() -> None:
    """A child keeps the batches that it inherited, but must not keep its parent's spare slots in memory."""
    for unpacker in list(_unpackers):
        unpacker._slots.clear()


_forks = [0]
_kept: weakref.WeakSet[Lease] = weakref.WeakSet()
_unpackers: weakref.WeakSet[Unpacker] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_parent=_count_fork, after_in_child=_forget_slots)
