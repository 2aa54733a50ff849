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
KILL_SIGNAL: int = getattr(signal, "SIGKILL", 9)

MOST_THREADS = 512
_LANE_SIZE = 24
_LOCKS_START, _LANES_START = 2048, 4096
_STACK_START = _LANES_START + MOST_THREADS * _LANE_SIZE
_SIZE = 256 << 10
_DUMP_PATIENCE = 0.5
_STATE_FIELD, _RESIDENT_PAGES_FIELD = 0, 21  # in /proc/PID/stat, counted from after the name


class Cancelled(BaseException):
    """The trainer no longer wants the batch that is being made."""


class Lane:
    """What one thread is doing. Each attribute is one shared word, read and written as `word[0]`."""

    def __init__(self, words: memoryview) -> None:
        self._words = words
        self.cursor = self._word(0)
        """The row that is being read, or a phase."""
        self.serial = self._word(1)
        """Of the task that is running, or -1."""
        self.since = self._word(2, "d")
        """When the cursor last moved, by `clock`."""

    def enter(self, cursor: int) -> None:
        """A row or a phase begins."""
        self.since[0] = clock()
        self.cursor[0] = cursor

    def rest(self) -> None:
        """No task is running."""
        self.enter(IDLE)
        self.serial[0] = -1

    def _word(self, number: int, code: Any = "q") -> Any:
        return self._words[8 * number : 8 * (number + 1)].cast(code)


class Status(Lane):
    """The lane of a worker's main thread, and the words of the whole process. With no file it is private."""

    def __init__(self, file: SharedFile | None = None) -> None:
        self.file = file
        if file is None:
            self._page = memoryview(bytearray(_STACK_START))
        else:
            self._page = Mapping(file.fd, _SIZE).bytes().data
        super().__init__(self._page)
        self.pid = self._word(3)
        self.memory = self._word(4)
        """Resident bytes, as the worker last noted them."""
        self.can_dump = self._word(5)
        """Whether the worker has a handler for DUMP_SIGNAL yet."""
        self.cancelled_below = self._word(6)
        """Written by the trainer: tasks with a lower serial are no longer wanted."""
        self.wants_work = self._word(7)
        """Whether some of its threads are idle, although it has not answered all its tasks."""
        self._lane_count = self._word(8)
        self.storage_waits = self._word(9)
        """Rises while any thread waits for a server. That ends by itself, so it is no hang."""

    @classmethod
    def create(cls) -> Status:
        """For a worker that is about to be started."""
        file = SharedFile("status")
        os.ftruncate(file.fd, _SIZE)
        os.lseek(file.fd, _STACK_START, os.SEEK_SET)
        status = cls(file)
        status.serial[0] = -1
        status.enter(STARTING)
        return status

    def raise_if_cancelled(self, serial: int | None = None) -> None:
        """Called between samples, so that an unwanted batch is not finished. By default, the running one."""
        if serial is None:
            serial = self.serial[0]
        if self.cancelled_below[0] > serial:
            raise Cancelled

    def note_storage_wait(self) -> None:
        """Any thread may call it."""
        self.storage_waits[0] += 1

    def add_lanes(self, count: int) -> list[Lane]:
        """One for each thread that reads samples."""
        lanes = [self._lane(number) for number in range(count)]
        for lane in lanes:
            lane.rest()
        self._lane_count[0] = count
        return lanes

    def follow_oldest_of(self, lanes: list[Lane]) -> None:
        """Show the sample that has been running longest as the main thread's own."""
        running = [
            (each.since[0], each.serial[0], each.cursor[0]) for each in lanes if each.cursor[0] != IDLE
        ]
        if running:
            self.since[0], self.serial[0], self.cursor[0] = min(running)

    def rows_in_flight(self) -> dict[int, list[int]]:
        """By their task's serial. Empty if nothing runs but the main thread."""
        lanes = [self._lane(number) for number in range(self._lane_count[0])]
        running = [lane for lane in lanes if lane.cursor[0] != IDLE]
        rows: dict[int, list[int]] = {}
        for lane in [*running, self] if running else []:
            rows.setdefault(lane.serial[0], []).append(lane.cursor[0])
        return rows

    def tell_lock_addresses(self, addresses: list[int]) -> None:
        """The worker says where its `multiprocessing` locks are, as far as there is room."""
        words = self._page[_LOCKS_START:_LANES_START].cast("Q")
        for number, address in enumerate(addresses[: len(words)]):
            words[number] = address

    def lock_addresses(self) -> list[int]:
        """What the worker has told."""
        return [address for address in self._page[_LOCKS_START:_LANES_START].cast("Q") if address]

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
        deadline = clock() + _DUMP_PATIENCE
        written = _STACK_START
        while clock() < deadline:
            time.sleep(0.01)
            before, written = written, self._written()
            if _STACK_START < written == before:  # it has begun, and has stopped again
                break
        return self.take_stack()

    def _lane(self, number: int) -> Lane:
        return Lane(self._page[_LANES_START + number * _LANE_SIZE :])

    def _written(self) -> int:
        return os.lseek(self._fd(), 0, os.SEEK_CUR)

    def _fd(self) -> int:
        assert self.file is not None
        return self.file.fd


def resident_bytes(pid: int) -> int:
    """0 where the system does not tell."""
    fields = _process_facts(pid)
    if fields:
        return int(fields[_RESIDENT_PAGES_FIELD]) * os.sysconf("SC_PAGE_SIZE")
    if sys.platform == "darwin" and pid == os.getpid():
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 0


def is_stopped(pid: int) -> bool:
    """As by SIGSTOP. False where the system does not tell."""
    fields = _process_facts(pid)
    return bool(fields) and fields[_STATE_FIELD] == b"T"


def _process_facts(pid: int) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read(1024).rpartition(b")")[2].split()
    except OSError:
        return []
