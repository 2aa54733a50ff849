"""Arrays that lie in a mapped file reach a spawned worker as that file's path, not as a copy.

The kernel says which file an address belongs to. So views of any kind are found, and a file that was renamed,
deleted or replaced is never mistaken for the one that its old path now leads to. Only Linux tells.
"""

from __future__ import annotations

import bisect
import mmap
import os
import re
import stat
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from batchwell.base.errors import DataError

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # or a file larger than memory would be refused
_FILE_MAPPING = re.compile(rb"^(\w+)-(\w+) r(.).(.) (\w+) \S+ (\d+) +(/.*)$", re.MULTILINE)
_CHANGED_PAGES = re.compile(rb"^(\w+)-\w+ |^(?:Anonymous|Swap): +[1-9]", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class _Region:
    """One mapping of a file in the trainer. It is unpickled as a mapping of the same bytes."""

    start: int
    stop: int
    is_writable: bool
    is_private: bool
    offset: int
    inode: int
    path: str

    def __reduce__(self) -> tuple[Any, ...]:
        size = min(self.stop - self.start, os.stat(self.path).st_size - self.offset)
        return _map_again, (self.path, self.inode, self.offset, size, self.is_writable)


class MappedArrays:
    """Gives reductions for one pickle. They are NotImplemented for what has to be copied."""

    def __init__(self) -> None:
        self._regions: list[_Region] | None = None
        self._changed: set[int] | None = None
        self._file_ends: dict[int, int] = {}  # by a region's start

    def reduce_array(self, array: npt.NDArray[Any]) -> Any:
        """For an `np.memmap`, or a plain array that may be a view of one."""
        if not array.size or array.dtype.hasobject or _owns_its_memory(array):
            return NotImplemented
        address = array.__array_interface__["data"][0]
        reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True)]
        low = address + sum(reach for reach in reaches if reach < 0)
        high = address + sum(reach for reach in reaches if reach > 0) + array.itemsize
        region = self._region_of(low, high)
        if region is None:
            return NotImplemented
        layout = array.shape, array.dtype, address - region.start, array.strides
        facts = {
            name: getattr(array, name) for name in ("filename", "offset", "mode") if hasattr(array, name)
        }
        return _array_in, (region, type(array), *layout, array.flags.writeable, facts)

    def reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        """For the memory of `torch.from_numpy(memmap)`, or of `torch.load(mmap=True)`."""
        address, size = storage.data_ptr(), storage.nbytes()
        region = self._region_of(address, address + size)
        if region is None:
            return NotImplemented
        return _storage_in, (region, address - region.start, size)

    def _region_of(self, low: int, high: int) -> _Region | None:
        """The one that holds these addresses, if mapping its path again gives the same bytes."""
        if self._regions is None:
            self._regions = _file_regions()
        at = bisect.bisect_right(self._regions, low, key=lambda region: region.start)
        if not at or high > self._regions[at - 1].stop:
            return None
        region = self._regions[at - 1]
        if region.start not in self._file_ends:
            self._file_ends[region.start] = _end_of_file(region)
        if high > self._file_ends[region.start] or self._has_changed_pages(region):
            return None
        return region

    def _has_changed_pages(self, region: _Region) -> bool:
        if not region.is_private:
            return False
        if self._changed is None:
            self._changed = _regions_with_own_pages()
        return region.start in self._changed


def _owns_its_memory(array: Any) -> bool:
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    return isinstance(array, np.ndarray | bytes | bytearray)


def _file_regions() -> list[_Region]:
    """By rising address."""
    try:
        table = Path("/proc/self/maps").read_bytes()
    except OSError:
        return []
    return [
        _Region(
            int(start, 16),
            int(stop, 16),
            writes == b"w",
            sharing == b"p",
            int(offset, 16),
            int(inode),
            os.fsdecode(path),
        )
        for start, stop, writes, sharing, offset, inode, path in _FILE_MAPPING.findall(table)
    ]


def _regions_with_own_pages() -> set[int]:
    """The starts of those that hold pages which the file does not, having been written to copy-on-write."""
    changed, start = set(), 0
    for heading in _CHANGED_PAGES.findall(Path("/proc/self/smaps").read_bytes()):
        if heading:
            start = int(heading, 16)
        else:
            changed.add(start)
    return changed


def _end_of_file(region: _Region) -> int:
    """The address at which the file ends, or 0 if a worker could not open it by its path."""
    try:
        status = os.stat(region.path)  # that of a deleted file ends in "(deleted)"
    except OSError:
        return 0
    is_same_file = status.st_ino == region.inode and stat.S_ISREG(status.st_mode)
    if not is_same_file or not os.access(region.path, os.R_OK):
        return 0
    return region.start - region.offset + status.st_size


def _map_again(path: str, inode: int, offset: int, size: int, is_writable: bool) -> mmap.mmap:
    """In the worker. Its writes stay its own and never reach the file, as with a pickled copy."""
    problem = f"{path}: the dataset has it mapped into memory, but before this worker could map it, it was"
    try:
        fd = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        raise DataError(f"{problem} deleted or moved") from None
    try:
        status = os.fstat(fd)
        if status.st_ino != inode or status.st_size < offset + size:
            raise DataError(f"{problem} replaced or truncated")
        if not is_writable:
            return mmap.mmap(fd, size, access=mmap.ACCESS_READ, offset=offset)
        return mmap.mmap(fd, size, mmap.MAP_PRIVATE | _NO_RESERVE, offset=offset)
    finally:
        os.close(fd)


def _array_in(
    memory: mmap.mmap,
    kind: Any,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    offset: int,
    strides: tuple[int, ...],
    is_writable: bool,
    facts: dict[str, Any],
) -> Any:
    array = np.ndarray.__new__(kind, shape, dtype, memory, offset, strides)
    if not is_writable:
        array.flags.writeable = False
    if kind is np.memmap:
        vars(array).update(facts, _mmap=memory)
    return array


def _storage_in(memory: mmap.mmap, offset: int, size: int) -> torch.UntypedStorage:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")  # the user has been told once
        return torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=offset).untyped_storage()
