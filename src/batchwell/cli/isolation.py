"""Running a function in a process of its own, so that its crash or hang is an answer like any other."""

from __future__ import annotations

import contextlib
import faulthandler
import inspect
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

_TIDYING = 1.0  # seconds for a process that has answered to end by itself


class Mishap(Exception):
    """The function raised, crashed or ran out of time."""


def isolated(seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`. A generator has `seconds` to its first yield; its last is the result."""
    method = "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"
    context: Any = multiprocessing.get_context(method)
    receiver, sender = context.Pipe(duplex=False)
    # One process group holds all that is started from here, nested calls included, so that it can be ended.
    leads = hasattr(os, "setpgrp") and multiprocessing.parent_process() is None
    process = context.Process(target=_answer, args=(sender, leads, seconds, function, arguments))
    process.start()
    sender.close()
    try:
        if not receiver.poll(seconds):
            raise Mishap(f"hung for {seconds:g} s")
        while (answer := receiver.recv()) is None:  # a generator's first yield
            pass
        succeeded, value = answer
        process.join(_TIDYING)
    except EOFError:
        process.join(_TIDYING)
        raise Mishap(f"crashed with {_cause_of_exit(process.exitcode or 0)}") from None
    finally:
        if leads:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # nothing is left of its group
                os.killpg(process.pid, signal.SIGTERM)  # such as the server of a multiprocessing.Manager
        process.kill()
        process.join()
        receiver.close()
    if not succeeded:
        raise Mishap(f"raised {value}")
    return value


def _answer(
    sender: Connection, leads: bool, seconds: float, function: Callable[..., Any], arguments: tuple[Any, ...]
) -> None:
    """In the new process: sends (True, result) or (False, error)."""
    if leads:
        os.setpgrp()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=sender.close)  # or a surviving child would hide a crash
    os.dup2(2, 1)  # what the user's code prints must not mix with the report
    sys.stdout = sys.stderr
    faulthandler.enable(2)
    _set_alarm(int(seconds) + 5)  # in case whoever waits is killed first
    try:
        value = function(*arguments)
        if inspect.isgenerator(value):
            next(value)
            sender.send(None)
            _set_alarm(0)
            *_, value = value
        sender.send((True, value))
    except Exception as error:
        sender.send((False, "".join(traceback.format_exception_only(error)).strip()))


def _cause_of_exit(code: int) -> str:
    if code < 0:
        return signal.Signals(-code).name
    return f"exit code {code}"


def _set_alarm(seconds: int) -> None:
    if hasattr(signal, "alarm"):
        signal.alarm(seconds)
