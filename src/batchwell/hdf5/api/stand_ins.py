"""The stand-ins for a read-only `h5py.File` and its groups."""

from __future__ import annotations

import contextlib
import inspect
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from batchwell.hdf5.api.dataset import Dataset
from batchwell.hdf5.api.node import Node
from batchwell.hdf5.index.lookup import look_up, name_of
from batchwell.hdf5.index.survey import Survey, joined
from batchwell.hdf5.library import blaming, decoded, h5py
from batchwell.storage.block_cache import CacheTicket
from batchwell.storage.file_version import FileVersion, opened, release

# These only say how h5py gets at the bytes of one ordinary file.
_ONE_FILE_DRIVERS = (None, "sec2", "stdio", "core", "direct", "windows", "fileobj")
_PASSED_ON = ("libver", "locking", "swmr", "rdcc_nslots", "rdcc_nbytes", "rdcc_w0", "page_buf_size")


class Group(Node, Mapping[str, Any]):
    _stands_for = h5py.Group
    _borrowed = frozenset(["id", "ref"])

    def __getitem__(self, name: Any) -> Any:
        self._file.require_open()
        if isinstance(name, h5py.Reference):
            name = name_of(self._home, name)
        if not isinstance(name, str | bytes):
            raise TypeError(f"a group is indexed by a name or a reference, not by {type(name).__name__}")
        if not name:
            raise KeyError("the empty name")
        name = decoded(name)
        file = self.file if name.startswith("/") else self._file
        name = joined(self._name, name)
        found = look_up(file.version, name)
        file._homes.add(found.home)
        if found.reader is not None:
            return Dataset(file, name, found.home, found.reader)
        return Group(file, name, found.home) if found.is_group else opened(file.version).find(name)

    def __contains__(self, name: object) -> bool:
        return not self._file.closed and name in self._h5()

    def __iter__(self) -> Iterator[str]:
        group, version = self._h5(), self._file.version
        return map(decoded, Survey(version, opened(version).h5()).members(group.id, self._name))

    def __reversed__(self) -> Iterator[str]:
        return reversed(list(self))

    def __len__(self) -> int:
        return len(self._h5())

    def __repr__(self) -> str:
        return f"<batchwell HDF5 group {self._name!r} in {self._file.filename!r}>"

    def get(self, name: Any, default: Any = None, getclass: bool = False, getlink: bool = False) -> Any:
        """As in h5py, except that a broken link raises DataError."""
        if getclass or getlink:
            return self._h5().get(name, default, getclass, getlink)
        try:
            return self[name]
        except KeyError:
            return default

    def visit(self, func: Callable[[str], Any]) -> Any:
        """Call `func` with the name of each object below this group, until it returns something."""
        group, names = self._h5(), list[str]()
        with blaming(self._file.filename, self._name):
            group.visit(names.append)
        return next((result for result in map(func, names) if result is not None), None)

    def visititems(self, func: Callable[[str, Any], Any]) -> Any:
        return self.visit(lambda name: func(name, self[name]))


class File(Group):
    """A read-only stand-in for `h5py.File`, which takes its arguments.

    It reads chunks outside HDF5's lock, and it can be forked, pickled and shared among threads.
    """

    _stands_for = h5py.File
    _borrowed = Group._borrowed | {"driver", "libver", "swmr_mode", "userblock_size"}
    mode = "r"

    def __init__(self, name: Any, mode: str = "r", *arguments: Any, **options: Any) -> None:
        options = _SIGNATURE.bind(name, mode, *arguments, **options).arguments if arguments or options else {}
        if mode != "r":
            raise ValueError(f"batchwell.hdf5.File only reads; for mode {mode!r} use h5py.File")
        if (driver := options.get("driver")) not in _ONE_FILE_DRIVERS:
            raise ValueError(f"batchwell.hdf5.File reads one local file; for driver {driver!r} use h5py.File")
        if unknown := options.get("kwds") and driver in (None, "sec2") and list(options["kwds"]):
            raise TypeError(f"File() got an unexpected keyword argument {unknown[0]!r}")
        if not isinstance(name, str | bytes | os.PathLike):
            name = _path_of(name)
        version = FileVersion.of(name, **{key: options[key] for key in _PASSED_ON if key in options})
        self._attach(os.fsdecode(name), version, CacheTicket())
        look_up(version, "/")

    @property
    def _file(self) -> File:  # type: ignore[override]
        return self  # not stored: a cycle would keep a forgotten file open

    @property
    def closed(self) -> bool:
        return not self._close.alive

    def close(self) -> None:
        self._close()

    def release_handles(self) -> None:
        """Give up this process's descriptors and locks on the file until a read needs them again."""
        release(self._homes)

    def require_open(self) -> None:
        if not self._close.alive:
            raise ValueError(f"{self.filename} is closed")

    def __enter__(self) -> File:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _file_of, (self.version, self._ticket, self.closed)

    def __repr__(self) -> str:
        return f"<{'closed ' * self.closed}batchwell HDF5 file {self.filename!r}>"

    def _attach(self, filename: str, version: FileVersion, ticket: CacheTicket) -> None:
        self.filename, self.version, self._ticket = filename, version, ticket
        self._name, self._home = "/", version
        self._homes = {version}
        self._links: dict[FileVersion, File] = {}
        self._close = weakref.finalize(self, release, self._homes)
        self._close.atexit = False

    def _linked(self, home: FileVersion) -> File:
        """This file, or one that its external links lead to."""
        if home == self.version:
            return self
        if not self._links.get(home):
            self._links[home] = _file_of(home, self._ticket)
        return self._links[home]


def _file_of(version: FileVersion, ticket: CacheTicket, closed: bool = False) -> File:
    """It opens on first use, and reads that version only: its holder may have kept lengths or offsets."""
    file = File.__new__(File)
    file._attach(version.path, version, ticket)
    if closed:
        file._close.detach()
    return file


def _path_of(file: Any) -> str:
    """The path of a Python file object. Reading by path spares the offset that forked workers would share."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        if isinstance(file.name, str | bytes) and os.path.samestat(
            os.fstat(file.fileno()), os.stat(file.name)
        ):
            return os.fsdecode(file.name)
    raise TypeError(f"batchwell.hdf5.File needs a file on disk; for a {type(file).__name__} use h5py.File")


_SIGNATURE = inspect.signature(h5py.File)
