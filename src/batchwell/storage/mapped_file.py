"""Copying many small pieces out of a file in one system call, with no risk of SIGBUS.

The file is mapped, but this process never touches the mapping. The kernel does the copying, through
`process_vm_writev` from this process to itself, and reports a page that it cannot read as an error.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import weakref
from typing import Any

import numpy as np
import numpy.typing as npt

_MOST_PIECES = 1024  # in one call: IOV_MAX
_IOVEC_BYTES = 16
_MAP_FAILED = ctypes.c_void_p(-1).value


class MappedFile:
    """A read-only mapping at `address`, which only `gather` may read. It ends with this object."""

    def __init__(self, address: int, size: int) -> None:
        self.address = address
        weakref.finalize(self, _libc().munmap, address, size).atexit = False

    @classmethod
    def of(cls, fd: int, size: int) -> MappedFile | None:
        """None where the system, a sandbox or the file system does not allow it."""
        if not can_gather():
            return None
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, fd, 0)
        if address == _MAP_FAILED:
            return None
        return cls(address, size)


@functools.cache
def can_gather() -> bool:
    """Whether `gather` works here. It needs 64-bit Linux, and a sandbox may forbid the call."""
    if os.environ.get("BATCHWELL_NO_MMAP", "0") != "0":
        return False
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return False
    if not hasattr(ctypes.CDLL(None), "process_vm_writev"):
        return False
    source, target = np.ones(1, np.uint8), np.zeros(1, np.uint8)
    return gather(np.array([_address_of(source)]), 1, target) and target[0] == 1


def gather(addresses: npt.NDArray[np.int64], length: int, out: npt.NDArray[Any]) -> bool:
    """Fill contiguous `out` with `length` bytes from each address; False if one cannot be read."""
    copy = _libc().process_vm_writev
    count, pid, target = len(addresses), os.getpid(), _address_of(out)
    vectors = np.empty((count + 1, 2), np.int64)  # struct iovec: the target, then every piece
    vectors[1:, 0] = addresses
    vectors[1:, 1] = length
    table = _address_of(vectors)
    for first in range(0, count, _MOST_PIECES):
        pieces = min(_MOST_PIECES, count - first)
        size = pieces * length
        vectors[0, 0] = target + first * length
        vectors[0, 1] = size
        if copy(pid, table + _IOVEC_BYTES * (first + 1), pieces, table, 1, 0) != size:
            return False
    return True


def announce(addresses: npt.NDArray[np.int64], length: int) -> None:
    """Start reading these pieces from the device, all at once."""
    advise = _libc().madvise
    for address in addresses.tolist():
        within_page = address % mmap.PAGESIZE
        advise(address - within_page, within_page + length, mmap.MADV_WILLNEED)


def _address_of(array: npt.NDArray[Any]) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes, libc.mmap.restype = [pointer, size, number, number, number, size], pointer
    libc.madvise.argtypes = [pointer, size, number]
    libc.munmap.argtypes = [pointer, size]
    libc.process_vm_writev.argtypes = [number, pointer, size, pointer, size, size]
    libc.process_vm_writev.restype = ctypes.c_ssize_t
    return libc
