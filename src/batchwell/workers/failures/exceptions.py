"""Carrying an exception out of a worker, and adding to its message without changing its type."""

from __future__ import annotations

import builtins
import pickle
import traceback
from typing import Any, NamedTuple

from batchwell.transport.pickles import dump_plain


class PackedError(NamedTuple):
    pickles: list[bytes]
    """Ways to rebuild it, best first."""
    summary: str


def format_stack(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)).rstrip()


def summarize(error: Any) -> str:
    if isinstance(error, PackedError):
        return error.summary
    return "".join(traceback.format_exception_only(error)).strip()


def pack_error(error: BaseException) -> PackedError:
    builtin = next(kind for kind in type(error).__mro__ if getattr(builtins, kind.__name__, None) is kind)
    fields = builtin.__reduce__(error)[1]  # an OSError's hold its file name, which `args` lacks
    ways: tuple[Any, ...] = (
        (type(error), builtin, fields, vars(error)),
        (type(error), builtin, (str(error),), {}),
    )
    pickles = []
    for way in ways:
        try:
            pickles.append(dump_plain(way))
        except Exception:  # an attribute that cannot be pickled; the next way does without
            continue
    return PackedError(pickles, summarize(error))


def unpack_error(packed: PackedError) -> BaseException:
    for pickled in packed.pickles:
        try:
            kind, builtin, fields, attributes = pickle.loads(pickled)
            error = builtin.__new__(kind, *fields)  # the class's own __init__ may take anything
            builtin.__init__(error, *fields)
            vars(error).update(attributes)
            str(error)
        except Exception:
            continue
        return error  # type: ignore[no-any-return]
    return RuntimeError(packed.summary)


def add_to_message(error: BaseException, text: str) -> None:
    """`str(error)` gains `text` where its class allows that, and otherwise its traceback does."""
    arguments = error.args
    if isinstance(error, OSError) and isinstance(error.strerror, str):
        error.strerror += "".join(
            f": {name!r}" for name in (error.filename, error.filename2) if name is not None
        )
        error.strerror += f"\n{text}" + ("" if error.filename is None else "\nThe file")
    elif isinstance(error, UnicodeError) and hasattr(error, "reason"):
        error.reason += f"\n{text}"
    elif isinstance(error, ImportError | SyntaxError) and isinstance(error.msg, str):
        error.msg += f"\n{text}"
    else:
        error.args = (_Verbatim(f"{error}\n{text}".strip()),)
    try:
        if text in str(error):
            return
    except Exception:  # its __str__ needs the original arguments
        pass
    error.args = arguments
    if hasattr(error, "add_note"):
        error.add_note(text)
    else:
        error.__cause__ = RuntimeError(text)


class _Verbatim(str):
    """KeyError shows the repr of its argument, which would put a traceback on one line."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)
