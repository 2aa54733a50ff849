"""Keeping whole rows in the shared cache, where each is spread over many chunks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchwell.hdf5.reading.chunk_store import ChunkStore
from batchwell.hdf5.reading.filters import Buffer
from batchwell.hdf5.reading.reader import Array, Reader
from batchwell.hdf5.reading.selection import grouped
from batchwell.hdf5.reading.tiles import untile
from batchwell.storage.block_cache import BlockCache, Numbers, Token, shared_cache, token_of

_FEWEST_CHUNKS = 8  # in a band; with fewer, gathering a row from them is quick enough
_LARGEST_BAND = 32 << 20  # one process decodes a band alone, while others may be waiting for it
_FEWEST_BANDS_IN_CACHE = 64


class BandStore(ChunkStore):
    """Its blocks are bands along the first axis: all the chunks that hold one row, joined.

    A row needs its whole band decoded anyway. Joined once, it is then one copy and not one for each chunk.
    """

    def __init__(self, reader: Reader, chunks: ChunkStore) -> None:
        super().__init__(reader, None)
        self._chunks = chunks
        self._per_band = math.prod(self._grid[1:])
        self._shape = (reader.layout.chunks[0], *reader.shape[1:])
        self.size = math.prod(self._shape) * reader.dtype.itemsize

    @property
    def token(self) -> Token:
        """Another than that of the dataset's chunks."""
        if self._token is None:
            self._token = token_of(ascii(self._chunks.token), "bands")
        return self._token

    def suits(self, cache: BlockCache) -> bool:
        """Whether this dataset's rows are better kept in bands than in chunks."""
        largest = min(_LARGEST_BAND, cache.bound // _FEWEST_BANDS_IN_CACHE)
        return self._per_band >= _FEWEST_CHUNKS and self.size <= largest

    def lacks(self, cache: BlockCache, chunk_numbers: Numbers) -> Array:
        """For each of these chunks, whether the cache lacks its band."""
        return np.asarray(cache.find(self.token, chunk_numbers // self._per_band) == 0)

    def fill(self, cache: BlockCache, rows: Numbers, out: Array) -> None:
        """Put these rows into `out`."""
        bands, within = np.divmod(rows, self._shape[0])
        stamps = cache.find(self.token, bands)
        dtype = self._reader.dtype
        out[...] = cache.entries(self._shape, dtype)[cache.position(stamps), within]
        if cache.intact(int(stamps.min())):
            return
        lacking = np.flatnonzero(~cache.intact(stamps))  # or overwritten during the copy
        wanted, members = zip(*grouped(bands[lacking]), strict=True)
        for at, plain in self.decoded_through(cache, np.array(wanted)):
            places = lacking[members[at]]
            out[places] = np.ndarray(self._shape, dtype, plain)[within[places]]

    def all_in_cache(self) -> AllBands | None:
        """None if the cache lacks one."""
        cache = shared_cache()
        if cache is None or not cache.is_half_empty or not self.suits(cache):
            return None
        if self._grid[0] * self.size > cache.bound:
            return None
        stamps = cache.find(self.token, np.arange(self._grid[0]))
        if not stamps.all():
            return None
        entries = cache.entries(self._shape, self._reader.dtype)
        return AllBands(cache, entries, cache.position(stamps), int(stamps.min()))

    def decoded(self, numbers: Numbers) -> Iterator[Buffer]:
        """The plain bytes of each band in turn. The last is as long as the others."""
        dtype = self._reader.dtype
        tiles = np.empty((self._per_band, self._chunks.size), np.uint8)
        for number in numbers.tolist():
            chunk_numbers = np.arange(self._per_band) + number * self._per_band
            for tile, plain in zip(tiles, self._chunks.decoded(chunk_numbers), strict=True):
                tile.data[:] = plain
            band = np.empty(self._shape, dtype)
            untile(tiles, dtype, (1, *self._grid[1:]), self._layout.chunks, band)
            yield band.reshape(-1).view(np.uint8)


class AllBands(NamedTuple):
    """Where each band of a dataset was found in the cache."""

    cache: BlockCache
    entries: Array
    positions: Numbers
    oldest_stamp: int

    def take(self, rows: Numbers, out: Array) -> bool:
        """Put these rows into `out`. False once the bands have to be looked for again."""
        # A cache that is filling up has to be told which blocks are in use, and only `find` does that.
        if not self.cache.is_half_empty or not self.cache.intact(self.oldest_stamp):
            return False
        bands, within = np.divmod(rows, self.entries.shape[1])
        out[...] = self.entries[self.positions[bands], within]
        return bool(self.cache.intact(self.oldest_stamp))
