"""The header of an .npy file."""

from __future__ import annotations

import io
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from batchwell.base.errors import DataError, warn
from batchwell.storage.file_version import FileVersion, versions_of
from batchwell.storage.progress_bar import with_progress
from batchwell.storage.read_ahead import Ranges, fetching

ZIP_MAGIC = b"PK\3\4"
_HEAD_BYTES = 1024  # enough for any header but that of a record with many fields
_FILES_AT_ONCE = 256
_LONGEST_HEADER = 1 << 20
_MOST_AXES = 64
_LENGTH_BYTES = {1: 2, 2: 4, 3: 4}  # by the format's version


class Header(NamedTuple):
    """What the file holds, and the offset at which its values start."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_fortran: bool
    offset: int


def heads_of(paths: Sequence[str]) -> Iterator[tuple[FileVersion, bytes]]:
    """Each file with its first bytes. Those behind URLs are fetched many at a time."""
    return iter(with_progress(_heads_of(paths), "opening", "file", len(paths)))


def is_npy(head: bytes) -> bool:
    """It goes by the content, since files of raw tokens are often named .npy too."""
    return head.startswith(npy_format.MAGIC_PREFIX)


def header_of(version: FileVersion, head: bytes | None = None) -> Header:
    """Raises DataError unless the file holds a whole array. `head` spares reading its first bytes."""
    path, head = version.path, head or _first_bytes(version, _HEAD_BYTES)
    if head.startswith(ZIP_MAGIC):
        raise DataError(f"{path}: this is a zip archive, as .npz is. Take its .npy files out with `unzip`.")
    if not is_npy(head):
        raise DataError(f"{path}: not an .npy file: it does not start as numpy.save writes one")
    try:
        header = _parsed(version, head)
    except OSError:
        raise
    except Exception as error:  # NumPy raises many types for text that is no header
        raise DataError(f"{path}: its header is damaged: {error}") from None
    if header.dtype.hasobject:
        raise DataError(
            f"{path}: it holds pickled Python objects, which are never loaded. Save plain arrays."
        )
    end = header.offset + math.prod(header.shape) * header.dtype.itemsize
    if version.size < end:
        raise DataError(
            f"{path}: the file is truncated: {header.dtype} {header.shape} needs {end:,} bytes, "
            f"but it has {version.size:,}"
        )
    if version.size > end:
        warn(f"{path}: only its first array is read, and {version.size - end:,} more bytes follow that.")
    return header


def _heads_of(paths: Sequence[str]) -> Iterator[tuple[FileVersion, bytes]]:
    for first in range(0, len(paths), _FILES_AT_ONCE):
        versions = list(versions_of(paths[first : first + _FILES_AT_ONCE]))
        with fetching(*(Ranges(version, np.zeros(1, np.int64), _HEAD_BYTES) for version in versions)):
            heads = [_first_bytes(version, _HEAD_BYTES) for version in versions]
        yield from zip(versions, heads, strict=True)


def _first_bytes(version: FileVersion, count: int) -> bytes:
    data = bytes(version.read_ranges([0], [count])[0])
    version.check("its header")
    version.release()
    return data


def _parsed(version: FileVersion, head: bytes) -> Header:
    major, minor = npy_format.read_magic(io.BytesIO(head))
    if major not in _LENGTH_BYTES or minor:
        raise ValueError(f"the format has no version {major}.{minor}")
    start = npy_format.MAGIC_LEN + _LENGTH_BYTES[major]
    offset = start + int.from_bytes(head[npy_format.MAGIC_LEN : start], "little")
    if offset > min(version.size, _LONGEST_HEADER):
        raise ValueError(f"it claims {offset:,} bytes, of a file of {version.size:,}")
    if offset > len(head):
        head = _first_bytes(version, offset)
    text = head[start:offset]
    if major == 3:  # it differs from version 2 only in being UTF-8, and NumPy has no public reader for it
        text = text.decode().encode("ascii", "backslashreplace")
    as_version_2 = io.BytesIO(len(text).to_bytes(4, "little") + text)
    shape, is_fortran, dtype = npy_format.read_array_header_2_0(as_version_2, _LONGEST_HEADER)
    if not _is_possible(shape, dtype):
        raise ValueError(f"no array is of {dtype} with the shape {shape}")
    return Header(dtype, shape, is_fortran, offset)


def _is_possible(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    """Whether NumPy could have saved this. Its limits also hold for an array that has no values."""
    if np.empty(0, dtype).dtype != dtype:  # it widens empty text, and moves a type's axes into the shape
        return False
    if len(shape) > _MOST_AXES or any(type(length) is not int or length < 0 for length in shape):
        return False
    return math.prod(filter(None, [*shape, dtype.itemsize])) <= sys.maxsize
