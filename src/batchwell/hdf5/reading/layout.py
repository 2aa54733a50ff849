"""How a dataset is stored, as far as h5py's metadata proves it, and where its chunks lie."""

from __future__ import annotations

import functools
import io
import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.hdf5.library import H5Id, h5py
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
    """All that it takes to read one dataset, except where its chunks lie."""

    encoding: Encoding
    shape: tuple[int, ...]
    chunks: tuple[int, ...] = ()
    offset: int = 0
    """Of contiguous data, in its file."""

    @property
    def grid(self) -> tuple[int, ...]:
        """How many chunks there are along each axis."""
        return tuple(-(-extent // side) for extent, side in zip(self.shape, self.chunks, strict=True))


def describe(dataset: H5Id, file_size: int, being_written: bool = False) -> Layout:
    """The layout of an `h5py.h5d.DatasetID`."""
    properties, shape = dataset.get_create_plist(), dataset.shape
    storage = _STORAGE[properties.get_layout()]
    dtype, needs_converting = _plain_type(dataset.get_type().encode())
    chunks: tuple[int, ...] = ()
    filters: tuple[Filter, ...] = ()
    if shape is None:  # h5py.Empty
        shape, dtype = (), None
    if storage == "chunked":
        chunks = properties.get_chunk()
        listed = map(properties.get_filter, range(properties.get_nfilters()))
        filters = tuple(Filter(code, parameters) for code, _, parameters, _ in listed)
        if len(chunks) != len(shape) or 0 in chunks:
            raise ValueError(f"chunks of {chunks} do not fit a shape of {shape}")
    elif storage == "contiguous" and properties.get_external_count():
        storage = "external"

    offset, obstacle = 0, None
    if being_written:
        obstacle = BEING_WRITTEN
    elif storage not in ("contiguous", "chunked"):
        obstacle = f"{storage} storage"
    elif dtype is None:
        obstacle = "not plain numbers"
    elif needs_converting:
        obstacle = "stored in a type that needs converting"
    elif not hasattr(os, "preadv"):
        obstacle = "not supported on this system"
    elif storage == "chunked":
        obstacle = _filter_obstacle(filters, np.dtype(dtype).itemsize)
    else:
        offset = _contiguous_offset(dataset, math.prod(shape) * np.dtype(dtype).itemsize, file_size)
        if not offset:
            obstacle = "never written"
    return Layout(Encoding(storage, dtype, filters, obstacle), shape, chunks, offset)


def list_chunks(dataset: H5Id, layout: Layout, file_size: int, user_block: int) -> ChunkTable | None:
    """Where each chunk lies, or None where HDF5's listing cannot be trusted or does not pay."""
    grid = layout.grid
    if not 0 < math.prod(grid) <= MOST_LISTED_CHUNKS or not hasattr(dataset, "chunk_iter"):
        return None
    # With one unlimited axis that is not the first, HDF5 may list chunks under wrong coordinates.
    limits = dataset.get_space().get_simple_extent_dims(True)
    if limits.count(h5py.h5s.UNLIMITED) == 1 and limits[0] != h5py.h5s.UNLIMITED:
        return None
    listed = _as_hdf5_lists_them(dataset, len(grid))
    if math.prod(grid) > max(_MOSTLY_UNWRITTEN * len(listed), 1 << 16):
        return None
    corners = listed[:, :-3]
    skipped, offsets, sizes = listed[:, -3:].T
    places, misaligned = np.divmod(corners, layout.chunks)
    if misaligned.any() or (listed < 0).any() or (places >= grid).any():
        return None
    if user_block and len(listed) and _omits_user_block():
        offsets = offsets + user_block
    if (sizes > file_size - offsets).any():
        return None
    table = np.full((math.prod(grid), 3), UNWRITTEN, np.int64)
    table[np.ravel_multi_index(tuple(places.T), grid)] = np.stack([offsets, sizes, skipped], axis=1)
    if np.count_nonzero(table[:, 0] != UNWRITTEN) != len(listed):  # a chunk was listed twice
        return None
    return table


def _contiguous_offset(dataset: H5Id, size: int, file_size: int) -> int:
    """Where its `size` bytes start, or 0 if they were never written."""
    offset = dataset.get_offset() or 0
    # Unwritten data behind a user block has an offset, but no size.
    if not size or dataset.get_storage_size() != size:
        return 0
    if not 0 < offset <= file_size - size:
        raise ValueError("its data lies past the end of the file, which is truncated or damaged")
    return offset


def _as_hdf5_lists_them(dataset: H5Id, rank: int) -> npt.NDArray[np.int64]:
    """A row for each chunk that exists: its corner, skipped filters, offset and stored size."""
    blocks: list[npt.NDArray[np.uint64]] = []
    pending: list[int] = []

    def note(chunk: Any) -> None:
        pending.extend(chunk[0])
        pending.extend(chunk[1:])
        if len(pending) > 1 << 16:  # millions of Python numbers would take too much memory
            blocks.append(np.array(pending, np.uint64))
            pending.clear()

    dataset.chunk_iter(note)
    listed = np.concatenate([*blocks, np.array(pending, np.uint64)])
    return listed.astype(np.int64).reshape(-1, rank + 3)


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
