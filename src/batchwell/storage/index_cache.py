"""Indexes on disk. They only save time, so one that is damaged or cannot be written is no error."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import struct
import time
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path

from batchwell.base.scope import derive_seed
from batchwell.base.version import __version__
from batchwell.storage.cache_folder import cache_folder, write_private
from batchwell.storage.file_version import FileVersion, are_untouched
from batchwell.storage.url import Url

# A saved index is this preface, the versions of its files as JSON, and the index.
_PREFACE = struct.Struct("<8sQQ")  # magic, CRC-32 of the file's name and all that follows, length of the JSON
_MAGIC = b"BWINDEX1"  # the last byte is the version of the format
_KEPT_SECONDS = 30 * 86400


class SavedIndex:
    """The place of one index in the folder `purpose`. `request` is all that shapes it, as JSON takes it."""

    def __init__(self, purpose: str, request: object) -> None:
        self._purpose = purpose
        self._name = f"{derive_seed(json.dumps([request, __version__])):032x}"

    def load(self, urls: Mapping[str, Url] | None = None) -> bytes | None:
        """The index, or None if none is saved, it is damaged, or one of its files was touched.

        `urls` are those among its files, by their text.
        """
        try:
            path = cache_folder(self._purpose) / self._name
            content = path.read_bytes()
        except OSError:
            return None
        if not _is_intact(self._name, content):
            return None
        _, _, length = _PREFACE.unpack_from(content)
        index_start = _PREFACE.size + length
        rows = json.loads(content[_PREFACE.size : index_start])
        if not are_untouched([FileVersion.from_row(row, urls) for row in rows]):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # so that it is not pruned
        return content[index_start:]

    def save(self, index: bytes, files: Collection[FileVersion]) -> None:
        """Keep the index for as long as these files stay untouched."""
        if not all(version.is_provable for version in files):
            return
        rows = json.dumps([version.as_row() for version in files]).encode()
        body = rows + index
        preface = _PREFACE.pack(_MAGIC, _checksum(self._name, len(rows), body), len(rows))
        with contextlib.suppress(OSError):
            folder = cache_folder(self._purpose)
            write_private(folder / self._name, preface + body)
            _prune(folder)


def _is_intact(name: str, content: bytes) -> bool:
    if len(content) < _PREFACE.size:
        return False
    magic, checksum, length = _PREFACE.unpack_from(content)
    body = memoryview(content)[_PREFACE.size :]
    return bool(magic == _MAGIC and checksum == _checksum(name, length, body))


def _checksum(name: str, length: int, body: bytes | memoryview) -> int:
    return zlib.crc32(body, zlib.crc32(f"{name}{length}".encode()))


@functools.cache  # once in each process
def _prune(folder: Path) -> None:
    for entry in os.scandir(folder):
        if entry.stat().st_mtime < time.time() - _KEPT_SECONDS:
            os.unlink(entry.path)
