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
from batchwell.hdf5.library import blaming, h5py, open_h5
from batchwell.hdf5.reading.chunk_store import WASTEFUL
from batchwell.hdf5.reading.layout import row_waste
from batchwell.hdf5.reading.reader import Reader
from batchwell.hdf5.reading.selection import Selection, along
from batchwell.hdf5.tools.replica import Replica
from batchwell.memory.limits import memory_limit
from batchwell.storage.file_version import FileVersion, opened, release

COMPRESSIONS = {"gzip": 1, "lzf": 32000, "lz4": 32004, "zstd": 32015}

_REUSABLE_FILTERS = {1, 2, 3, 307, 32000, 32001, 32004, 32015, 32026}  # lossless, and fit for any chunk shape
_SHORT_ROW = 512  # bytes; a chunk for each such row would cost more than compression saves
_LONG_ROW = 256 << 20


@dataclass(frozen=True, slots=True)
class Change:
    name: str
    old_chunks: tuple[int, ...] | None
    new_chunks: tuple[int, ...] | None
    old_waste: float
    new_waste: float


def rechunk(
    source: str, target: str, axis: int = 0, compression: str = "keep", only: Collection[str] = ()
) -> list[Change]:
    """Write `target`, which appears only when it is complete and has been compared with `source`."""
    version = FileVersion.of(source)
    _refuse_existing(target)
    if not os.path.isdir(folder := os.path.dirname(target) or "."):
        raise DataError(f"{target}: cannot be written: there is no folder {folder}")
    draft = f"{target}.{secrets.token_hex(4)}.part"
    try:
        with open_h5(version.path) as old, blaming(target, "cannot be written"):
            plan = _Plan(version, axis, compression, {_chosen(version, old, name, axis) for name in only})
            with Replica.create(draft, old) as new:
                replica = Replica(version, old, plan.create)
                replica.build(new)
                if axis not in (0, -1) and not any(_has_axis(old[name], axis) for name in replica.datasets):
                    raise DataError(f"{source}: no dataset has an axis {axis}")
                _copy_values(plan, replica, new)
            replica.copy_user_block(draft)
            with open_h5(draft) as new:
                _compare(plan, replica, new)
            version.check("while it was copied")
            with open(draft, "r+b") as file:
                os.fsync(file.fileno())
            _refuse_existing(target)
            os.replace(draft, target)
    finally:
        release([version])
        with contextlib.suppress(OSError):
            os.unlink(draft)
    return list(plan.changes.values())


class _Plan:
    """Decides which datasets are laid out anew, and how."""

    def __init__(self, version: FileVersion, axis: int, compression: str, only: set[Any]) -> None:
        self.version, self.axis, self.compression, self.only = version, axis, compression, only
        self.changes: dict[str, Change] = {}

    def axis_of(self, shape: tuple[int, ...]) -> int:
        return self.axis % len(shape) if -len(shape) <= self.axis < len(shape) else 0

    def create(self, old: Any, name: str) -> Any:
        """Creation properties for the new dataset, or None if it is copied as it is."""
        shape, is_elsewhere = old.shape or (), old.is_virtual or bool(old.external)
        has_rows = _has_axis(old, self.axis) and old.size
        waste = row_waste(shape, old.chunks or (), self.axis) if has_rows else 1.0
        is_wanted = old.id in self.only if self.only else waste >= WASTEFUL or self.compression != "keep"
        if not is_elsewhere and not (has_rows and is_wanted):
            return None
        properties, chunks = h5py.h5p.create(h5py.h5p.DATASET_CREATE), None
        if old.dtype.kind in "iuf" and old.id.get_create_plist().fill_value_defined():
            properties.set_fill_value(np.array(old.fillvalue, old.dtype))
        if has_rows and not old.dtype.hasobject and (filters := self._filters(old)):
            axis = self.axis_of(shape)
            row = old.size // shape[axis] * old.dtype.itemsize
            if _SHORT_ROW <= row <= _LONG_ROW or (row > _LONG_ROW and old.chunks):
                sides = shape if row <= _LONG_ROW else tuple(map(min, old.chunks, shape))
                chunks = (*sides[:axis], 1, *sides[axis + 1 :])
                properties.set_chunk(chunks)
                for each in filters:
                    properties.set_filter(*each)
        self.changes[name] = Change(
            name, old.chunks, chunks, waste, row_waste(shape, chunks or (), self.axis)
        )
        return properties

    def _filters(self, old: Any) -> list[tuple[int, int, tuple[int, ...]]]:
        properties, compression = old.id.get_create_plist(), self.compression
        if compression == "keep":
            filters = [properties.get_filter(each)[:3] for each in range(properties.get_nfilters())]
            if all(code in _REUSABLE_FILTERS for code, _, _ in filters):
                return filters
            compression = "gzip"
        if compression == "none":
            return []
        shuffle = [(2, h5py.h5z.FLAG_OPTIONAL, ())] if old.dtype.itemsize > 1 else []
        if not h5py.h5z.filter_avail(code := COMPRESSIONS[compression]):
            raise DataError(f"{compression} comes with hdf5plugin: pip install hdf5plugin")
        return [*shuffle, (code, h5py.h5z.FLAG_OPTIONAL, (4,) if compression == "gzip" else ())]


def _chosen(version: FileVersion, old: Any, name: str, axis: int) -> Any:
    """The id of a dataset that the user named. It is equal under every name that leads to the dataset."""
    survey = Survey(version, old)
    dataset = survey.require(name, h5py.h5d.DatasetID)
    if (home := survey.home_of(dataset)) != version:
        raise DataError(f"{version.path}: {name} is a link into {home.path}; rechunk that file")
    if not _has_axis(dataset, axis):
        raise DataError(f"{version.path}: {name}: its shape {dataset.shape} has no axis {axis}")
    return dataset


def _has_axis(dataset: Any, axis: int) -> bool:
    rank = len(dataset.shape or ())
    return -rank <= axis < rank


def _copy_values(plan: _Plan, replica: Replica, new: Any) -> None:
    names = [name for name in replica.datasets if name in plan.changes or name in replica.with_references]
    for name, key, values in _blocks(plan, names, "copying"):
        replica.write(new[name], key, values, new)


def _compare(plan: _Plan, replica: Replica, new: Any) -> None:
    replica.compare_attributes(new)
    # What was never written reads as its fill value on both sides, however large it is.
    names = [name for name in replica.datasets if name in plan.changes or new[name].id.get_storage_size()]
    for name, key, values in _blocks(plan, names, "verifying"):
        if not replica.same(values, new[name][key], new):
            raise DataError(
                f"{plan.version.path}: {name}: the copy does not read back the same, and was discarded"
            )


def _blocks(plan: _Plan, names: list[str], description: str) -> Iterator[tuple[str, Any, Any]]:
    """(name, index, values) over all of these datasets."""
    total = sum(opened(plan.version).find(name).nbytes for name in names)
    with tqdm(
        desc=description, total=total, unit="B", unit_scale=True, delay=1, leave=False, disable=None
    ) as bar:
        for name in names:
            reader = open_reader(plan.version, name)
            if not reader.shape:
                yield name, ..., reader.through_h5py(...)
            for selection in _bands(reader, plan.axis_of(reader.shape)):
                values = reader.read(selection)
                yield name, tuple(slice(part.start, part.stop) for part in selection), values  # type: ignore[union-attr]
                bar.update(values.nbytes)


def _bands(reader: Reader, axis: int) -> Iterator[Selection]:
    """Whole bands of the source's chunks where memory allows, so that each is decoded once."""
    if not reader.shape or not (size := math.prod(reader.shape) * reader.dtype.itemsize):
        return
    rows, band = reader.shape[axis], (reader.layout.chunks or (1,) * len(reader.shape))[axis]
    row = 1 << 16 if reader.dtype.hasobject else size // rows
    step = max(min(max((64 << 20) // row // band, 1) * band, memory_limit() // 8 // row), 1)
    for start in range(0, rows, step):
        yield along(axis, range(start, min(start + step, rows)), reader.shape)


def _refuse_existing(target: str) -> None:
    if os.path.lexists(target):
        raise DataError(f"{target} exists already, and rechunk overwrites nothing")
