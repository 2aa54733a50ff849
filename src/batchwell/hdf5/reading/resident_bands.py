"""Rows of a chunked dataset, straight from the shared cache once all its bands lie there."""

from __future__ import annotations

from typing import Any

from batchwell.hdf5.reading.band_store import AllBands
from batchwell.hdf5.reading.chunked_reader import ChunkedReader
from batchwell.hdf5.reading.reader import Array, Reader
from batchwell.storage.block_cache import Numbers

_FEWEST_READS = 512  # rows between two looks, and at least as many as there are bands to look for


class ResidentBands:
    """Like `ResidentRows`, but it makes no copy. It spares a batch the search for its bands."""

    def __init__(self) -> None:
        self._due = _FEWEST_READS
        self._bands: AllBands | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ResidentBands, ()

    @property
    def is_held(self) -> bool:
        """Whether the rows came from the cache when last asked for."""
        return self._bands is not None

    def take(self, rows: Numbers, out: Array) -> bool:
        """Fill `out`, of the stored type, with these rows if the cache holds them."""
        if (bands := self._bands) is not None and bands.take(rows, out):
            return True
        self._bands = None
        return False

    def note_read(self, reader: Reader, count: int) -> None:
        """Count rows that were read the long way, and now and then look whether all bands have come."""
        self._due -= count
        if self._due <= 0 and isinstance(reader, ChunkedReader):
            self._due = max(_FEWEST_READS, reader.layout.grid[0])
            self._bands = reader.bands.all_in_cache()
