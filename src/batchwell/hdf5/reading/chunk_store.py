"""The decoded chunks of one dataset: from the shared cache, from the file, or through h5py."""

from __future__ import annotations

import contextlib
import math
import random
import threading
import time
from collections.abc import Callable, Generator, Iterator

import numpy as np

from batchwell.hdf5.library import H5PY_ERRORS
from batchwell.hdf5.reading.filters import Buffer, CorruptChunk, LeaveToHDF5, decoder
from batchwell.hdf5.reading.layout import UNWRITTEN, ChunkTable
from batchwell.hdf5.reading.reader import Reader
from batchwell.hdf5.reading.waste import waste_meter
from batchwell.storage import byte_ranges
from batchwell.storage.block_cache import BlockCache, Numbers, Token

ListChunks = Callable[[], ChunkTable | None]

_READ_AT_ONCE = 8 << 20  # decoded bytes of the chunks whose reads are issued together
_CACHED_AT_ONCE = 1 << 20  # decoded bytes between two looks at the cache
_MOST_CLAIMS = 64  # chunks at once: the kernel goes through all of a file's locks for each new one
# Whoever is decoding a chunk may have been stopped. It is waited for this many seconds, and for as long as
# the chunk takes at this many bytes a second.
_PATIENCE, _SLOWEST_READ = 1.0, 10e6
_SHORTEST_PAUSE = 0.0002  # seconds
_LISTING_COST = 12  # listing this many chunks takes as long as looking one up


class ChunkStore:
    """Chunks are numbered in C order. `table` says where they lie, or is a function that lists them."""

    def __init__(self, reader: Reader, table: ChunkTable | ListChunks | None) -> None:
        self._reader = reader
        self._layout = layout = reader.layout
        self.table: ChunkTable | None = None
        self._list_chunks: ListChunks | None = None
        if callable(table):
            self._list_chunks = table
        else:
            self.table = table
        self._asked_for = 0
        self._token: Token | None = None
        self._grid = layout.grid
        self.size = math.prod(layout.chunks) * reader.dtype.itemsize
        """Of one decoded chunk, in bytes."""
        self._decode = None
        if layout.encoding.obstacle is None:
            self._decode = decoder(layout.encoding.filters, self.size, reader.dtype.itemsize)

    @property
    def token(self) -> Token:
        """This dataset's name in the shared cache."""
        if self._token is None:
            self._token = self._reader.location.token()
        return self._token

    def expect(self, count: int) -> None:
        """List the chunks, once enough have been asked for to make up for the time it takes."""
        list_chunks = self._list_chunks
        if list_chunks is None:
            return
        self._asked_for += count
        if self._asked_for * _LISTING_COST >= math.prod(self._grid):
            self.table = list_chunks()
            self._list_chunks = None

    def decoded(self, numbers: Numbers) -> Iterator[Buffer]:
        """The plain bytes of each chunk in turn, at full size also at the edges."""
        self.expect(len(numbers))
        table = self.table
        if table is None or self._decode is None:
            yield from map(self._look_up, numbers.tolist())
            return
        step = max(_READ_AT_ONCE // self.size, 1)
        for first in range(0, len(numbers), step):
            group = numbers[first : first + step]
            offsets, lengths, masks = table[group].T.tolist()
            if UNWRITTEN in offsets:  # for those, read nothing
                offsets, lengths = np.maximum(table[group, :2], 0).T.tolist()
            stored = self._reader.location.home.read_ranges(offsets, lengths)
            for number, data, mask in zip(group.tolist(), stored, masks, strict=True):
                if mask == UNWRITTEN:
                    yield self._through_h5py(number)
                else:
                    yield self._undo_filters(number, data, mask)

    def decoded_through(self, cache: BlockCache, numbers: Numbers) -> Iterator[tuple[int, Buffer]]:
        """(place in `numbers`, plain bytes) for each chunk, in any order. The cache holds them afterwards.

        Copy each at once. A chunk that was overwritten in the cache meanwhile comes a second time.
        """
        step = min(max(_CACHED_AT_ONCE // self.size, 1), _MOST_CLAIMS)
        self.expect(len(numbers))
        if self.table is not None and len(numbers) > step:
            byte_ranges.announce(self._reader.location.home, self.table[numbers, :2])
        # Workers and threads tend to want the same chunks at once. Each takes them in its own order, and
        # comes back later to those that another is decoding, so that they share the work.
        groups = [list(range(len(numbers))[first : first + step]) for first in range(0, len(numbers), step)]
        random.Random(threading.get_native_id()).shuffle(groups)
        waited, patience = 0.0, _PATIENCE + self.size / _SLOWEST_READ
        while groups:
            put_off = []
            for group in groups:
                missing = yield from self._from_cache(cache, numbers, group)
                fresh = self._into_cache(cache, numbers, missing, waits_for_others=waited < patience)
                yield from fresh.items()
                put_off.append([at for at in missing if at not in fresh])
            groups = list(filter(None, put_off))
            if groups:
                pause = max(waited / 8, _SHORTEST_PAUSE)
                time.sleep(pause)
                waited += pause

    def _from_cache(
        self, cache: BlockCache, numbers: Numbers, places: list[int]
    ) -> Generator[tuple[int, Buffer], None, list[int]]:
        """Gives those of these places in `numbers` that the cache holds, and returns the others."""
        entries, missing = cache.entries((self.size,), np.uint8), []
        for at, stamp in zip(places, cache.find(self.token, numbers[places]).tolist(), strict=True):
            if stamp:
                yield at, entries[cache.position(stamp)]
            if not stamp or not cache.intact(stamp):
                missing.append(at)
        return missing

    def _into_cache(
        self, cache: BlockCache, numbers: Numbers, places: list[int], waits_for_others: bool
    ) -> dict[int, Buffer]:
        """Decodes and keeps the chunks at these places, but for those that others have or are decoding."""
        with contextlib.ExitStack() as claims:
            if places and waits_for_others:
                mine = [
                    at for at in places if claims.enter_context(cache.claim(self.token, int(numbers[at])))
                ]
                stamps = cache.find(self.token, numbers[mine]).tolist()  # another may just have finished
                places = [at for at, stamp in zip(mine, stamps, strict=True) if not stamp]
            fresh = dict(zip(places, self.decoded(numbers[places]), strict=True))
            self._reader.check()  # or the bytes of a newer file would be kept under this version's name
            for at, plain in fresh.items():
                cache.put(self.token, int(numbers[at]), plain)
        waste_meter.note_decoded(len(fresh) * self.size)
        return fresh

    def _undo_filters(self, number: int, data: Buffer, mask: int) -> Buffer:
        # HDF5 can be told to store edge chunks unfiltered, and nothing but their size shows it.
        looks_unfiltered = len(data) == self.size and not mask
        if looks_unfiltered and self._layout.encoding.filters and self._is_edge(number):
            return self._through_h5py(number)
        try:
            return self._decode(data, mask)  # type: ignore[misc]
        except LeaveToHDF5:
            return self._through_h5py(number)
        except CorruptChunk as error:
            raise OSError(f"the chunk at {self._corner(number)} is corrupt: {error}") from error

    def _look_up(self, number: int) -> Buffer:
        """Without a table, HDF5 finds the chunk."""
        if self._decode is None:
            return self._through_h5py(number)
        try:
            mask, data = self._reader.h5().id.read_direct_chunk(self._corner(number))
        except H5PY_ERRORS:
            return self._through_h5py(number)  # never written, or h5py will say what is wrong
        return self._undo_filters(number, data, mask)

    def _through_h5py(self, number: int) -> Buffer:
        sides = self._layout.chunks
        region = tuple(slice(at, at + side) for at, side in zip(self._corner(number), sides, strict=True))
        values = self._reader.h5()[region]
        chunk = np.zeros(sides, self._reader.dtype)
        chunk[tuple(map(slice, values.shape))] = values
        return chunk.reshape(-1).view(np.uint8)

    def _corner(self, number: int) -> tuple[int, ...]:
        places = np.unravel_index(number, self._grid)
        return tuple(int(place) * side for place, side in zip(places, self._layout.chunks, strict=True))

    def _is_edge(self, number: int) -> bool:
        return bool((np.add(self._corner(number), self._layout.chunks) > self._layout.shape).any())
