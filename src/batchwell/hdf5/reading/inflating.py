"""Inflating gzip chunks straight into a batch.

The `deflate` package only returns new buffers, but its module exports libdeflate's stable C functions.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Iterable
from typing import Any

import numpy.typing as npt


def inflate_into(stored: Iterable[bytes], size: int, out: npt.NDArray[Any]) -> bool:
    """Fill contiguous `out`, `size` bytes from each chunk. False if one is corrupt, or it cannot be done."""
    if (library := _libdeflate()) is None or not (state := library.libdeflate_alloc_decompressor()):
        return False
    try:
        inflate, start = library.libdeflate_zlib_decompress, out.ctypes.data
        for target, data in zip(range(start, start + out.nbytes, size), stored, strict=True):
            # With no place to report a length, it fails unless the chunk has exactly `size` bytes.
            if inflate(state, bytes(data), len(data), target, size, None):
                return False
        return True
    finally:
        library.libdeflate_free_decompressor(state)


@functools.cache
def _libdeflate() -> Any:
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    try:
        library = ctypes.CDLL(importlib.import_module("deflate._deflate").__file__)
        library.libdeflate_alloc_decompressor.restype = pointer
        library.libdeflate_free_decompressor.argtypes = [pointer]
        library.libdeflate_zlib_decompress.argtypes = [pointer, ctypes.c_char_p, size, pointer, size, pointer]
    except (ImportError, OSError, AttributeError):  # a build that hides them
        return None
    return library
