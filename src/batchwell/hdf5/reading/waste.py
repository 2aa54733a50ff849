"""Chunks that are much larger than what is read from them: the measure of that, and the warning."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tqdm import tqdm

from batchwell.base.errors import warn
from batchwell.hdf5.library import H5Object
from batchwell.hdf5.reading.reader import Location
from batchwell.storage.block_cache import BlockCache, cache_size, claim_warning

WASTEFUL = 4  # reads that decode this many times what they return go through the cache

# Waste is judged only once this much has been decoded, and twice what the cache holds.
_FEWEST_CHUNKS = 64
_FEWEST_BYTES = 4 << 20


def read_waste(dataset: H5Object, axis: int = 0) -> float:
    """Bytes decoded for each byte returned, when one row along `axis` of an `h5py.Dataset` is read.

    It is 1 for contiguous data. A chunk without filters counts in full, since h5py loads it whole.
    """
    return row_waste(dataset.shape or (), dataset.chunks or (), axis)


def row_waste(shape: Sequence[int], chunks: Sequence[int], axis: int) -> float:
    """`read_waste`, from the shapes of a dataset and of its chunks."""
    if not chunks or 0 in shape:
        return 1.0
    # The last chunk along each axis reaches past the dataset's edge.
    factors = [-(-extent // side) * side / extent for extent, side in zip(shape, chunks, strict=True)]
    factors[axis] = chunks[axis]
    return float(math.prod(factors))


def warn_of_waste(path: str, name: str, waste: float, needed: int | None = None) -> None:
    """`needed` is the size of a cache that would do, if that is known."""
    data = "the data does"
    if needed is not None:
        data = f"{_in_bytes(needed)} of such data do"
    warn(
        f"{path}: {name}: shuffled reads decode {waste:,.0f}x the bytes they return, and {data} not fit the "
        f"cache of decoded chunks ({_in_bytes(cache_size())}). Write a copy that reads well with "
        "`batchwell rechunk SRC DST`, call batchwell.hdf5.set_cache_size(), or give batchwell's loader "
        'shuffle="blocks" with a shuffle_window that fits the cache.'
    )


class WasteMeter:
    """Counts the bytes of this process's wasteful reads, and warns once the cache has proved too small."""

    def __init__(self) -> None:
        self._decoded = self._returned = 0

    def note_decoded(self, size: int) -> None:
        """Count bytes that the cache lacked."""
        self._decoded += size

    def note_read(self, location: Location, returned: int, chunk_size: int, cache: BlockCache | None) -> None:
        """Count what a read gave, after `note_decoded`. `cache` is None if the read could not use one."""
        enough = max(_FEWEST_CHUNKS * chunk_size, _FEWEST_BYTES)
        if cache is not None:
            if not cache.has_overflowed:
                self._decoded = self._returned = 0
                return
            enough = max(enough, 2 * cache.bound)
        self._returned += returned
        if self._decoded <= enough:
            return
        waste = self._decoded / max(self._returned, returned)  # another thread may just have reset it
        self._decoded = self._returned = 0
        if waste >= WASTEFUL and claim_warning():
            warn_of_waste(location.home.path, location.name, waste)


def _in_bytes(size: int) -> str:
    return str(tqdm.format_sizeof(size, "iB", 1024))


waste_meter = WasteMeter()
