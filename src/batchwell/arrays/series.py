"""The samples of several files, laid end to end."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from batchwell.arrays.stored_array import Array, StoredArray, as_bytes
from batchwell.base.errors import DataError
from batchwell.storage.block_cache import CacheTicket
from batchwell.storage.byte_ranges import AcrossFiles, Offsets
from batchwell.storage.file_version import release
from batchwell.storage.read_ahead import Ranges, fetching


class Series:
    """Sample i is found by counting through the files. It holds a few numbers for each file, and no more."""

    def __init__(self, arrays: Sequence[StoredArray]) -> None:
        if not arrays:
            raise DataError("the list of files is empty")
        # An empty array may have been saved with any shape and type.
        self.arrays = arrays = [array for array in arrays if array.count] or [arrays[0]]
        self.starts = np.cumsum([0, *(array.count for array in arrays)])
        """The index of each file's first sample, and the length."""
        self.is_remote = any(array.file.is_remote for array in arrays)
        self._offsets = np.array([array.offset for array in arrays])
        self._across = AcrossFiles()
        self._ticket = CacheTicket()  # for bytes from URLs
        forms = {(array.dtype, array.shape, array.step, array.is_scattered) for array in arrays}
        self._are_pieces_alike = len(forms) == 1 and not arrays[0].is_scattered and not self.is_remote
        weakref.finalize(self, release, [array.file for array in arrays]).atexit = False

    def __len__(self) -> int:
        return int(self.starts[-1])

    def locate(self, index: int) -> tuple[StoredArray, int]:
        """A sample's file, and its row there."""
        file = int(self.starts.searchsorted(index, "right")) - 1
        return self.arrays[file], index - int(self.starts[file])

    def fill(self, indices: Offsets, out: Array) -> None:
        """Stack these samples in contiguous `out`, cast to its type. All files must have its shape."""
        if len(self.arrays) > 1 and not self._are_pieces_alike:
            self._fill_by_file(indices, out)
            return
        first, stored = self.arrays[0], out
        if out.dtype != first.dtype:
            stored = np.empty(out.shape, first.dtype)
        if len(self.arrays) == 1:
            first.fill(indices, stored)
        elif not self._fill_across_files(indices, stored):
            self._fill_by_file(indices, stored)
        if stored is not out:
            out[...] = stored

    def parts(self, indices: Offsets) -> list[tuple[Offsets, Array]]:
        """For each file that has some of these samples: their places in `indices`, and their values."""
        shares = list(self._shares(indices))
        remote = [each for array, _, rows in shares if array.file.is_remote for each in array.ranges(rows)]
        with fetching(*remote):
            return [(places, array.read(rows)) for array, places, rows in shares]

    def ranges(self, indices: Offsets) -> list[Ranges]:
        """What reading these samples will read."""
        return [each for array, _, rows in self._shares(indices) for each in array.ranges(rows)]

    def _fill_across_files(self, indices: Offsets, out: Array) -> bool:
        """With one system call for all files. False if that cannot be done."""
        if not out.nbytes:
            return True
        first, files = self.arrays[0], self.starts.searchsorted(indices, "right") - 1
        offsets = (indices - self.starts[files]) * first.step + self._offsets[files]
        used = sorted(set(files.tolist()))
        versions = [self.arrays[file].file for file in used]
        among_used = np.searchsorted(used, files)
        if not self._across.gather(versions, among_used, offsets, first.sample_bytes, as_bytes(out)):
            return False
        for file in used:
            self.arrays[file].check()
        return True

    def _fill_by_file(self, indices: Offsets, out: Array) -> None:
        for places, values in self.parts(indices):
            out[places] = values

    def _shares(self, indices: Offsets) -> Iterator[tuple[StoredArray, Offsets, Offsets]]:
        """Each file that has some of these samples, with their places in `indices` and their rows."""
        files = self.starts.searchsorted(indices, "right") - 1
        by_file = np.argsort(files, kind="stable")
        used, firsts = np.unique(files[by_file], return_index=True)
        for file, places in zip(used.tolist(), np.split(by_file, firsts)[1:], strict=True):
            yield self.arrays[file], places, indices[places] - self.starts[file]
