"""Carrying an exception out of a worker, and adding to its message without changing its type."""

from __future__ import annotations

import builtins
import contextlib
import pickle
import traceback
from typing import Any, NamedTuple

from batchwell.transport.pickles import dump_plain


class PackedError(NamedTuple):
    """An exception in a form that can always be pickled."""

    pickles: list[bytes]
    """Ways to rebuild it, best first."""
    summary: str


def format_stack(error: BaseException) -> str:
    """Its whole traceback, as Python prints it."""
    return "".join(traceback.format_exception(error)).rstrip()


def summarize(error: BaseException | PackedError) -> str:
    """Its type and message."""
    if isinstance(error, PackedError):
        return error.summary
    return "".join(traceback.format_exception_only(error)).strip()


def pack_error(error: BaseException) -> PackedError:
    """In the worker. Pickle's own way fails for any class whose `__init__` does not take its `args`."""
    builtin = next(kind for kind in type(error).__mro__ if getattr(builtins, kind.__name__, None) is kind)
    fields = builtin.__reduce__(error)[1]  # an OSError's hold its file name, which `args` lacks
    whole = (type(error), builtin, fields, vars(error))
    message_only: tuple[Any, ...] = (type(error), builtin, (str(error),), {})
    pickles = []
    for way in (whole, message_only):
        with contextlib.suppress(Exception):  # an attribute that cannot be pickled; the next way does without
            pickles.append(dump_plain(way))
    return PackedError(pickles, summarize(error))


def unpack_error(packed: PackedError) -> BaseException:
    """In the trainer. An exception that no way rebuilds becomes a RuntimeError with its summary."""
    for pickled in packed.pickles:
        with contextlib.suppress(Exception):
            return _rebuilt(*pickle.loads(pickled))
    return RuntimeError(packed.summary)


def add_to_message(error: BaseException, text: str) -> None:
    """`str(error)` gains `text` where its class allows that, and otherwise its traceback does."""
    arguments = error.args
    _extend_field(error, text)
    with contextlib.suppress(Exception):  # its __str__ needs the original arguments
        if text in str(error):
            return
    error.args = arguments
    if hasattr(error, "add_note"):  # from Python 3.11
        error.add_note(text)
    else:
        error.__cause__ = RuntimeError(text)


def _rebuilt(kind: type, builtin: Any, fields: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error: BaseException = builtin.__new__(kind, *fields)  # the class's own __init__ may take anything
    builtin.__init__(error, *fields)
    vars(error).update(attributes)
    str(error)  # raises if it lacks something that its message needs
    return error


def _extend_field(error: BaseException, text: str) -> None:
    """Several built-in exceptions make their message from a field of their own, and not from `args`."""
    if isinstance(error, OSError) and isinstance(error.strerror, str):
        for name in (error.filename, error.filename2):
            if name is not None:
                error.strerror += f": {name!r}"
        error.strerror += f"\n{text}"
        if error.filename is not None:
            error.strerror += "\nThe file"  # Python goes on with a colon and its name
    elif isinstance(error, UnicodeError) and hasattr(error, "reason"):
        error.reason += f"\n{text}"
    elif isinstance(error, ImportError | SyntaxError) and isinstance(error.msg, str):
        error.msg += f"\n{text}"
    else:
        error.args = (_Verbatim(f"{error}\n{text}".strip()),)


class _Verbatim(str):
    """KeyError shows the repr of its argument, which would put a traceback on one line."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)
