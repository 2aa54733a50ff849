"""Pickling read-only handles by path, so that a dataset that holds them can reach a spawned worker.

Failure reports hold such pickles too, which name the functions that open the handles again.
"""

from __future__ import annotations

import ast
import gzip
import io
import os
import pickle
import re
import sys
import threading
from typing import Any

import numpy as np

from batchwell.workers.processes.inherited_files import is_lmdb_environment, writable_handle

_FRESH_LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
_FILE_TYPES = (io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO, io.TextIOWrapper)


def reduce_handle(item: Any) -> Any:
    """A pickle reduction for what plain pickling rejects, or NotImplemented."""
    kind = type(item)
    if kind in _FRESH_LOCKS:
        return _fresh_lock, (_FRESH_LOCKS[kind],)
    if kind is threading.local:
        return threading.local, ()
    if kind is np.lib.npyio.NpzFile and item.zip is not None:
        return np.load, (_path_of(item.zip.fp), None, item.allow_pickle)
    if "h5py" in sys.modules and isinstance(item, sys.modules["h5py"].HLObject):
        return _reduce_hdf5(item)
    if is_lmdb_environment(item):
        return _reduce_lmdb(item)
    if kind in _FILE_TYPES or kind is gzip.GzipFile:
        return _reduce_file(item)
    return NotImplemented


def _require_read_only(item: Any) -> None:
    if (handle := writable_handle(item)) is not None:
        raise pickle.PicklingError(
            f"the dataset holds {handle.description}, which cannot be given to a worker. {handle.advice}"
        )


def _reduce_file(file: Any) -> Any:
    _require_read_only(file)
    if file in (sys.stdout, sys.stderr):
        return NotImplemented
    if file.closed:
        return _closed_file, ()
    if type(file) is gzip.GzipFile:
        return _open_gzip, (_path_of(file), file.tell())
    text = None
    if type(file) is io.TextIOWrapper:
        text = {"encoding": file.encoding, "errors": file.errors}
    return _open_file, (_path_of(file), file.tell(), text, type(file) is io.FileIO)


def _reduce_lmdb(environment: Any) -> Any:
    _require_read_only(environment)
    flags = environment.flags()
    options = {name: flags[name] for name in ("subdir", "lock", "readahead", "meminit")}
    return _open_lmdb, (os.path.abspath(environment.path()), environment.max_readers(), options)


def _path_of(file: Any) -> str:
    """Where the file is now, even if it was opened by a relative path before a change of folder."""
    link = f"/proc/self/fd/{file.fileno()}"
    path = os.readlink(link) if os.path.islink(link) else os.path.abspath(str(file.name))
    if not os.path.isfile(path):
        raise pickle.PicklingError(f"the dataset holds {file!r}, which a worker cannot open again by path")
    return path


def _reduce_hdf5(item: Any) -> Any:
    _require_read_only(item)
    if not item:
        return _closed_hdf5, ()
    file = item.file
    path = file.filename
    if file.driver == "fileobj":  # HDF5 knows only the repr of the Python file
        named = re.search(r"""name=(['"].*['"])""", path)
        if named:
            path = ast.literal_eval(named[1])
    if not os.path.isfile(path) or item.name is None:
        raise pickle.PicklingError(f"the dataset holds {item!r}, which a worker cannot open again by path")
    name = None if isinstance(item, sys.modules["h5py"].File) else item.name
    return _open_hdf5, (os.path.abspath(path), _hdf5_options(file), name)


def _hdf5_options(file: Any) -> dict[str, Any]:
    """The arguments of `h5py.File` that open it as it is open now."""
    access = file.id.get_access_plist()
    _, slots, size, preemption = access.get_cache()
    options = {"rdcc_nslots": slots, "rdcc_nbytes": size, "rdcc_w0": preemption}
    if file.id.get_intent() & sys.modules["h5py"].h5f.ACC_SWMR_READ:
        options["swmr"] = True
    if hasattr(access, "get_file_locking"):  # not in older releases
        uses_locks, _ = access.get_file_locking()
        if not uses_locks:
            options["locking"] = False
    return options


def _open_hdf5(path: str, options: dict[str, Any], name: str | None) -> Any:
    import h5py

    file = h5py.File(path, "r", **options)
    if name is None:
        return file
    return file[name]


def _closed_hdf5() -> Any:
    import h5py

    with h5py.File(io.BytesIO(), "w") as file:
        return file


def _open_lmdb(path: str, max_readers: int, options: dict[str, Any]) -> Any:
    import lmdb

    return lmdb.open(path, readonly=True, max_readers=max_readers, max_dbs=128, **options)


def _open_file(path: str, position: int, text: dict[str, Any] | None, raw: bool) -> Any:
    options: dict[str, Any] = text or {"mode": "rb"}
    if raw:
        options["buffering"] = 0
    file = open(path, **options)  # noqa: SIM115
    file.seek(position)
    return file


def _open_gzip(path: str, position: int) -> Any:
    file = gzip.GzipFile(path)
    file.seek(position)
    return file


def _closed_file() -> Any:
    with io.BytesIO() as file:
        return file


def _fresh_lock(kind: str) -> Any:
    return getattr(threading, kind)()
