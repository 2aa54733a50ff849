"""Turning faulthandler's dump into the kind of traceback that people are used to."""

from __future__ import annotations

import linecache
import os
import re

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_OUR_WORKER_CODE = os.path.dirname(os.path.dirname(__file__))
_WAITING_FOR_TASKS = os.path.join(_OUR_WORKER_CODE, "processes", "inbox.py")
_NEXT_THREAD = "\nAnother thread:\n"


def readable_stack(dump: str) -> str:
    """The user's frames, outermost first and with their source lines, for each thread that has any."""
    sections = [section for section in reversed(dump.split("\n\n")) if _WAITING_FOR_TASKS not in section]
    threads = map(_users_frames, sections)
    return _NEXT_THREAD.join(thread for thread in threads if thread)


def _users_frames(section: str) -> str:
    """faulthandler lists a thread's frames from the innermost, so the user's end where ours begin."""
    frames = []
    for path, line, function in _FRAME.findall(section):
        if path.startswith(_OUR_WORKER_CODE):
            break
        frame = f'  File "{path}", line {line}, in {function}'
        if source := linecache.getline(path, int(line)).strip():
            frame += f"\n    {source}"
        frames.append(frame)
    return "\n".join(reversed(frames))
