"""Telling the system which bytes will be read soon, and noticing when that is worth doing."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable

if sys.platform == "linux":
    import resource


def announce_ranges(fd: int, ranges: Iterable[tuple[int, int]]) -> None:
    """Start reading all these (offset, length) now, so that the device works on them at the same time."""
    if not hasattr(os, "posix_fadvise"):
        return
    with contextlib.suppress(OSError):  # advice that a file system may refuse
        for offset, length in ranges:
            if length > 0:  # 0 would mean the rest of the file
                os.posix_fadvise(fd, offset, length, os.POSIX_FADV_WILLNEED)


def device_waits() -> int:
    """A count that rises when this thread reads from a device, or sleeps on a network file system."""
    if sys.platform != "linux":
        return 0
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_inblock + usage.ru_nvcsw
