"""A bounded walk over what a dataset holds, which runs none of the dataset's code."""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import itertools
import logging
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import Dataset

_MOST_INSPECTED = 2000
_FIRST_ENTRIES = 64
_EXAMPLES = 4  # of the objects in a container with more entries than that, which are usually all alike
_PLAIN_TYPES = frozenset([str, bytes, int, float, bool, type(None)])
_CLOSED_TYPES = (types.ModuleType, type, logging.Logger, logging.Handler, io.IOBase)
_CONTAINERS = (list, tuple, collections.deque, dict)

Parts = list[tuple[str, Any]]


class Held(NamedTuple):
    """An object, and how it was reached."""

    place: str
    """The expression that leads to it, such as `dataset.files[0]`."""
    item: Any
    parent: Held | None

    @property
    def holder(self) -> Held | None:
        """The object whose attribute it is, or lies within. Lists and dicts are passed over."""
        parent = self.parent
        while parent is not None and issubclass(type(parent.item), _CONTAINERS):
            parent = parent.parent
        return parent


def held_objects(dataset: Any) -> Iterator[tuple[str, Any]]:
    """What a dataset holds, nearest first, with the expression that leads to each."""
    return ((held.place, held.item) for held in walk(dataset))


def walk(dataset: Any, stops_at: Callable[[Any], bool] = lambda item: False) -> Iterator[Held]:
    """Through attributes, containers' first items, bound methods, partials and closures; nearest first.

    An object for which `stops_at` is true is given, but not what it holds.
    """
    pending, seen = [Held("dataset", dataset, None)], {id(dataset)}
    class_parts = functools.cache(_class_parts)
    for held in pending:  # which grows as we go
        yield held
        if len(pending) >= _MOST_INSPECTED or stops_at(held.item):
            continue
        for step, part in _parts(held.item, class_parts):
            if type(part) not in _PLAIN_TYPES and id(part) not in seen and not _is_proxy(part):
                seen.add(id(part))
                pending.append(Held(held.place + step, part, held))


def _parts(item: Any, class_parts: Callable[[type], Parts]) -> Parts:
    """What `item` holds, each after its subscript or attribute."""
    kind = type(item)
    if kind in _CONTAINERS:
        return _first_items(item)
    if kind in (types.MethodType, types.BuiltinMethodType):
        return [(".__self__", item.__self__)]
    if kind is types.FunctionType:
        return _captured_by(item)
    if kind is functools.partial:
        return [(".func", item.func), (".args", item.args), (".keywords", item.keywords)]
    if issubclass(kind, _CLOSED_TYPES) or _is_internal(item):
        return []
    return _first_items(item) + _attributes(item, class_parts(kind))


def _is_internal(item: Any) -> bool:
    """Of h5py, or a piece of one of our sources. Our datasets and steps may hold the user's objects."""
    package = str(type(item).__module__).partition(".")[0]
    if package == "batchwell":
        return not callable(item) and not issubclass(type(item), Dataset)
    return package == "h5py"


def first_entries(container: Any) -> list[tuple[Any, Any]]:
    """(key or position, value) pairs, read by the built-in type's own methods. Empty for other objects."""
    kind = type(container)
    if not issubclass(kind, _CONTAINERS):
        return []
    try:
        if issubclass(kind, dict):
            return list(itertools.islice(dict.items(container), _FIRST_ENTRIES))
        base: Any = next(base for base in _CONTAINERS if issubclass(kind, base))
        return list(enumerate(itertools.islice(base.__iter__(container), _FIRST_ENTRIES)))
    except RuntimeError:  # another thread has just added to it; the next walk will see it
        return []


def _first_items(item: Any) -> Parts:
    entries = first_entries(item)
    objects = [(key, part) for key, part in entries if type(part) not in _PLAIN_TYPES]
    if len(entries) == _FIRST_ENTRIES:
        del objects[_EXAMPLES:]
    return [(f"[{key!r}]", part) for key, part in objects]


def _attributes(item: Any, of_class: Parts) -> Parts:
    attributes = dict(of_class)
    for name, slot in of_class:
        if type(slot) is types.MemberDescriptorType:
            try:
                attributes[name] = slot.__get__(item)
            except AttributeError:  # an empty slot
                del attributes[name]
    if type(item).__dictoffset__:
        attributes.update(getattr(item, "__dict__", {}))
    return [(f".{name}", part) for name, part in attributes.items()]


def _class_parts(kind: type) -> Parts:
    """The values and slots that a class and its bases define. MONAI keeps a generator there."""
    parts = {}
    for base in reversed(kind.__mro__):
        if base.__module__.partition(".")[0] in ("builtins", "numpy", "torch", "typing", "pathlib"):
            continue
        for name, part in list(vars(base).items()):
            is_slot = type(part) is types.MemberDescriptorType and "__slots__" in vars(base)
            is_value = not hasattr(type(part), "__get__")
            if (is_slot or is_value) and not name.startswith(("__", "_abc_")):
                parts[name] = part
    return list(parts.items())


def _captured_by(function: types.FunctionType) -> Parts:
    parts: Parts = [(".__defaults__", function.__defaults__), (".__kwdefaults__", function.__kwdefaults__)]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            parts.append((f".<closure>.{name}", cell.cell_contents))
    return parts


def _is_proxy(item: Any) -> bool:
    """Merely asking such an object for its class can raise, or run the user's code."""
    kind = type(item)
    return isinstance(kind.__getattribute__, types.FunctionType) or kind in weakref.ProxyTypes
