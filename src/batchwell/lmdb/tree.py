"""One B+ tree of an LMDB: listing where every value lies, and looking one up."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from batchwell.base.errors import DataError
from batchwell.lmdb.data_file import DataFile
from batchwell.storage.read_ahead import Ranges, fetching

Integers = npt.NDArray[np.int64]

_TREE = struct.Struct("<4xHH24xQQ")  # flags, depth, the number of records, the root's page
# A value's size, flags and the key's size. In a branch, the first two hold the number of the child's page.
_NODE = struct.Struct("<IHH")
_KIND_BITS = 0x7F
_BRANCH, _LEAF = 0x01, 0x02
_ON_OWN_PAGES, _SUBTREE = 0x01, 0x02
_REVERSE_KEYS, _DUPLICATE_KEYS, _INTEGER_KEYS = 0x02, 0x04, 0x08
_MAX_DEPTH = 32
_SCANNED_AT_ONCE = 4 << 20  # bytes
_OUTSIDE = "a record lies outside its page"
_GAP = "the records of a page overlap or leave a gap"
# In place of a large value, its node holds so many bytes, by the file's version. The first eight are the
# number of the page where it starts.
_REFERENCE_BYTES = {1: 8, 3: 24}


@dataclass(frozen=True, slots=True)
class Entries:
    """Consecutive records: their keys joined, and for each the place of its value in the file."""

    keys: npt.NDArray[np.uint8]
    key_sizes: Integers
    offsets: Integers
    sizes: Integers
    is_subtree: npt.NDArray[np.bool_]

    @staticmethod
    def joined(parts: list[Entries]) -> Entries:
        """The records of all `parts`."""
        columns = ([getattr(part, field.name) for part in parts] for field in fields(Entries))
        return Entries(*map(np.concatenate, columns))


class _Value(NamedTuple):
    """Where one value lies in the file. That of a named database describes its tree."""

    offset: int
    size: int
    is_subtree: bool


class Tree:
    """The main database of `file`, or the one called `name`."""

    def __init__(self, file: DataFile, name: bytes | None = None) -> None:
        self.file = file
        description = file.main_tree
        if name is not None:
            description = Tree(file)._description_of(name)
        self._flags, self._depth, self.count, self._root = _TREE.unpack(description)
        if self._flags & _DUPLICATE_KEYS:
            raise DataError(f"{file.path}: databases with several values per key (dupsort) cannot be read")
        if self._depth > _MAX_DEPTH or bool(self._depth) != bool(self.count):
            raise file.damaged(f"its tree has depth {self._depth} and {self.count} records")

    def find(self, key: bytes) -> tuple[int, int] | None:
        """The offset and size of the key's value."""
        value = self._search(key)
        if value is None or value.is_subtree:
            return None
        return value.offset, value.size

    def scan(self) -> Iterator[Entries]:
        """All records in key order. Only pages with keys are read, and they are parsed many at a time."""
        if not self.count:
            return
        numbers = np.array([self._root], np.uint64).astype(np.int64)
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

    def _description_of(self, name: bytes) -> bytes:
        """The record in this tree that describes the database called `name`."""
        # LMDB 1.0 ends the name with a NUL, and 0.9 does not.
        for key in (name, name + b"\0"):
            value = self._search(key)
            if value is not None and value.is_subtree and value.size == _TREE.size:
                return self.file.read(value.offset, value.size)
        raise DataError(f"{self.file.path} holds no database named {name!r}")

    def _search(self, key: bytes) -> _Value | None:
        if not self.count:
            return None
        number = self._root
        try:
            for _ in range(self._depth - 1):
                page, count = self._page(number, _BRANCH)
                low_bits, high_bits, _ = _NODE.unpack_from(page, self._nearest_node(page, count, key))
                number = high_bits << 32 | low_bits
            return self._search_leaf(number, key)
        except struct.error:
            raise self.file.damaged(_OUTSIDE) from None

    def _search_leaf(self, number: int, key: bytes) -> _Value | None:
        layout = self.file.format
        page, count = self._page(number, _LEAF)
        node = self._nearest_node(page, count, key)
        size, flags, key_size = _NODE.unpack_from(page, node)
        key_start = node + _NODE.size
        if page[key_start : key_start + key_size] != key:
            return None
        start = key_start + key_size + key_size % layout.key_alignment
        end = start + (_REFERENCE_BYTES[self.file.version] if flags & _ON_OWN_PAGES else size)
        end += end % 2
        pointers = struct.unpack_from(f"<{count}H", page, layout.header)
        if end > len(page):
            raise self.file.damaged(_OUTSIDE)
        if end < len(page) and end - layout.base not in pointers:
            raise self.file.damaged(_GAP)
        if flags & _ON_OWN_PAGES:
            (first_page,) = struct.unpack_from("<Q", page, start)
            return _Value(first_page * len(page) + layout.header, size, is_subtree=False)
        return _Value(number * len(page) + start, size, is_subtree=bool(flags & _SUBTREE))

    def _nearest_node(self, page: bytes, count: int, key: bytes) -> int:
        """Where the last node starts whose key is not above `key`, or else the first node."""
        layout = self.file.format
        step = 1
        if self._flags & (_REVERSE_KEYS | _INTEGER_KEYS):
            step = -1  # both compare from the last byte
        wanted = key[::step]
        low, high = 0, count - 1
        while True:
            middle = (low + high + 1) // 2
            node: int = struct.unpack_from("<H", page, layout.header + 2 * middle)[0] + layout.base
            if low == high:
                return node
            _, _, key_size = _NODE.unpack_from(page, node)
            found = page[node + _NODE.size : node + _NODE.size + key_size]
            if found[::step] <= wanted:
                low = middle
            else:
                high = middle - 1

    def _page(self, number: int, kind: int) -> tuple[bytes, int]:
        """A page's bytes, and how many nodes it has."""
        size, layout = self.file.page_size, self.file.format
        if not 2 <= number <= self.file.last_page:
            raise self.file.damaged(f"it has no page {number}")
        page = self.file.read(number * size, size)
        own_number = int.from_bytes(page[:8], "little")
        flags, end_of_pointers = struct.unpack_from("<HH", page, layout.header - 6)
        count = (end_of_pointers + layout.base - layout.header) // 2
        most_that_fit = (size - layout.header) // (2 + _NODE.size)
        if own_number != number or flags & _KIND_BITS != kind or not 0 < count <= most_that_fit:
            raise self.file.damaged(f"page {number} is not what its parent says")
        return page, count

    def _blocks(self, numbers: Integers) -> Iterator[Integers]:
        step = _SCANNED_AT_ONCE // self.file.page_size
        return (numbers[start : start + step] for start in range(0, len(numbers), step))

    def _nodes(self, numbers: Integers, kind: int) -> tuple[npt.NDArray[np.uint8], Integers]:
        """The pages joined, and where each of their nodes starts in that."""
        size, layout = self.file.page_size, self.file.format
        within_file = numbers[(numbers >= 0) & (numbers < self.file.size // size)]
        with fetching(Ranges(self.file.identity, within_file * size, size)):
            pages, counts = zip(*(self._page(number, kind) for number in numbers.tolist()), strict=True)
        data = np.frombuffer(b"".join(pages), np.uint8)
        # After its header, a page has a two-byte pointer to each of its nodes.
        words = data.view("<u2").reshape(len(pages), -1)
        first, most = layout.header // 2, max(counts)
        is_pointer = np.arange(most) < np.array(counts)[:, None]
        starts = words[:, first : first + most][is_pointer].astype(np.int64) + layout.base
        if starts.max() + _NODE.size > size:
            raise self.file.damaged(_OUTSIDE)
        return data, starts + np.repeat(np.arange(len(pages)) * size, counts)

    def _children(self, numbers: Integers) -> Integers:
        """The pages that these branches point to."""
        data, nodes = self._nodes(numbers, _BRANCH)
        return _little_endian(data, nodes, 6)

    def _entries(self, numbers: Integers) -> Entries:
        """The records in these leaves."""
        size, layout = self.file.page_size, self.file.format
        data, nodes = self._nodes(numbers, _LEAF)
        sizes = _little_endian(data, nodes, 4)
        flags = _little_endian(data, nodes + 4, 2)
        key_sizes = _little_endian(data, nodes + 6, 2)
        starts = nodes + _NODE.size + key_sizes + key_sizes % layout.key_alignment
        is_apart = flags & _ON_OWN_PAGES > 0
        ends = starts + np.where(is_apart, _REFERENCE_BYTES[self.file.version], sizes)
        pages = nodes // size
        if (ends > (pages + 1) * size).any():
            raise self.file.damaged(_OUTSIDE)
        if not _are_packed(nodes, ends + ends % 2, size):
            raise self.file.damaged(_GAP)
        offsets = starts + (numbers[pages] - pages) * size
        offsets[is_apart] = _little_endian(data, starts[is_apart], 5) * size + layout.header
        last_byte = (offsets + sizes).max()
        if last_byte > self.file.size:
            raise self.file.damaged(f"a record ends at byte {last_byte:,}, but it has {self.file.size:,}")
        keys = gathered(data, nodes + _NODE.size, key_sizes)
        return Entries(keys, key_sizes, offsets, sizes, is_subtree=flags & _SUBTREE > 0)


def gathered(data: npt.NDArray[np.uint8], starts: Integers, sizes: Integers) -> npt.NDArray[np.uint8]:
    """The runs of `data` at `starts`, joined."""
    positions: Integers = np.repeat(starts - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())
    return data[positions]


def _are_packed(starts: Integers, ends: Integers, page_size: int) -> bool:
    """LMDB keeps a page's nodes end to end, up to its last byte. Nothing else vouches for their sizes."""
    starts, ends = np.sort(starts), np.sort(ends)
    page_ends = (starts // page_size + 1) * page_size
    following = np.append(starts[1:], page_ends[-1])
    return np.array_equal(ends, np.minimum(following, page_ends))


def _little_endian(data: npt.NDArray[np.uint8], starts: Integers, width: int) -> Integers:
    """The number of `width` bytes at each of `starts`."""
    numbers = np.zeros(len(starts), np.int64)
    for byte in range(width):
        numbers |= data[starts + byte].astype(np.int64) << 8 * byte
    return numbers
