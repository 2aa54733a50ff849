"""Running a function in a process of its own, so that its crash or hang is an answer like any other."""

from __future__ import annotations

import faulthandler
import inspect
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any


class Mishap(Exception):
    """The function raised, crashed or ran out of time."""


def isolated(seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`. A generator has `seconds` to its first yield; its last is the result."""
    method = "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"
    context: Any = multiprocessing.get_context(method)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(sender, seconds, function, arguments))
    process.start()
    sender.close()
    try:
        if not receiver.poll(seconds):
            raise Mishap(f"hung for {seconds:g} s")
        while (answer := receiver.recv()) is None:
            pass
        succeeded, value = answer
    except EOFError:
        process.join(5)
        code = process.exitcode or 0
        raise Mishap(
            f"crashed with {signal.Signals(-code).name if code < 0 else f'exit code {code}'}"
        ) from None
    finally:
        process.kill()
        process.join()
        receiver.close()
    if not succeeded:
        raise Mishap(f"raised {value}")
    return value


def _answer(sender: Any, seconds: float, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    multiprocessing.set_start_method(None, force=True)  # the user's code sees the platform's default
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


def _set_alarm(seconds: int) -> None:
    if hasattr(signal, "alarm"):
        signal.alarm(seconds)
