"""One B+ tree of an LMDB: listing where every value lies, and looking one up."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from batchwell.base.errors import DataError
from batchwell.lmdb.data_file import DataFile

Integers = npt.NDArray[np.int64]

_TREE = struct.Struct("<4xHH24xQQ")
_NODE = struct.Struct("<IHH")  # a value's size or a child's page, flags, the key's size
_BRANCH, _LEAF = 0x01, 0x02
_ON_OWN_PAGES, _SUBTREE = 0x01, 0x02
_REVERSE_KEYS, _DUPLICATE_KEYS, _INTEGER_KEYS = 0x02, 0x04, 0x08
_MAX_DEPTH = 32
_SCANNED_AT_ONCE = 4 << 20


@dataclass(frozen=True, slots=True)
class Entries:
    """Consecutive records: their keys joined, and for each the place of its value in the file."""

    keys: npt.NDArray[np.uint8]
    key_sizes: Integers
    offsets: Integers
    sizes: Integers
    is_subtree: npt.NDArray[np.bool_]


class Tree:
    def __init__(self, file: DataFile, name: bytes | None = None) -> None:
        self.file = file
        description = file.main_tree
        if name is not None:
            found = Tree(file)._search(name)
            if found is None or not found[2] or found[1] != _TREE.size:
                raise DataError(f"{file.path} holds no database named {name!r}")
            description = file.read(*found[:2])
        self._flags, self._depth, self.count, self._root = _TREE.unpack(description)
        if self._flags & _DUPLICATE_KEYS:
            raise DataError(f"{file.path}: databases with several values per key (dupsort) cannot be read")
        if self._depth > _MAX_DEPTH or bool(self._depth) != bool(self.count):
            raise file.damaged(f"its tree has depth {self._depth} and {self.count} records")

    def find(self, key: bytes) -> tuple[int, int] | None:
        """The offset and size of the key's value."""
        found = self._search(key)
        return None if found is None or found[2] else found[:2]

    def scan(self) -> Iterator[Entries]:
        """All records in key order. Only pages with keys are read, and they are parsed many at a time."""
        numbers = np.array([self._root] if self.count else [], np.uint64).astype(np.int64)
        for _ in range(self._depth - 1):
            numbers = np.concatenate([self._children(block) for block in self._blocks(numbers)])
            if len(np.unique(numbers)) < len(numbers):
                raise self.file.damaged("a page has two parents")
        seen = 0
        for block in self._blocks(numbers):
            entries = self._entries(block)
            seen += len(entries.sizes)
            yield entries
        if seen != self.count:
            raise self.file.damaged(f"it should hold {self.count:,} records, but holds {seen:,}")

    def _search(self, key: bytes) -> tuple[int, int, bool] | None:
        if not self.count:
            return None
        number, layout = self._root, self.file.format
        step = -1 if self._flags & (_REVERSE_KEYS | _INTEGER_KEYS) else 1  # both compare from the last byte
        wanted = key[::step]
        try:
            for level in range(self._depth, 0, -1):
                page, count = self._page(number, _BRANCH if level > 1 else _LEAF)
                # Find the last node whose key is not above ours. A branch's first key is implied.
                low, high = 0, count - 1
                while True:
                    middle = (low + high + 1) // 2
                    node = struct.unpack_from("<H", page, layout.header + 2 * middle)[0] + layout.base
                    size, flags, key_size = _NODE.unpack_from(page, node)
                    found = page[node + _NODE.size : node + _NODE.size + key_size]
                    if low == high:
                        break
                    low, high = (middle, high) if found[::step] <= wanted else (low, middle - 1)
                leaf, number = number, size | flags << 32
            if found != key:
                return None
            start = node + _NODE.size + key_size + key_size % layout.key_alignment
            if flags & _ON_OWN_PAGES:
                return struct.unpack_from("<Q", page, start)[0] * len(page) + layout.header, size, False
        except struct.error:
            raise self.file.damaged("a record lies outside its page") from None
        if start + size > len(page):
            raise self.file.damaged("a record lies outside its page")
        return leaf * len(page) + start, size, bool(flags & _SUBTREE)

    def _page(self, number: int, kind: int) -> tuple[bytes, int]:
        """A page's bytes, and how many nodes it has."""
        size, layout = self.file.page_size, self.file.format
        if not 2 <= number <= self.file.last_page:
            raise self.file.damaged(f"it has no page {number}")
        page = self.file.read(number * size, size)
        flags, lower = struct.unpack_from("<HH", page, layout.header - 6)
        count = (lower + layout.base - layout.header) // 2
        fits = 0 < count <= (size - layout.header) // (2 + _NODE.size)
        if int.from_bytes(page[:8], "little") != number or flags & 0x7F != kind or not fits:
            raise self.file.damaged(f"page {number} is not what its parent says")
        return page, count

    def _blocks(self, numbers: Integers) -> Iterator[Integers]:
        step = _SCANNED_AT_ONCE // self.file.page_size
        return (numbers[start : start + step] for start in range(0, len(numbers), step))

    def _nodes(self, numbers: Integers, kind: int) -> tuple[npt.NDArray[np.uint8], Integers]:
        """The pages joined, and where each of their nodes starts in that."""
        size, layout = self.file.page_size, self.file.format
        pages, counts = zip(*(self._page(number, kind) for number in numbers.tolist()), strict=True)
        data = np.frombuffer(b"".join(pages), np.uint8)
        pointers = data.view("<u2").reshape(len(pages), -1)[:, layout.header // 2 :][:, : max(counts)]
        starts = pointers[np.arange(max(counts)) < np.array(counts)[:, None]].astype(np.int64) + layout.base
        if starts.max() + _NODE.size > size:
            raise self.file.damaged("a record lies outside its page")
        return data, starts + np.repeat(np.arange(len(pages)) * size, counts)

    def _children(self, numbers: Integers) -> Integers:
        return _little_endian(*self._nodes(numbers, _BRANCH), 6)

    def _entries(self, numbers: Integers) -> Entries:
        size, layout = self.file.page_size, self.file.format
        data, nodes = self._nodes(numbers, _LEAF)
        sizes, flags, key_sizes = (
            _little_endian(data, nodes + at, width) for at, width in ((0, 4), (4, 2), (6, 2))
        )
        starts = nodes + _NODE.size + key_sizes + key_sizes % layout.key_alignment
        is_apart = flags & _ON_OWN_PAGES > 0
        pages = nodes // size
        if (starts + np.where(is_apart, 8, sizes) > (pages + 1) * size).any() or key_sizes.sum() > len(data):
            raise self.file.damaged("a record lies outside its page")
        offsets = starts + (numbers[pages] - pages) * size
        offsets[is_apart] = _little_endian(data, starts[is_apart], 5) * size + layout.header
        if (beyond := offsets + sizes).max() > self.file.size:
            raise self.file.damaged(f"a record ends at byte {beyond.max():,}, but it has {self.file.size:,}")
        keys = gathered(data, nodes + _NODE.size, key_sizes)
        return Entries(keys, key_sizes, offsets, sizes, flags & _SUBTREE > 0)


def gathered(data: npt.NDArray[np.uint8], starts: Integers, sizes: Integers) -> npt.NDArray[np.uint8]:
    """The runs of `data` at `starts`, joined."""
    positions: Integers = np.repeat(starts - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())
    return data[positions]


def _little_endian(data: npt.NDArray[np.uint8], starts: Integers, width: int) -> Integers:
    numbers = np.zeros(len(starts), np.int64)
    for byte in range(width):
        numbers |= data[starts + byte].astype(np.int64) << 8 * byte
    return numbers
