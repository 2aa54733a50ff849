"""Assembling a selection from chunks."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable

import numpy as np

from batchwell.hdf5.reading.band_store import BandStore
from batchwell.hdf5.reading.chunk_store import ChunkStore, ListChunks
from batchwell.hdf5.reading.layout import UNWRITTEN, ChunkTable, Layout
from batchwell.hdf5.reading.reader import Array, Location, Reader, direct_target
from batchwell.hdf5.reading.selection import Axis, Selection, as_array, by_chunk, grouped, is_whole
from batchwell.hdf5.reading.tiles import untile
from batchwell.hdf5.reading.waste import WASTEFUL, waste_meter
from batchwell.storage.block_cache import BlockCache, Numbers, shared_cache
from batchwell.storage.read_ahead import Ranges

_WORTH_KEEPING = 16 << 10  # bytes; a smaller chunk is decoded again as quickly as it is put into the cache


class ChunkedReader(Reader):
    """`_fill_by_chunk` reads any selection. The other ways are quicker at whole rows, which samples are.

    A *band* is the chunks that hold one row.
    """

    def __init__(self, location: Location, layout: Layout, table: ChunkTable | ListChunks | None) -> None:
        super().__init__(location, layout)
        self.chunks = ChunkStore(self, table)
        self.may_cache = True
        self.are_rows_read_again = False
        """Whether each row is part of several samples, as it is of windows that overlap."""
        self._sides = layout.chunks
        self._grid = grid = layout.grid
        # By how much a chunk's number rises with one step along each axis.
        self._steps = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
        self._is_direct = layout.encoding.obstacle is None
        self._is_raw = self._is_direct and not layout.encoding.filters
        self._row_per_chunk = self._is_direct and self._sides == (1, *self.shape[1:])

    def expect(self, selection: Selection) -> list[Ranges]:
        """The pieces of unfiltered rows, or else the chunks that the shared cache lacks."""
        if not self._is_direct or not all(map(len, selection)):
            return []
        is_raw_rows = self._is_raw and self._partial_axes(selection) == [0]
        if is_raw_rows and (pieces := self._raw_rows(selection[0])):
            return [Ranges(self.location.home, *pieces)]
        numbers = self._numbers(map(_touched, selection, self._sides))
        is_shared = self._pays_to_cache(selection)
        if is_shared and (cache := shared_cache()):
            numbers = numbers[self._lacks(cache, selection, numbers)]
        self.chunks.expect(len(numbers))
        if self.chunks.table is None:
            return []
        entries = self.chunks.table[numbers]
        written = entries[entries[:, 0] != UNWRITTEN]
        return [Ranges(self.location.home, written[:, 0], written[:, 1], is_shared)]

    def _fill(self, selection: Selection, out: Array) -> None:
        if self.dtype.hasobject or self.dtype.subdtype:
            super()._fill(selection, out)  # their chunks do not hold what h5py returns
            return
        partial_axes = self._partial_axes(selection)
        if partial_axes == [0] and self._is_raw and self._fill_raw_rows(selection[0], out):
            return
        if partial_axes in ([], [0]) and self._row_per_chunk and not self._caches_all:
            self._fill_whole_chunks(as_array(selection[0]), out)
        else:
            self._fill_from_chunks(selection, partial_axes, out)

    def _fill_from_chunks(self, selection: Selection, partial_axes: list[int], out: Array) -> None:
        """Through the shared cache, where that pays."""
        if not self._pays_to_cache(selection):
            self._fill_uncached(selection, out)
            return
        cache = shared_cache()
        if cache is None or not cache.fits(self.chunks.size):
            cache = None
            self._fill_uncached(selection, out)
            waste_meter.note_decoded(
                math.prod(map(_count_touched, selection, self._sides)) * self.chunks.size
            )
        elif partial_axes == [0] and self.bands.suits(cache):
            self.bands.fill(cache, as_array(selection[0]), out)
        elif len(partial_axes) == 1:
            axis = partial_axes[0]
            self._fill_cached_rows(cache, axis, as_array(selection[axis]), out)
        else:
            self._fill_by_chunk(cache, selection, out)
        waste_meter.note_read(self.location, out.size * self.dtype.itemsize, self.chunks.size, cache)

    @functools.cached_property
    def bands(self) -> BandStore:
        """Its chunks, joined along all axes but the first."""
        return BandStore(self, self.chunks)

    def _lacks(self, cache: BlockCache, selection: Selection, numbers: Numbers) -> Array:
        """For each of the selection's chunks, whether it would have to be decoded."""
        if self._partial_axes(selection) == [0] and self.bands.suits(cache):
            return self.bands.lacks(cache, numbers)
        return np.asarray(cache.find(self.chunks.token, numbers) == 0)

    @property
    def _caches_all(self) -> bool:
        return self.are_rows_read_again and not self._is_raw and self.chunks.size >= _WORTH_KEEPING

    def _partial_axes(self, selection: Selection) -> list[int]:
        return [axis for axis, part in enumerate(selection) if not is_whole(part, self.shape[axis])]

    def _pays_to_cache(self, selection: Selection) -> bool:
        """Whether much more is decoded than returned, or later batches will ask for the rest."""
        if self._caches_all:
            return True
        touched = map(_count_touched, selection, self._sides)
        decoded = math.prod(map(min, map(operator.mul, touched, self._sides), self.shape))
        returned = math.prod(map(len, selection))
        if not self.may_cache or decoded <= returned:
            return False
        if decoded >= WASTEFUL * returned:
            return True
        partial_axes = self._partial_axes(selection)
        return len(partial_axes) == 1 and _is_shuffled(selection[partial_axes[0]])

    def _fill_uncached(self, selection: Selection, out: Array) -> None:
        if self._is_direct:
            self._fill_by_chunk(None, selection, out)
        else:
            super()._fill(selection, out)

    def _fill_whole_chunks(self, numbers: Numbers, out: Array) -> None:
        """Rows that each are one chunk."""
        target = direct_target(out, self.dtype)
        flat, size = target.reshape(-1).view(np.uint8).data, self.chunks.size
        for start, plain in zip(range(0, len(flat), size), self.chunks.decoded(numbers), strict=True):
            flat[start : start + size] = plain
        if target is not out:
            out[...] = target

    def _fill_by_chunk(self, cache: BlockCache | None, selection: Selection, out: Array) -> None:
        """Any selection: one copy for each chunk."""
        axes = [
            zip(*by_chunk(part, side), strict=True) for part, side in zip(selection, self._sides, strict=True)
        ]
        places, sources, targets = zip(*axes, strict=True)
        numbers = self._numbers(places)
        sides, dtype = self._sides, self.dtype
        copies = zip(itertools.product(*sources), itertools.product(*targets), strict=True)
        if cache is None:
            for (source, target), plain in zip(copies, self.chunks.decoded(numbers), strict=True):
                out[target] = np.ndarray(sides, dtype, plain)[source]
        else:
            listed = list(copies)
            for at, plain in self.chunks.decoded_through(cache, numbers):
                source, target = listed[at]
                out[target] = np.ndarray(sides, dtype, plain)[source]

    def _fill_cached_rows(self, cache: BlockCache, axis: int, rows: Numbers, out: Array) -> None:
        """Rows along one axis. Each has a piece in every chunk of its band; all are copied at once."""
        bands, within = np.divmod(rows, self._sides[axis])
        numbers = np.add.outer(bands * self._steps[axis], self._band(axis))
        # A chunk is seen as (earlier axes, this axis), with all later axes as one item.
        shape = math.prod(self._sides[:axis]), self._sides[axis]
        kind = np.dtype((np.void, math.prod(self._sides[axis + 1 :]) * self.dtype.itemsize))

        stamps = cache.find(self.chunks.token, numbers.reshape(-1)).reshape(numbers.shape)
        pieces = cache.entries(shape, kind)[cache.position(stamps), :, within[:, None]]
        if not cache.intact(int(stamps.min())):  # some were missing, or were overwritten during the copy
            lacking = np.flatnonzero(~cache.intact(stamps))
            wanted, members = zip(*grouped(numbers.reshape(-1)[lacking]), strict=True)
            flat = pieces.reshape(-1, shape[0])
            lines = within[lacking // numbers.shape[1]]
            for at, plain in self.chunks.decoded_through(cache, np.array(wanted)):
                flat[lacking[members[at]]] = np.ndarray(shape, kind, plain).T[lines[members[at]]]
            pieces = flat
        self._join(pieces, axis, out)

    def _raw_rows(self, positions: Axis) -> tuple[Numbers, int] | None:
        """The offsets of these rows' pieces, and the length of each. None if they are not read in place."""
        if isinstance(positions, range) and len(positions) >= self._sides[0] > 1:
            return None  # a slice of whole chunks is quicker to read chunk by chunk
        self.chunks.expect(len(positions) * self._steps[0])
        if self.chunks.table is None:
            return None
        bands, within = np.divmod(as_array(positions), self._sides[0])
        entries = self.chunks.table[np.add.outer(bands * self._steps[0], self._band(0))]
        if (entries[..., 1] != self.chunks.size).any():  # some were never written
            return None
        length = self.chunks.size // self._sides[0]
        return (entries[..., 0] + within[:, None] * length).reshape(-1), length

    def _fill_raw_rows(self, positions: Axis, out: Array) -> bool:
        """Rows of unfiltered chunks are read in place, piece by piece. False if that cannot be done."""
        if (places := self._raw_rows(positions)) is None:
            return False
        offsets, length = places
        if self._sides[1:] == self.shape[1:] and direct_target(out, self.dtype) is out:
            self.location.home.gather(offsets, length, out)
        else:
            pieces = np.empty(len(offsets) * length, np.uint8)
            self.location.home.gather(offsets, length, pieces)
            self._join(pieces, 0, out)
        return True

    def _join(self, pieces: Array, axis: int, out: Array) -> None:
        """Lay the pieces of each row, which come chunk by chunk, side by side."""
        rows = np.moveaxis(out, axis, 0) if axis else out
        grid, sides = (both[:axis] + both[axis + 1 :] for both in (self._grid, self._sides))
        untile(pieces, self.dtype, (len(rows), *grid), (1, *sides), rows)

    def _band(self, axis: int) -> Numbers:
        """The chunks that hold row 0 along `axis`."""
        if axis == 0:
            return np.arange(self._steps[0])
        places = [range(count) for count in self._grid]
        places[axis] = range(1)
        return self._numbers(places)

    def _numbers(self, places: Iterable[Iterable[int]]) -> Numbers:
        """The chunks at every combination of these places along each axis, in C order."""
        numbers = [0]
        for along_axis, step in zip(places, self._steps, strict=True):
            numbers = [number + place * step for number in numbers for place in along_axis]
        return np.array(numbers, np.int64)


def _is_shuffled(positions: Axis) -> bool:
    return not isinstance(positions, range) and bool((positions[1:] < positions[:-1]).any())


def _count_touched(positions: Axis, side: int) -> int:
    if isinstance(positions, range):
        return min(len(positions), positions[-1] // side - positions[0] // side + 1)
    return len(set((positions // side).tolist()))


def _touched(positions: Axis, side: int) -> list[int]:
    """The places, along one axis, of the chunks that hold these positions."""
    if isinstance(positions, range) and positions.step <= side:
        return list(range(positions[0] // side, positions[-1] // side + 1))
    return sorted(set((as_array(positions) // side).tolist()))
