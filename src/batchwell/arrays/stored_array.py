"""The samples of one file, which lie at equal steps."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.base.errors import DataError
from batchwell.storage.byte_ranges import Offsets
from batchwell.storage.file_version import FileVersion
from batchwell.storage.read_ahead import Ranges

Array = npt.NDArray[Any]

_MOST_PIECES = 1 << 18  # offsets held at once
_SHORT_RUN, _MOST_READ_WHOLE = 32 << 10, 64 << 20  # bytes


@dataclass(frozen=True, slots=True)
class StoredArray:
    """`count` samples of this shape. The first starts at byte `offset`, and each next one `step` bytes on."""

    file: FileVersion
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    count: int
    offset: int
    step: int
    is_scattered: bool = False
    """In Fortran order, the first values of all samples come first, then their second ones, and so on."""

    @property
    def sample_bytes(self) -> int:
        """The size of one sample."""
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, rows: Offsets) -> Array:
        """These samples, stacked, in the file's type."""
        out = np.empty((len(rows), *self.shape), self.dtype)
        self.fill(rows, out)
        return out

    def fill(self, rows: Offsets, out: Array) -> None:
        """Stack these samples in `out`, which is contiguous and of the file's type."""
        if not out.nbytes:
            return
        try:
            if self._is_read_whole:
                whole = np.empty((*self.shape[::-1], self.count), self.dtype)
                self.file.gather(np.array([self.offset]), whole.nbytes, as_bytes(whole))
                out[...] = whole.T[rows]
            elif self.is_scattered:
                self._fill_scattered(rows, out)
            else:
                self.file.gather(rows * self.step + self.offset, self.sample_bytes, as_bytes(out))
        except DataError:
            raise
        except OSError as error:
            self.check()  # a file that has changed explains it best
            raise DataError(f"{self.file.path}: {error}") from None
        self.check()

    def check(self) -> None:
        """Raise if the file has changed."""
        self.file.check("its values")

    def ranges(self, rows: Offsets) -> list[Ranges]:
        """What reading these samples will read, unless that is too much to list."""
        if not self.sample_bytes:
            return []
        if not self.is_scattered:
            return [Ranges(self.file, rows * self.step + self.offset, self.sample_bytes)]
        if self._is_read_whole:
            return [Ranges(self.file, np.array([self.offset]), self.count * self.sample_bytes)]
        if len(rows) * math.prod(self.shape) > _MOST_PIECES:
            return []
        return [Ranges(self.file, self._scattered_offsets(rows), self.dtype.itemsize)]

    @property
    def _is_read_whole(self) -> bool:
        """Where a sample's values lie close together, a server would be asked for all between them anyway."""
        if not self.is_scattered or not self.file.is_remote:
            return False
        return self.count * self.step <= _SHORT_RUN and self.count * self.sample_bytes <= _MOST_READ_WHOLE

    def _fill_scattered(self, rows: Offsets, out: Array) -> None:
        at_once = max(_MOST_PIECES // math.prod(self.shape), 1)
        for first in range(0, len(rows), at_once):
            some = rows[first : first + at_once]
            transposed = np.empty((*self.shape[::-1], len(some)), self.dtype)
            self.file.gather(self._scattered_offsets(some), self.dtype.itemsize, as_bytes(transposed))
            out[first : first + at_once] = transposed.T

    def _scattered_offsets(self, rows: Offsets) -> Offsets:
        """For each of a sample's values in the file's order, where it lies in each of these rows."""
        places: Offsets = np.add.outer(np.arange(math.prod(self.shape)) * self.count, rows)
        return places.reshape(-1) * self.step + self.offset


def as_bytes(array: Array) -> Array:
    """A view of a contiguous array. One of times, for instance, is no buffer by itself."""
    return array.reshape(-1).view(np.uint8)
