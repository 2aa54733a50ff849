"""Loading the dataset or loader that a `FILE.py:name` argument points at."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from batchwell import DataError


def load_factory(target: str) -> Any:
    """Import FILE.py and return its `name`: called if it is a function or a class, else as it is."""
    path, _, name = target.rpartition(":")
    if not path or not name.isidentifier():
        raise DataError(f"{target!r} is not of the form FILE.py:factory")
    module = import_file(Path(path))
    if not hasattr(module, name):
        raise DataError(f"{path} defines no {name!r}")
    found = getattr(module, name)
    is_data = not isinstance(found, type) and (hasattr(found, "__getitem__") or hasattr(found, "__iter__"))
    return found() if callable(found) and not is_data else found


def import_file(path: Path) -> ModuleType:
    """Import a script under its own name, so that its `__main__` block does not run and workers find it."""
    path = path.resolve()
    name = path.stem
    if name in sys.modules or "." in name:
        name = f"_batchwell_script_{name.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise DataError(f"{path}: no such Python file")
    sys.path.insert(0, str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
