"""Users' classes that hold pipelines and only call them, as torchvision's presets and DINO's views do.

One that does more might seed torch between two calls, or change a step. Converted pipelines would not
follow that, so it is told by its code and left alone.
"""

from __future__ import annotations

import dis
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any

_HARMLESS_NAMES = {"append", "extend", "range", "len", "list", "tuple", "dict", "torch", "stack", "cat"}
_READING = ("LOAD_ATTR", "LOAD_METHOD")
_WRITING = ("STORE_ATTR", "STORE_SUBSCR")


def forwarded_to(step: Any) -> Any | None:
    """The attribute, if all that `step` does is `return self.attribute(image)`."""
    code = _code_of(step)
    if code is None or code.co_code != _forwarding.__code__.co_code:
        return None
    return vars(step).get(code.co_names[0])


def only_calls_its_attributes(step: Any) -> bool:
    """Whether its `__call__` does nothing but that, and collect the results."""
    outermost = _code_of(step)
    if outermost is None:
        return False
    for code in _with_nested(outermost):
        if not set(code.co_names) <= _HARMLESS_NAMES | set(vars(step)):
            return False
        for before, each in itertools.pairwise(dis.get_instructions(code)):
            looks_inside = before.opname in _READING and each.opname in _READING
            if looks_inside or each.opname in _WRITING:
                return False
    return True


def _forwarding(self: Any, image: Any) -> Any:
    return self.attribute(image)


def _code_of(step: Any) -> CodeType | None:
    if not callable(step) or not hasattr(step, "__dict__"):
        return None
    code: CodeType | None = getattr(type(step).__call__, "__code__", None)
    return code


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    """A comprehension may have code of its own."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
