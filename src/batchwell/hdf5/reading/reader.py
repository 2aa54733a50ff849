"""Reading a selection of one dataset through h5py: the way that always works."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.base.errors import DataError
from batchwell.hdf5.library import H5PY_ERRORS, H5Object, blaming, reason
from batchwell.hdf5.reading.filters import missing_filter
from batchwell.hdf5.reading.handles import handle_of
from batchwell.hdf5.reading.layout import Layout
from batchwell.hdf5.reading.selection import Axis, Selection, along, parse
from batchwell.hdf5.reading.virtual_sources import VirtualSources
from batchwell.storage.block_cache import Token, token_of
from batchwell.storage.file_version import FileVersion
from batchwell.storage.read_ahead import Ranges

Array = npt.NDArray[Any]
H5View = Callable[[H5Object], Any]
"""From an `h5py.Dataset` to one of h5py's views of it."""

_MOST_LISTED = 64  # positions in one h5py call, whose time grows with their square


@dataclass(frozen=True, slots=True)
class Location:
    """Where a dataset is."""

    file: FileVersion
    name: str
    home: FileVersion
    """The file that holds the bytes: another one behind an external link."""

    @property
    def is_linked(self) -> bool:
        """Whether the bytes lie behind an external link."""
        return self.home is not self.file

    def token(self) -> Token:
        """The name of this version of this dataset in the shared cache."""
        return token_of(ascii(self.file), ascii(self.name), ascii(self.home))

    def __str__(self) -> str:
        return f"{self.file.path}: {self.name}"


class Reader:
    """Reads through h5py. Subclasses read directly, and must give the same values."""

    def __init__(self, location: Location, layout: Layout) -> None:
        self.location = location
        self.layout = layout
        self.shape = layout.shape
        self._sources: VirtualSources | None = None
        if layout.encoding.dtype is None:
            with blaming(location.file.path, location.name):
                self.dtype: np.dtype[Any] = self.h5().dtype
        else:
            self.dtype = np.dtype(layout.encoding.dtype)

    def __getitem__(self, key: Any) -> Any:
        """As `dataset[key]` in h5py, except that an index list may fall and repeat."""
        if not self.shape:
            is_plain_key = key is Ellipsis or (type(key) is tuple and not key)
            if self.layout.encoding.obstacle or not is_plain_key:
                return self.through_h5py(key)
            return self.read(())[key]
        parsed = parse(key, self.shape)
        if parsed is None:
            return self.through_h5py(key)
        selection, shape = parsed
        values = self.read(selection).reshape(shape + self.dtype.shape)
        if not values.ndim:
            return values[()]
        return values

    def read(self, selection: Selection, out: Array | None = None) -> Array:
        """The selected values, with every axis kept. They are cast to the type of `out`, if that is given."""
        if out is None:
            out = np.empty(tuple(map(len, selection)), self.dtype)
        try:
            if out.size:
                self._fill(selection, out)
        except H5PY_ERRORS as error:
            raise self.failure(error) from error
        self.check()
        return out

    def rows(self, axis: int, positions: Axis, out: Array) -> None:
        """Fill `out`, whose first axis runs over `positions`."""
        if axis:
            out = np.moveaxis(out, 0, axis)
        self.read(along(axis, positions, self.shape), out)

    def expect(self, selection: Selection) -> list[Ranges]:
        """What `read` will read for this selection, as far as that is known without HDF5."""
        return []

    def through_h5py(self, key: Any, view: H5View | None = None) -> Any:
        """`dataset[key]` as h5py has it, with its own errors for a key that it does not take."""
        try:
            value = self._h5_read(key, None, view)
        except (OSError, RuntimeError) as error:
            raise self.failure(error) from error
        self.check()
        return value

    def h5(self) -> H5Object:
        """The `h5py.Dataset`."""
        return handle_of(self.location.file).find(self.location.name)

    def check(self) -> None:
        """Raise if the dataset's file has changed."""
        location = self.location
        location.file.check(location.name)
        if location.is_linked:
            location.home.check(location.name)

    def failure(self, error: BaseException) -> DataError:
        """The error to raise for one met while reading. A file that has changed explains any."""
        self.check()
        if isinstance(error, DataError):
            return type(error)(*error.args)
        cause = reason(error)
        if self.layout.encoding.obstacle:
            cause = missing_filter(self.layout.encoding.filters) or cause
        return DataError(f"{self.location.home.path}: {self.location.name}: {cause}")

    def _fill(self, selection: Selection, out: Array) -> None:
        key: list[Any] = [_as_h5py_index(positions) for positions in selection]
        axis = next((axis for axis, part in enumerate(key) if not isinstance(part, slice)), None)
        if axis is None:
            out[...] = self._h5_read(tuple(key) or ..., selection)
            return
        wanted, places = np.unique(key[axis], return_inverse=True)  # h5py takes rising lists only
        parts = []
        for start in range(0, len(wanted), _MOST_LISTED):
            key[axis] = wanted[start : start + _MOST_LISTED]
            parts.append(self._h5_read(tuple(key), (*selection[:axis], key[axis], *selection[axis + 1 :])))
        out[...] = np.concatenate(parts, axis).take(places, axis)

    def _h5_read(self, key: Any, selection: Selection | None, view: H5View | None = None) -> Any:
        if self._sources is None and self.layout.encoding.storage == "virtual":
            self._sources = VirtualSources(self.location.file, self.location.name, self.shape)
        with self._sources.present(selection) if self._sources else contextlib.nullcontext():
            if view is None:
                return self.h5()[key]
            return view(self.h5())[key]


def direct_target(out: Array, dtype: np.dtype[Any]) -> Array:
    """`out` if stored bytes can be copied into it as they are; else a new array that they can."""
    if out.dtype == dtype and out.flags.c_contiguous:
        return out
    return np.empty(out.shape, dtype)


def _as_h5py_index(positions: Axis) -> slice | Array:
    if isinstance(positions, range):
        return slice(positions.start, positions.stop, positions.step)
    return positions
