"""Reading a selection of one dataset: through h5py, or straight from the file if it is contiguous."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.base.errors import DataError
from batchwell.base.scope import derive_seed
from batchwell.hdf5.library import H5PY_ERRORS, blaming, reason
from batchwell.hdf5.reading.filters import missing_filter
from batchwell.hdf5.reading.layout import Layout
from batchwell.hdf5.reading.selection import Axis, Selection, along, as_array, is_whole
from batchwell.hdf5.reading.virtual_sources import VirtualSources
from batchwell.storage import byte_ranges
from batchwell.storage.file_version import FileVersion, opened
from batchwell.storage.mapped_file import can_gather

Array = npt.NDArray[Any]

_MOST_PIECES = 1 << 18  # offsets held at once
_MOST_LISTED = 64  # positions in one h5py call, whose time grows with their square


@dataclass(frozen=True, slots=True)
class Place:
    """Where a dataset is."""

    file: FileVersion
    name: str
    home: FileVersion
    """The file that holds the bytes: another one behind an external link."""

    def token(self) -> tuple[int, int]:
        """The name of this version of this dataset in the shared cache."""
        digest = derive_seed(ascii(self.file), ascii(self.name), ascii(self.home))
        return digest >> 68, digest & (2**60 - 1) | 1


class Reader:
    """Reads through h5py. Subclasses read directly, and must give the same values."""

    def __init__(self, place: Place, layout: Layout) -> None:
        self.place = place
        self.layout = layout
        self.shape = layout.shape
        self._sources: VirtualSources | None = None
        if layout.encoding.dtype is None:
            with blaming(place.file.path, place.name):
                self.dtype: np.dtype[Any] = self.h5().dtype
        else:
            self.dtype = np.dtype(layout.encoding.dtype)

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
        self.read(along(axis, positions, self.shape), np.moveaxis(out, 0, axis) if axis else out)

    def through_h5py(self, key: Any, view: Callable[[Any], Any] | None = None) -> Any:
        """`dataset[key]` as h5py has it, with its own errors for a key that it does not take."""
        try:
            value = self._h5_read(key, None, view)
        except (OSError, RuntimeError) as error:
            raise self.failure(error) from error
        self.check()
        return value

    def h5(self) -> Any:
        return opened(self.place.file).find(self.place.name)

    def check(self) -> None:
        place = self.place
        place.file.check(place.name)
        if place.home is not place.file:
            place.home.check(place.name)

    def failure(self, error: BaseException) -> DataError:
        """The error to raise for one met while reading. A file that has changed explains any."""
        self.check()
        if isinstance(error, DataError):
            return DataError(*error.args)
        lacking = missing_filter(self.layout.encoding.filters) if self.layout.encoding.obstacle else None
        return DataError(f"{self.place.home.path}: {self.place.name}: {lacking or reason(error)}")

    def _fill(self, selection: Selection, out: Array) -> None:
        key: list[Any] = [slice(a.start, a.stop, a.step) if isinstance(a, range) else a for a in selection]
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

    def _h5_read(
        self, key: Any, selection: Selection | None, view: Callable[[Any], Any] | None = None
    ) -> Any:
        if self._sources is None and self.layout.encoding.storage == "virtual":
            self._sources = VirtualSources(self.place.file, self.place.name, self.shape)
        with self._sources.present(selection) if self._sources else contextlib.nullcontext():
            return (view(self.h5()) if view else self.h5())[key]


class ContiguousReader(Reader):
    def __init__(self, place: Place, layout: Layout) -> None:
        super().__init__(place, layout)
        self._strides = [self.dtype.itemsize * math.prod(self.shape[a + 1 :]) for a in range(len(self.shape))]

    def read_alike(self, offsets: npt.NDArray[np.int64], out: Array) -> None:
        """Stack the datasets at these offsets, which have this one's file, shape and type."""
        target = direct_target(out, self.dtype)
        try:
            byte_ranges.gather(self.place.home, offsets, target.nbytes // len(offsets), target)
        except OSError as error:
            raise self.failure(error) from error
        self.check()
        if target is not out:
            out[...] = target

    def _fill(self, selection: Selection, out: Array) -> None:
        # The trailing axes that are adjacent in the file make one piece; the others say where pieces start.
        outer, length, start = len(selection), self.dtype.itemsize, self.layout.offset
        while (
            outer and isinstance(last := selection[outer - 1], range) and (last.step == 1 or len(last) == 1)
        ):
            outer -= 1
            start += last.start * self._strides[outer]
            length *= len(last)
            if not is_whole(last, self.shape[outer]):
                break
        pieces = out.size * self.dtype.itemsize // length
        if pieces > 4096 and length < 256 and not can_gather():
            super()._fill(selection, out)  # HDF5 sieves small pieces out of larger reads
        elif pieces > _MOST_PIECES:
            self._fill_by_halves(selection, out)
        else:
            offsets = as_array(selection[0]) * self._strides[0] + start if outer else np.array([start])
            for axis in range(1, outer):
                offsets = np.add.outer(offsets, as_array(selection[axis]) * self._strides[axis]).reshape(-1)
            target = direct_target(out, self.dtype)
            byte_ranges.gather(self.place.home, offsets, length, target)
            if target is not out:
                out[...] = target

    def _fill_by_halves(self, selection: Selection, out: Array) -> None:
        axis = next(axis for axis, positions in enumerate(selection) if len(positions) > 1)
        middle = len(selection[axis]) // 2
        for half in (slice(middle), slice(middle, None)):
            part = (*selection[:axis], selection[axis][half], *selection[axis + 1 :])
            self._fill(part, out[(slice(None),) * axis + (half,)])


def direct_target(out: Array, dtype: np.dtype[Any]) -> Array:
    """`out` if stored bytes can be copied into it as they are; else a new array that they can."""
    return out if out.dtype == dtype and out.flags.c_contiguous else np.empty(out.shape, dtype)
