"""An index of many datasets in one block of memory that all workers share."""

from __future__ import annotations

import json
import math
import mmap
import struct
import weakref
from array import array
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.hdf5.index.survey import Survey, open_reader, reader_for
from batchwell.hdf5.library import H5Id, blaming, decoded, encoded, h5py
from batchwell.hdf5.reading.filters import Filter, installed_libraries
from batchwell.hdf5.reading.layout import BEING_WRITTEN, Encoding, Layout
from batchwell.hdf5.reading.reader import Location, Reader
from batchwell.memory.shared_file import SharedFile, is_spawning
from batchwell.storage.block_cache import CacheTicket
from batchwell.storage.file_version import FileVersion, release, urls_among
from batchwell.storage.index_cache import SavedIndex
from batchwell.storage.recent import Recent
from batchwell.storage.url import Url

# A block is this preface, a JSON header, arrays of int64, and text. Pickles hold it, so its layout is fixed.
_PREFACE = struct.Struct("<16xQ")  # the length of the header
_ENTRY_WORDS = 7  # encoding, file, home, offset, rank, start of shape and chunks, start of chunk table
_OFFSET_WORD = 3
_NONE = -1
_WORTH_SHARING = 1 << 18  # bytes; a smaller index is copied to spawned workers and takes no descriptor


class Catalog:
    """Datasets by number, with their names, layouts and chunk tables, and any other named arrays."""

    def __init__(
        self, block: bytes | SharedFile, ticket: CacheTicket | None = None, urls: dict[str, Url] | None = None
    ) -> None:
        """`urls` are those among its files, by their text. The block holds none of their secrets."""
        self._urls = urls
        self._ticket = ticket or CacheTicket()
        self._shared: SharedFile | None = None
        self._block: bytes | mmap.mmap
        if isinstance(block, SharedFile):
            self._shared = block
            self._block = mmap.mmap(block.fd, 0, access=mmap.ACCESS_READ)
        else:
            self._block = block
        (length,) = _PREFACE.unpack_from(self._block)
        header = json.loads(self._block[_PREFACE.size : _PREFACE.size + length])
        self.files = [FileVersion.from_row(row, urls) for row in header["files"]]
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
            return Catalog, (bytes(self._block), self._ticket, self._urls)
        if self._shared is None:
            shared = SharedFile("index")
            with open(shared.fd, "wb", closefd=False) as file:
                file.write(self._block)
            self._shared = shared
        return Catalog, (self._shared, self._ticket, self._urls)

    @property
    def is_remote(self) -> bool:
        """Whether any of its files lies behind a URL."""
        return bool(self._urls)

    def text(self, number: int) -> bytes:
        """What `CatalogBuilder.add_text` gave this number."""
        start, end = self.arrays["text_ends"][number : number + 2].tolist()
        return bytes(self._block[self._text_start + start : self._text_start + end])

    def name(self, number: int) -> str:
        """A dataset's absolute name in its file."""
        return decoded(self.text(self.arrays["names"][number]))

    def offsets(self, numbers: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
        """Where these contiguous datasets start in their files."""
        return self._entries[:, _OFFSET_WORD][numbers]

    def sizes(self) -> npt.NDArray[np.int64]:
        """The decoded bytes of every dataset. A value that is not a plain number counts as eight."""
        encodings, _, _, _, ranks, shapes_at, _ = self._entries.T
        item_sizes = [np.dtype(each.dtype or np.int64).itemsize for each in self._encodings]
        sizes: npt.NDArray[np.int64] = np.array([*item_sizes, 0])[encodings]  # the 0 is for _NONE
        for axis in range(ranks.max(initial=0)):
            sizes[ranks > axis] *= self.arrays["words"][shapes_at[ranks > axis] + axis]
        return sizes

    def first_bytes(self) -> npt.NDArray[np.int64]:
        """Where every dataset starts in its file, or its first chunk. 0 where that is not known."""
        offsets, tables_at = self._entries[:, _OFFSET_WORD].copy(), self._entries[:, -1]
        offsets[tables_at != _NONE] = self.arrays["words"][tables_at[tables_at != _NONE]]
        return offsets

    def reader(self, number: int) -> Reader:
        """A dataset's reader, which is kept for the next call."""
        return self._readers.get(number, lambda: self.new_reader(number))

    def new_reader(self, number: int) -> Reader:
        """A reader that is not kept, for going through all datasets once."""
        encoding, file, home, offset, rank, at, table_at = self._entries[number].tolist()
        if encoding == _NONE:
            with blaming(self.files[file].path, self.name(number)):
                return open_reader(self.files[file], self.name(number))  # to raise what is wrong with it
        words, encoding = self.arrays["words"], self._encodings[encoding]
        shape = tuple(words[at : at + rank].tolist())
        chunks = ()
        if encoding.storage == "chunked":
            chunks = tuple(words[at + rank : at + 2 * rank].tolist())
        layout = Layout(encoding, shape, chunks, offset)
        table = None
        if table_at != _NONE:
            table = words[table_at : table_at + 3 * math.prod(layout.grid)].reshape(-1, 3)
        return reader_for(Location(self.files[file], self.name(number), self.files[home]), layout, table)


class CatalogBuilder:
    """Collects datasets, and gives the block that a `Catalog` reads."""

    def __init__(self) -> None:
        self.arrays = {name: array("q") for name in ("entries", "words", "names")}
        self.arrays["text_ends"] = array("q", [0])
        self.is_lasting = True
        """Whether the catalog holds for as long as its files do not change."""
        self._text = bytearray()
        self.files: dict[FileVersion, int] = {}
        self._encodings: dict[Encoding, int] = {}

    def __len__(self) -> int:
        return len(self.arrays["names"])

    def add_file(self, version: FileVersion) -> int:
        """The file's number, which is new unless it was added before."""
        return self.files.setdefault(version, len(self.files))

    def add_text(self, text: bytes) -> int:
        """The number under which `Catalog.text` gives it back."""
        self._text += text
        self.arrays["text_ends"].append(len(self._text))
        return len(self.arrays["text_ends"]) - 2

    def add(self, survey: Survey, dataset: H5Id, name: str) -> tuple[Location, Layout]:
        """Enter a dataset under the next number."""
        location, layout = survey.describe(dataset, name)
        table = survey.table(dataset, location, layout)
        words = self.arrays["words"]
        at = len(words)
        words.extend(layout.shape + layout.chunks)
        table_at = _NONE
        if table is not None:
            table_at = len(words)
            words.frombytes(table.tobytes())
        encoding = self._encodings.setdefault(layout.encoding, len(self._encodings))
        files = self.add_file(location.file), self.add_file(location.home)
        self._enter(name, encoding, *files, layout.offset, len(layout.shape), at, table_at)
        self.is_lasting &= (
            layout.encoding.obstacle != BEING_WRITTEN
            and not _follows_sources(dataset, layout)
            and survey.is_settled(name, location.home)
        )
        return location, layout

    def add_unreadable(self, version: FileVersion, name: str) -> None:
        """An entry that raises its error when it is read."""
        self._enter(name, _NONE, self.add_file(version), 0, 0, 0, 0, _NONE)
        self.is_lasting = False

    def block(self) -> bytes:
        """All that was added. Raises if a file has changed meanwhile."""
        for version in self.files:
            version.check("while it was indexed")
        header = {
            "files": [version.as_row() for version in self.files],
            "encodings": [astuple(encoding) for encoding in self._encodings],
            "arrays": {name: len(values) for name, values in self.arrays.items()},
        }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        return b"".join([_PREFACE.pack(len(text)), text, *self.arrays.values(), self._text])

    def _enter(self, name: str, *words: int) -> None:
        self.arrays["entries"].extend(words)
        self.arrays["names"].append(self.add_text(encoded(name)))


def cached_catalog(request: object, paths: list[str], build: Callable[[CatalogBuilder], None]) -> Catalog:
    """The catalog that `build` fills, from disk if none of its `paths` has changed. `request` names it."""
    urls = urls_among(paths)
    saved = SavedIndex("hdf5-index", [request, h5py.version.hdf5_version, installed_libraries()])
    block = saved.load(urls)
    if block is None:
        builder = CatalogBuilder()
        build(builder)
        block = builder.block()
        if builder.is_lasting:
            saved.save(block, builder.files)
    return Catalog(block, urls=urls)


def _follows_sources(dataset: H5Id, layout: Layout) -> bool:
    """Whether a virtual dataset may change its shape while its own file stays as it is."""
    is_virtual = layout.encoding.storage == "virtual"
    return is_virtual and h5py.h5s.UNLIMITED in (dataset.get_space().get_simple_extent_dims(True) or ())
