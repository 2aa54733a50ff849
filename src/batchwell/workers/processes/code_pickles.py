"""Pickling a function's code by value so that its tracebacks still name the user's file."""

from __future__ import annotations

from types import CodeType
from typing import Any

import cloudpickle

_BLANKED_NAME = "<dynamic-code>"  # what recent versions of cloudpickle write in place of the file's


def reduce_code(code: CodeType) -> tuple[Any, ...]:
    """As cloudpickle does it, with the file's name put back."""
    constructor, fields = cloudpickle.Pickler.dispatch_table[CodeType](code)
    fields = list(fields)
    if _BLANKED_NAME in fields:
        fields[fields.index(_BLANKED_NAME)] = code.co_filename
    return constructor, tuple(fields)
