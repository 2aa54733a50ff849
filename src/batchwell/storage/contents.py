"""The present contents of a file or URL, for users' own datasets and for list files."""

from __future__ import annotations

import operator
import os
import stat

from batchwell.base.errors import DataError, MissingFile
from batchwell.storage.paths import AnyPath
from batchwell.storage.url import StorageOptions, Url, as_url

_OPEN_FLAGS = (
    os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
)  # a pipe must not hang us


def read(
    path_or_url: AnyPath,
    start: int = 0,
    length: int | None = None,
    *,
    storage_options: StorageOptions | None = None,
) -> bytes:
    """`length` bytes from `start`, or all from there on. Fewer come back if the file ends first.

    It is safe under fork and in threads, repeats requests that fail, and uses the disk cache.
    """
    start = operator.index(start)
    if length is not None:
        length = operator.index(length)
    if start < 0 or (length or 0) < 0:
        raise ValueError(f"start and length cannot be negative, but are {start} and {length}")
    url = as_url(path_or_url, storage_options)
    if url is None:
        return _read_file(os.fsdecode(path_or_url), start, length)
    from batchwell.storage.remote.objects import read_range

    return read_range(url, start, length)


def is_file(path: str) -> bool:
    """As `os.path.isfile`, also for a `Url`."""
    if not isinstance(path, Url):
        return os.path.isfile(path)
    from batchwell.storage.remote.objects import exists

    return exists(path)


def remote_content(path: str) -> bytes | None:
    """All bytes behind a `Url`. None for a local path, which its reader opens by itself."""
    if isinstance(path, Url):
        return read(path)
    return None


def _read_file(path: str, start: int, length: int | None) -> bytes:
    try:
        with open(path, "rb", opener=lambda name, _: os.open(name, _OPEN_FLAGS)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise OSError("not a regular file")
            left = max(status.st_size - start, 0)
            file.seek(min(start, status.st_size))
            return file.read(left if length is None else min(length, left))
    except FileNotFoundError:
        raise MissingFile(f"{path}: no such file") from None
    except OSError as error:
        raise DataError(f"{path}: cannot be read: {error.strerror or error}") from None
