"""Loading the dataset or loader that a `FILE.py:name` argument points at."""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from batchwell import DataError


class BadTarget(DataError):
    """The argument itself is wrong, and not the code that it points at."""


def load_factory(target: str) -> Any:
    """Import FILE.py and return its `name`: called if it is a function or a class, else as it is."""
    path, _, name = target.rpartition(":")
    if not path or not name.isidentifier():
        raise BadTarget(f"{target!r} is not of the form FILE.py:factory")
    module = _import_file(Path(path))
    if not hasattr(module, name):
        raise BadTarget(f"{path} defines no {name!r}")
    found = getattr(module, name)
    if _is_factory(found):
        return found()
    return found


def _is_factory(found: object) -> bool:
    if isinstance(found, type):
        return True
    is_data = hasattr(found, "__getitem__") or hasattr(found, "__iter__")
    return callable(found) and not is_data


def _import_file(path: Path) -> ModuleType:
    """Import a script under its own name, so that its `__main__` block does not run and workers find it."""
    path = path.resolve()
    name = path.stem
    if name in sys.modules or "." in name:
        name = f"_batchwell_script_{name.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise BadTarget(f"{path}: no such Python file")
    sys.path.insert(0, str(path.parent))
    sys.path.append(os.getcwd())  # for a file within a package, named from the project's root
    sys.argv = [str(path)]  # a script that parses its arguments on import must not see ours
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
