"""Reading byte ranges of a file: many at once, and announced together while the page cache is cold."""

from __future__ import annotations

import contextlib
import operator
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.storage import mapped_file
from batchwell.storage.file_version import FileVersion, mapped, opened

if sys.platform == "linux":
    import resource

Offsets = npt.NDArray[np.int64]

_LONG_PIECE = 16 << 10  # from here on a system call per piece costs less than page faults
_FEW_PIECES = 8
_PAGE = 4096


def gather(version: FileVersion, offsets: Offsets, length: int, out: npt.NDArray[Any]) -> None:
    """Fill contiguous `out` with `length` bytes from each offset."""
    file, count = opened(version), len(offsets)
    waits = _device_waits() if count > 1 else None
    if file.is_cold and count > 1:
        _announce(file.fd, _merged(offsets, length))
    region = mapped(version) if length < _LONG_PIECE and count > _FEW_PIECES else None
    if region is None or not mapped_file.gather(offsets + region.address, length, out):
        fd, target = file.fd, out.reshape(-1).view(np.uint8).data
        for at, offset in zip(range(0, count * length, length), offsets.tolist(), strict=True):
            piece = target[at : at + length]
            if (got := os.preadv(fd, [piece], offset)) != length:
                _read_rest(fd, piece[got:], offset + got)
    if waits is not None:
        file.is_cold = _device_waits() > waits


def read(version: FileVersion, offsets: list[int], lengths: list[int]) -> list[Any]:
    """The bytes of each range. One that runs past the end of the file comes back short."""
    return list(read_in_turn(version, offsets, lengths))


def read_in_turn(version: FileVersion, offsets: list[int], lengths: list[int]) -> Iterator[Any]:
    """The same, each when it is asked for: one that is used at once is still in the processor's cache."""
    file = opened(version)
    fd, count = file.fd, len(offsets)
    if count == 1:
        yield os.pread(fd, lengths[0], offsets[0])
        return
    waits, start, total = _device_waits(), min(offsets), sum(lengths)
    span = max(map(operator.add, offsets, lengths)) - start
    if span <= total + 256 * count and total < _LONG_PIECE * count:  # short neighbours: one read
        whole = memoryview(os.pread(fd, span, start))
        yield from (whole[at - start : at - start + size] for at, size in zip(offsets, lengths, strict=True))
        return
    if file.is_cold:
        _announce(fd, zip(offsets, lengths, strict=True))
    yield from map(os.pread, [fd] * count, lengths, offsets)
    file.is_cold = _device_waits() > waits


def announce(version: FileVersion, ranges: Offsets) -> None:
    """Say which (offset, length) rows will be read soon."""
    if (file := opened(version)).is_cold:
        _announce(file.fd, ranges.tolist())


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
        regions = list(map(mapped, versions))
        bases = [region.address for region in regions if region is not None]
        if len(bases) < len(regions):
            return False
        addresses, waits = np.array(bases)[files] + offsets, _device_waits()
        if self._is_cold:
            mapped_file.announce(addresses, length)
        complete = mapped_file.gather(addresses, length, out)
        self._is_cold = _device_waits() > waits
        return complete


def _device_waits() -> int:
    """A count that rises when this thread reads from a device, or sleeps on a network file system."""
    if sys.platform != "linux":
        return 0
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_inblock + usage.ru_nvcsw


def _announce(fd: int, ranges: Iterable[tuple[int, int]]) -> None:
    """Start all the reads now, so that the device works on them at the same time."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):  # advice that a file system may refuse
            for offset, length in ranges:
                if length > 0:  # 0 would mean the rest of the file
                    os.posix_fadvise(fd, offset, length, os.POSIX_FADV_WILLNEED)


def _merged(offsets: Offsets, length: int) -> Iterable[tuple[int, int]]:
    """(offset, length) ranges that cover the pieces, with neighbours joined."""
    ordered = np.sort(offsets)
    gaps = np.flatnonzero(ordered[1:] - ordered[:-1] > length + _PAGE)
    starts = np.concatenate((ordered[:1], ordered[gaps + 1]))
    ends = np.concatenate((ordered[gaps], ordered[-1:])) + length
    return zip(starts.tolist(), (ends - starts).tolist(), strict=True)


def _read_rest(fd: int, target: memoryview, offset: int) -> None:
    while len(target):
        if not (got := os.preadv(fd, [target], offset)):
            raise OSError(f"the file is truncated: it ends before byte {offset}")
        target, offset = target[got:], offset + got
