"""Makes the installed HDF5 compression plugins available to h5py, without importing h5py unasked."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from batchwell.base.errors import BatchwellWarning

# HDF5 reports a missing filter as "can't open directory (NAME)", so the name carries the advice.
_ADVICE_AS_FOLDER = b"this compression filter needs a plugin: pip install hdf5plugin"


def register_with_h5py() -> None:
    """Now if h5py is loaded, otherwise as soon as it is."""
    if "h5py" in sys.modules:
        _register(sys.modules["h5py"])
    else:
        sys.meta_path.insert(0, _AfterH5py())


def _register(h5py: ModuleType) -> None:
    if "hdf5plugin" in sys.modules and sys.modules["hdf5plugin"] is not None:
        return  # loaded, or it is the one that is importing h5py
    try:
        importlib.import_module("hdf5plugin")
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == "hdf5plugin"):
            warnings.warn(f"hdf5plugin is installed but does not load: {error!r}", BatchwellWarning, 2)
        folders = getattr(h5py, "h5pl", None)
        if folders is not None and "HDF5_PLUGIN_PATH" not in os.environ:
            for number in range(folders.size()):
                if not os.path.isdir(folders.get(number)):
                    folders.replace(_ADVICE_AS_FOLDER, number)


class _AfterH5py:
    """An import finder that leaves the finding to the others, and adds one step to loading h5py."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "h5py":
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _AfterH5py))
        specs = (finder.find_spec(name, path, target) for finder in others if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _LoadThenRegister(spec.loader)  # type: ignore[assignment]
        return spec


class _LoadThenRegister:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register(module)
