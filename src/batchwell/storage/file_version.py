"""Is this the same file? One rule for every source that has indexed a file's offsets.

What `stat` tells is the quick check. When that differs, as it does on FUSE mounts and on another machine,
the file's size and a fingerprint of its content decide.
"""

from __future__ import annotations

import contextlib
import operator
import os
import stat
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, ClassVar, NamedTuple

import numpy.typing as npt

from batchwell.base.errors import DataError, MissingFile, warn
from batchwell.storage import byte_ranges, open_files
from batchwell.storage.fingerprint import LARGEST_READ_WHOLE, fingerprint, has_same_bytes
from batchwell.storage.mapped_file import MappedFile
from batchwell.storage.open_files import OpenFile
from batchwell.storage.paths import AnyPath, absolute
from batchwell.storage.recent import Recent
from batchwell.storage.url import Url

_CLOCK_TICK = 0.011  # seconds between two values of a file's time
_LARGEST_COMPARED = 1 << 30  # about a second's reading
_COARSE_CLOCK_TICK = 2.0  # on a file system that keeps whole seconds


class Stamp(NamedTuple):
    """What `stat` tells of a file. While it stays the same, so does the content."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int


# A plain tuple equals a Stamp, and is quicker to make after each read.
_stamp_fields = operator.attrgetter("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")


@dataclass(unsafe_hash=True)
class FileVersion:
    """A file as it was at one moment. Offsets, indexes and cached blocks hold for one version only.

    Sources read through `read_ranges`, `gather` and `stream`, and call `check` afterwards. For a URL, `of`
    gives an `ObjectVersion`, which has the same methods.
    """

    is_remote: ClassVar[bool] = False

    path: str
    stamp: Stamp
    fingerprint: int | None = field(compare=False)
    """None in what the first release pickled, so there size and time decide."""
    may_grow: bool = field(default=False, compare=False, repr=False)
    """Whether a writer is expected to append to it."""
    options: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """For the library that opens it."""

    _refuted: Stamp | None = field(default=None, init=False, compare=False, repr=False)
    """Of a file that has this fingerprint, but was seen to hold other bytes."""

    def __post_init__(self) -> None:
        self.size = self.stamp.size
        self._vouched = self.stamp  # the latest stamp under which the path was seen to hold this content

    @classmethod
    def of(cls, path: AnyPath, kind: str = "a file") -> FileVersion:
        """The file as it is now. `kind` says what was expected, should it be a folder."""
        path = absolute(path)
        if isinstance(path, Url):
            return _object_versions([path])[0]
        status = _settled_status(path)
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{path}: not {kind}, but a folder or a device")
        stamp = Stamp(*_stamp_fields(status))
        try:
            checksum = _fingerprints.get((path, stamp), lambda: fingerprint(path, stamp.size))
        except OSError as error:
            raise DataError(f"{path}: {error.strerror}") from None
        return cls(path, stamp, checksum)

    @classmethod
    def from_row(cls, row: list[Any], urls: Mapping[str, Url] | None = None) -> FileVersion:
        """The inverse of `as_row`. A row holds only the text of a URL, so `urls` must have the rest."""
        path, stamp = row[0], Stamp(*row[1:5])
        if urls and path in urls:
            from batchwell.storage.remote.version import ObjectVersion

            return ObjectVersion(urls[path], stamp, None, etag=row[6])
        if len(row) == 5:  # from the first release
            return cls(path, stamp, None)
        return cls(path, stamp, row[5])

    def as_row(self) -> list[Any]:
        """Text and numbers only, for an index."""
        return [self.path, *self.stamp, self.fingerprint]

    def read_ranges(self, offsets: list[int], lengths: list[int]) -> list[bytes] | list[memoryview]:
        """The bytes of each range. One that runs past the end comes back short."""
        return byte_ranges.read(self, offsets, lengths)

    def gather(self, offsets: byte_ranges.Offsets, length: int, out: npt.NDArray[Any]) -> None:
        """Fill contiguous `out` with `length` bytes from each offset. Raises OSError if the file ends."""
        byte_ranges.gather(self, offsets, length, out)

    def stream(self) -> BinaryIO:
        """The file as a Python file, for a library that reads by itself."""
        return open(self.path, "rb")

    @property
    def is_provable(self) -> bool:
        """Whether another process, on another day, can tell that it has not changed."""
        return True

    def check(self, subject: str) -> None:
        """Raise unless the path still holds this content. Called after a read, it vouches for that read.

        `subject` is what was being read, for the message.
        """
        try:
            now = _stamp_fields(os.stat(self.path))
        except OSError as error:
            raise DataError(f"{self.path}: {subject}: the file is gone ({error.strerror})") from None
        if now != self._vouched:
            self._check_content(Stamp(*now), subject)

    @contextlib.contextmanager
    def library_reading(self, subject: str) -> Iterator[None]:
        """Round one use of a library's handle, for a caller that does not `check` afterwards."""
        self.check(subject)
        yield

    def is_untouched(self) -> bool:
        """Whether even the stamp is the same: the question for whoever can as well read the file anew."""
        try:
            return bool(_stamp_fields(os.stat(self.path)) == self.stamp)
        except OSError:
            return False

    def opened(self) -> OpenFile:
        """Hold the result while reading, and call `check` afterwards."""
        return open_files.opened(self.path, self._vouched)

    def mapped(self) -> MappedFile | None:
        """The whole file as a mapping, or None where the system does not allow one."""
        return open_files.mapped(self.path, self._vouched, self.size)

    def release(self) -> None:
        """Close this process's handles on the file. Whoever still reads it opens it again."""
        open_files.close(self.path, self._vouched)

    def __setstate__(self, state: dict[str, Any] | list[Any]) -> None:
        if isinstance(state, list):  # from the first release
            path, *stamp, options = state
            state = vars(FileVersion(path, Stamp(*stamp), None, bool(options.get("swmr")), options))
        vars(self).update(state)

    def _check_content(self, now: Stamp, subject: str) -> None:
        is_in_place = now.inode == self._vouched.inode
        if self.may_grow and is_in_place:
            return
        has_read_edited_original = self._holds_edited_original(now)
        is_in_doubt = now.modified_ns != self._vouched.modified_ns and self.size > LARGEST_READ_WHOLE
        if is_in_doubt and not has_read_edited_original and self._can_compare_with_original(now):
            is_in_doubt = False
            original = self.opened()  # held, or another thread might close the descriptor
            if not has_same_bytes(original.fd, self.path):
                self._refuted = now
        self.release()  # the handles may be those of a file that is no longer at the path
        if now == self._refuted or not self._has_same_content(now):
            raise DataError(
                f"{self.path}: {subject}: the file has changed since it was opened: it was "
                f"{_describe_change(self._vouched, now)}. Open it again to read what it holds now."
            )
        if has_read_edited_original:
            raise DataError(
                f"{self.path}: {subject}: the file was replaced by a copy, and the original, which was still "
                "open here, was written to. Reading again will read the copy."
            )
        if is_in_doubt:
            _warn_of_possible_edit(self.path)
        self._vouched = now

    def _holds_edited_original(self, now: Stamp) -> bool:
        """Whether reads have gone to a file that was moved aside and changed there."""
        held = self.opened().status()
        if held is None or held.st_ino == now.inode:
            return False
        return (held.st_size, held.st_mtime_ns) != (self._vouched.size, self._vouched.modified_ns)

    def _can_compare_with_original(self, now: Stamp) -> bool:
        """Whether the file that was replaced is still open here, and not too large to read."""
        held = self.opened().status()
        if held is None or held.st_ino == now.inode:
            return False
        return now.size == self.size <= _LARGEST_COMPARED

    def _has_same_content(self, now: Stamp) -> bool:
        if now.size != self.size:
            return False
        if self.fingerprint is None:
            return now.modified_ns == self.stamp.modified_ns
        return FileVersion.of(self.path).fingerprint == self.fingerprint


def release(versions: Iterable[FileVersion]) -> None:
    """Close this process's handles on all these files."""
    for version in list(versions):  # another thread may be adding one
        version.release()


def urls_among(paths: Iterable[str]) -> dict[str, Url]:
    """By their text, as `FileVersion.from_row` needs them."""
    return {str(path): path for path in paths if isinstance(path, Url)}


def are_untouched(versions: Sequence[FileVersion]) -> bool:
    """`is_untouched` of all, with the servers asked about all objects at once."""
    if not all(version.is_untouched() for version in versions if not version.is_remote):
        return False
    remote = [version for version in versions if version.is_remote]
    urls = [version.path for version in remote if isinstance(version.path, Url)]
    return not urls or _object_versions(urls) == remote


def versions_of(paths: Sequence[str], kind: str = "a file") -> Iterator[FileVersion]:
    """`FileVersion.of` for each absolute path or `Url`, with the servers asked about all objects at once."""
    urls = [path for path in paths if isinstance(path, Url)]
    objects = iter(_object_versions(urls) if urls else ())
    for path in paths:
        yield next(objects) if isinstance(path, Url) else FileVersion.of(path, kind)


def _object_versions(urls: list[Url]) -> Sequence[FileVersion]:
    from batchwell.storage.remote.version import ObjectVersion

    return ObjectVersion.of_each(urls)


def _describe_change(before: Stamp, now: Stamp) -> str:
    if now.inode != before.inode:
        return "replaced"
    if now.size < before.size:
        return f"truncated to {now.size} bytes"
    if now.size > before.size:
        return f"grown to {now.size} bytes"
    return "modified"


def _warn_of_possible_edit(path: str) -> None:
    """Once in each process, since `touch` is usually run on all files of a dataset."""
    global _has_warned
    if _has_warned:
        return
    _has_warned = True
    warn(
        f"{path} was touched, written to or replaced since it was opened. Its size and the parts that were "
        "compared are the same, so reading goes on. If it or another file was edited, make the dataset "
        "again: old and new values may otherwise be mixed."
    )


def _settled_status(path: str) -> os.stat_result:
    """A second write within one tick of the file system's clock would go unnoticed, so let that tick pass."""
    status = _status(path)
    keeps_whole_seconds = status.st_ctime_ns % 10**9 == 0
    tick = _COARSE_CLOCK_TICK if keeps_whole_seconds else _CLOCK_TICK
    age = time.time() - status.st_mtime
    if not 0 <= age < tick:
        return status
    time.sleep(tick - age)
    return _status(path)


def _status(path: str) -> os.stat_result:
    try:
        return os.stat(path)
    except FileNotFoundError:
        raise MissingFile(f"{path}: no such file") from None
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}") from None


_fingerprints: Recent[int] = Recent(8192)  # for datasets that open their file again for each sample
_has_warned = False
