"""Moving the tensors of a nested batch to a device. Everything else stays as it is."""

from __future__ import annotations

import copy
import enum
import types
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

MOST_DEPTH = 64
_LEAVES = (str, bytes, int, float, type(None), np.ndarray, np.generic, type, types.ModuleType, enum.Enum)


def move_batch(batch: Any, device: torch.device, move: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy of `batch` with `move` applied to its tensors. An object with its own `to` moves itself."""
    visited: dict[int, tuple[Any, Any]] = {}

    def visit(item: Any, depth: int) -> Any:
        if isinstance(item, _LEAVES):
            return item
        if id(item) not in visited:
            if depth > MOST_DEPTH:
                raise ValueError(f"device= cannot move a batch that is nested more than {MOST_DEPTH} deep")
            visited[id(item)] = item, item  # a reference back to it ends here
            visited[id(item)] = item, rebuild(item, lambda part: visit(part, depth + 1))
        return visited[id(item)][1]

    def rebuild(item: Any, inner: Callable[[Any], Any]) -> Any:
        if isinstance(item, torch.Tensor):
            return move(item)
        if callable(getattr(type(item), "to", None)):
            return item.to(device)
        if isinstance(item, tuple):
            return type(item)(*map(inner, item)) if hasattr(item, "_fields") else type(item)(map(inner, item))
        if isinstance(item, list):
            clone: Any = copy.copy(item)
            clone[:] = map(inner, item)
            return clone
        held = item if isinstance(item, Mapping) else _attributes(item)
        changed = {key: moved for key, part in held.items() if (moved := inner(part)) is not part}
        if not changed:
            return item
        if isinstance(item, Mapping) and not isinstance(item, MutableMapping):
            return type(item)({**item, **changed})  # type: ignore[call-arg]
        clone = copy.copy(item)
        for key, part in changed.items():
            clone.__setitem__(key, part) if held is item else object.__setattr__(clone, key, part)
        return clone

    return visit(batch, 0)


def _attributes(item: Any) -> dict[str, Any]:
    if callable(item):
        return {}
    slots = [name for kind in type(item).__mro__ for name in vars(kind).get("__slots__", ())]
    named = {name: getattr(item, name) for name in slots if not name.startswith("__") and hasattr(item, name)}
    return {**getattr(item, "__dict__", {}), **named}
