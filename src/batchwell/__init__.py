"""A faster PyTorch DataLoader that survives dead workers, resumes exactly and names bad samples."""

import importlib
from types import ModuleType

from batchwell import storage as storage
from batchwell.base.blocks import Blocks
from batchwell.base.errors import BatchwellWarning, DataError, StorageUnavailable, WorkerCrashed, WorkerHung
from batchwell.base.scope import rng
from batchwell.base.version import __version__
from batchwell.base.wrappers import Indexed
from batchwell.integrations import patches as _patches
from batchwell.libraries.after_import import after_import as _after_import
from batchwell.libraries.hdf5_plugins import register_plugins as _register_plugins
from batchwell.loader.dataloader import DataLoader
from batchwell.loader.mix import Mix
from batchwell.memory.containers import SharedDict, SharedList
from batchwell.old_names import install as _install_old_names

__all__ = [
    "BatchwellWarning",
    "Blocks",
    "DataError",
    "DataLoader",
    "Indexed",
    "Mix",
    "SharedDict",
    "SharedList",
    "StorageUnavailable",
    "WorkerCrashed",
    "WorkerHung",
    "__version__",
    "rng",
]

_LOADED_ON_USE = ("arrays", "augment", "events", "hdf5", "images", "lmdb", "parquet", "tar")

_install_old_names()
_after_import("h5py", _register_plugins)
_patches.install()


def __getattr__(name: str) -> ModuleType:
    if name in _LOADED_ON_USE:
        return importlib.import_module(f"batchwell.{name}")
    raise AttributeError(f"module 'batchwell' has no attribute {name!r}")
