"""The worker's end: it owns a few reusable slots, and packs each batch into one."""

from __future__ import annotations

import array
import ctypes
import itertools
import math
import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from batchwell.memory.mapping import PAGE, Mapping, Span
from batchwell.memory.shared_file import SharedFile, has_memfd
from batchwell.transport.parcel import (
    BUSY,
    FREE,
    HEADER,
    NO_SLOT,
    RETIRED,
    SMALL,
    Parcel,
    aligned,
    rounded_up,
)
from batchwell.transport.pickles import dump_batch

_LEAST_CAPACITY = 1 << 20
_MOST_CLAIMS_UNUSED = 256


class Packer:
    """Lays out one batch at a time: a header, what was stacked in place, what is copied, and the rest."""

    def __init__(self) -> None:
        self._has_shared_memory = has_memfd()
        self._slots: list[_OwnedSlot] = []  # the most recently used last
        self._numbers = itertools.count()
        self._claims = 0
        self._dropped: list[int] = []
        self._last_size = 0
        self._slot: _OwnedSlot | None = None  # that of the batch being made, once `empty` has needed one
        self._end = 0
        self._begin_batch()

    def empty(self, shape: tuple[int, ...], dtype: npt.DTypeLike) -> npt.NDArray[Any]:
        """Like `np.empty`, but in the slot of the batch that is being made, if it fits there."""
        dtype = np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        if not self._has_shared_memory or size < SMALL or dtype.hasobject:
            return np.empty(shape, dtype)
        offset = aligned(self._end, size)
        if self._slot is None:
            self._slot = self._claim(max(offset + size, self._last_size))
        memory = self._slot.memory
        if offset + size > memory.size:
            return np.empty(shape, dtype)
        span = Span(memory, memory.address + offset, size)
        self._spans.append(weakref.ref(span))
        self._in_place[memory.address + offset] = size
        self._end = offset + size
        return np.ndarray(shape, dtype, np.asarray(span))

    def pack(self, take_batch: Callable[[], Any]) -> tuple[Parcel, SharedFile | None]:
        """Pack what `take_batch()` gives up. Also returns the slot's file if the trainer has not seen it."""
        pickled = dump_batch(take_batch(), self._place)
        table_offset = aligned(self._end, 0)
        pickle_offset = table_offset + len(self._table) * self._table.itemsize
        size = self._last_size = pickle_offset + len(pickled)
        layout = (table_offset, pickle_offset, size)
        if not self._has_shared_memory:
            content = np.zeros(size, np.uint8)
            self._fill(content.data, content.ctypes.data, layout, pickled)
            self._begin_batch()
            return Parcel(NO_SLOT, size, *layout, (), is_new=False, content=content), None
        slot = self._slot or self._claim(size)
        if size > slot.memory.size:
            slot = self._move(slot, size, used=self._stacked_end())
        self._fill(slot.content, slot.memory.address, layout, pickled)
        if slot is self._slot and any(span() is not None for span in self._spans):
            # The user's collate_fn kept something that it stacked, so that memory is now its own.
            slot = self._move(slot, size, used=size)
        file, slot.unsent_file = slot.unsent_file, None
        is_new = file is not None
        parcel = Parcel(slot.number, slot.memory.size, *layout, tuple(self._dropped), is_new)
        self._dropped.clear()
        self._begin_batch()
        return parcel, file

    def cancel(self) -> None:
        """Forget a batch that will not be sent."""
        if self._slot is not None:
            self._drop(self._slot)  # a traceback may still hold views of it
        self._begin_batch()

    def release_idle(self) -> None:
        """Give the memory of free slots back to the system."""
        for slot in list(self._slots):
            state = slot.state[0]
            if state == FREE:
                slot.memory.discard(HEADER, slot.memory.size)
            if state != BUSY:
                self._drop(slot)

    def _begin_batch(self) -> None:
        self._slot = None
        self._end = HEADER if self._has_shared_memory else 0
        self._spans: list[weakref.ref[Span]] = []  # of the arrays that `empty` gave out
        self._in_place: dict[int, int] = {}  # their sizes by address, until the pickler meets them
        self._copies: list[_Copy] = []
        self._table = array.array("q")

    def _place(self, owner: Any, address: int, size: int) -> None:
        """Enter an array in the table: where it was stacked, or where it will be copied to."""
        if self._slot is not None and size <= self._in_place.pop(address, -1):
            offset = address - self._slot.memory.address
        else:
            offset = aligned(self._end, size)
            self._end = offset + size
            self._copies.append(_Copy(offset, owner, address, size))
        self._table.extend((offset, size))

    def _fill(self, content: memoryview, base: int, layout: tuple[int, int, int], pickled: bytes) -> None:
        """Write the copies, the table and the pickle into `content`, whose address is `base`."""
        while self._copies:
            copy = self._copies.pop()
            ctypes.memmove(base + copy.offset, copy.address, copy.size)
        table_offset, pickle_offset, size = layout
        content[table_offset:pickle_offset] = self._table.tobytes()
        content[pickle_offset:size] = pickled

    def _stacked_end(self) -> int:
        if self._copies:
            return self._copies[0].offset
        return self._end

    def _move(self, old: _OwnedSlot, size: int, used: int) -> _OwnedSlot:
        """Another slot of at least `size` bytes, with the first `used` of `old`, which is given up."""
        new = self._claim(size)
        used = min(used, old.memory.size)
        ctypes.memmove(new.memory.address + HEADER, old.memory.address + HEADER, used - HEADER)
        self._drop(old)
        return new

    def _claim(self, size: int) -> _OwnedSlot:
        """The most recently used free slot, or a new one. Those that are of no more use are dropped."""
        found = None
        self._claims += 1
        for slot in [each for each in reversed(self._slots) if each.state[0] != BUSY]:
            if slot.state[0] == RETIRED or slot.memory.size < size:
                self._drop(slot)
            elif found is None:
                found = slot
            elif self._claims - slot.last_claim > _MOST_CLAIMS_UNUSED:  # left from a wider window
                slot.memory.discard(HEADER, slot.memory.size)
                self._drop(slot)
        if found is None:
            capacity = max(2 * size, _LEAST_CAPACITY)  # untouched pages cost nothing
            found = _OwnedSlot(next(self._numbers), rounded_up(capacity, PAGE))
        else:
            self._slots.remove(found)
        self._slots.append(found)
        found.state[0], found.last_claim = BUSY, self._claims
        return found

    def _drop(self, slot: _OwnedSlot) -> None:
        if slot in self._slots:
            self._slots.remove(slot)
            self._dropped.append(slot.number)


class _Copy(NamedTuple):
    """An array that has yet to be copied into the slot."""

    offset: int
    owner: Any
    """Keeps `address` valid."""
    address: int
    size: int


class _OwnedSlot:
    """A slot as the worker that made it sees it."""

    def __init__(self, number: int, capacity: int) -> None:
        file = SharedFile("slot")
        os.ftruncate(file.fd, capacity)
        self.number = number
        self.last_claim = 0
        self.memory = Mapping(file.fd, capacity)
        self.content = self.memory.bytes().data
        self.state = self.content[:1]
        self.unsent_file: SharedFile | None = file
