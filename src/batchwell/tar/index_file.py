"""The file that `batchwell index` writes, so that other machines need not read every shard's headers.

Version 1 is the preface, and then one zlib stream. That holds a line of JSON, which lists the shards,
followed by the `ShardTable` of each.
"""

from __future__ import annotations

import contextlib
import json
import posixpath
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import PurePath
from urllib.parse import unquote

import numpy as np

from batchwell.base.errors import DataError
from batchwell.storage import contents
from batchwell.storage.file_indexes import FileIndex, side_by_side
from batchwell.storage.file_version import FileVersion
from batchwell.storage.progress_bar import with_progress
from batchwell.storage.url import Url
from batchwell.tar.headers import BLOCK
from batchwell.tar.shard_table import ShardTable

MAGIC = b"BWTARIDX"
A_SHARD = "a tar file"
REMEDY = "Write the index again with `batchwell index`."

_VERSION = 1
_PREFACE = struct.Struct("<8sI")  # magic and version
_DAMAGE = (zlib.error, struct.error, ValueError, TypeError, KeyError, OverflowError, RecursionError)


@dataclass(frozen=True, slots=True)
class _Listed:
    """What the index says of one shard."""

    name: str
    """Below the folder that held all shards, so that they may be moved or uploaded."""
    size: int
    etag: str | None
    table_size: int


def index_bytes(shards: Sequence[FileIndex]) -> bytes:
    """The content of an index of these shards."""
    paths = [_parts_of(file.path) for file, _ in shards]
    depth = len(posixpath.commonprefix([parts[:-1] for parts in paths]))
    listed = [
        _Listed("/".join(parts[depth:]), file.size, _etag_of(file), len(table))
        for parts, (file, table) in zip(paths, shards, strict=True)
    ]
    line = json.dumps({"shards": [asdict(each) for each in listed]}).encode() + b"\n"
    return _PREFACE.pack(MAGIC, _VERSION) + zlib.compress(
        b"".join([line, *(table for _, table in shards)]), 1
    )


class IndexFile:
    """An index that was read from a path or URL."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._by_name: dict[str, list[tuple[_Listed, bytes]]] = {}
        stream = self._stream_in(contents.read(path))
        with self._parsing():
            for listed, table in _shards_in(zlib.decompress(stream)):
                self._by_name.setdefault(listed.name, []).append((listed, table))

    def shards_at(self, paths: Sequence[str]) -> list[FileIndex]:
        """The table of each of these shards, which may be any of those that were indexed, in any order."""
        return list(with_progress(side_by_side(self._shard_at, paths), "opening", "file", len(paths)))

    def _shard_at(self, path: str) -> FileIndex:
        parts = _parts_of(path)
        names = ("/".join(parts[depth:]) for depth in range(len(parts)))
        name = next((name for name in names if name in self._by_name), None)
        if name is None:
            example = next(iter(self._by_name))
            raise DataError(
                f"{path}: the index {self._path} lists shards such as {example}, but not this one"
            )
        file = FileVersion.of(path, A_SHARD)
        for listed, table in self._by_name[name]:  # several where URLs differ only in their queries
            with self._parsing():
                parsed = ShardTable.from_bytes(table)
                parsed.check(listed.size)
            if _describes(listed, parsed, file):
                return FileIndex(file, table)
        raise DataError(f"{path}: it is not the shard that the index {self._path} was made of. {REMEDY}")

    def _stream_in(self, content: bytes) -> memoryview:
        if len(content) < _PREFACE.size or not content.startswith(MAGIC):
            raise DataError(f"{self._path}: not an index of tar shards, as `batchwell index` writes one")
        _, version = _PREFACE.unpack_from(content)
        if version != _VERSION:
            raise DataError(f"{self._path}: an index of version {version} needs a newer release of batchwell")
        return memoryview(content)[_PREFACE.size :]

    @contextlib.contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE:
            raise DataError(f"{self._path}: the index is damaged or cut short. {REMEDY}") from None


def _shards_in(body: bytes) -> Iterator[tuple[_Listed, bytes]]:
    """Each with its table."""
    at = body.index(b"\n") + 1
    shards = [_Listed(**entry) for entry in json.loads(body[:at])["shards"]]
    if not shards or at + sum(listed.table_size for listed in shards) != len(body):
        raise ValueError("the tables are not those of the list")
    for listed in shards:
        yield listed, body[at : at + listed.table_size]
        at += listed.table_size


def _describes(listed: _Listed, table: ShardTable, file: FileVersion) -> bool:
    """By the size, the first and last member, and the end. Each other header is compared when it is read."""
    if listed.size != file.size:
        return False
    if listed.etag is not None and listed.etag == _etag_of(file):
        return True
    ends = np.concatenate([table.members[:1], table.members[-1:]])
    blocks = file.read_ranges([*ends["offset"].tolist(), table.end], [*ends["header_size"].tolist(), BLOCK])
    file.release()
    return list(map(zlib.crc32, blocks)) == [*ends["checksum"].tolist(), zlib.crc32(bytes(BLOCK))]


def _etag_of(file: FileVersion) -> str | None:
    return getattr(file, "etag", None)


def _parts_of(path: str) -> list[str]:
    """The folders and the file's name, the same for an upload as for its original."""
    if not isinstance(path, Url):
        return list(PurePath(path).parts)
    if path.is_web:
        return unquote(path.partition("#")[0]).split("/")
    return path.split("/")
