"""Indexes of millions of entries, held once for all workers: no Python object per entry."""

from __future__ import annotations

import mmap
import operator
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.memory.shared_file import SharedFile, is_spawning

# A shared file costs two descriptors, and some programs hold thousands of small datasets.
_WORTH_A_FILE = 1 << 20


class FlatArray:
    """A one-dimensional array, `values`, that forked workers share. Spawned ones share it if it is large."""

    def __init__(self, parts: Sequence[npt.ArrayLike], dtype: npt.DTypeLike) -> None:
        arrays = [np.asarray(part, dtype) for part in parts]
        size = sum(array.nbytes for array in arrays)
        file = None
        if size >= _WORTH_A_FILE:
            file = SharedFile("index")
            os.ftruncate(file.fd, size)
        self._map(file, size, dtype)
        if arrays:
            np.concatenate(arrays, out=self.values)

    def __getstate__(self) -> tuple[Any, ...]:
        if self._file is not None and is_spawning():
            return self._file, self.values.nbytes, self.values.dtype
        return (self.values,)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if isinstance(state[0], SharedFile):
            self._map(*state)
        else:
            FlatArray.__init__(self, state, state[0].dtype)

    def _map(self, file: SharedFile | None, size: int, dtype: npt.DTypeLike) -> None:
        self._file = file
        memory: mmap.mmap | bytearray
        if file is not None:
            memory = mmap.mmap(file.fd, size)
        elif size:
            memory = mmap.mmap(-1, size)  # anonymous, and still shared with forked workers
        else:
            memory = bytearray()  # a mapping cannot be empty
        self.values: npt.NDArray[Any] = np.frombuffer(memory, dtype)


class StringTable:
    """Byte strings, end to end in one `FlatArray`. Build it from `packed` blocks."""

    def __init__(self, blocks: Sequence[tuple[npt.NDArray[np.uint8], npt.NDArray[Any]]]) -> None:
        self._bytes = FlatArray([joined for joined, _ in blocks], np.uint8)
        self._bounds = FlatArray([[0], *(lengths for _, lengths in blocks)], np.int64)
        np.cumsum(self._bounds.values, out=self._bounds.values)

    def __len__(self) -> int:
        return len(self._bounds.values) - 1

    def __getitem__(self, index: int) -> bytes:
        index = checked_index(index, len(self))
        start, stop = self._bounds.values[index : index + 2].tolist()
        return self._bytes.values[start:stop].tobytes()

    def mentions(self, text: bytes) -> bool:
        """Whether `text` occurs in the strings, laid end to end."""
        return re.search(re.escape(text), self._bytes.values.data) is not None


def packed(strings: Iterable[bytes]) -> tuple[npt.NDArray[np.uint8], npt.NDArray[Any]]:
    """One block of a `StringTable`: the strings joined, and their lengths."""
    strings = list(strings)
    return np.frombuffer(b"".join(strings), np.uint8), np.fromiter(map(len, strings), np.int64, len(strings))


def checked_index(index: int, length: int) -> int:
    """`index` within `range(length)`, counting from the end if negative, as a list would take it."""
    index = operator.index(index)
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of range for a length of {length}")
    return index % length
