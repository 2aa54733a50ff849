"""A faster PyTorch DataLoader that survives dead workers, resumes exactly and names bad samples."""

import importlib
from types import ModuleType

from batchwell.base.errors import BatchwellWarning, DataError, WorkerCrashed, WorkerHung
from batchwell.base.scope import rng
from batchwell.base.version import __version__

__all__ = ["BatchwellWarning", "DataError", "WorkerCrashed", "WorkerHung", "__version__", "rng"]

_LOADED_ON_USE = ("augment", "events", "hdf5", "images", "integrations", "lmdb")


def __getattr__(name: str) -> ModuleType:
    if name in _LOADED_ON_USE:
        return importlib.import_module(f"batchwell.{name}")
    raise AttributeError(f"module 'batchwell' has no attribute {name!r}")
