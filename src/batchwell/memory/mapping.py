"""A memory mapping that holds no descriptor. The standard library's keeps one open before Python 3.13."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from collections.abc import Callable

import numpy as np
import numpy.typing as npt

PAGE = mmap.PAGESIZE

if sys.platform != "win32":
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    _MAP_FAILED = ctypes.c_void_p(-1).value


class Mapping:
    """The first `size` bytes of a file, writable. Unmapped when the last reference to it dies."""

    _unmap: Callable[[int, int], object] | None = None  # held here, since a module's names die at exit

    def __init__(self, fd: int, size: int, private: bool = False) -> None:
        self.size = size
        if sys.platform == "win32":
            self._map = mmap.mmap(fd, size, access=mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE)
            self.address: int = np.frombuffer(self._map, np.uint8).ctypes.data
        else:
            sharing = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
            self.address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, sharing, fd, 0)
            if self.address == _MAP_FAILED:
                code = ctypes.get_errno()
                raise OSError(code, f"cannot map {size:,} bytes of shared memory: {os.strerror(code)}")
            self._unmap = _libc.munmap

    def bytes(self, offset: int = 0, size: int | None = None) -> npt.NDArray[np.uint8]:
        """A view that keeps the mapping alive."""
        if size is None:
            size = self.size - offset
        return np.asarray(Span(self, self.address + offset, size))

    def discard(self, start: int, stop: int) -> None:
        """Free the whole pages within `start:stop`. They then read as zeros in every process."""
        start += -start % PAGE
        stop -= stop % PAGE
        if sys.platform == "linux" and stop > start:
            _libc.madvise(self.address + start, stop - start, mmap.MADV_REMOVE)

    def __del__(self) -> None:
        if self._unmap is not None:
            self._unmap(self.address, self.size)


class Span:
    """Bytes that belong to `owner`. As the base of `np.asarray(span)` it lives as long as any view does."""

    __slots__ = ("__array_interface__", "__weakref__", "owner")

    def __init__(self, owner: object, address: int, size: int) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }
