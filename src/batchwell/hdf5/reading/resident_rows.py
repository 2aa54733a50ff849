"""Short contiguous rows, copied into spare room of the shared cache once they are in heavy use.

The kernel's copy out of a file mapping is safe from SIGBUS, but meets its cache misses one at a time. NumPy's
is faster, and is safe only on memory that no file backs.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from batchwell.hdf5.reading.reader import Array, Reader
from batchwell.hdf5.reading.selection import along
from batchwell.storage.block_cache import BlockCache, Numbers, Token, shared_cache

LONGEST_ROW = 2048  # bytes
_BLOCK_BYTES = 1 << 20
_LARGEST_SHARE = 8  # a copy takes at most this fraction of the cache: an eighth
_FEWEST_READS = 16384  # rows, and at least a quarter of all: until then a copy would not have paid


class ResidentRows:
    """This process's way to the shared copy of one dataset. It pickles as one that has yet to find it."""

    def __init__(self, rows: int, row_bytes: int) -> None:
        self._rows, self._row_bytes = rows, row_bytes
        self._due = max(rows // 4, _FEWEST_READS)  # rows still to be read before the copy is made
        self._copy: tuple[BlockCache, int, Array] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ResidentRows, (self._rows, self._row_bytes)

    @property
    def is_held(self) -> bool:
        """Whether the rows came from the cache when last asked for."""
        return self._copy is not None

    def take(self, rows: Numbers, out: Array) -> bool:
        """Fill `out`, of the stored type, with these rows if the cache holds them."""
        if (copy := self._copy) is None:
            return False
        cache, stamp, values = copy
        if cache.intact(stamp):  # before too: reading what a smaller bound gave back would claim it again
            values.take(rows, 0, out, "clip")
            if cache.intact(stamp):
                return True
        self._copy = None
        return False

    def note_read(self, reader: Reader, count: int) -> None:
        """Count rows that were read from the file, and make the copy when it is due."""
        self._due -= count
        if self._due > 0:
            return
        self._due = _FEWEST_READS
        cache = shared_cache()
        if cache is None or self._rows * self._row_bytes > cache.bound // _LARGEST_SHARE:
            return
        token = reader.location.token()
        with cache.claim(token) as is_mine:
            if is_mine and cache.is_half_empty and not _stamp_of(cache, token):
                cache.put_parts(token, 0, self._rows * self._row_bytes, self._all_bytes(reader))
        if stamp := _stamp_of(cache, token):
            values = cache.entries(reader.shape, reader.dtype)[cache.position(stamp)]
            self._copy = cache, stamp, values

    def _all_bytes(self, reader: Reader) -> Iterator[Array]:
        step = _BLOCK_BYTES // self._row_bytes
        for start in range(0, self._rows, step):
            rows = range(start, min(start + step, self._rows))
            yield reader.read(along(0, rows, reader.shape)).reshape(-1).view(np.uint8)


def _stamp_of(cache: BlockCache, token: Token) -> int:
    """The whole dataset is its block 0."""
    return int(cache.find(token, np.zeros(1, np.int64))[0])
