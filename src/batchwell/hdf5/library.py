"""h5py itself: importing it with its filter plugins, opening a file, and turning its errors into ours."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any, TypeAlias

from batchwell.base.errors import DataError
from batchwell.libraries.extras import require
from batchwell.libraries.hdf5_plugins import register_plugins

h5py = require("h5py", "hdf5")
register_plugins()

# h5py has no type hints, so these names only tell the reader what is meant.
H5File: TypeAlias = Any
H5Object: TypeAlias = Any  # a Group or a Dataset
H5Id: TypeAlias = Any  # the low-level id of a file, group, dataset, attribute, space or property list

# h5py reports a damaged file as any of these, depending on where HDF5 noticed.
H5PY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError, MemoryError)

NOT_HDF5 = "not an HDF5 file"

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)  # 524 is the kernel's own ENOTSUPP
_OTHER_OPENS: list[dict[str, Any]] = [
    {"swmr": swmr, "locking": locking}
    for swmr in (False, True)
    for locking in (None, False, True, "best-effort")
]


def open_h5(path: str, **options: Any) -> H5File:
    """A read-only `h5py.File`, with default locking unless the file system or an earlier open forbids it."""
    try:
        return h5py.File(path, "r", **options)
    except H5PY_ERRORS as failure:  # kept no longer than this block, since its traceback keeps files open
        for alternative in _other_ways_to_open(failure):
            with contextlib.suppress(*H5PY_ERRORS):
                return h5py.File(path, "r", **{**options, **alternative})
        raise DataError(f"{path}: {why_not_open(failure)}") from failure


def find(file: H5File, name: str, path: str) -> H5Object:
    """`file[name]`. KeyError if there is no such name; DataError if there is one and it leads nowhere."""
    try:
        return file[name]
    except H5PY_ERRORS as failure:
        with blaming(path, name):
            found = _find_link_by_link(file, name, path, failure)
            if found is not None and name.isprintable():
                raise
    if found is None:
        raise KeyError(f"{path} has no object {name!r}")
    return found  # h5py failed only because the name is not UTF-8


@contextlib.contextmanager
def blaming(path: str, name: str) -> Iterator[None]:
    """Raise h5py's errors as a DataError that names the file and the object."""
    try:
        yield
    except DataError:
        raise
    except H5PY_ERRORS as error:
        raise DataError(f"{path}: {name}: {reason(error)}") from error


def reason(error: BaseException) -> str:
    """An error's text, without the quotes that KeyError adds."""
    if isinstance(error, KeyError) and error.args:
        return str(error.args[0])
    return str(error) or repr(error)


def encoded(name: str) -> bytes:
    """A name as HDF5 stores it."""
    return name.encode("utf-8", "surrogateescape")


def decoded(name: str | bytes) -> str:
    """Stored bytes as text. Those that are not UTF-8 survive, for `encoded` to give back."""
    if isinstance(name, bytes):
        return name.decode("utf-8", "surrogateescape")
    return name


def _other_ways_to_open(failure: BaseException) -> list[dict[str, Any]]:
    if getattr(failure, "errno", None) in _NO_LOCKS:
        return [{"locking": False}]
    if "file locking" in str(failure) or "SWMR access" in str(failure):
        return _OTHER_OPENS  # HDF5 lets a process open a file twice only with the same flags
    return []


def _find_link_by_link(file: H5File, name: str, path: str, failure: BaseException) -> H5Object | None:
    """None if a link is missing. `failure` is what h5py raised for the whole name."""
    parts = [encoded(part) for part in name.split("/") if part not in ("", ".")]
    found = file["/"]
    for part in parts:
        if not isinstance(found, h5py.Group) or not found.id.links.exists(part):
            return None
        try:
            found = found[part]
        except H5PY_ERRORS:
            link = found.get(part, getlink=True)
            if isinstance(link, h5py.HardLink):
                raise
            target = f"{link.filename}:{link.path}" if isinstance(link, h5py.ExternalLink) else link.path
            raise DataError(f"{path}: {name}: broken link to {target} ({reason(failure)})") from failure
    return found if parts else None


def why_not_open(error: BaseException) -> str:
    """What h5py's failure to open a file means."""
    text, number = reason(error), getattr(error, "errno", None)
    if "signature not found" in text:
        return f"{NOT_HDF5} (a MATLAB file must be saved with -v7.3)"
    if "truncated file" in text:
        return f"the file is truncated: {text}"
    if number == errno.EAGAIN or "already open for write" in text:
        return f"another program has the file open for writing: {text}"
    if number:
        return os.strerror(number)
    return f"cannot be opened: {text}"
