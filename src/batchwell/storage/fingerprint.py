"""A checksum that recognises a file's content, at a cost that does not grow with the file."""

from __future__ import annotations

import os
import zlib

from batchwell.storage.advice import announce_ranges

LARGEST_READ_WHOLE = 1 << 20
_PIECES = 16
_PIECE_BYTES = 16 << 10


def fingerprint(path: str, size: int) -> int:
    """The CRC-32 of a small file, or of evenly spaced pieces of a large one. Pickles hold it."""
    ranges = _ranges(size)
    checksum = 0
    with open(path, "rb", buffering=0) as file:
        if len(ranges) > 1:
            announce_ranges(file.fileno(), ranges)
        for offset, length in ranges:
            file.seek(offset, os.SEEK_SET)
            while length and (data := file.read(length)):
                checksum = zlib.crc32(data, checksum)
                length -= len(data)
    return checksum


def has_same_bytes(fd: int, path: str) -> bool:
    """Compare all of an open file with the one at `path`."""
    offset = 0
    with open(path, "rb") as file:
        while data := file.read(LARGEST_READ_WHOLE):
            if data != os.pread(fd, len(data), offset):
                return False
            offset += len(data)
    return True


def _ranges(size: int) -> list[tuple[int, int]]:
    """(offset, length) of each piece. The first starts the file, and the last ends it."""
    if size <= LARGEST_READ_WHOLE:
        return [(0, size)]
    last_offset = size - _PIECE_BYTES
    return [(last_offset * piece // (_PIECES - 1), _PIECE_BYTES) for piece in range(_PIECES)]
