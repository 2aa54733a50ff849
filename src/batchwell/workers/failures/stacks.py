"""Turning faulthandler's dump into the kind of traceback that people are used to."""

from __future__ import annotations

import linecache
import os
import re

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_OUR_WORKER_CODE = os.path.dirname(os.path.dirname(__file__))
_LOCK_WORDS = re.compile(r"(?<![bcBC])lock|acquire|synchronize\.py|semaphore", re.IGNORECASE)


def readable_stack(dump: str) -> str:
    """The user's frames, outermost first and with their source lines, for each thread that has any."""
    threads = []
    for section in dump.split("\n\n"):
        frames = []
        for path, line, function in _FRAME.findall(section):
            if path.startswith(_OUR_WORKER_CODE):
                break
            source = linecache.getline(path, int(line)).strip()
            frames.append(
                f'  File "{path}", line {line}, in {function}' + (f"\n    {source}" if source else "")
            )
        if frames:
            threads.append("\n".join(reversed(frames)))
    return "\nAnother thread:\n".join(reversed(threads))


def waits_for_lock(dump: str) -> bool:
    innermost = readable_stack(dump).split("\nAnother thread:")[0].splitlines()[-2:]
    return any(_LOCK_WORDS.search(re.sub(r'File ".*[/\\]|, in .*', "", line)) for line in innermost)
