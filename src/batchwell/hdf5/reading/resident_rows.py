"""Short contiguous rows, copied into spare room of the shared cache once they are in heavy use.

The kernel's copy out of a file mapping is safe from SIGBUS, but meets its cache misses one at a time. NumPy's
is three times faster, and is safe only on memory that no file backs.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell.hdf5.reading.reader import Array, Reader
from batchwell.hdf5.reading.selection import along
from batchwell.storage.block_cache import ChunkCache, Numbers, shared_cache

LONGEST_ROW = 2048  # bytes
_BLOCK_BYTES = 1 << 20
_FEWEST_READS = 16384  # rows, and at least a quarter of all: until then a copy would not have paid


class ResidentRows:
    def __init__(self, rows: int, row_bytes: int) -> None:
        self._rows, self._row_bytes = rows, row_bytes
        self._due = max(rows // 4, _FEWEST_READS)
        self._copy: tuple[ChunkCache, int, Array] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ResidentRows, (self._rows, self._row_bytes)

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
        self._due, size = _FEWEST_READS, self._rows * self._row_bytes
        if (cache := shared_cache()) is None or size > cache.bound // 8:
            return
        token, only = reader.place.token(), np.zeros(1, np.int64)
        with cache.claim(token) as is_mine:
            if is_mine and cache.is_half_empty and not cache.find(token, only)[0]:
                step, rows = _BLOCK_BYTES // self._row_bytes, range(self._rows)
                blocks = (reader.read(along(0, rows[at : at + step], reader.shape)) for at in rows[::step])
                cache.put_parts(token, 0, size, (block.reshape(-1).view(np.uint8) for block in blocks))
        if stamp := int(cache.find(token, only)[0]):
            self._copy = cache, stamp, cache.entries(reader.shape, reader.dtype)[cache.position(stamp)]
