"""An index for each of many files: built side by side, kept on disk, and shared out among ranks."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from batchwell.base.errors import DataError
from batchwell.base.scope import derive_seed
from batchwell.storage.cache_folder import cache_folder
from batchwell.storage.file_version import FileVersion, urls_among
from batchwell.storage.index_cache import SavedIndex
from batchwell.storage.progress_bar import with_progress

if sys.platform != "win32":
    import fcntl

Item = TypeVar("Item")
Result = TypeVar("Result")

_FOLDER = "file-indexes"
_THREADS = 16  # they mostly wait, for a device or a server
_PATIENCE = 60.0  # seconds without any progress, after which other processes are no longer waited for
_PAUSE = 0.05


class FileIndex(NamedTuple):
    """What was made of one version of a file."""

    file: FileVersion
    content: bytes


def file_indexes(
    paths: Sequence[str], kind: str, request: object, build: Callable[[FileVersion], bytes]
) -> list[FileIndex]:
    """One for each path. `kind` says what a file should be, and `request` is all else that shapes an index.

    Processes that ask at the same time, and have one cache folder, each build a part.
    """
    distinct = list(dict.fromkeys(paths))
    with contextlib.closing(_Claims()) as claims:
        indexer = _Indexer(kind, request, build, claims)
        done = dict(with_progress(indexer.each(distinct), "indexing", "file", len(distinct)))
    return [done[path] for path in paths]


def side_by_side(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` on threads. After an error or Ctrl-C, no further item is begun."""
    pool = ThreadPoolExecutor(_THREADS, "batchwell-index")
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)


class _Indexer:
    """Loads or builds indexes, and comes back later to the files that another process is working on."""

    def __init__(
        self, kind: str, request: object, build: Callable[[FileVersion], bytes], claims: _Claims
    ) -> None:
        self._kind, self._request, self._build, self._claims = kind, request, build, claims
        self._waits_for_others = True

    def each(self, paths: list[str]) -> Iterator[tuple[str, FileIndex]]:
        last_progress = time.monotonic()
        while paths:
            put_off = []
            for path, result in zip(paths, side_by_side(self._attempt, paths), strict=True):
                if result is None:
                    put_off.append(path)
                else:
                    last_progress = time.monotonic()
                    yield path, result
            paths = put_off
            if paths:
                time.sleep(_PAUSE)
                self._waits_for_others = time.monotonic() - last_progress < _PATIENCE

    def _attempt(self, path: str) -> FileIndex | None:
        name = [self._kind, self._request, path]
        saved = SavedIndex(_FOLDER, name)
        if found := _loaded(saved, path):
            return found
        with self._claims.claim(json.dumps(name)) as is_mine:
            if not is_mine and self._waits_for_others:
                return None
            return _loaded(saved, path) or self._built(saved, path)  # another may just have finished

    def _built(self, saved: SavedIndex, path: str) -> FileIndex:
        if os.path.isdir(path):
            raise DataError(f"{path}: not {self._kind}, but a folder. Give a pattern for the files, with *.")
        file = FileVersion.of(path, self._kind)
        try:
            index = self._build(file)
        finally:
            file.check("while it was indexed")  # a change explains any other error
            file.release()
        saved.save(json.dumps(file.as_row()).encode() + b"\n" + index, [file])
        return FileIndex(file, index)


def _loaded(saved: SavedIndex, path: str) -> FileIndex | None:
    urls = urls_among([path])
    content = saved.load(urls)
    if content is None:
        return None
    row, _, index = content.partition(b"\n")
    return FileIndex(FileVersion.from_row(json.loads(row), urls), index)


class _Claims:
    """The kernel's locks on single bytes of one file in the cache folder. They die with their process."""

    def __init__(self) -> None:
        self._fd: int | None = None
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                self._fd = os.open(cache_folder("locks") / _FOLDER, os.O_RDWR | os.O_CREAT, 0o600)

    @contextlib.contextmanager
    def claim(self, name: str) -> Iterator[bool]:
        """Gives False if another process holds this name. Where there are no locks, none does."""
        if self._fd is None:
            yield True
            return
        at = derive_seed(name) % (1 << 62)
        try:
            yield _try_lock(self._fd, at)
        finally:
            with contextlib.suppress(OSError):
                fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, at)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)


def _try_lock(fd: int, at: int) -> bool:
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, at)
    except OSError as error:
        return not isinstance(error, BlockingIOError | PermissionError)  # others: there are no locks here
    return True
