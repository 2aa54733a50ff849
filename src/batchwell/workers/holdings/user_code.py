"""What a dataset reaches through its code: methods, and the variables of modules and classes they name.

Installed libraries are left out. Their code is vast, and may keep threads apart in ways that we cannot see.
"""

from __future__ import annotations

import dis
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

from batchwell.workers.holdings.walk import CACHE_TYPE, Held, Parts, class_values

SAMPLE_METHODS = frozenset(["__getitem__", "__getitems__", "__call__", "forward"])
_LIBRARY_FOLDERS = ("site-packages", "dist-packages")


def reached_by_code(held: Held) -> Parts:
    """One step further than `held`, each after the whole expression that leads to it."""
    kind: type = type(held.item)
    if kind is types.FunctionType:
        return _variables_named_by(held.item)
    if kind is types.MethodType:
        return [(held.place, held.item.__func__)]
    if _is_class(held.item):
        return _members_of_class(held)
    return [(f"{held.place}.{name}", method) for name, method in _running_methods(kind) if name != "__init__"]


def _variables_named_by(function: types.FunctionType) -> Parts:
    variables = function.__globals__
    if not _is_users_module(variables):
        return []
    module = variables.get("__name__")
    names = _global_names(function.__code__)
    found = [(f"{module}.{name}", variables[name]) for name in names if name in variables]
    modules_seen = set()
    for _, item in found:  # which grows, so that `package.module.variable` is reached
        if type(item) is types.ModuleType and item not in modules_seen and _is_users_module(vars(item)):
            modules_seen.add(item)
            names = [name for name in _all_names(function.__code__) if name in vars(item)]
            found += [(f"{item.__name__}.{name}", vars(item)[name]) for name in names]
    return found


def _members_of_class(held: Held) -> Parts:
    if not _is_users_class(held.item):
        return []
    members = [*class_values(held.item), *_running_methods(held.item)]
    return [(f"{held.place}.{name}", member) for name, member in members]


@functools.lru_cache(maxsize=256)
def _running_methods(kind: type) -> Parts:
    """Those that may run for a sample. A file that only sets the dataset up is no hazard."""
    if not any(map(_is_users_class, kind.__mro__)):
        return []
    members = [(name, _unbound(member)) for base in kind.__mro__ for name, member in vars(base).items()]
    methods = [(name, member) for name, member in members if type(member) in (types.FunctionType, CACHE_TYPE)]
    names = {name for name, _ in methods}
    if names.isdisjoint(SAMPLE_METHODS):  # a helper, of which the dataset may call anything
        return methods
    called = sorted(names & SAMPLE_METHODS)
    for caller in called:  # which grows as we go
        codes = [code for name, method in methods if name == caller for code in _codes_within(method)]
        called += sorted({name for code in codes for name in _all_names(code)} & names - {*called})
    return [(name, method) for name, method in methods if name in called]


def _unbound(member: Any) -> Any:
    if type(member) in (staticmethod, classmethod):
        return member.__func__
    if type(member) is property:
        return member.fget
    if type(member) is functools.cached_property:
        return member.func
    return member


def _codes_within(method: Any) -> Iterator[types.CodeType]:
    """Its own, and that of the method which it decorates."""
    if type(method) is types.FunctionType:
        yield method.__code__
    if type(method) in (types.FunctionType, CACHE_TYPE):
        yield from _codes_within(vars(method).get("__wrapped__"))


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> list[str]:
    """Not `co_names`, by which `self.file` would pass for a global `file`."""
    instructions = (each for inner in _with_inner(code) for each in dis.get_instructions(inner))
    return [each.argval for each in instructions if each.opname == "LOAD_GLOBAL"]


def _all_names(code: types.CodeType) -> list[str]:
    return [name for inner in _with_inner(code) for name in inner.co_names]


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    """Lambdas and comprehensions have code of their own."""
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _with_inner(constant)


def _is_class(item: Any) -> bool:
    return issubclass(type(item), type)


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(str(kind.__module__))
    return module is not None and _is_users_module(vars(module))


def _is_users_module(variables: dict[str, Any]) -> bool:
    package = str(variables.get("__name__")).partition(".")[0]
    if package == "__main__":
        return True
    if package == "batchwell" or package in sys.stdlib_module_names:
        return False
    path = str(variables.get("__file__"))
    return not any(folder in path for folder in _LIBRARY_FOLDERS)
