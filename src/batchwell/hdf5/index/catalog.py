"""An index of many datasets in one block of memory that all workers share, and its copy on disk."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import mmap
import os
import struct
import time
import weakref
import zlib
from array import array
from collections.abc import Callable, Iterable
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from tqdm import tqdm

from batchwell.base.errors import DataError
from batchwell.base.scope import derive_seed
from batchwell.base.version import __version__
from batchwell.hdf5.index.survey import Survey, open_reader, reader_for
from batchwell.hdf5.library import blaming, decoded, encoded, h5py
from batchwell.hdf5.reading.filters import Filter, installed_libraries
from batchwell.hdf5.reading.layout import BEING_WRITTEN, Encoding, Layout
from batchwell.hdf5.reading.reader import Place, Reader
from batchwell.memory.shared_file import SharedFile, is_spawning
from batchwell.storage.block_cache import CacheTicket
from batchwell.storage.cache_folder import cache_folder, write_private
from batchwell.storage.file_version import FileVersion, Recent, release

_MAGIC = b"BWHDF5I1"  # the last byte is the version of the format
_PREFACE = struct.Struct("<8sQQ")  # magic, CRC-32 of the rest, length of the JSON header
_ENTRY_WORDS = 7  # encoding, file, home, offset, rank, start of shape and chunks, start of chunk table
_NONE = -1
_WORTH_SHARING = 1 << 18  # bytes; a smaller index is copied to spawned workers and takes no descriptor
_KEPT_SECONDS = 30 * 86400


class Catalog:
    """Datasets by number, with their names, layouts and chunk tables, and any other named arrays."""

    def __init__(self, block: Any, ticket: CacheTicket | None = None) -> None:
        self._ticket = ticket or CacheTicket()
        self._shared = block if isinstance(block, SharedFile) else None
        self._block = mmap.mmap(block.fd, 0, access=mmap.ACCESS_READ) if self._shared else block
        length = _PREFACE.unpack_from(self._block)[2]
        header = json.loads(self._block[_PREFACE.size : _PREFACE.size + length])
        self.files = [FileVersion(*fields) for fields in header["files"]]
        self._encodings = [
            Encoding(storage, dtype, tuple(Filter(code, tuple(values)) for code, values in filters), obstacle)
            for storage, dtype, filters, obstacle in header["encodings"]
        ]
        self.arrays: dict[str, npt.NDArray[np.int64]] = {}
        at = _PREFACE.size + length
        for name, count in header["arrays"].items():
            self.arrays[name] = np.frombuffer(self._block, np.int64, count, at)
            at += 8 * count
        self._text_start = at
        self._entries = self.arrays["entries"].reshape(-1, _ENTRY_WORDS)
        self._readers: Recent[Reader] = Recent(max(256, min(4 * len(self.files), 32768)))
        weakref.finalize(self, release, self.files).atexit = False

    def __len__(self) -> int:
        return len(self._entries)

    def __reduce__(self) -> tuple[Any, ...]:
        if not is_spawning() or len(self._block) < _WORTH_SHARING:
            return Catalog, (bytes(self._block), self._ticket)
        if self._shared is None:
            shared = SharedFile("index")
            with open(shared.fd, "wb", closefd=False) as file:
                file.write(self._block)
            self._shared = shared
        return Catalog, (self._shared, self._ticket)

    def text(self, number: int) -> bytes:
        start, end = self.arrays["text_ends"][number : number + 2].tolist()
        return bytes(self._block[self._text_start + start : self._text_start + end])

    def name(self, number: int) -> str:
        return decoded(self.text(self.arrays["names"][number]))

    def offsets(self, numbers: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
        """Where these contiguous datasets start in their files."""
        return self._entries[:, 3][numbers]

    def reader(self, number: int) -> Reader:
        return self._readers.get(number, lambda: self.new_reader(number))

    def new_reader(self, number: int) -> Reader:
        encoding, file, home, offset, rank, at, table_at = self._entries[number].tolist()
        if encoding == _NONE:
            with blaming(self.files[file].path, self.name(number)):
                return open_reader(self.files[file], self.name(number))  # to raise what is wrong with it
        words, encoding = self.arrays["words"], self._encodings[encoding]
        sides = tuple(words[at : at + rank * (2 if encoding.storage == "chunked" else 1)].tolist())
        layout = Layout(encoding, sides[:rank], sides[rank:], offset)
        table = None
        if table_at != _NONE:
            table = words[table_at : table_at + 3 * math.prod(layout.grid)].reshape(-1, 3)
        return reader_for(Place(self.files[file], self.name(number), self.files[home]), layout, table)


class CatalogBuilder:
    def __init__(self) -> None:
        self.arrays = {name: array("q") for name in ("entries", "words", "names")}
        self.arrays["text_ends"] = array("q", [0])
        self.is_lasting = True
        self._text = bytearray()
        self._files: dict[FileVersion, int] = {}
        self._encodings: dict[Encoding, int] = {}

    def __len__(self) -> int:
        return len(self.arrays["names"])

    def add_file(self, version: FileVersion) -> int:
        return self._files.setdefault(version, len(self._files))

    def add_text(self, text: bytes) -> int:
        self._text += text
        self.arrays["text_ends"].append(len(self._text))
        return len(self.arrays["text_ends"]) - 2

    def add(self, survey: Survey, dataset: Any, name: str) -> tuple[Place, Layout]:
        place, layout = survey.describe(dataset, name)
        table, words = survey.table(dataset, place, layout), self.arrays["words"]
        at = len(words)
        words.extend(layout.shape + layout.chunks)
        table_at = _NONE if table is None else len(words)
        if table is not None:
            words.frombytes(table.tobytes())
        encoding = self._encodings.setdefault(layout.encoding, len(self._encodings))
        files = self.add_file(place.file), self.add_file(place.home)
        self._enter(name, encoding, *files, layout.offset, len(layout.shape), at, table_at)
        self.is_lasting &= (
            layout.encoding.obstacle != BEING_WRITTEN
            and not _follows_sources(dataset, layout)
            and survey.is_settled(name, place.home)
        )
        return place, layout

    def add_unreadable(self, version: FileVersion, name: str) -> None:
        """An entry that raises its error when it is read."""
        self._enter(name, _NONE, self.add_file(version), 0, 0, 0, 0, _NONE)
        self.is_lasting = False

    def block(self) -> bytes:
        for version in self._files:
            version.check("while it was indexed")
        header = {
            "files": [astuple(version)[:5] for version in self._files],
            "encodings": [astuple(encoding) for encoding in self._encodings],
            "arrays": {name: len(values) for name, values in self.arrays.items()},
        }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        body = b"".join([text, *self.arrays.values(), self._text])
        return _PREFACE.pack(_MAGIC, zlib.crc32(body), len(text)) + body

    def _enter(self, name: str, *words: int) -> None:
        self.arrays["entries"].extend(words)
        self.arrays["names"].append(self.add_text(encoded(name)))


def cached_catalog(request: Any, build: Callable[[CatalogBuilder], None]) -> Catalog:
    """The catalog that `build` fills, from disk if none of its files has changed. `request` names it."""
    key = json.dumps([request, __version__, h5py.version.hdf5_version, installed_libraries()])
    path = None
    with contextlib.suppress(OSError):  # the copy on disk only saves time
        path = cache_folder("hdf5-index") / f"{derive_seed(key):032x}"
        if (catalog := _load(path)) is not None:
            return catalog
    builder = CatalogBuilder()
    build(builder)
    block = builder.block()
    if path is not None and builder.is_lasting:
        with contextlib.suppress(OSError):
            write_private(path, block)
            _prune(path.parent)
    return Catalog(block)


def with_progress(items: Iterable[Any], description: str, unit: str) -> Iterable[Any]:
    return tqdm(items, description, unit=unit, delay=1, leave=False, disable=None)  # type: ignore[no-any-return]


def _follows_sources(dataset: Any, layout: Layout) -> bool:
    """Whether a virtual dataset may change its shape while its own file stays as it is."""
    is_virtual = layout.encoding.storage == "virtual"
    return is_virtual and h5py.h5s.UNLIMITED in (dataset.get_space().get_simple_extent_dims(True) or ())


def _load(path: Path) -> Catalog | None:
    block = path.read_bytes() if path.exists() else b""
    checksum = zlib.crc32(memoryview(block)[_PREFACE.size :])
    if len(block) < _PREFACE.size or _PREFACE.unpack_from(block)[:2] != (_MAGIC, checksum):
        return None
    try:
        catalog = Catalog(block)
        if any(FileVersion.of(version.path) != version for version in catalog.files):
            return None
    except (DataError, ValueError):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return catalog


@functools.cache
def _prune(folder: Path) -> None:
    for entry in os.scandir(folder):
        if entry.stat().st_mtime < time.time() - _KEPT_SECONDS:
            os.unlink(entry.path)
