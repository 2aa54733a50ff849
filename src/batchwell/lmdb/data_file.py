"""An LMDB data file as bytes at offsets, with its meta page.

The LMDB library is not used. It refuses a second open in one process, which would make our readers and the
user's own exclude each other, and it maps the file, so that a truncated one kills the process with SIGBUS.
"""

from __future__ import annotations

import os
import struct
import threading
import weakref
from dataclasses import dataclass
from typing import Any, TypeVar

from batchwell.base.errors import DataError
from batchwell.storage.byte_ranges import Offsets
from batchwell.storage.contents import is_file, read
from batchwell.storage.file_version import FileVersion, Stamp
from batchwell.storage.url import Url

Offset = TypeVar("Offset", int, Offsets)

_MAGIC = struct.pack("<I", 0xBEEFC0DE)
_META = struct.Struct("<II16xIH42x48sQQ")
_END_OF_HEADER = struct.Struct("<HI")  # on a large value's first page: flags, and the count of its pages
_HOLDS_A_VALUE = 0x04
_ENCRYPTED = 0x2000
_DAMAGED = ": truncated or damaged LMDB: "


@dataclass(frozen=True, slots=True)
class Format:
    """What differs between the versions of LMDB's file."""

    header: int
    """Bytes at the start of each page. It ends with the page's flags and the two bounds of its free space."""
    base: int
    """Where the offsets within a page count from."""
    key_alignment: int


# By version: 1 is written by LMDB 0.9, and 3 by LMDB 1.0.
_FORMATS = {1: Format(16, 0, 1), 3: Format(24, 24, 2)}


def data_file_of(path: str) -> str:
    """The file within an LMDB's folder, or else `path` itself."""
    if isinstance(path, Url):
        inside = path.child("data.mdb")
        return inside if is_file(inside) else path
    return os.path.join(path, "data.mdb") if os.path.isdir(path) else path


def is_lmdb(path: str) -> bool:
    """Whether `path` is an LMDB's folder or file, going by its first bytes."""
    file = data_file_of(path)
    return is_file(file) and _header_size(read(file, 0, 32)) is not None


def is_damage(error: DataError) -> bool:
    """Whether `error` says that an LMDB is not whole, rather than that it was asked for in the wrong way."""
    return _DAMAGED in str(error)


class DataFile:
    """Picklable; opens the file on first use in each process, and notices when it has changed."""

    def __init__(self, path: str) -> None:
        self.path = data_file_of(path)
        if not isinstance(self.path, Url) and not os.path.isfile(self.path):
            raise DataError(f"{path}: no LMDB here: expected a folder with data.mdb, or such a file")
        self._attach(FileVersion.of(self.path))
        self.size = self.identity.size
        self._read_meta()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "identity" in state:  # the first release's pickles get theirs from `adopt_present_file`
            self._attach(self.identity)

    def read(self, offset: int, size: int) -> bytes:
        """Exactly `size` bytes. Call `confirm_unchanged` before trusting them."""
        if offset + size > self.size:
            raise self.damaged(f"{size:,} bytes at {offset:,} lie past its end")
        if self.identity.is_remote:
            return bytes(self.identity.read_ranges([offset], [size])[0])
        file = self.identity.opened()
        try:
            data = _pread(file.fd, size, offset)
            while len(data) < size and (more := _pread(file.fd, size - len(data), offset + len(data))):
                data += more  # Linux reads 2 GiB at most
        except DataError:
            raise
        except OSError as error:
            raise DataError(f"{self.path}: cannot be read: {error.strerror}") from None
        if len(data) < size:
            self.identity.release()
            raise DataError(f"{self.path}: truncated since it was opened")
        return data

    def read_value(self, offset: int, size: int) -> bytes:
        """As `read`. A large value has pages of its own, whose header must show that it starts there."""
        header = self.header_before(offset)
        if not header:
            return self.read(offset, size)
        if self.identity.is_remote:  # where one more request would cost more than a copy
            both = self.read(offset - header, header + size)
            start, value = both[:header], both[header:]
        else:
            start, value = self.read(offset - header, header), self.read(offset, size)
        number = offset // self.page_size
        flags, pages = _END_OF_HEADER.unpack(start[-_END_OF_HEADER.size :])
        is_start = int.from_bytes(start[:8], "little") == number and flags & _HOLDS_A_VALUE
        if not is_start or header + size > pages * self.page_size:
            raise self.damaged(f"no value of {size:,} bytes starts in page {number}")
        return value

    def header_before(self, offset: Offset) -> Offset:
        """The bytes that `read_value` reads before a value. Only one with its own pages follows a header."""
        header = self.format.header
        before: Offset = header * (offset % self.page_size == header)
        return before

    def confirm_unchanged(self) -> None:
        """Call after reading. A writer leaves our pages alone until it has committed twice."""
        if self.identity.is_remote:  # each of its reads has named the version
            return
        # Every commit shows in the meta pages, also one that neither `stat` nor the fingerprint would see.
        if self.read(0, len(self._meta_pages)) != self._meta_pages:
            self.identity.release()
            raise DataError(f"{self.path} has been written to since it was opened. Make a new Records.")
        self.identity.check("its records")

    def adopt_present_file(self, modified_ns: int) -> bool:
        """For a pickle of the first release, which knew only size and time. Whether those still hold."""
        try:
            self._attach(FileVersion.of(self.path))
        except DataError:  # a pickle loads without its file, and raises when it is read
            self._attach(FileVersion(self.path, Stamp(0, self.size, modified_ns, 0), None))
        return self.identity.size == self.size and self.identity.stamp.modified_ns == modified_ns

    def damaged(self, cause: str) -> DataError:
        """The error for pages that make no sense. A file that has changed explains that, and raises here."""
        self.identity.check("its pages")
        return DataError(f"{self.path}{_DAMAGED}{cause}")

    def _attach(self, identity: FileVersion) -> None:
        self.identity = identity
        weakref.finalize(self, identity.release).atexit = False

    def _read_meta(self) -> None:
        if self.size < 32:
            raise self.damaged(f"it has {self.size} bytes")
        header = _header_size(self.read(0, 32))
        if header is None:
            raise DataError(f"{self.path} is not an LMDB of a 64-bit little-endian machine")
        _, self.version, self.page_size, flags, *_ = _META.unpack(self.read(header, _META.size))
        if self.version not in _FORMATS or _FORMATS[self.version].header != header:
            raise DataError(
                f"{self.path}: LMDB format {self.version} is unknown; formats 1 and 3 can be read"
            )
        if self.version == 3 and flags & _ENCRYPTED:
            raise DataError(f"{self.path}: encrypted LMDBs cannot be read")
        if self.page_size not in (1 << power for power in range(8, 17)):
            raise self.damaged(f"its page size is {self.page_size}")
        self.format = _FORMATS[self.version]
        self._meta_pages = self.read(0, self.page_size + header + _META.size)
        if not self._meta_pages.startswith(_MAGIC, self.page_size + header):
            raise self.damaged("its second meta page is missing")
        # Commits write the two meta pages in turn; the last field counts them.
        metas = [_META.unpack_from(self._meta_pages, page + header) for page in (0, self.page_size)]
        *_, self.main_tree, self.last_page, _ = max(metas, key=lambda meta: meta[-1])


def _header_size(start: bytes) -> int | None:
    return next((each.header for each in _FORMATS.values() if start.startswith(_MAGIC, each.header)), None)


def _seek_and_read(descriptor: int, size: int, offset: int) -> bytes:
    with _seek_lock:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, size)


_seek_lock = threading.Lock()
_pread = getattr(os, "pread", _seek_and_read)  # Windows has neither pread nor fork
