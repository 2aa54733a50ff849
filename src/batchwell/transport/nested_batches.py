"""Replacing things inside a nested batch, without changing the batch itself."""

from __future__ import annotations

import copy
import enum
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

_DEEPEST = 64
_NEVER_TARGETS = (
    str,
    bytes,
    int,
    float,
    type(None),
    np.ndarray,
    np.generic,
    type,
    types.ModuleType,
    enum.Enum,
)


def replace_within(batch: Any, is_target: Callable[[Any], bool], replace: Callable[[Any], Any]) -> Any:
    """`batch` with `replace(item)` in the place of each target. Only what holds a target is copied.

    Lists, tuples, mappings and the attributes of other objects are searched.
    """
    return _Search(is_target, replace).visit(batch, 0)


class _Search:
    """One walk through a batch. Nested functions would form a cycle, which keeps the batch alive."""

    def __init__(self, is_target: Callable[[Any], bool], replace: Callable[[Any], Any]) -> None:
        self._is_target = is_target
        self._replace = replace
        self._visited: dict[int, tuple[Any, Any]] = {}  # the item too, so that its id is not used again

    def visit(self, item: Any, depth: int) -> Any:
        """`item` with its targets replaced. What occurs twice in the batch is replaced once."""
        if issubclass(type(item), _NEVER_TARGETS):  # `isinstance` would believe a proxy's `__class__`
            return item
        if id(item) not in self._visited:
            if depth > _DEEPEST:
                raise ValueError(f"device= cannot move a batch that is nested more than {_DEEPEST} deep")
            self._visited[id(item)] = item, item  # a reference back to it ends here
            self._visited[id(item)] = item, self._rebuilt(item, depth)
        return self._visited[id(item)][1]

    def _rebuilt(self, item: Any, depth: int) -> Any:
        if self._is_target(item):
            return self._replace(item)
        changes = {}
        for key, part in _parts(item).items():
            replacement = self.visit(part, depth + 1)
            if replacement is not part:
                changes[key] = replacement
        if not changes:
            return item
        return with_parts(item, changes)


def _parts(item: Any) -> Mapping[Any, Any]:
    """What `item` holds, by position, key or attribute name."""
    if isinstance(item, list | tuple):
        return dict(enumerate(item))
    if isinstance(item, Mapping):
        return item
    if callable(item) or isinstance(item, torch.Tensor):
        return {}
    attributes = dict(getattr(item, "__dict__", {}))
    for name in _slot_names(type(item)):
        if hasattr(item, name):  # a slot may be empty
            attributes[name] = getattr(item, name)
    return attributes


def _slot_names(kind: type) -> Iterator[str]:
    """By their descriptors, since `__slots__` may be one string, and lists a private name unmangled."""
    for base in kind.__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, member in vars(base).items():
            if isinstance(member, types.MemberDescriptorType):
                yield name


def with_parts(item: Any, changes: dict[Any, Any]) -> Any:
    """A copy of `item` with some of its parts replaced, each by its key, position or attribute."""
    if isinstance(item, tuple):
        parts = [changes.get(position, part) for position, part in enumerate(item)]
        if hasattr(item, "_fields"):  # a named tuple
            return type(item)(*parts)
        return type(item)(parts)
    if isinstance(item, Mapping) and not isinstance(item, MutableMapping):
        return type(item)({**item, **changes})  # type: ignore[call-arg]
    clone = copy.copy(item)
    for key, part in changes.items():
        if isinstance(item, list | MutableMapping):
            clone[key] = part
        else:
            object.__setattr__(clone, key, part)  # also for a frozen dataclass
    return clone
