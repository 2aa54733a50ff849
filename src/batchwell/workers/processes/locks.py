"""Finding out whether a worker waits for a `multiprocessing` lock that a dead worker held.

Such a lock is a semaphore in a small shared file, and has no owner. But each process counts how often it has
taken it. If it is taken, and no living process counts it as its own, then its holder is dead. All of this is
read from /proc, and nothing is done to the locks or to those who use them.
"""

from __future__ import annotations

import gc
import os
import struct
import sys
import time
import weakref
from collections.abc import Mapping, Sequence
from multiprocessing import util
from pathlib import Path
from typing import Any, NamedTuple

# CPython's SemLock object, after its header: the semaphore's address, the last thread, and the count.
_SEMLOCK = struct.Struct("PLi")
_SECOND_LOOK_AFTER = 0.1

_held_since_a_death: weakref.WeakSet[Any] = weakref.WeakSet()


def lock_addresses() -> list[int]:
    """Where this process keeps its counts. A spawned worker tells the trainer; a forked one need not."""
    return [id(lock._semlock) for lock in _locks_here()]


def note_death() -> None:
    """A worker is gone. It may have held any lock that is taken now."""
    _held_since_a_death.update(lock for lock in _locks_here() if lock._semlock._is_zero())


def forget_released() -> None:
    """A lock that is free again was not left by the dead."""
    for lock in list(_held_since_a_death):
        if not lock._semlock._is_zero():
            _held_since_a_death.discard(lock)


class LockSurvey:
    """Who holds each lock and who waits for it, at about one moment."""

    def __init__(self, addresses: Mapping[int, Sequence[int]]) -> None:
        """`addresses` has, by pid, what `lock_addresses` gave in each spawned worker."""
        self._addresses = addresses
        self._holders: dict[Any, _Holders] = {}

    def is_deadlocked(self, pid: int) -> bool:
        """Whether it is proved that the process waits for ever, for a lock that a dead worker held."""
        return any(self._waits_for_ever(pid, lock) for lock in list(_held_since_a_death))

    def may_be_deadlocked(self, pid: int) -> bool:
        """Whether a lock has been held since a death, and nothing shows that this is harmless."""
        for lock in list(_held_since_a_death):
            is_elsewhere = _waits(pid, lock) == []
            if not is_elsewhere and not self._holders_of(lock).pids:
                return True
        return False

    def awaited_processes(self, pid: int) -> set[int]:
        """The living holders of the locks that the process waits for."""
        awaited = [lock for lock in _locks_here() if lock._semlock._is_zero() and _waits(pid, lock)]
        return {holder for lock in awaited for holder in self._holders_of(lock).pids}

    def _waits_for_ever(self, pid: int, lock: Any) -> bool:
        endless = {wait for wait in _waits(pid, lock) or () if not wait.has_timeout}
        if not endless or not self._holders_of(lock).are_all_dead:
            return False
        # A lock that passes from hand to hand can seem to be nobody's, but it wakes those who wait.
        time.sleep(_SECOND_LOOK_AFTER)
        if not _find_holders(lock, self._addresses).are_all_dead:
            return False
        return not endless.isdisjoint(_waits(pid, lock) or ())

    def _holders_of(self, lock: Any) -> _Holders:
        if lock not in self._holders:
            self._holders[lock] = _find_holders(lock, self._addresses)
        return self._holders[lock]


class _Holders(NamedTuple):
    """The living processes that count a lock as theirs."""

    pids: list[int]
    is_complete: bool
    """False if the count of some process could not be read."""

    @property
    def are_all_dead(self) -> bool:
        return self.is_complete and not self.pids


class _Wait(NamedTuple):
    """One sleep of one thread on a lock."""

    thread: str
    has_timeout: bool
    switches: tuple[str, ...]
    """The kernel's counts of the thread's turns on a processor, which change when it wakes."""


def _locks_here() -> set[Any]:
    """Not the semaphores, on which events and queues wait: nobody holds those."""
    synchronize = sys.modules.get("multiprocessing.synchronize")
    if synchronize is None:
        return set()
    kinds = (synchronize.Lock, synchronize.RLock)
    # The registry lacks the locks that were unpickled, and the collector those that `gc.freeze` hid.
    registered = [reference() for reference in util._afterfork_registry.valuerefs()]  # type: ignore[attr-defined]
    candidates = registered + gc.get_referrers(*kinds)
    return {each for each in candidates if type(each) in kinds and hasattr(each, "_semlock")}


def _find_holders(lock: Any, addresses: Mapping[int, Sequence[int]]) -> _Holders:
    if lock._semlock._count() > 0:
        return _Holders([os.getpid()], is_complete=True)
    file = _file_of(lock)
    if file is None:
        return _Holders([], is_complete=False)
    pids, is_complete = [], True
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if semaphores := _mapped_at(pid, file):
            counts = _counts(pid, addresses.get(pid) or [id(lock._semlock)], semaphores)
            if any(counts):
                pids.append(pid)
            if not counts:
                is_complete = False
    return _Holders(pids, is_complete)


def _counts(pid: int, addresses: Sequence[int], semaphores: set[int]) -> list[int]:
    """Of those objects at `addresses` that stand for one of the semaphores. Empty if they cannot be read."""
    counts = []
    try:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            for address in addresses:
                fields = os.pread(memory.fileno(), _SEMLOCK.size, address + object.__basicsize__)
                semaphore, _, count = _SEMLOCK.unpack(fields)
                if semaphore in semaphores:
                    counts.append(count)
    except (OSError, struct.error):
        return []
    return counts


def _waits(pid: int, lock: Any) -> list[_Wait] | None:
    """Those of the process's threads that sleep on the lock, or None where the system does not tell."""
    file = _file_of(lock)
    if file is None:
        return None
    semaphores = _mapped_at(pid, file)
    waits = []
    try:
        for thread in Path(f"/proc/{pid}/task").iterdir():
            # The call's number and arguments. Only futex(address, operation, value, timeout) takes a lock's.
            arguments = [int(word, 16) for word in (thread / "syscall").read_text().split()[1:]]
            if len(arguments) > 3 and arguments[0] in semaphores:
                facts = (thread / "status").read_text().splitlines()
                switches = tuple(line for line in facts if "ctxt_switches" in line)
                waits.append(_Wait(thread.name, arguments[3] != 0, switches))
    except OSError:
        return None
    return waits


def _file_of(lock: Any) -> tuple[bytes, bytes] | None:
    """What stands for the lock in every process: its file's device and inode."""
    return _shared_files(os.getpid()).get(lock._semlock.handle)


def _mapped_at(pid: int, file: tuple[bytes, bytes]) -> set[int]:
    return {address for address, mapped in _shared_files(pid).items() if mapped == file}


def _shared_files(pid: int) -> dict[int, tuple[bytes, bytes]]:
    """(device, inode) by address. Empty for a process that has ended or is another user's."""
    try:
        lines = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
    except OSError:
        return {}
    files = {}
    for line in lines:
        if b" rw-s " in line:
            span, _, _, device, inode, *_ = line.split()
            files[int(span.partition(b"-")[0], 16)] = (device, inode)
    return files
