"""The stand-in for a read-only `h5py.Dataset`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from batchwell.hdf5.api.node import Node
from batchwell.hdf5.index.lookup import look_up
from batchwell.hdf5.index.survey import open_reader
from batchwell.hdf5.library import h5py
from batchwell.hdf5.reading.reader import Array, Reader
from batchwell.hdf5.reading.selection import parse
from batchwell.storage.file_version import FileVersion

if TYPE_CHECKING:
    from batchwell.hdf5.api.stand_ins import File

_ITERATION_BYTES = 8 << 20


class Dataset(Node):
    """Indexed like h5py's, and also by a list in any order and with repeats."""

    _stands_for = h5py.Dataset
    _borrowed = frozenset(
        {"compression", "compression_opts", "filter_ids", "filter_names", "fletcher32", "scaleoffset"}
        | {"shuffle", "dims", "external", "fillvalue", "is_scale", "is_virtual", "iter_chunks", "maxshape"}
        | {"id", "ref", "regionref", "virtual_sources"}
    )

    def __init__(self, file: File, name: str, home: FileVersion, reader: Reader | None = None) -> None:
        super().__init__(file, name, home)
        if reader is not None:
            self._reader = reader

    def __getattr__(self, name: str) -> Any:
        if name != "_reader":
            return super().__getattr__(name)
        # The first use after unpickling. Before Python 3.12, cached_property takes a lock that a fork copies.
        self._file.require_open()
        self._home.check(self._name)
        self._reader = cast(Reader, look_up(self._file.version, self._name).reader)
        return self._reader

    @property
    def shape(self) -> Any:
        reader = self._reader
        return reader.shape if reader.shape or reader.layout.encoding.dtype else self._h5().shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._reader.dtype

    @property
    def chunks(self) -> tuple[int, ...] | None:
        return self._reader.layout.chunks or None

    @property
    def ndim(self) -> int:
        return len(self._reader.shape)

    @property
    def size(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return (self.size or 0) * self.dtype.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self._name} is a scalar, and has no length")
        return int(self.shape[0])

    def len(self) -> int:
        return len(self)

    def __getitem__(self, key: Any) -> Any:
        self._file.require_open()
        reader = self._reader
        if not reader.shape:
            if reader.layout.encoding.obstacle or not (key is Ellipsis or (type(key) is tuple and not key)):
                return reader.through_h5py(key)
            return reader.read(())[key]
        if (parsed := parse(key, reader.shape)) is None:
            return reader.through_h5py(key)
        selection, shape = parsed
        values = reader.read(selection).reshape(shape + reader.dtype.shape)
        return values if values.ndim else values[()]

    def __iter__(self) -> Iterator[Any]:
        rows = len(self)
        step = max(_ITERATION_BYTES * rows // max(self.nbytes, 1), 1)
        for start in range(0, rows, step):
            yield from self[start : start + step]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an HDF5 dataset cannot become an array without a copy")
        if self.shape is None:
            raise TypeError(f"{self._name} is empty, and has no array")
        return np.asarray(self[...] if dtype is None else self.astype(dtype)[...])

    def __repr__(self) -> str:
        if not self:
            return f"<closed batchwell HDF5 dataset {self._name!r}>"
        return f"<batchwell HDF5 dataset {self._name!r}: shape {self._reader.shape}, type {self.dtype.str!r}>"

    def asstr(self, encoding: str | None = None, errors: str = "strict") -> View:
        """A view that gives `str` in place of bytes."""
        if (kind := h5py.check_string_dtype(self.dtype)) is None:
            raise TypeError(f"{self._name} holds {self.dtype}, not text")
        return View(self, np.dtype(object), _decode, encoding or kind.encoding, errors)

    def astype(self, dtype: Any) -> View | Dataset:
        """A view that converts as HDF5 does: a number out of range becomes the nearest one in range."""
        return self if (dtype := np.dtype(dtype)) == self.dtype else View(self, dtype, _convert, dtype)

    def fields(self, names: str | list[str]) -> View:
        """A view of some members of a compound type."""
        known = self.dtype.names or ()
        for name in [names] if isinstance(names, str) else names:
            if name not in known:
                raise ValueError(f"{self._name} has no field {name!r}. It has: {', '.join(known) or 'none'}")
        dtype = self.dtype[names] if isinstance(names, str) else np.dtype([(n, self.dtype[n]) for n in names])
        return View(self, dtype, _pick, names)

    def read_direct(self, dest: Array, source_sel: Any = None, dest_sel: Any = None) -> None:
        values = self.astype(dest.dtype)[... if source_sel is None else source_sel]
        dest[... if dest_sel is None else dest_sel] = values

    def refresh(self) -> None:
        """In a file opened with `swmr=True`: see what the writer has appended."""
        self._h5().refresh()
        self._reader = open_reader(self._reader.place.file, self._name)


class View:
    """A dataset whose values are converted as they are read."""

    def __init__(
        self, dataset: Dataset, dtype: np.dtype[Any], read: Callable[..., Any], *details: Any
    ) -> None:
        self._dataset, self._read, self._details = dataset, read, details
        self.dtype, self.shape, self.ndim, self.size = dtype, dataset.shape, dataset.ndim, dataset.size

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, key: Any) -> Any:
        return self._read(self._dataset, key, *self._details)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype or self.dtype)


def _decode(dataset: Dataset, key: Any, encoding: str, errors: str) -> Any:
    values = dataset[key]
    if isinstance(values, bytes):
        return values.decode(encoding, errors)
    return np.array([value.decode(encoding, errors) for value in values.flat], object).reshape(values.shape)


def _convert(dataset: Dataset, key: Any, dtype: np.dtype[Any]) -> Any:
    stored = dataset.dtype
    if stored.kind not in "iuf" or dtype.kind not in "iuf" or dataset._reader.layout.encoding.obstacle:
        return _on_rising(dataset, key, lambda h5: h5.astype(dtype))
    values = dataset[key]
    count = np.size(values)
    room = np.empty(count * max(stored.itemsize, dtype.itemsize), np.uint8)  # HDF5 converts in place
    room[: count * stored.itemsize].view(stored)[:] = np.asarray(values, stored).reshape(-1)
    if count:
        h5py.h5t.convert(h5py.h5t.py_create(stored), h5py.h5t.py_create(dtype), count, room)
    converted = room[: count * dtype.itemsize].view(dtype).reshape(np.shape(values))
    return converted if isinstance(values, np.ndarray) else converted[()]


def _pick(dataset: Dataset, key: Any, names: str | list[str]) -> Any:
    return _on_rising(dataset, key, lambda h5: h5.fields(names))


def _on_rising(dataset: Dataset, key: Any, view: Callable[[Any], Any]) -> Any:
    """Read one of h5py's own views, which take an index list only if it rises."""
    dataset._file.require_open()
    reader = dataset._reader
    parts = list(key) if isinstance(key, tuple) else [key]
    listed = [at for at, part in enumerate(parts) if np.ndim(part) == 1]
    if not listed or (parsed := parse(key, reader.shape)) is None:
        return reader.through_h5py(key, view)
    axis, positions = next(each for each in enumerate(parsed[0]) if not isinstance(each[1], range))
    parts[listed[0]], places = np.unique(positions, return_inverse=True)
    dropped = sum(
        np.ndim(part) == 0 and not isinstance(part, slice | type(...)) for part in parts[: listed[0]]
    )
    return reader.through_h5py(tuple(parts), view).take(places, axis - dropped)
