"""Bytes of remote objects, kept in a folder that all processes of a machine share.

Each entry is a file with a checksum, so one that a kill left half written is a miss. A ledger holds their
total size. It is raised before a file grows, so a kill can only make it too high, until the next sweep.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import struct
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_SUBFOLDER = "batchwell-objects-1"  # ends in the version of the format. Nothing outside it is ever deleted
_HEAD = struct.Struct("<IH")  # CRC-32 of the entry's name and all that follows, length of the ETag
_LEDGER = struct.Struct("<qd")  # bytes in use, and the time before which no sweep is due
_LEDGER_BYTES = _LEDGER.size + 4  # with its CRC-32
_UNCOUNTED = 1 << 62
_DISK_BLOCK = 4096
# Seconds of idleness after which an entry makes room for another: from about an hour to about a week.
_IDLE_LIMITS = [4096 << doublings for doublings in range(8)]
_SWEPT_DOWN_TO = 0.8
_REST_SECONDS = 60  # after a write has failed
_LOCK_TRIES, _LOCK_PAUSE = 500, 0.002


class Entry(NamedTuple):
    """Some bytes, and the version that they are of if their key does not tell it."""

    etag: str
    data: bytes | memoryview


class DiskCache:
    """It only saves time, so no failure of the disk is an error.

    Each epoch reads everything once, in a new request. An entry that replaced a recent one would be no more
    likely to be read, so a full cache keeps what it has. Only entries that have been idle for much longer
    than those which are still read again make room.
    """

    def __init__(self, folder: str, size: int) -> None:
        self._folder = Path(folder, _SUBFOLDER)
        self._ledger = self._folder / "ledger"
        self._size = size
        self._is_failing_until = 0.0

    def get(self, key: str) -> Entry | None:
        """None unless the entry is there and whole."""
        path = self._path(key)
        try:
            content = memoryview(path.read_bytes())
            checksum, etag_length = _HEAD.unpack_from(content)
        except (OSError, struct.error):
            return None
        if checksum != _checksum(path, etag_length, content[_HEAD.size :]):
            return None
        with contextlib.suppress(OSError):
            self._note_reuse(time.time() - path.stat().st_mtime)
            os.utime(path)
        data_start = _HEAD.size + etag_length
        return Entry(bytes(content[_HEAD.size : data_start]).decode(), content[data_start:])

    def has_room(self, size: int) -> bool:
        """Whether an entry of this size fits, or a sweep may make it fit."""
        if time.monotonic() < self._is_failing_until:
            return False
        try:
            used, next_sweep = _parsed(self._ledger.read_bytes()[:_LEDGER_BYTES])
        except OSError:
            return True
        return used + _on_disk(size) <= self._size or time.time() >= next_sweep

    def put(self, key: str, entry: Entry) -> None:
        """Keep the entry if there is room."""
        path, etag = self._path(key), entry.etag.encode()
        size = _HEAD.size + len(etag) + len(entry.data)
        if not self.has_room(size):
            return
        try:
            rest = etag + entry.data
            head = _HEAD.pack(_checksum(path, len(etag), rest), len(etag))
            if self._reserve(path, size):
                with path.open("r+b") as file:
                    file.write(head + rest)
        except TimeoutError:
            pass  # another process is sweeping
        except (OSError, struct.error):  # most likely a full disk
            self._is_failing_until = time.monotonic() + _REST_SECONDS

    def _path(self, key: str) -> Path:
        name = hashlib.blake2b(os.fsencode(key), digest_size=20).hexdigest()
        return self._folder / name[:2] / name

    def _note_reuse(self, idle_seconds: float) -> None:
        """An entry was read again after so long. The time of a marker keeps that, and needs no lock."""
        limit = next((each for each in _IDLE_LIMITS if each >= 2 * idle_seconds), _IDLE_LIMITS[-1])
        if limit > _IDLE_LIMITS[0]:
            (self._folder / f"reused-{limit}").touch()

    def _idle_limit(self) -> int:
        """The longest that a recent reuse calls for."""
        for limit in reversed(_IDLE_LIMITS):
            with contextlib.suppress(FileNotFoundError):
                if (self._folder / f"reused-{limit}").stat().st_mtime > time.time() - limit:
                    return limit
        return _IDLE_LIMITS[0]

    def _reserve(self, path: Path, size: int) -> bool:
        """Book the room and make the file at its full size, at which a sweep will count it."""
        with self._locked_ledger() as ledger:
            used, next_sweep = _parsed(os.pread(ledger, _LEDGER_BYTES, 0))
            if used + _on_disk(size) > self._size and time.time() >= next_sweep:
                used, next_sweep = self._sweep(ledger, used)
            with contextlib.suppress(FileNotFoundError):
                old_size = path.stat().st_size
                path.unlink()  # whoever still writes to it then harms nothing
                used -= _on_disk(old_size)
            fits = used + _on_disk(size) <= self._size
            if fits:
                used += _on_disk(size)
            os.pwrite(ledger, _packed(used, next_sweep), 0)
            if fits:
                path.parent.mkdir(exist_ok=True)
                with path.open("xb") as file:
                    file.truncate(size)
            return fits

    def _sweep(self, ledger: int, used: int) -> tuple[int, float]:
        """Count all entries and delete idle ones. Gives the ledger's new values."""
        start = time.time()
        if used != _UNCOUNTED:
            os.pwrite(ledger, _packed(used, start + 60), 0)  # so that nobody waits for the lock meanwhile
        entries = sorted(self._entries())
        idle_before = start - self._idle_limit()
        used = sum(size for _, size, _ in entries)
        for last_used, size, path in entries:
            is_in_the_way = last_used < idle_before and used > _SWEPT_DOWN_TO * self._size
            if not is_in_the_way and used <= self._size:
                break
            os.unlink(path)
            used -= size
        return used, time.time() + max(60, 100 * (time.time() - start))

    def _entries(self) -> Iterator[tuple[float, int, str]]:
        """(time of last use, size, path) of each."""
        for folder in self._folder.glob("??"):
            for entry in os.scandir(folder):
                status = entry.stat()
                yield status.st_mtime, _on_disk(status.st_size), entry.path

    @contextlib.contextmanager
    def _locked_ledger(self) -> Iterator[int]:
        """Raises OSError if the lock stays taken, as by a process that is stopped. A kill frees it."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        ledger = os.open(self._ledger, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            for _ in range(_LOCK_TRIES):
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(_LOCK_PAUSE)
            else:
                raise TimeoutError("the ledger stays locked")
            yield ledger
        finally:
            os.close(ledger)


def _parsed(ledger: bytes) -> tuple[int, float]:
    """A new or damaged ledger says that the cache is full, and so brings on a sweep that counts."""
    if len(ledger) != _LEDGER_BYTES or ledger != _packed(*_LEDGER.unpack_from(ledger)):
        return _UNCOUNTED, 0.0
    return _LEDGER.unpack_from(ledger)


def _packed(used: int, next_sweep: float) -> bytes:
    values = _LEDGER.pack(used, next_sweep)
    return values + zlib.crc32(values).to_bytes(4, "little")


def _checksum(path: Path, etag_length: int, rest: bytes | memoryview) -> int:
    return zlib.crc32(rest, zlib.crc32(f"{path.name}{etag_length}".encode()))


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK
