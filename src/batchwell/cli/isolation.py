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
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

_TIDYING = 1.0  # seconds for a process that has answered to end by itself


class Mishap(Exception):
    """The function raised, crashed or ran out of time."""

    def __init__(self, message: str, stage: Stage | None) -> None:
        super().__init__(message)
        self.stage = stage


class Stage(NamedTuple):
    """Yielded by a generator under `isolated`: what it does next, and how long that may take."""

    name: str
    seconds: float | None


def isolated(seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`. A generator has `seconds` to yield a `Stage`, and at last yields its result."""
    method = "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"
    context: Any = multiprocessing.get_context(method)
    receiver, sender = context.Pipe(duplex=False)
    # One process group holds all that is started from here, nested calls included, so that it can be ended.
    leads = hasattr(os, "setpgrp") and multiprocessing.parent_process() is None
    process = context.Process(target=_answer, args=(sender, leads, seconds, function, arguments))
    process.start()
    sender.close()
    stage = None
    try:
        while True:
            limit = seconds if stage is None else stage.seconds
            if not receiver.poll(limit):
                raise Mishap(f"hung for {limit:g} s", stage)
            answer = receiver.recv()
            if not isinstance(answer, Stage):
                break
            stage = answer
        succeeded, value = answer
        process.join(_TIDYING)
    except EOFError:
        process.join(_TIDYING)
        raise Mishap(f"crashed with {_cause_of_exit(process.exitcode or 0)}", stage) from None
    finally:
        if leads:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # nothing is left of its group
                os.killpg(process.pid, signal.SIGTERM)  # such as the server of a multiprocessing.Manager
        process.kill()
        process.join()
        receiver.close()
    if not succeeded:
        raise Mishap(f"raised {value}", stage)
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
            value = _last_of(value, sender)
        sender.send((True, value))
    except Exception as error:
        sender.send((False, "".join(traceback.format_exception_only(error)).strip()))


def _last_of(answers: Iterator[Any], sender: Connection) -> Any:
    """Stages are passed on as they come."""
    answer = None
    for answer in answers:
        if isinstance(answer, Stage):
            sender.send(answer)
            _set_alarm(0 if answer.seconds is None else int(answer.seconds) + 5)
    return answer


def _cause_of_exit(code: int) -> str:
    if code < 0:
        return signal.Signals(-code).name
    return f"exit code {code}"


def _set_alarm(seconds: int) -> None:
    if hasattr(signal, "alarm"):
        signal.alarm(seconds)
