"""The page on which a worker says what it is doing, and where its stack goes when it crashes."""

from __future__ import annotations

import os
import signal
import sys
import time
from typing import Any

from batchwell.memory.mapping import Mapping
from batchwell.memory.shared_file import SharedFile
from batchwell.workers.task import IDLE, STARTING

clock = time.perf_counter  # the same clock in every process

# Job schedulers send SIGUSR1 and SIGUSR2 to whole jobs, so use a signal that nobody else does.
DUMP_SIGNAL: Any = getattr(signal, "SIGRTMAX", None) or getattr(signal, "SIGINFO", None)

_STACK_START = 4096
_SIZE = 256 << 10


class Status:
    """Each attribute is one shared word, read and written as `word[0]`. With no file it is private."""

    def __init__(self, file: SharedFile | None = None) -> None:
        self.file = file
        self._page: Any = memoryview(bytearray(64)) if file is None else Mapping(file.fd, _SIZE).bytes().data
        words: list[Any] = [self._page[start : start + 8].cast("q") for start in range(0, 48, 8)]
        self.cursor, self.serial, self.pid, self.memory, self.can_dump, self.cancelled_below = words
        self.since: Any = self._page[48:56].cast("d")

    @classmethod
    def create(cls) -> Status:
        file = SharedFile("status")
        os.ftruncate(file.fd, _SIZE)
        os.lseek(file.fd, _STACK_START, os.SEEK_SET)
        status = cls(file)
        status.serial[0] = -1
        status.enter(STARTING)
        return status

    def enter(self, cursor: int) -> None:
        self.since[0] = clock()
        self.cursor[0] = cursor

    def rest(self) -> None:
        self.enter(IDLE)
        self.serial[0] = -1

    def take_stack(self) -> str:
        """What faulthandler has written since the last call. The worker shares this file's offset."""
        end = min(self._written(), _SIZE)
        os.lseek(self._fd(), _STACK_START, os.SEEK_SET)
        return bytes(self._page[_STACK_START:end]).decode(errors="replace")

    def dump_stack(self) -> str:
        """Ask the live worker for its stack. That works while it holds the GIL, but not when stopped."""
        if DUMP_SIGNAL is None or not self.can_dump[0] or is_stopped(self.pid[0]):
            return ""
        try:
            os.kill(self.pid[0], DUMP_SIGNAL)
        except ProcessLookupError:
            return ""
        deadline, written = clock() + 0.5, _STACK_START
        while clock() < deadline:
            time.sleep(0.01)
            before, written = written, self._written()
            if _STACK_START < written == before:
                break
        return self.take_stack()

    def _written(self) -> int:
        return os.lseek(self._fd(), 0, os.SEEK_CUR)

    def _fd(self) -> int:
        assert self.file is not None
        return self.file.fd


def resident_bytes(pid: int) -> int:
    """0 where the system does not tell."""
    fields = _process_facts(pid)
    if fields:
        return int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
    if sys.platform == "darwin" and pid == os.getpid():
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 0


def is_stopped(pid: int) -> bool:
    return _process_facts(pid)[:1] == [b"T"]


def _process_facts(pid: int) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read(1024).rpartition(b")")[2].split()
    except OSError:
        return []
