"""pyarrow, reading through `storage`, with its errors as ours."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from batchwell.base.errors import DataError
from batchwell.libraries.extras import require
from batchwell.storage.file_version import FileVersion

pa = require("pyarrow", "parquet")
pq = require("pyarrow.parquet", "parquet")
require("pyarrow.compute", "parquet")  # now, or each worker would import it at its first row group

# pyarrow has no types for mypy.
ArrowArray: TypeAlias = Any
ArrowType: TypeAlias = Any
Metadata: TypeAlias = Any

_LONGEST_READ = 1 << 30


def parquet_file(file: FileVersion, metadata: Metadata) -> Any:
    """A `pyarrow.parquet.ParquetFile`, for one thread."""
    # Without `pre_buffer` it reads on the calling thread, and starts none of its own.
    return pq.ParquetFile(_Stream(file), metadata=metadata, pre_buffer=False, page_checksum_verification=True)


def require_sound_chunks(file: FileVersion, metadata: Metadata, names: Sequence[str]) -> None:
    """Call it before `RowGroupMetaData.column`, which aborts the process if it rejects a chunk's entry.

    pyarrow's reader rejects the same entries with an exception. Given no bytes, it visits just those.
    """
    try:
        pq.ParquetFile(_Blank(), metadata=metadata, pre_buffer=False, buffer_size=1).scan_contents(names)
    except (pa.ArrowException, OSError):
        # Only the file itself can show that it is at fault, and not the lack of bytes.
        parquet_file(file, metadata).scan_contents(names)


@contextlib.contextmanager
def blaming(file: FileVersion, subject: str) -> Iterator[None]:
    """Turns what pyarrow raises into a DataError that names the file and `subject`."""
    try:
        yield
    except DataError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        file.check(subject)  # a change explains any other error
        cause = " ".join(str(error).split())
        raise DataError(f"{file.path}: {subject} cannot be read: {cause}") from None


class _Blank(io.RawIOBase):
    """A file that seems long enough for any chunk, and has nothing to read."""

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return 1 << 62

    def read(self, size: int = -1) -> bytes:
        return b""


class _Stream(io.RawIOBase):
    """Reads exactly the ranges that pyarrow asks for, so that read-ahead can know them."""

    def __init__(self, file: FileVersion) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        end = self._file.size if size < 0 else min(self._position + size, self._file.size)
        starts = range(self._position, end, _LONGEST_READ)
        pieces = [self._file.read_ranges([at], [min(end - at, _LONGEST_READ)])[0] for at in starts]
        self._position += sum(map(len, pieces))
        return b"".join(pieces)
