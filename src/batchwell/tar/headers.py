"""Walking the headers of a tar file: ustar, GNU and pax.

`tarfile` is several times slower, and takes a damaged header or a cut for the end of the archive.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import NamedTuple

from batchwell.base.errors import DataError
from batchwell.storage.file_version import FileVersion
from batchwell.storage.signatures import explanation_of

BLOCK = 512
FILE, HARD_LINK, SOFT_LINK, SPARSE = b"012S"

_LONG_NAME, _LONG_LINK, _PAX, _SOLARIS_PAX, _CONTINUED = b"LKxXM"
_EXTENSIONS = (_LONG_NAME, _LONG_LINK, _PAX, _SOLARIS_PAX)
_OTHER_FILES = b"\x007"  # as old programs mark a file
_WITHOUT_DATA = b"123456"  # links, devices, folders and pipes
_ZEROS = bytes(BLOCK)
_LONGEST_EXTENSION = 16 << 20
_MOST_PADDING = 4 << 20  # tar pads to a whole record, which is 10 KiB unless chosen otherwise
# Bytes that are read at once. A request takes as long as megabytes do, so few objects are worth skipping.
_LOCAL_WINDOW, _REMOTE_WINDOW = 16 << 10, 8 << 20


class Header(NamedTuple):
    """One entry of the archive, with its extensions applied."""

    name: bytes
    kind: int
    offset: int
    """Of the blocks that hold its name and size: usually one, the last before its data."""
    header_size: int
    checksum: int
    """The CRC-32 of those blocks."""
    size: int
    """Of the data that follows them."""
    link: bytes


class Headers:
    """Iterate over it once. `end` is then the offset of the archive's end marker."""

    def __init__(self, file: FileVersion) -> None:
        self._file = file
        self._window_size = _REMOTE_WINDOW if file.is_remote else _LOCAL_WINDOW
        self._window, self._window_start = b"", 0
        self._last_name = b""
        self.end = 0

    def __iter__(self) -> Iterator[Header]:
        at = 0
        while (block := self._read(at, BLOCK)) != _ZEROS:
            header, following = self._entry(at, block)
            self._last_name = header.name
            if following > self._file.size:
                raise self._cut(f"within {shown(header.name)}")
            yield header
            at = following
        self._require_only_padding(at)
        self.end = at

    def _entry(self, start: int, block: bytes) -> tuple[Header, int]:
        """The header that begins at `start`, and the offset of the next one."""
        at = start
        extended: dict[bytes, bytes] = {}
        size = self._checked_size(at, block)
        while (kind := block[156]) in _EXTENSIONS:
            extended.update(self._extension(at, kind, size))
            at += BLOCK + padded(size)
            block = self._read(at, BLOCK)
            size = self._checked_size(at, block)

        name = extended.get(b"path") or _name_in(block)
        link = b""
        if kind in _OTHER_FILES:
            kind = FILE
        if kind in _WITHOUT_DATA:
            size, link = 0, extended.get(b"linkpath") or _text(block[157:257])
        elif b"size" in extended:
            size = int(extended[b"size"])
        if kind == _CONTINUED:
            raise DataError(f"{self._file.path}: it is a later volume of an archive in several parts")
        data_start = at + BLOCK
        if kind == SPARSE:
            data_start = self._past_sparse_map(at, block)
        following = data_start + padded(size)
        if kind == SPARSE or b"GNU.sparse.realsize" in extended or b"GNU.sparse.size" in extended:
            name, kind, size = extended.get(b"GNU.sparse.name", name), SPARSE, padded(size)
        if kind == SPARSE or b"path" in extended:
            at, block = start, self._read(start, data_start - start)
        return Header(name, kind, at, len(block), zlib.crc32(block), size, link), following

    def _checked_size(self, at: int, block: bytes) -> int:
        """The size that a block states, if it is a header."""
        if is_header(block):
            size = _number(block[124:136])
            if size >= 0:
                return size
        if not at:
            cause = explanation_of(block) or "it does not start as one does"
            raise DataError(f"{self._file.path}: not a tar file: {cause}")
        if len(block) < BLOCK:
            raise self._cut(f"after {shown(self._last_name)}, with no end marker")
        raise self._damaged(at)

    def _extension(self, at: int, kind: int, size: int) -> dict[bytes, bytes]:
        """What a block that precedes a header says, in the terms of pax."""
        if size > _LONGEST_EXTENSION:
            raise self._damaged(at)
        data = self._read(at + BLOCK, size)
        if len(data) < size:
            raise self._cut(f"after {shown(self._last_name)}, within a header")
        if kind == _LONG_NAME:
            return {b"path": _text(data)}
        if kind == _LONG_LINK:
            return {b"linkpath": _text(data)}
        try:
            return _pax_records(data)
        except ValueError:
            raise self._damaged(at) from None

    def _past_sparse_map(self, at: int, block: bytes) -> int:
        """GNU's old form of a sparse file may have further blocks between its header and its data."""
        goes_on = block[482:483]
        while any(goes_on):
            at += BLOCK
            goes_on = self._read(at, BLOCK)[504:505]
        return at + BLOCK

    def _require_only_padding(self, end: int) -> None:
        rest = self._file.size - end
        if rest > _MOST_PADDING or self._read(end, rest).count(0) < rest:
            raise DataError(
                f"{self._file.path}: the archive ends at byte {end:,}, but {rest:,} bytes follow. It is "
                "damaged or not completely downloaded, or several archives were joined with cat: use "
                "`tar -A` for that."
            )

    def _read(self, at: int, length: int) -> bytes:
        within = at - self._window_start
        if within < 0 or within + length > len(self._window):
            self._window = bytes(self._file.read_ranges([at], [max(length, self._window_size)])[0])
            self._window_start, within = at, 0
        return self._window[within : within + length]

    def _cut(self, where: str) -> DataError:
        return DataError(
            f"{self._file.path}: the shard is cut short: it ends at byte {self._file.size:,}, {where}"
        )

    def _damaged(self, at: int) -> DataError:
        after = f", after {shown(self._last_name)}," if self._last_name else ""
        return DataError(f"{self._file.path}: the header at byte {at:,}{after} is damaged")


def is_header(block: bytes) -> bool:
    """Whether these are 512 bytes with the right checksum, which is their sum with blanks in its place."""
    if len(block) < BLOCK:
        return False
    stated = _number(block[148:156])
    # Adler-32 starts with one more than the sum of the bytes, and is far quicker than `sum`.
    first_half, second_half = zlib.adler32(block[:256]) & 0xFFFF, zlib.adler32(block[256:BLOCK]) & 0xFFFF
    total = first_half + second_half - 2 - sum(block[148:156]) + 8 * ord(" ")
    return stated == total or stated == total - 256 * sum(byte > 127 for byte in block[:BLOCK])  # signed


def padded(size: int) -> int:
    """Rounded up to whole blocks."""
    return size + -size % BLOCK


def shown(name: bytes) -> str:
    """A name as text, as `tarfile` gives it."""
    return name.decode("utf-8", "surrogateescape")


def _name_in(block: bytes) -> bytes:
    name = _text(block[:100])
    has_prefix = block[345] and block[257:263] == b"ustar\0"  # GNU's own format keeps times there
    if has_prefix:
        return _text(block[345:500]) + b"/" + name
    return name


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int:
    """Octal digits, or binary for what is too large for them. Negative if it is neither."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    try:
        return int(field.partition(b"\0")[0].strip() or b"0", 8)
    except ValueError:
        return -1


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    """Each is "length key=value" and a line break. Raises ValueError."""
    records, at = {}, 0
    while at < len(data) and data[at]:
        blank = data.index(b" ", at)
        end = at + int(data[at:blank])
        if end <= blank or data[end - 1 : end] != b"\n":
            raise ValueError("a record has the wrong length")
        key, _, value = data[blank + 1 : end - 1].partition(b"=")
        records[key] = value
        at = end
    if not records.get(b"size", b"0").isdigit():
        raise ValueError("the size is no number")
    return records
