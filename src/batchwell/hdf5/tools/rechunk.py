"""A copy of a whole HDF5 file in which each row can be read on its own."""

from __future__ import annotations

import contextlib
import math
import os
import secrets
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from batchwell.base.errors import DataError
from batchwell.hdf5.index.survey import Survey, open_reader
from batchwell.hdf5.library import H5File, H5Id, H5Object, blaming, h5py, open_h5
from batchwell.hdf5.reading.filters import SHUFFLE
from batchwell.hdf5.reading.handles import handle_of, open_version, version_of
from batchwell.hdf5.reading.reader import Reader
from batchwell.hdf5.reading.selection import Selection, along
from batchwell.hdf5.reading.waste import WASTEFUL, row_waste
from batchwell.hdf5.tools.replica import Replica
from batchwell.memory.limits import memory_limit
from batchwell.storage.file_version import FileVersion
from batchwell.storage.url import as_url

COMPRESSIONS = {"gzip": 1, "lzf": 32000, "lz4": 32004, "zstd": 32015}

_REUSABLE_FILTERS = {1, 2, 3, 307, 32000, 32001, 32004, 32015, 32026}  # lossless, and fit for any chunk shape
_SHORT_ROW = 512  # bytes; a chunk for each such row would cost more than compression saves
_LONG_ROW = 256 << 20
_COPIED_AT_ONCE = 64 << 20
_GUESSED_ROW = 1 << 16  # bytes, for rows of variable length

_FilterSetting = tuple[int, int, tuple[int, ...]]  # id, flags and parameters


@dataclass(frozen=True, slots=True)
class Change:
    """How one dataset was laid out anew. Chunks are None for contiguous data."""

    name: str
    old_chunks: tuple[int, ...] | None
    new_chunks: tuple[int, ...] | None
    old_waste: float
    new_waste: float


def rechunk(
    source: str, target: str, axis: int = 0, compression: str = "keep", only: Collection[str] = ()
) -> list[Change]:
    """Write `target`, which appears only when it is complete and has been compared with `source`."""
    for url in filter(None, map(as_url, (source, target))):
        raise DataError(f"{url}: rechunk reads and writes only local files")
    version = version_of(source)
    _refuse_existing(target)
    folder = os.path.dirname(target) or "."
    if not os.path.isdir(folder):
        raise DataError(f"{target}: cannot be written: there is no folder {folder}")
    draft = f"{target}.{secrets.token_hex(4)}.part"
    try:
        with open_version(version) as old, blaming(target, "cannot be written"):
            chosen = {_chosen(version, old, name, axis) for name in only}
            relayout = _Relayout(version, axis, compression, chosen)
            with Replica.create(draft, old) as new:
                replica = Replica(version, old, relayout.create)
                replica.build(new)
                if axis not in (0, -1) and not any(_has_axis(old[name], axis) for name in replica.datasets):
                    raise DataError(f"{source}: no dataset has an axis {axis}")
                _copy_values(relayout, replica, new)
            replica.copy_user_block(draft)
            with open_h5(draft) as new:
                _compare(relayout, replica, new)
            version.check("while it was copied")
            with open(draft, "r+b") as file:
                os.fsync(file.fileno())
            _refuse_existing(target)
            os.replace(draft, target)
    finally:
        version.release()
        with contextlib.suppress(OSError):
            os.unlink(draft)
    return list(relayout.changes.values())


class _Relayout:
    """Decides which datasets are laid out anew, and how."""

    def __init__(self, version: FileVersion, axis: int, compression: str, only: set[H5Id]) -> None:
        self.version, self.axis, self.compression, self.only = version, axis, compression, only
        self.changes: dict[str, Change] = {}

    def axis_of(self, shape: tuple[int, ...]) -> int:
        """The axis of the rows, or the first for a dataset that lacks it."""
        if not -len(shape) <= self.axis < len(shape):
            return 0
        return self.axis % len(shape)

    def create(self, old: H5Object, name: str) -> H5Id | None:
        """Creation properties for the new dataset, or None if it is copied as it is."""
        shape = old.shape or ()
        has_rows = _has_axis(old, self.axis) and old.size
        waste = row_waste(shape, old.chunks or (), self.axis) if has_rows else 1.0
        lies_elsewhere = old.is_virtual or old.external
        if not lies_elsewhere and not (has_rows and self._is_wanted(old, waste)):
            return None
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        if old.dtype.kind in "iuf" and old.id.get_create_plist().fill_value_defined():
            properties.set_fill_value(np.array(old.fillvalue, old.dtype))
        chunks = None
        if has_rows and not old.dtype.hasobject and (filters := self._filters(old)):
            chunks = self._chunks(old)
        if chunks is not None:
            properties.set_chunk(chunks)
            for each in filters:
                properties.set_filter(*each)
        new_waste = row_waste(shape, chunks or (), self.axis)
        self.changes[name] = Change(name, old.chunks, chunks, waste, new_waste)
        return properties

    def _is_wanted(self, old: H5Object, waste: float) -> bool:
        if self.only:
            return old.id in self.only
        return waste >= WASTEFUL or self.compression != "keep"

    def _chunks(self, old: H5Object) -> tuple[int, ...] | None:
        """One row deep. None where the rows are better stored contiguously."""
        axis = self.axis_of(old.shape)
        row_bytes = old.size // old.shape[axis] * old.dtype.itemsize
        if _SHORT_ROW <= row_bytes <= _LONG_ROW:
            sides = old.shape
        elif row_bytes > _LONG_ROW and old.chunks:
            sides = tuple(map(min, old.chunks, old.shape))
        else:
            return None
        return (*sides[:axis], 1, *sides[axis + 1 :])

    def _filters(self, old: H5Object) -> list[_FilterSetting]:
        properties, compression = old.id.get_create_plist(), self.compression
        if compression == "keep":
            filters = [properties.get_filter(each)[:3] for each in range(properties.get_nfilters())]
            if all(code in _REUSABLE_FILTERS for code, _, _ in filters):
                return filters
            compression = "gzip"
        if compression == "none":
            return []
        code = COMPRESSIONS[compression]
        if not h5py.h5z.filter_avail(code):
            raise DataError(f"{compression} comes with hdf5plugin: pip install hdf5plugin")
        level = (4,) if compression == "gzip" else ()
        compressor = (code, h5py.h5z.FLAG_OPTIONAL, level)
        if old.dtype.itemsize == 1:
            return [compressor]
        return [(SHUFFLE, h5py.h5z.FLAG_OPTIONAL, ()), compressor]


def _chosen(version: FileVersion, old: H5File, name: str, axis: int) -> H5Id:
    """The id of a dataset that the user named. It is equal under every name that leads to the dataset."""
    survey = Survey(version, old)
    dataset = survey.require(name, h5py.h5d.DatasetID)
    if (home := survey.home_of(dataset)) != version:
        raise DataError(f"{version.path}: {name} is a link into {home.path}; rechunk that file")
    if not _has_axis(dataset, axis):
        raise DataError(f"{version.path}: {name}: its shape {dataset.shape} has no axis {axis}")
    return dataset


def _has_axis(dataset: H5Object | H5Id, axis: int) -> bool:
    rank = len(dataset.shape or ())
    return -rank <= axis < rank


def _copy_values(relayout: _Relayout, replica: Replica, new: H5File) -> None:
    names = [name for name in replica.datasets if name in relayout.changes or name in replica.with_references]
    for name, key, values in _blocks(relayout, names, "copying"):
        replica.write(new[name], key, values, new)


def _compare(relayout: _Relayout, replica: Replica, new: H5File) -> None:
    replica.compare_attributes(new)
    # What was never written reads as its fill value on both sides, however large it is.
    names = [name for name in replica.datasets if name in relayout.changes or new[name].id.get_storage_size()]
    for name, key, values in _blocks(relayout, names, "verifying"):
        if not replica.same(values, new[name][key], new):
            raise DataError(
                f"{relayout.version.path}: {name}: the copy does not read back the same, and was discarded"
            )


def _blocks(relayout: _Relayout, names: list[str], description: str) -> Iterator[tuple[str, Any, Any]]:
    """(name, index, values) over all of these datasets."""
    total = sum(handle_of(relayout.version).find(name).nbytes for name in names)
    with tqdm(
        desc=description, total=total, unit="B", unit_scale=True, delay=1, leave=False, disable=None
    ) as bar:
        for name in names:
            reader = open_reader(relayout.version, name)
            if not reader.shape:
                yield name, ..., reader.through_h5py(...)
            for selection in _bands(reader, relayout.axis_of(reader.shape)):
                values = reader.read(selection)
                yield name, tuple(slice(part.start, part.stop) for part in selection), values  # type: ignore[union-attr]
                bar.update(values.nbytes)


def _bands(reader: Reader, axis: int) -> Iterator[Selection]:
    """Whole bands of the source's chunks where memory allows, so that each is decoded once."""
    size = math.prod(reader.shape) * reader.dtype.itemsize
    if not reader.shape or not size:
        return
    rows = reader.shape[axis]
    band = reader.layout.chunks[axis] if reader.layout.chunks else 1
    row_bytes = _GUESSED_ROW if reader.dtype.hasobject else size // rows
    wanted = max(_COPIED_AT_ONCE // row_bytes // band, 1) * band
    allowed = max(memory_limit() // 8 // row_bytes, 1)
    step = min(wanted, allowed)
    for start in range(0, rows, step):
        yield along(axis, range(start, min(start + step, rows)), reader.shape)


def _refuse_existing(target: str) -> None:
    if os.path.lexists(target):
        raise DataError(f"{target} exists already, and rechunk overwrites nothing")
