"""How a dataset is stored, as far as h5py's metadata proves it, and where its chunks lie."""

from __future__ import annotations

import functools
import io
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.hdf5.library import h5py
from batchwell.hdf5.reading.filters import Filter, can_decode

BEING_WRITTEN = "open for writing"
MOST_LISTED_CHUNKS = 1 << 26  # past this, chunks are looked up through HDF5 one at a time
UNWRITTEN = -1
_MOSTLY_UNWRITTEN = 64  # places for each chunk that exists: a table would be out of all proportion

ChunkTable = npt.NDArray[np.int64]
"""A row for each chunk, in C order: offset in the file (or UNWRITTEN), stored size, skipped filters."""

_STORAGE = {0: "compact", 1: "contiguous", 2: "chunked", 3: "virtual"}


@dataclass(frozen=True, slots=True)
class Encoding:
    """What many datasets have in common: everything but shape and place."""

    storage: str
    """compact, contiguous, chunked, virtual or external."""
    dtype: str | None
    """For plain numbers. Any other type is asked of h5py."""
    filters: tuple[Filter, ...]
    obstacle: str | None
    """Why only h5py may read the bytes; None if they are read directly."""


@dataclass(frozen=True, slots=True)
class Layout:
    encoding: Encoding
    shape: tuple[int, ...]
    chunks: tuple[int, ...] = ()
    offset: int = 0
    """Of contiguous data, in its file."""

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(-(-extent // side) for extent, side in zip(self.shape, self.chunks, strict=True))


def read_waste(dataset: Any, axis: int = 0) -> float:
    """Bytes decoded for each byte returned, when one row along `axis` of an `h5py.Dataset` is read.

    It is 1 for contiguous data. A chunk without filters counts in full, since h5py loads it whole.
    """
    return row_waste(dataset.shape or (), dataset.chunks or (), axis)


def row_waste(shape: Sequence[int], chunks: Sequence[int], axis: int) -> float:
    if not chunks or 0 in shape:
        return 1.0
    sides = [-(-extent // side) * side / extent for extent, side in zip(shape, chunks, strict=True)]
    sides[axis] = chunks[axis]
    return float(math.prod(sides))


def describe(dataset: Any, file_size: int, being_written: bool = False) -> Layout:
    """The layout of an `h5py.h5d.DatasetID`."""
    properties, shape = dataset.get_create_plist(), dataset.shape
    storage = _STORAGE[properties.get_layout()]
    dtype, convertible = _plain_type(dataset.get_type().encode())
    chunks, offset, obstacle = (), 0, None
    filters: tuple[Filter, ...] = ()
    if storage == "chunked":
        chunks = properties.get_chunk()
        listed = map(properties.get_filter, range(properties.get_nfilters()))
        filters = tuple(Filter(code, parameters) for code, _, parameters, _ in listed)
        if len(chunks) != len(shape or ()) or 0 in chunks:
            raise ValueError(f"chunks of {chunks} do not fit a shape of {shape}")
    elif storage == "contiguous" and properties.get_external_count():
        storage = "external"

    if being_written:
        obstacle = BEING_WRITTEN
    elif storage not in ("contiguous", "chunked"):
        obstacle = f"{storage} storage"
    elif dtype is None or shape is None:
        obstacle = "not plain numbers"
    elif convertible:
        obstacle = "stored in a type that needs converting"
    elif not hasattr(os, "preadv"):
        obstacle = "not supported on this system"
    elif storage == "chunked":
        obstacle = _filter_obstacle(filters, np.dtype(dtype).itemsize)
    else:
        # Unwritten data behind a user block has an offset, but no size.
        size, offset = math.prod(shape) * np.dtype(dtype).itemsize, dataset.get_offset() or 0
        if not size or dataset.get_storage_size() != size:
            obstacle = "never written"
        elif not 0 < offset <= file_size - size:
            raise ValueError("its data lies past the end of the file, which is truncated or damaged")
    encoding = Encoding(storage, None if shape is None else dtype, filters, obstacle)
    return Layout(encoding, shape or (), chunks, 0 if obstacle else offset)


def list_chunks(dataset: Any, layout: Layout, file_size: int, user_block: int) -> ChunkTable | None:
    """Where each chunk lies, or None where HDF5's listing cannot be trusted or does not pay."""
    grid = layout.grid
    if not 0 < math.prod(grid) <= MOST_LISTED_CHUNKS or not hasattr(dataset, "chunk_iter"):
        return None
    # With one unlimited axis that is not the first, HDF5 may list chunks under wrong coordinates.
    limits = dataset.get_space().get_simple_extent_dims(True)
    if limits.count(h5py.h5s.UNLIMITED) == 1 and limits[0] != h5py.h5s.UNLIMITED:
        return None
    blocks: list[npt.NDArray[np.uint64]] = []
    pending: list[int] = []

    def note(chunk: Any) -> None:
        pending.extend(chunk[0])
        pending.extend(chunk[1:])
        if len(pending) > 1 << 16:
            blocks.append(np.array(pending, np.uint64))
            pending.clear()

    dataset.chunk_iter(note)
    listed = np.concatenate([*blocks, np.array(pending, np.uint64)]).astype(np.int64)
    listed = listed.reshape(-1, len(grid) + 3)
    if math.prod(grid) > max(_MOSTLY_UNWRITTEN * len(listed), 1 << 16):
        return None
    corners, (skipped, offsets, sizes) = listed[:, :-3], listed[:, -3:].T
    places, misaligned = np.divmod(corners, layout.chunks)
    if misaligned.any() or (listed < 0).any() or (places >= grid).any():
        return None
    if user_block and len(listed):
        offsets = offsets + user_block * _omits_user_block()
    if (sizes > file_size - offsets).any():
        return None
    table = np.full((math.prod(grid), 3), UNWRITTEN, np.int64)
    table[np.ravel_multi_index(tuple(places.T), grid)] = np.stack([offsets, sizes, skipped], axis=1)
    return table if np.count_nonzero(table[:, 0] != UNWRITTEN) == len(listed) else None


@functools.lru_cache(maxsize=256)
def _plain_type(encoded: bytes) -> tuple[str | None, bool]:
    """NumPy's name for a type of plain numbers, and whether its stored bits differ from NumPy's."""
    stored = h5py.h5t.decode(encoded)
    dtype = stored.dtype
    if dtype.kind not in "biufc" or dtype.metadata:
        return None, True
    return dtype.str, not stored.equal(h5py.h5t.py_create(dtype))


@functools.lru_cache(maxsize=256)
def _filter_obstacle(filters: tuple[Filter, ...], itemsize: int) -> str | None:
    if can_decode(filters, itemsize):
        return None
    return "no direct decoder for " + "+".join(each.name for each in filters)


@functools.cache
def _omits_user_block() -> bool:
    """Whether this HDF5 counts chunk offsets from the end of the user block, as 1.14.2 does."""
    image, marker = io.BytesIO(), b"batchwell finds this chunk"
    with h5py.File(image, "w", userblock_size=512) as file:
        dataset = file.create_dataset("probe", data=np.frombuffer(marker, np.uint8), chunks=(len(marker),))
        listed: list[Any] = []
        dataset.id.chunk_iter(listed.append)
    return bool(listed[0].byte_offset != image.getvalue().index(marker))
