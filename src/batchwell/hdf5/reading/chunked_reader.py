"""Assembling a selection from chunks."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from batchwell.hdf5.reading.chunk_store import WASTEFUL, Chunks
from batchwell.hdf5.reading.layout import ChunkTable, Layout
from batchwell.hdf5.reading.reader import Array, Place, Reader, direct_target
from batchwell.hdf5.reading.selection import Selection, as_array, by_chunk, grouped, is_whole
from batchwell.storage import byte_ranges
from batchwell.storage.block_cache import ChunkCache, Numbers, shared_cache

_SMALL_CHUNK, _SMALL_ARRAY = 128 << 10, 8 << 20  # bytes: below both, two long copies beat many short ones


class ChunkedReader(Reader):
    def __init__(
        self, place: Place, layout: Layout, table: ChunkTable | Callable[[], ChunkTable | None] | None
    ) -> None:
        super().__init__(place, layout)
        self.chunks = Chunks(self, table)
        self.may_cache = True
        self._sides = layout.chunks
        self._grid = grid = layout.grid
        self._steps = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
        self._is_direct = layout.encoding.obstacle is None
        self._is_raw = self._is_direct and not layout.encoding.filters
        self._row_per_chunk = self._is_direct and self._sides == (1, *self.shape[1:])

    def _fill(self, selection: Selection, out: Array) -> None:
        if self.dtype.hasobject or self.dtype.subdtype:
            return super()._fill(selection, out)  # their chunks do not hold what h5py returns
        partial = [axis for axis, part in enumerate(selection) if not is_whole(part, self.shape[axis])]
        if partial == [0] and self._is_raw and self._fill_raw_rows(selection[0], out):
            return None
        if partial in ([], [0]) and self._row_per_chunk:
            return self._fill_whole_chunks(as_array(selection[0]), out)
        if (
            not partial
            and self._is_direct
            and self.chunks.size <= _SMALL_CHUNK
            and out.nbytes <= _SMALL_ARRAY
        ):
            return self._fill_all(out)

        touched = [_count_touched(part, side) for part, side in zip(selection, self._sides, strict=True)]
        decoded = math.prod(map(min, np.multiply(touched, self._sides).tolist(), self.shape))
        wasteful = self.may_cache and decoded >= WASTEFUL * out.size
        cache = shared_cache() if wasteful else None
        if cache is not None and not cache.fits(self.chunks.size):
            cache = None
        if cache is not None and len(partial) == 1:
            self._fill_cached_rows(cache, partial[0], as_array(selection[partial[0]]), out)
        elif cache is not None or self._is_direct:
            self._fill_by_chunk(cache, selection, out)
        else:
            super()._fill(selection, out)
        if wasteful:
            self.chunks.note_read(cache, out.size * self.dtype.itemsize, 0 if cache else math.prod(touched))
        return None

    def _fill_whole_chunks(self, numbers: Numbers, out: Array) -> None:
        target, size = direct_target(out, self.dtype), self.chunks.size
        if not self.chunks.inflate_into(numbers, target):
            flat = target.reshape(-1).view(np.uint8).data
            for start, plain in zip(range(0, len(flat), size), self.chunks.decoded(numbers), strict=True):
                flat[start : start + size] = plain
        if target is not out:
            out[...] = target

    def _fill_all(self, out: Array) -> None:
        count, dtype = math.prod(self._grid), self.dtype
        tiles = np.empty((count, self.chunks.size // dtype.itemsize), out.dtype)
        for number, plain in enumerate(self.chunks.decoded(np.arange(count))):
            tiles[number] = np.frombuffer(plain, dtype)
        _untile(tiles, out.dtype, self._grid, self._sides, out)

    def _fill_by_chunk(self, cache: ChunkCache | None, selection: Selection, out: Array) -> None:
        """Any selection: one copy for each chunk."""
        axes = [
            zip(*by_chunk(part, side), strict=True) for part, side in zip(selection, self._sides, strict=True)
        ]
        places, sources, targets = zip(*axes, strict=True)
        numbers, sides, dtype = self._numbers(places), self._sides, self.dtype
        copies = zip(itertools.product(*sources), itertools.product(*targets), strict=True)
        if cache is None:
            for (source, target), plain in zip(copies, self.chunks.decoded(numbers), strict=True):
                out[target] = np.ndarray(sides, dtype, plain)[source]
        else:
            listed = list(copies)
            for at, plain in self.chunks.decoded_into(cache, numbers):
                source, target = listed[at]
                out[target] = np.ndarray(sides, dtype, plain)[source]

    def _fill_cached_rows(self, cache: ChunkCache, axis: int, rows: Numbers, out: Array) -> None:
        """Rows along one axis. Each has a piece in every chunk of its band; all are copied at once."""
        bands, within = np.divmod(rows, self._sides[axis])
        numbers = np.add.outer(bands * self._steps[axis], self._band(axis))
        run = math.prod(self._sides[axis + 1 :]) * self.dtype.itemsize
        shape, kind = (math.prod(self._sides[:axis]), self._sides[axis]), np.dtype((np.void, run))

        stamps = cache.find(self.chunks.token, numbers.reshape(-1)).reshape(numbers.shape)
        pieces = cache.entries(shape, kind)[cache.position(stamps), :, within[:, None]]
        if not cache.intact(int(stamps.min())):
            lacking = np.flatnonzero(~cache.intact(stamps))
            wanted, members = zip(*grouped(numbers.reshape(-1)[lacking]), strict=True)
            flat, lines = pieces.reshape(-1, shape[0]), within[lacking // numbers.shape[1]]
            for at, plain in self.chunks.decoded_into(cache, np.array(wanted)):
                flat[lacking[members[at]]] = np.ndarray(shape, kind, plain).T[lines[members[at]]]
            pieces = flat
        self._join(pieces, axis, out)

    def _fill_raw_rows(self, positions: Any, out: Array) -> bool:
        """Rows of unfiltered chunks are read in place, piece by piece. False if that cannot be done."""
        if isinstance(positions, range) and len(positions) >= self._sides[0] > 1:
            return False
        self.chunks.expect(len(positions) * self._steps[0])
        if self.chunks.table is None:
            return False
        bands, within = np.divmod(as_array(positions), self._sides[0])
        entries = self.chunks.table[np.add.outer(bands * self._steps[0], self._band(0))]
        if (entries[..., 1] != self.chunks.size).any():
            return False
        length = self.chunks.size // self._sides[0]
        offsets = (entries[..., 0] + within[:, None] * length).reshape(-1)
        if self._sides[1:] == self.shape[1:] and direct_target(out, self.dtype) is out:
            byte_ranges.gather(self.place.home, offsets, length, out)
        else:
            pieces = np.empty(len(offsets) * length, np.uint8)
            byte_ranges.gather(self.place.home, offsets, length, pieces)
            self._join(pieces, 0, out)
        return True

    def _join(self, pieces: Array, axis: int, out: Array) -> None:
        """Lay the pieces of each row, which come chunk by chunk, side by side."""
        rows = np.moveaxis(out, axis, 0) if axis else out
        grid, sides = (both[:axis] + both[axis + 1 :] for both in (self._grid, self._sides))
        _untile(pieces, self.dtype, (len(rows), *grid), (1, *sides), rows)

    def _band(self, axis: int) -> Numbers:
        """The chunks that hold row 0 along `axis`."""
        if axis == 0:
            return np.arange(self._steps[0])
        return self._numbers(
            [(0,) if each == axis else range(count) for each, count in enumerate(self._grid)]
        )

    def _numbers(self, places: Any) -> Numbers:
        numbers = [0]
        for along_axis, step in zip(places, self._steps, strict=True):
            numbers = [number + place * step for number in numbers for place in along_axis]
        return np.array(numbers, np.int64)


def _untile(
    tiles: Array, dtype: np.dtype[Any], grid: tuple[int, ...], sides: tuple[int, ...], out: Array
) -> None:
    """Fill `out` from a grid of tiles that lie one after the other. They may reach past its edges."""
    padded, flat = tuple(map(operator.mul, grid, sides)), tiles.reshape(-1).view(np.uint8)
    rank = max((axis + 1 for axis, count in enumerate(grid) if count > 1), default=0)
    if math.prod(sides[: max(rank - 1, 0)]) == 1:
        whole = flat.view(dtype).reshape(padded)  # already in order
    else:
        whole = direct_target(out, dtype) if padded == out.shape else np.empty(padded, dtype)
        # What is adjacent on both sides moves as one item: NumPy is slow at short inner loops.
        run = np.dtype((np.void, math.prod(sides[rank - 1 :]) * dtype.itemsize))
        runs = flat.view(run).reshape(*grid[:rank], *sides[: rank - 1], 1)
        runs = runs.transpose([axis + half for axis in range(rank) for half in (0, rank)])
        whole.reshape(-1).view(np.uint8).view(run).reshape(runs.shape)[...] = runs
    if whole is not out:
        out[...] = whole[tuple(map(slice, out.shape))]


def _count_touched(positions: Any, side: int) -> int:
    if isinstance(positions, range):
        return min(len(positions), positions[-1] // side - positions[0] // side + 1)
    return len(set((positions // side).tolist()))
