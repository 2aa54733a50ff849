"""Pickling read-only handles by path, so that a dataset that holds them can reach a spawned worker."""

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


def reduce_handle(item: Any) -> Any:
    """A pickle reduction for what plain pickling rejects, or NotImplemented."""
    kind = type(item)
    if kind in _FRESH_LOCKS:
        return _fresh_lock, (_FRESH_LOCKS[kind],)
    if kind is threading.local:
        return threading.local, ()
    if kind is np.lib.npyio.NpzFile and item.zip is not None:
        return np.load, (_path_of(item.zip.fp), None, item.allow_pickle)
    is_file = kind in (io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO, io.TextIOWrapper)
    is_hdf5 = "h5py" in sys.modules and isinstance(item, sys.modules["h5py"].HLObject)
    if not (is_file or is_hdf5 or kind is gzip.GzipFile or is_lmdb_environment(item)):
        return NotImplemented
    if (problem := writable_handle(item)) is not None:
        raise pickle.PicklingError(
            f"the dataset holds {problem[0]}, which cannot be given to a worker. "
            f"Open it read-only ({problem[1]}), or open it inside the worker."
        )
    if is_hdf5:
        return _reduce_hdf5(item)
    if is_lmdb_environment(item):
        options = {name: item.flags()[name] for name in ("subdir", "lock", "readahead", "meminit")}
        return _open_lmdb, (os.path.abspath(item.path()), item.max_readers(), options)
    if item in (sys.stdout, sys.stderr):
        return NotImplemented
    if item.closed:
        return _closed_file, ()
    if kind is gzip.GzipFile:
        return _open_gzip, (_path_of(item), item.tell())
    text = {"encoding": item.encoding, "errors": item.errors} if kind is io.TextIOWrapper else None
    return _open_file, (_path_of(item), item.tell(), text, kind is io.FileIO)


def _path_of(file: Any) -> str:
    """Where the file is now, even if it was opened by a relative path before a change of folder."""
    link = f"/proc/self/fd/{file.fileno()}"
    path = os.readlink(link) if os.path.islink(link) else os.path.abspath(str(file.name))
    if not os.path.isfile(path):
        raise pickle.PicklingError(f"the dataset holds {file!r}, which a worker cannot open again by path")
    return path


def _reduce_hdf5(item: Any) -> Any:
    if not item:
        return _closed_hdf5, ()
    file = item.file
    path = file.filename
    if file.driver == "fileobj":  # HDF5 knows only the repr of the Python file
        named = re.search(r"""name=(['"].*['"])""", path)
        path = ast.literal_eval(named[1]) if named else path
    if not os.path.isfile(path) or item.name is None:
        raise pickle.PicklingError(f"the dataset holds {item!r}, which a worker cannot open again by path")
    _, slots, size, preemption = file.id.get_access_plist().get_cache()
    options = {"rdcc_nslots": slots, "rdcc_nbytes": size, "rdcc_w0": preemption}
    if file.id.get_intent() & sys.modules["h5py"].h5f.ACC_SWMR_READ:
        options["swmr"] = True
    if getattr(file.id.get_access_plist(), "get_file_locking", lambda: (True,))()[0] == 0:
        options["locking"] = False
    is_root = isinstance(item, sys.modules["h5py"].File)
    return _open_hdf5, (os.path.abspath(path), options, None if is_root else item.name)


def _open_hdf5(path: str, options: dict[str, Any], name: str | None) -> Any:
    import h5py

    file = h5py.File(path, "r", **options)
    return file if name is None else file[name]


def _closed_hdf5() -> Any:
    import h5py

    with h5py.File(io.BytesIO(), "w") as file:
        return file


def _open_lmdb(path: str, max_readers: int, options: dict[str, Any]) -> Any:
    import lmdb

    return lmdb.open(path, readonly=True, max_readers=max_readers, max_dbs=128, **options)


def _open_file(path: str, position: int, text: dict[str, Any] | None, raw: bool) -> Any:
    file = open(path, "rb", buffering=0 if raw else -1) if text is None else open(path, **text)  # noqa: SIM115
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
