"""Telling the system which bytes will be read soon, and noticing when that is worth doing."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Iterable

if sys.platform == "linux":
    import resource

_MOST_ANNOUNCED = 16 << 20


def announce_ranges(fd: int, ranges: Iterable[tuple[int, int]]) -> None:
    """Start reading all these (offset, length) now, so that the device works on them at the same time."""
    if not hasattr(os, "posix_fadvise"):
        return
    with contextlib.suppress(OSError):  # advice that a file system may refuse
        for offset, length in ranges:
            if length > 0:  # 0 would mean the rest of the file
                os.posix_fadvise(fd, offset, length, os.POSIX_FADV_WILLNEED)


def announce_file(path: str) -> None:
    """Start reading the first megabytes of a file. What is wrong with it is for its reader to find."""
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe or a device would have effects
            with open(path, "rb", buffering=0) as file:
                announce_ranges(file.fileno(), [(0, _MOST_ANNOUNCED)])


def device_waits() -> int:
    """A count that rises when this thread reads from a device, or sleeps on a network file system."""
    if sys.platform != "linux":
        return 0
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_inblock + usage.ru_nvcsw
