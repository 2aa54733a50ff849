"""The worker's end: it owns a few reusable slots, and packs each batch into one."""

from __future__ import annotations

import ctypes
import itertools
import math
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.memory.mapping import PAGE, Mapping, Span
from batchwell.memory.shared_file import SharedFile, has_memfd
from batchwell.transport.parcel import BUSY, FREE, HEADER, RETIRED, SMALL, Parcel, aligned
from batchwell.transport.pickles import dump_batch

_LEAST_CAPACITY = 1 << 20


class Packer:
    def __init__(self) -> None:
        self._shared = has_memfd()
        self._slots: list[_Slot] = []  # the most recently used last
        self._numbers = itertools.count()
        self._dropped: list[int] = []
        self._last_size = 0
        self._slot: _Slot | None = None  # that of the batch being made
        self._end = 0
        self._begin()

    def empty(self, shape: tuple[int, ...], dtype: Any) -> npt.NDArray[Any]:
        """Like `np.empty`, but in the slot of the batch that is being made, if it fits there."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if not self._shared or size < SMALL or np.dtype(dtype).hasobject:
            return np.empty(shape, dtype)
        offset = aligned(self._end, size)
        if self._slot is None:
            self._slot = self._claim(max(offset + size, self._last_size))
        memory = self._slot.memory
        if offset + size > memory.size:
            return np.empty(shape, dtype)
        span = Span(memory, memory.address + offset, size)
        self._spans.append(weakref.ref(span))
        self._unclaimed[memory.address + offset] = size
        self._end = offset + size
        return np.ndarray(shape, dtype, np.asarray(span))

    def pack(self, take_batch: Callable[[], Any]) -> tuple[Parcel, SharedFile | None]:
        """Pack what `take_batch()` gives up. Also returns the slot's file if the trainer has not seen it."""
        pickled = dump_batch(take_batch(), self._place)
        start = aligned(self._end, len(pickled))
        size = self._last_size = start + len(pickled)
        if not self._shared:
            content = np.zeros(size, np.uint8)
            self._fill(content.data, content.ctypes.data, start, pickled)
            self._begin()
            return Parcel(-1, size, start, size, (), False, content), None
        slot = self._slot or self._claim(size)
        if size > slot.memory.size:
            slot = self._move(slot, size, self._stacked_end())
        self._fill(slot.content, slot.memory.address, start, pickled)
        if slot is self._slot and any(span() is not None for span in self._spans):
            # The user's collate_fn kept something that it stacked, so that memory is now its own.
            slot = self._move(slot, size, size)
        file, slot.file = slot.file, None
        parcel = Parcel(slot.number, slot.memory.size, start, size, tuple(self._dropped), file is not None)
        self._dropped.clear()
        self._begin()
        return parcel, file

    def cancel(self) -> None:
        """Forget a batch that will not be sent."""
        if self._slot is not None:
            self._drop(self._slot)  # a traceback may still hold views of it
        self._begin()

    def release_idle(self) -> None:
        """Give the memory of free slots back to the system."""
        for slot in list(self._slots):
            state = slot.state[0]
            if state == FREE:
                slot.memory.discard(HEADER, slot.memory.size)
            if state != BUSY:
                self._drop(slot)

    def _begin(self) -> None:
        self._slot = None
        self._end = HEADER if self._shared else 0
        self._spans: list[weakref.ref[Span]] = []
        self._unclaimed: dict[int, int] = {}  # address to size, for what `empty` gave out
        self._copies: list[tuple[int, Any, int, int]] = []

    def _place(self, owner: Any, address: int, size: int) -> int:
        if address and self._slot is not None and size <= self._unclaimed.pop(address, -1):
            return address - int(self._slot.memory.address)
        offset = aligned(self._end, size)
        self._end = offset + size
        self._copies.append((offset, owner, address, size))
        return offset

    def _fill(self, content: memoryview, base: int, pickle_offset: int, pickled: bytes) -> None:
        while self._copies:
            offset, owner, address, size = self._copies.pop()
            if address:
                ctypes.memmove(base + offset, address, size)
            elif size:
                content[offset : offset + size] = owner
        content[pickle_offset : pickle_offset + len(pickled)] = pickled

    def _stacked_end(self) -> int:
        return self._copies[0][0] if self._copies else self._end

    def _move(self, old: _Slot, size: int, used: int) -> _Slot:
        new = self._claim(size)
        used = min(used, old.memory.size)
        ctypes.memmove(new.memory.address + HEADER, old.memory.address + HEADER, used - HEADER)
        self._drop(old)
        return new

    def _claim(self, size: int) -> _Slot:
        found = None
        for slot in self._slots[::-1]:
            state = slot.state[0]
            if state == RETIRED or (state == FREE and slot.memory.size < size):
                self._drop(slot)
            elif state == FREE and found is None:
                found = slot
        if found is None:
            found = _Slot(next(self._numbers), max(2 * size, _LEAST_CAPACITY))  # untouched pages are free
        else:
            self._slots.remove(found)
        self._slots.append(found)
        found.state[0] = BUSY
        return found

    def _drop(self, slot: _Slot) -> None:
        if slot in self._slots:
            self._slots.remove(slot)
            self._dropped.append(slot.number)


class _Slot:
    def __init__(self, number: int, capacity: int) -> None:
        capacity = -(-capacity // PAGE) * PAGE
        file = SharedFile("slot")
        os.ftruncate(file.fd, capacity)
        self.number = number
        self.memory: Mapping = Mapping(file.fd, capacity)
        self.content = self.memory.bytes().data
        self.state = self.content[:1]
        self.file: SharedFile | None = file
