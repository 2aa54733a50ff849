"""Pickles name their classes and functions by module. This keeps the names of earlier releases working.

When something that a pickle can hold moves or is renamed, add a row to `MOVED`. Rows serve modules that no
longer exist; one that stays must keep the old name itself. A class whose attributes change reads the old ones
in its `__setstate__`. `tests/test_old_names.py` lists the names and attributes that are missing.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

# Old module: {old name: "today's module:today's name"}, all below `batchwell`.
MOVED = {
    "base.containers": {
        "SharedDict": "memory.containers:SharedDict",
        "SharedList": "memory.containers:SharedList",
        "_tensor": "memory.containers:_tensor",
    },
    "base.encoded": {
        "Encoded": "storage.encoded:Encoded",
    },
    "base.flat_arrays": {
        "FlatArray": "memory.flat_arrays:FlatArray",
        "StringTable": "memory.flat_arrays:StringTable",
    },
    "base.generators": {
        "GeneratorStates": "libraries.generators:GeneratorStates",
    },
    "hdf5.cache": {
        "CacheTicket": "storage.block_cache:CacheTicket",
        "cache_size": "storage.block_cache:cache_size",
        "set_cache_size": "storage.block_cache:set_cache_size",
    },
    "hdf5.catalog": {
        "Catalog": "hdf5.index.catalog:Catalog",
    },
    "hdf5.column": {
        "Column": "hdf5.api.column:Column",
    },
    "hdf5.dataset": {
        "Dataset": "hdf5.api.stand_ins:Dataset",
        "View": "hdf5.api.stand_ins:View",
        "_convert": "hdf5.reading.views:read_as_type",
        "_decode": "hdf5.reading.views:read_as_text",
        "_pick": "hdf5.reading.views:read_members",
    },
    "hdf5.disk": {
        "AcrossFiles": "storage.byte_ranges:AcrossFiles",
    },
    "hdf5.file": {
        "File": "hdf5.api.stand_ins:File",
        "Group": "hdf5.api.stand_ins:Group",
        "_file_of": "hdf5.api.stand_ins:_file_of",
    },
    "hdf5.files": {
        "FileVersion": "storage.file_version:FileVersion",
        "MissingFile": "base.errors:MissingFile",
    },
    "hdf5.keyed": {
        "Keyed": "hdf5.api.keyed:Keyed",
        "Keys": "hdf5.api.keyed:Keys",
    },
    "hdf5.layout": {
        "read_waste": "hdf5.reading.waste:read_waste",
    },
    "hdf5.node": {
        "Attributes": "hdf5.api.stand_ins:Attributes",
    },
    "hdf5.resident": {
        "ResidentRows": "hdf5.reading.resident_rows:ResidentRows",
    },
    "hdf5.rows": {
        "Rows": "hdf5.api.rows:Rows",
    },
    "loader.ordering": {
        "Order": "loader.first_release:Remains",
    },
    "loader.progress": {
        "BatchInfo": "progress.place:BatchInfo",
        "Draws": "loader.first_release:Remains",
        "Ledger": "loader.first_release:Remains",
        "Place": "loader.first_release:Remains",
    },
    "workers.exceptions": {
        "_Verbatim": "workers.failures.exceptions:_Verbatim",
    },
    "workers.handles": {  # in failure reports
        "_closed_file": "workers.processes.handles:_closed_file",
        "_closed_hdf5": "workers.processes.handles:_closed_hdf5",
        "_fresh_lock": "workers.processes.handles:_fresh_lock",
        "_open_file": "workers.processes.handles:_open_file",
        "_open_gzip": "workers.processes.handles:_open_gzip",
        "_open_hdf5": "workers.processes.handles:_open_hdf5",
        "_open_lmdb": "workers.processes.handles:_open_lmdb",
    },
    "workers.stream_reading": {
        "LoadedOnce": "loader.first_release:Remains",
    },
}

# Every module of the first release, by package. All stay importable, because a failure report holds users'
# functions as cloudpickle writes them: one that says `batchwell.hdf5` and `self.files` imports `hdf5.files`.
_MODULES = {
    "augment": (
        "batched batched_kernels compose geometry kernels loops normalize picture policies rand_augment "
        "resampling resize_kernel step warps"
    ),
    "base": (
        "after_import cache_folder compiled containers encoded errors extras flat_arrays generators "
        "hdf5_plugins limits list_file list_labels list_layout list_text mapping scope shared_file source "
        "torch_private version wrappers"
    ),
    "cli": (
        "check check_batches check_subject data_kinds demo factory image_sources inspect isolation main "
        "preview preview_grid probes rechunk replay run terminal verify"
    ),
    "events": "kernels recording voxel_grid windows",
    "hdf5": (
        "cache catalog chunked chunks codecs column dataset disk file files inflating keyed layout library "
        "lookup mapping node reader rechunk replica report resident rows scan selection survey values "
        "virtual"
    ),
    "images": "decoding files folder jpeg libjpeg libjpeg_calls listed orientation pillow_formats png",
    "integrations": "accelerate huggingface ray_train stock",
    "lmdb": "data_file layouts records tree",
    "loader": (
        "choosing cuda_copy dataloader frameworks handover hooks iterator mix moving ordering passes "
        "progress ranks resuming sampler_draws samplers settings state stats"
    ),
    "order": "budget coverage permutation seeded shard streamed",
    "transport": "channel packer parcel pickling stacking unpacker",
    "workers": (
        "child drivers exceptions handles inherited_files jobs launching memory messages pool reading "
        "report scheduler settling shipping stacks status stream_reading task"
    ),
}


def install() -> None:
    """Make the old modules importable. Python asks for them last, so no other import is affected."""
    sys.meta_path.append(_OldModules())


class _OldModules:
    """The finder and the loader of the modules that no longer exist."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not _is_old(name):
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]  # importlib.abc is slow to import

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """An old module has no code."""


class _OldModule(ModuleType):
    """Imports a name's present module only when the name is asked for."""

    def __getattr__(self, name: str) -> object:
        names = MOVED.get(self.__name__.removeprefix("batchwell."), {})
        if name not in names:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, present_name = names[name].partition(":")
        return getattr(importlib.import_module(f"batchwell.{module}"), present_name)


def _is_old(name: str) -> bool:
    if not name.startswith("batchwell."):
        return False
    package, _, module = name.removeprefix("batchwell.").partition(".")
    return f"{package}.{module}" in MOVED or module in _MODULES.get(package, "").split()
