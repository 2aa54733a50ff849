"""Running a function once another library is imported, without importing it. Standard library only."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def after_import(name: str, action: Callable[[], None]) -> None:
    """Now if the module `name` is loaded, otherwise as soon as it is."""
    module = sys.modules.get(name)
    if module is None:
        sys.meta_path.insert(0, _Finder(name, action))
    elif getattr(getattr(module, "__spec__", None), "_initializing", False):
        _when_finished(module.__spec__, action)
    else:
        action()


def _when_finished(spec: Any, action: Callable[[], None]) -> None:
    """For a module whose own import has led here. Python's only sign of its end is a flag on its spec."""
    kind: Any = type(spec)

    class Watched(kind):
        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            if name == "_initializing":
                self.__class__ = kind
                if spec.name in sys.modules:  # otherwise the import has failed
                    action()

    spec.__class__ = Watched


class _Finder:
    """Leaves the finding to the finders after it, and adds one step to the loading."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        for finder in later_finders:
            if not hasattr(finder, "find_spec"):
                continue
            spec: Any = finder.find_spec(name, path, target)
            if spec is None:
                continue
            if spec.loader is not None:
                spec.loader = _Loader(spec.loader, self._action)
            return spec
        return None


class _Loader:
    """Stands in for the module's own loader until the module runs."""

    def __init__(self, loader: Any, action: Callable[[], None]) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action()
