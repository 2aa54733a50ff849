"""The decoded chunks of one dataset: from the shared cache, from the file, or through h5py."""

from __future__ import annotations

import math
import os
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from batchwell.base.errors import warn
from batchwell.hdf5.library import H5PY_ERRORS
from batchwell.hdf5.reading.filters import Buffer, CorruptChunk, LeaveToHDF5, decoder
from batchwell.hdf5.reading.inflating import inflate_into
from batchwell.hdf5.reading.layout import UNWRITTEN, ChunkTable
from batchwell.hdf5.reading.reader import Array, Reader
from batchwell.storage import byte_ranges
from batchwell.storage.block_cache import ChunkCache, Numbers, cache_size, claim_warning

WASTEFUL = 4  # reads that decode this many times what they return go through the cache

_GROUP_BYTES = 1 << 20  # decoded bytes of the chunks whose reads are issued together, at the least
_LISTING_COST = 12  # listing this many chunks takes as long as looking one up


class Chunks:
    """Chunks are numbered in C order. `table` is their places, or a function that lists them when asked."""

    def __init__(self, reader: Reader, table: ChunkTable | Callable[[], ChunkTable | None] | None) -> None:
        self._reader = reader
        self._layout = layout = reader.layout
        self._list = table if callable(table) else None
        self.table: ChunkTable | None = None if callable(table) else table
        self._looked_up = 0
        self._token: tuple[int, int] | None = None
        self._grid = layout.grid
        self.size = math.prod(layout.chunks) * reader.dtype.itemsize
        self._decode = None
        if layout.encoding.obstacle is None:
            self._decode = decoder(layout.encoding.filters, self.size, reader.dtype.itemsize)

    @property
    def token(self) -> tuple[int, int]:
        if self._token is None:
            self._token = self._reader.place.token()
        return self._token

    def expect(self, count: int) -> None:
        """List the chunks, once enough have been asked for to make up for the time it takes."""
        if (lister := self._list) is not None:
            self._looked_up += count
            if self._looked_up * _LISTING_COST >= math.prod(self._grid):
                self.table, self._list = lister(), None

    def decoded(self, numbers: Numbers) -> Iterator[Buffer]:
        """The plain bytes of each chunk in turn, at full size also at the edges."""
        self.expect(len(numbers))
        table, decode, size = self.table, self._decode, self.size
        if table is None or decode is None:
            yield from map(self._look_up, numbers.tolist())
            return
        group = max(8 * _GROUP_BYTES // size, 1)
        for first in range(0, len(numbers), group):
            part = numbers[first : first + group]
            offsets, lengths, masks = table[part].T.tolist()
            if UNWRITTEN in offsets:
                offsets, lengths = np.maximum(table[part, :2], 0).T.tolist()
            stored = byte_ranges.read(self._reader.place.home, offsets, lengths)
            for number, data, mask in zip(part.tolist(), stored, masks, strict=True):
                yield self._through_h5py(number) if mask == UNWRITTEN else self._undo(number, data, mask)

    def inflate_into(self, numbers: Numbers, out: Array) -> bool:
        """A short cut for gzip chunks that each fill a row of contiguous `out`. If False, use `decoded`."""
        if self.table is None or [each.name for each in self._layout.encoding.filters] != ["gzip"]:
            return False
        offsets, lengths, masks = self.table[numbers].T.tolist()
        if any(masks) or out.nbytes > 8 * _GROUP_BYTES:
            return False
        return inflate_into(
            byte_ranges.read_in_turn(self._reader.place.home, offsets, lengths), self.size, out
        )

    def decoded_into(self, cache: ChunkCache, numbers: Numbers) -> Iterator[tuple[int, Buffer]]:
        """(place in `numbers`, plain bytes) for chunks that the cache lacked; they are in it afterwards."""
        # Workers tend to want the same chunks at once. Each takes them in its own order and looks again
        # before every group, so that they share the work.
        group = max(_GROUP_BYTES // self.size, 1)
        starts = list(range(0, len(numbers), group))
        random.Random(os.getpid()).shuffle(starts)
        entries = cache.entries((self.size,), np.uint8)
        self.expect(len(numbers))
        if self.table is not None and len(starts) > 1:
            byte_ranges.announce(self._reader.place.home, self.table[numbers, :2])
        for first in starts:
            part, missing = numbers[first : first + group], []
            for at, stamp in enumerate(cache.find(self.token, part).tolist(), first):
                if stamp:
                    yield at, entries[cache.position(stamp)]
                if not stamp or not cache.intact(stamp):
                    missing.append(at)
            fresh = list(self.decoded(numbers[missing]))
            self._reader.check()  # or the bytes of a newer file would be kept under this version's name
            for at, plain in zip(missing, fresh, strict=True):
                cache.put(self.token, int(numbers[at]), plain)
                yield at, plain
            _tally.decoded += len(missing) * self.size

    def note_read(self, cache: ChunkCache | None, returned: int, uncached_chunks: int = 0) -> None:
        """Count a wasteful read, and warn once the cache has proved too small to help."""
        if cache is not None and not cache.has_overflowed:
            _tally.decoded = _tally.returned = 0
            return
        _tally.returned += returned
        _tally.decoded += uncached_chunks * self.size
        if _tally.decoded > max(2 * cache.bound if cache else 0, 64 * self.size, 4 << 20):
            waste, _tally.decoded, _tally.returned = _tally.decoded / _tally.returned, 0, 0
            if waste >= WASTEFUL and claim_warning():
                warn_of_waste(self._reader.place.home.path, self._reader.place.name, waste)

    def corner(self, number: int) -> tuple[int, ...]:
        places = np.unravel_index(number, self._grid)
        return tuple(int(place) * side for place, side in zip(places, self._layout.chunks, strict=True))

    def _undo(self, number: int, data: Buffer, mask: int) -> Buffer:
        # HDF5 can be told to store edge chunks unfiltered, and nothing but their size shows it.
        if len(data) == self.size and not mask and self._layout.encoding.filters and self._is_edge(number):
            return self._through_h5py(number)
        try:
            return self._decode(data, mask)  # type: ignore[misc]
        except LeaveToHDF5:
            return self._through_h5py(number)
        except CorruptChunk as error:
            raise OSError(f"the chunk at {self.corner(number)} is corrupt: {error}") from error

    def _look_up(self, number: int) -> Buffer:
        if self._decode is None:
            return self._through_h5py(number)
        try:
            mask, data = self._reader.h5().id.read_direct_chunk(self.corner(number))
        except H5PY_ERRORS:
            return self._through_h5py(number)  # never written, or h5py will say what is wrong
        return self._undo(number, data, mask)

    def _through_h5py(self, number: int) -> Buffer:
        sides = self._layout.chunks
        region = tuple(slice(at, at + side) for at, side in zip(self.corner(number), sides, strict=True))
        values, chunk = self._reader.h5()[region], np.zeros(sides, self._reader.dtype)
        chunk[tuple(map(slice, values.shape))] = values
        return chunk.reshape(-1).view(np.uint8)

    def _is_edge(self, number: int) -> bool:
        return bool((np.add(self.corner(number), self._layout.chunks) > self._layout.shape).any())


def warn_of_waste(path: str, name: str, waste: float, needed: int | None = None) -> None:
    def in_bytes(size: int) -> Any:
        return tqdm.format_sizeof(size, "iB", 1024)

    data = "the data does" if needed is None else f"{in_bytes(needed)} of such data do"
    warn(
        f"{path}: {name}: shuffled reads decode {waste:,.0f}x the bytes they return, and {data} not fit the "
        f"cache of decoded chunks ({in_bytes(cache_size())}). Write a copy that reads well with "
        "`batchwell rechunk SRC DST`, or call batchwell.hdf5.set_cache_size()."
    )


class _Tally:
    """Bytes, in this process's wasteful reads since the cache overflowed."""

    decoded = returned = 0


_tally = _Tally()
