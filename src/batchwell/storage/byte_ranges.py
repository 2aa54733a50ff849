"""Reading byte ranges of a local file: many at once, and announced together while the page cache is cold.

Nothing here checks the file's version. The caller does, once it has read all that it needs.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from batchwell.storage import mapped_file
from batchwell.storage.advice import announce_ranges, device_waits

if TYPE_CHECKING:
    from batchwell.storage.file_version import FileVersion

Offsets = npt.NDArray[np.int64]

_LONG_PIECE = 16 << 10  # from here on a system call per piece costs less than page faults
_FEW_PIECES = 8
_SMALL_GAP = 256  # bytes between neighbours, on average, that cost less to read than to skip
_PAGE = 4096


def gather(version: FileVersion, offsets: Offsets, length: int, out: npt.NDArray[Any]) -> None:
    """Fill contiguous `out` with `length` bytes from each offset. Raises OSError if the file ends first."""
    file = version.opened()
    if len(offsets) == 1:
        _read_each(file.fd, offsets, length, out)
        return
    waits = device_waits()
    if file.is_cold:
        announce_ranges(file.fd, joined_ranges(offsets, length))
    if not _gather_from_mapping(version, offsets, length, out):
        _read_each(file.fd, offsets, length, out)
    file.is_cold = device_waits() > waits


def read(version: FileVersion, offsets: list[int], lengths: list[int]) -> list[bytes] | list[memoryview]:
    """The bytes of each range. One that runs past the end of the file comes back short."""
    file = version.opened()
    fd, count = file.fd, len(offsets)
    if count == 1:
        return [os.pread(fd, lengths[0], offsets[0])]

    start = min(offsets)
    span = max(map(operator.add, offsets, lengths)) - start
    total = sum(lengths)
    are_neighbours = span <= total + _SMALL_GAP * count
    if are_neighbours and total < _LONG_PIECE * count:
        whole = memoryview(os.pread(fd, span, start))
        return [whole[at - start : at - start + size] for at, size in zip(offsets, lengths, strict=True)]

    waits = device_waits()
    if file.is_cold:
        announce_ranges(fd, zip(offsets, lengths, strict=True))
    pieces = list(map(os.pread, [fd] * count, lengths, offsets))
    file.is_cold = device_waits() > waits
    return pieces


def announce(version: FileVersion, ranges: Offsets) -> None:
    """Say which (offset, length) rows will be read soon."""
    if version.is_remote:
        return
    file = version.opened()
    if file.is_cold:
        announce_ranges(file.fd, ranges.tolist())


def joined_ranges(offsets: Offsets, lengths: Offsets | int) -> Iterable[tuple[int, int]]:
    """(offset, length) ranges that cover the pieces, with those joined that are at most a page apart."""
    order = np.argsort(offsets)
    starts, ends = offsets[order], np.maximum.accumulate((offsets + lengths)[order])
    gaps = np.flatnonzero(starts[1:] - ends[:-1] > _PAGE)
    starts = np.concatenate((starts[:1], starts[gaps + 1]))
    ends = np.concatenate((ends[gaps], ends[-1:]))
    return zip(starts.tolist(), (ends - starts).tolist(), strict=True)


class AcrossFiles:
    """Gathers short pieces from many files as if they were one."""

    def __init__(self) -> None:
        self._is_cold = True

    def gather(
        self,
        versions: Iterable[FileVersion],
        files: Offsets,
        offsets: Offsets,
        length: int,
        out: npt.NDArray[Any],
    ) -> bool:
        """Piece i lies in the `files[i]`th of `versions`. False if the files must be read one by one."""
        if length >= _LONG_PIECE or not mapped_file.can_gather():
            return False
        mappings = [version.mapped() for version in versions]  # held, or the pool might unmap them
        starts = [mapping.address for mapping in mappings if mapping is not None]
        if len(starts) < len(mappings):
            return False
        addresses = np.array(starts)[files] + offsets
        waits = device_waits()
        if self._is_cold:
            mapped_file.announce(addresses, length)
        is_complete = mapped_file.gather(addresses, length, out)
        self._is_cold = device_waits() > waits
        return is_complete


def _gather_from_mapping(version: FileVersion, offsets: Offsets, length: int, out: npt.NDArray[Any]) -> bool:
    """False if that does not pay, or cannot be done."""
    if length >= _LONG_PIECE or len(offsets) <= _FEW_PIECES:
        return False
    mapping = version.mapped()
    return mapping is not None and mapped_file.gather(offsets + mapping.address, length, out)


def _read_each(fd: int, offsets: Offsets, length: int, out: npt.NDArray[Any]) -> None:
    target = out.reshape(-1).view(np.uint8).data
    for at, offset in zip(range(0, len(offsets) * length, length), offsets.tolist(), strict=True):
        piece = target[at : at + length]
        got = os.preadv(fd, [piece], offset)
        if got != length:
            _read_rest(fd, piece[got:], offset + got)


def _read_rest(fd: int, target: memoryview, offset: int) -> None:
    while len(target):
        got = os.preadv(fd, [target], offset)
        if not got:
            raise OSError(f"the file is truncated: it ends before byte {offset}")
        target = target[got:]
        offset += got
