"""A faster PyTorch DataLoader that survives dead workers, resumes exactly and names bad samples."""

import importlib
from types import ModuleType

from batchwell.base import hdf5_plugins as _hdf5_plugins
from batchwell.base.containers import SharedDict, SharedList
from batchwell.base.errors import BatchwellWarning, DataError, WorkerCrashed, WorkerHung
from batchwell.base.scope import rng
from batchwell.base.version import __version__
from batchwell.base.wrappers import Indexed
from batchwell.loader.dataloader import DataLoader
from batchwell.loader.mix import Mix

__all__ = [
    "BatchwellWarning",
    "DataError",
    "DataLoader",
    "Indexed",
    "Mix",
    "SharedDict",
    "SharedList",
    "WorkerCrashed",
    "WorkerHung",
    "__version__",
    "rng",
]

_LOADED_ON_USE = ("augment", "events", "hdf5", "images", "integrations", "lmdb")

_hdf5_plugins.register_with_h5py()


def __getattr__(name: str) -> ModuleType:
    if name in _LOADED_ON_USE:
        return importlib.import_module(f"batchwell.{name}")
    raise AttributeError(f"module 'batchwell' has no attribute {name!r}")
