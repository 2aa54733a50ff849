"""A remote object as a Python file, for a library that makes many small reads."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from typing import Any

from batchwell.storage.recent import Recent

_BLOCK = 64 << 10
_MOST_BLOCKS = 64


class BlockStream(io.RawIOBase):
    """Short reads come from the blocks that were used last. `read_range(offset, length)` gives the bytes."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range, self._size = read_range, size
        self._position = 0
        self._blocks: Recent[bytes] = Recent(_MOST_BLOCKS)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self._bytes_at(self._position, len(target))
        target[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _bytes_at(self, offset: int, length: int) -> bytes:
        if length > _BLOCK:
            return self._read_range(offset, length)
        within = offset % _BLOCK
        starts = range(offset - within, offset + length, _BLOCK)
        return b"".join(map(self._block, starts))[within : within + length]

    def _block(self, start: int) -> bytes:
        return self._blocks.get(start, lambda: self._read_range(start, _BLOCK))
