"""Finding placeholders in the parts of a batch that cannot be rebuilt: deques, object arrays, closures."""

from __future__ import annotations

import gc
import types
from typing import Any

import numpy as np

from batchwell.augment.gpu.placeholder import Placeholder


def strays_in(batch: Any) -> list[Placeholder]:
    """All that `batch` refers to, other than through a class or a module."""
    strays = []
    seen = set()
    waiting = [batch]
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if type(item) is Placeholder:  # `isinstance` would run the code of a proxy
            strays.append(item)
        else:
            waiting += _held_by(item)
    return strays


def _held_by(item: Any) -> list[Any]:
    kind = type(item)
    is_namespace = kind is dict and "__spec__" in item  # a function refers to its module's
    if is_namespace or issubclass(kind, type | types.ModuleType):
        return []
    held = gc.get_referents(item)
    if issubclass(kind, np.ndarray) and item.dtype == object:
        held += list(item.flat)  # NumPy does not tell the collector of them
    return held
