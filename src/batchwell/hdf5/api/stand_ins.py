"""The read-only stand-ins for h5py's `File`, `Group` and `Dataset`, each of which leads to the others.

They hold names and no handles, so they can be forked, pickled and shared among threads.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import os
import posixpath
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, cast

import numpy as np

from batchwell.hdf5.index.lookup import look_up, name_of
from batchwell.hdf5.index.survey import Survey, joined, open_reader
from batchwell.hdf5.library import H5Object, blaming, decoded, h5py
from batchwell.hdf5.reading.chunked_reader import ChunkedReader
from batchwell.hdf5.reading.handles import handle_of, version_of
from batchwell.hdf5.reading.reader import Array, Reader
from batchwell.hdf5.reading.selection import along
from batchwell.hdf5.reading.views import read_as_text, read_as_type, read_members
from batchwell.memory.shared_file import is_spawning
from batchwell.storage.block_cache import CacheTicket
from batchwell.storage.file_version import FileVersion, release
from batchwell.storage.read_ahead import Ranges
from batchwell.storage.url import StorageOptions, as_url

# These only say how h5py gets at the bytes of one ordinary file.
_ONE_FILE_DRIVERS = (None, "sec2", "stdio", "core", "direct", "windows", "fileobj")
_PASSED_ON = ("libver", "locking", "swmr", "rdcc_nslots", "rdcc_nbytes", "rdcc_w0", "page_buf_size")
_SIGNATURE = inspect.signature(h5py.File)
_ITERATION_BYTES = 8 << 20  # read at once by a loop over a dataset


class Node:
    """What groups and datasets have in common: a name, a file and attributes."""

    _stands_for: ClassVar[type]
    _borrowed: ClassVar[frozenset[str]]
    """Facts that the h5py object gives as they are."""

    def __init__(self, file: File, name: str, home: FileVersion) -> None:
        """`name` leads from `file` to the object, which lies in `home`."""
        self._file, self._name, self._home = file, name, home

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Code that walks a file tells its objects apart by `isinstance(item, h5py.Dataset)`.
        # A pickler must not mistake it for one of h5py's, and hand the worker the real thing.
        if is_spawning():
            return type(self)
        return self._stands_for

    @property
    def file(self) -> File:
        """As in h5py, the file that holds this object: another one behind an external link."""
        return self._file._linked(self._home)

    @property
    def name(self) -> str:
        """Within `file`."""
        if self._home == self._file.version:
            return self._name
        with self._h5() as item:
            return decoded(item.name)

    @property
    def parent(self) -> Any:
        """The group that holds it."""
        return self.file[posixpath.dirname(self.name)]

    @property
    def attrs(self) -> Attributes:
        """Its attributes, as a read-only mapping."""
        return Attributes(self)

    def __getattr__(self, name: str) -> Any:
        if name not in self._borrowed:
            raise AttributeError(f"batchwell's read-only {type(self).__name__} has no attribute {name!r}")
        with self._h5() as item:
            return getattr(item, name)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError(f"{self._file.filename} is read-only; write with h5py.File")

    def __bool__(self) -> bool:
        return not self._file.closed

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Node):
            return False
        return other._file.version == self._file.version and other._name == self._name

    def __hash__(self) -> int:
        return hash((self._file.version, self._name))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._file, self._name, self._home)

    @contextlib.contextmanager
    def _h5(self) -> Iterator[H5Object]:
        self._file.require_open()
        with self._file.version.library_reading(self._name):
            if self._home != self._file.version:
                self._home.check(self._name)
            yield handle_of(self._file.version).find(self._name)


class Group(Node, Mapping[str, Any]):
    """A read-only mapping from names to groups and datasets, as in h5py."""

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
        if found.is_group:
            return Group(file, name, found.home)
        return handle_of(file.version).find(name)  # a named datatype

    def __contains__(self, name: object) -> bool:
        if self._file.closed:
            return False
        with self._h5() as group:
            return name in group

    def __iter__(self) -> Iterator[str]:
        version = self._file.version
        with self._h5() as group:
            survey = Survey(version, handle_of(version).h5())
            return map(decoded, survey.members(group.id, self._name))

    def __reversed__(self) -> Iterator[str]:
        return reversed(list(self))

    def __len__(self) -> int:
        with self._h5() as group:
            return len(group)

    def __repr__(self) -> str:
        return f"<batchwell HDF5 group {self._name!r} in {self._file.filename!r}>"

    def get(self, name: Any, default: Any = None, getclass: bool = False, getlink: bool = False) -> Any:
        """As in h5py, except that a broken link raises DataError."""
        if getclass or getlink:
            with self._h5() as group:
                return group.get(name, default, getclass, getlink)
        try:
            return self[name]
        except KeyError:
            return default

    def visit(self, func: Callable[[str], Any]) -> Any:
        """Call `func` with the name of each object below this group, until it returns something."""
        names: list[str] = []
        with self._h5() as group, blaming(self._file.filename, self._name):
            group.visit(names.append)
        for name in names:
            if (result := func(name)) is not None:
                return result
        return None

    def visititems(self, func: Callable[[str, Any], Any]) -> Any:
        """As `visit`, with each name and its object."""
        return self.visit(lambda name: func(name, self[name]))


class File(Group):
    """A read-only stand-in for `h5py.File`, which takes its arguments.

    It reads chunks outside HDF5's lock, and it can be forked, pickled and shared among threads. `name` may be
    a URL, which `storage_options` give access to.
    """

    _stands_for = h5py.File
    _borrowed = Group._borrowed | {"driver", "libver", "swmr_mode", "userblock_size"}
    mode = "r"

    def __init__(
        self,
        name: Any,
        mode: str = "r",
        *arguments: Any,
        storage_options: StorageOptions | None = None,
        **options: Any,
    ) -> None:
        if arguments or options:
            options = _SIGNATURE.bind(name, mode, *arguments, **options).arguments
        _check_arguments(mode, options)
        if not isinstance(name, str | bytes | os.PathLike):
            name = _path_of(name)
        name = as_url(name, storage_options) or name
        version = version_of(name, **{key: options[key] for key in _PASSED_ON if key in options})
        self._attach(os.fsdecode(name), version, CacheTicket())
        look_up(version, "/")  # to raise now if it is no HDF5 file

    @property
    def _file(self) -> File:  # type: ignore[override]
        return self  # not stored: a cycle would keep a forgotten file open

    @property
    def closed(self) -> bool:
        """Whether `close` was called."""
        return not self._close.alive

    def close(self) -> None:
        """End all reading of this file, its groups and its datasets."""
        self._close()

    def release_handles(self) -> None:
        """Give up this process's descriptors and locks on the file until a read needs them again."""
        release(self._homes)

    def require_open(self) -> None:
        """Raise ValueError if the file is closed."""
        if not self._close.alive:
            raise ValueError(f"{self.filename} is closed")

    def __enter__(self) -> File:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _file_of, (self.version, self._ticket, self.closed)

    def __repr__(self) -> str:
        if self.closed:
            return f"<closed batchwell HDF5 file {self.filename!r}>"
        return f"<batchwell HDF5 file {self.filename!r}>"

    def _attach(self, filename: str, version: FileVersion, ticket: CacheTicket) -> None:
        self.filename, self.version, self._ticket = filename, version, ticket
        self._name, self._home = "/", version
        self._homes = {version}  # with the files that its links have led to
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


class Dataset(Node):
    """Indexed like h5py's, and also by a list in any order and with repeats."""

    _stands_for = h5py.Dataset
    _borrowed = frozenset(
        {"compression", "compression_opts", "filter_ids", "filter_names", "fletcher32", "scaleoffset"}
        | {"shuffle", "dims", "external", "fillvalue", "is_scale", "is_virtual", "iter_chunks", "maxshape"}
        | {"id", "ref", "regionref", "virtual_sources"}
    )

    def __init__(self, file: File, name: str, home: FileVersion, reader: Reader | None = None) -> None:
        super().__init__(file, name, home)
        if reader is not None:
            self._reader = reader

    def __getattr__(self, name: str) -> Any:
        if name != "_reader":
            return super().__getattr__(name)
        # The first use after unpickling. Before Python 3.12, cached_property takes a lock that a fork copies.
        self._file.require_open()
        self._home.check(self._name)
        self._reader = cast(Reader, look_up(self._file.version, self._name).reader)
        return self._reader

    @property
    def shape(self) -> Any:
        """A tuple, or None for a dataset that is `h5py.Empty`."""
        reader = self._reader
        if reader.shape or reader.layout.encoding.dtype:
            return reader.shape
        with self._h5() as dataset:
            return dataset.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The stored type, in the stored byte order."""
        return self._reader.dtype

    @property
    def chunks(self) -> tuple[int, ...] | None:
        """The shape of a chunk, or None if it has none."""
        return self._reader.layout.chunks or None

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._reader.shape)

    @property
    def size(self) -> int | None:
        """The number of values, or None for a dataset that is `h5py.Empty`."""
        return None if self.shape is None else math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of all values once they are read."""
        return (self.size or 0) * self.dtype.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self._name} is a scalar, and has no length")
        return int(self.shape[0])

    def len(self) -> int:
        """The extent of the first axis."""
        return len(self)

    def __getitem__(self, key: Any) -> Any:
        self._file.require_open()
        return self._reader[key]

    def __iter__(self) -> Iterator[Any]:
        rows = len(self)
        step = max(_ITERATION_BYTES * rows // max(self.nbytes, 1), 1)
        for start in range(0, rows, step):
            yield from self[start : start + step]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an HDF5 dataset cannot become an array without a copy")
        if self.shape is None:
            raise TypeError(f"{self._name} is empty, and has no array")
        if dtype is None:
            return np.asarray(self[...])
        return np.asarray(self.astype(dtype)[...])

    def __repr__(self) -> str:
        if not self:
            return f"<closed batchwell HDF5 dataset {self._name!r}>"
        return f"<batchwell HDF5 dataset {self._name!r}: shape {self._reader.shape}, type {self.dtype.str!r}>"

    def asstr(self, encoding: str | None = None, errors: str = "strict") -> View:
        """A view that gives `str` in place of bytes."""
        if (kind := h5py.check_string_dtype(self.dtype)) is None:
            raise TypeError(f"{self._name} holds {self.dtype}, not text")
        return View(self, np.dtype(object), read_as_text, encoding or kind.encoding, errors)

    def astype(self, dtype: Any) -> View | Dataset:
        """A view that converts as HDF5 does: a number out of range becomes the nearest one in range."""
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        return View(self, dtype, read_as_type, dtype)

    def fields(self, names: str | list[str]) -> View:
        """A view of some members of a compound type."""
        if isinstance(names, str):
            return View(self, self._member_type(names), read_members, names)
        dtype = np.dtype([(name, self._member_type(name)) for name in names])
        return View(self, dtype, read_members, names)

    def read_direct(self, dest: Array, source_sel: Any = None, dest_sel: Any = None) -> None:
        """`dest[dest_sel] = self[source_sel]`, converted as by `astype`."""
        if source_sel is None:
            source_sel = ...
        if dest_sel is None:
            dest_sel = ...
        dest[dest_sel] = self.astype(dest.dtype)[source_sel]

    def expect(self, rows: range) -> list[Ranges]:
        """What reading these rows will read, for the `expect` of a source that holds this dataset."""
        return self._reader.expect(along(0, rows, self._reader.shape))

    def list_chunks(self) -> None:
        """Find out now where all chunks lie, so that no forked worker has to."""
        if isinstance(self._reader, ChunkedReader):
            self._reader.chunks.expect(math.prod(self._reader.layout.grid))
            self._reader.check()

    def refresh(self) -> None:
        """In a file opened with `swmr=True`: see what the writer has appended."""
        with self._h5() as dataset:
            dataset.refresh()
        self._reader = open_reader(self._reader.location.file, self._name)

    def _member_type(self, name: str) -> np.dtype[Any]:
        known = self.dtype.names or ()
        if name not in known:
            raise ValueError(f"{self._name} has no field {name!r}. It has: {', '.join(known) or 'none'}")
        return self.dtype[name]


class View:
    """A dataset whose values are converted as they are read, by `read(reader, key, *details)`."""

    def __init__(
        self, dataset: Dataset, dtype: np.dtype[Any], read: Callable[..., Any], *details: Any
    ) -> None:
        self._dataset, self._read, self._details = dataset, read, details
        self.dtype = dtype
        self.shape, self.ndim, self.size = dataset.shape, dataset.ndim, dataset.size

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, key: Any) -> Any:
        self._dataset._file.require_open()
        return self._read(self._dataset._reader, key, *self._details)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype or self.dtype)


class Attributes(Mapping[str, Any]):
    """The attributes of a group or dataset, with h5py's values."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def __getitem__(self, name: str) -> Any:
        node = self._node
        with node._h5() as item, blaming(node._file.filename, f"attribute {name} of {node._name}"):
            if name in item.attrs:
                return item.attrs[name]
        raise KeyError(f"{self._node._name} in {self._node._file.filename} has no attribute {name!r}")

    def __iter__(self) -> Iterator[str]:
        node = self._node
        with node._h5() as item, blaming(node._file.filename, f"attributes of {node._name}"):
            return iter(list(item.attrs))

    def __len__(self) -> int:
        with self._node._h5() as item:
            return len(item.attrs)

    def __repr__(self) -> str:
        return f"<attributes of {self._node._name!r}: {', '.join(self)}>"


def _check_arguments(mode: str, options: Mapping[str, Any]) -> None:
    if mode != "r":
        raise ValueError(f"batchwell.hdf5.File only reads; for mode {mode!r} use h5py.File")
    driver = options.get("driver")
    if driver not in _ONE_FILE_DRIVERS:
        raise ValueError(f"batchwell.hdf5.File reads one local file; for driver {driver!r} use h5py.File")
    for_driver = list(options.get("kwds", ()))
    if for_driver and driver in (None, "sec2"):  # which take none
        raise TypeError(f"File() got an unexpected keyword argument {for_driver[0]!r}")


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
        has_path = isinstance(file.name, str | bytes)
        if has_path and os.path.samestat(os.fstat(file.fileno()), os.stat(file.name)):
            return os.fsdecode(file.name)
    raise TypeError(f"batchwell.hdf5.File needs a file on disk; for a {type(file).__name__} use h5py.File")
