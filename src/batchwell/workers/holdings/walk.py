"""A bounded walk over what a dataset holds, which runs none of the dataset's code."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import io
import itertools
import logging
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import Dataset

CACHE_TYPE = type(functools.cache(print))
"""Of a function under `functools.cache` or `lru_cache`."""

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


def walk(
    dataset: Any,
    stops_at: Callable[[Any], bool] = lambda item: False,
    further: Callable[[Held], Parts] = lambda held: [],
) -> Iterator[Held]:
    """Through attributes, containers' and caches' first items, methods, partials and closures; nearest first.

    An object for which `stops_at` is true is given, but not what it holds. `further` gives other objects
    that one leads to, with their places.
    """
    pending, seen = [Held("dataset", dataset, None)], {id(dataset)}
    class_parts = functools.cache(class_values)
    for held in pending:  # which grows as we go
        yield held
        if len(pending) >= _MOST_INSPECTED or stops_at(held.item):
            continue
        parts = [(held.place + step, part) for step, part in _parts(held.item, class_parts)]
        for place, part in parts + further(held):
            if type(part) not in _PLAIN_TYPES and id(part) not in seen and not _is_proxy(part):
                seen.add(id(part))
                pending.append(Held(place, part, held))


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
    if kind is CACHE_TYPE:
        results = [("(...)", result) for _, result in _first_objects(item)]
        return [*results, (".__wrapped__", vars(item).get("__wrapped__"))]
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
    if kind is CACHE_TYPE:
        return _first_cached(container)
    if not issubclass(kind, _CONTAINERS):
        return []
    try:
        if issubclass(kind, dict):
            return list(itertools.islice(dict.items(container), _FIRST_ENTRIES))
        base: Any = next(base for base in _CONTAINERS if issubclass(kind, base))
        return list(enumerate(itertools.islice(base.__iter__(container), _FIRST_ENTRIES)))
    except RuntimeError:  # another thread has just added to it; the next walk will see it
        return []


def _first_cached(cache: Any) -> list[tuple[Any, Any]]:
    """(arguments, result) pairs. A cache shows them to nobody but the garbage collector."""
    referents = gc.get_referents(cache)
    table = next(each for each in reversed(referents) if type(each) is dict and each is not vars(cache))
    entries = first_entries(table)
    if not entries or type(entries[0][1]).__name__ != "_lru_list_elem":
        return entries
    # The table of a bounded cache holds opaque links. Among the referents, each result follows its key.
    keys = {id(key) for key, _ in entries}
    return [(key, result) for key, result in itertools.pairwise(referents) if id(key) in keys]


def _first_items(item: Any) -> Parts:
    return [(f"[{key!r}]", part) for key, part in _first_objects(item)]


def _first_objects(item: Any) -> list[tuple[Any, Any]]:
    entries = first_entries(item)
    objects = [(key, part) for key, part in entries if type(part) not in _PLAIN_TYPES]
    if len(entries) >= _FIRST_ENTRIES:
        del objects[_EXAMPLES:]
    return objects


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


def class_values(kind: type) -> Parts:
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
