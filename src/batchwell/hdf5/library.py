"""h5py itself: importing it with its filter plugins, opening a file, and turning its errors into ours."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any

from batchwell.base.errors import DataError
from batchwell.libraries.extras import require
from batchwell.libraries.hdf5_plugins import register_plugins

h5py = require("h5py", "hdf5")
register_plugins()

# h5py reports a damaged file as any of these, depending on where HDF5 noticed.
H5PY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError, MemoryError)

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)  # 524 is the kernel's own ENOTSUPP
_OTHER_OPENS: list[dict[str, Any]] = [
    {"swmr": swmr, "locking": locking}
    for swmr in (False, True)
    for locking in (None, False, True, "best-effort")
]


def open_h5(path: str, **options: Any) -> Any:
    """A read-only `h5py.File`, with default locking unless the file system or an earlier open forbids it."""
    try:
        return h5py.File(path, "r", **options)
    except H5PY_ERRORS as error:
        failure = error
    if getattr(failure, "errno", None) in _NO_LOCKS:
        alternatives = [{"locking": False}]
    else:
        # HDF5 lets a process open a file twice only with the same flags.
        alternatives = _OTHER_OPENS if "file locking" in str(failure) or "SWMR access" in str(failure) else []
    for alternative in alternatives:
        with contextlib.suppress(*H5PY_ERRORS):
            return h5py.File(path, "r", **{**options, **alternative})
    raise DataError(f"{path}: {_why_not_open(failure)}") from failure


def find(file: Any, name: str, path: str) -> Any:
    """`file[name]`. KeyError if there is no such name; DataError if there is one and it leads nowhere."""
    try:
        return file[name]
    except H5PY_ERRORS as error:
        failure = error
    parts = [part for part in name.split("/") if part not in ("", ".")]
    with blaming(path, name):
        parent = file["/"]
        for part in parts:
            if not isinstance(parent, h5py.Group) or not parent.id.links.exists(encoded(part)):
                break
            try:
                parent = parent[encoded(part)]
            except H5PY_ERRORS:
                link = parent.get(encoded(part), getlink=True)
                if isinstance(link, h5py.HardLink):
                    raise
                target = f"{link.filename}:{link.path}" if isinstance(link, h5py.ExternalLink) else link.path
                raise DataError(f"{path}: {name}: broken link to {target} ({reason(failure)})") from failure
        else:
            if parts and name.isprintable():
                raise failure
            if parts:
                return parent  # a name that is not UTF-8
    raise KeyError(f"{path} has no object {name!r}")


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
    return str(error.args[0]) if isinstance(error, KeyError) and error.args else str(error) or repr(error)


def encoded(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def decoded(name: str | bytes) -> str:
    return name.decode("utf-8", "surrogateescape") if isinstance(name, bytes) else name


def _why_not_open(error: BaseException) -> str:
    text, number = reason(error), getattr(error, "errno", None)
    if "signature not found" in text:
        return "not an HDF5 file (a MATLAB file must be saved with -v7.3)"
    if "truncated file" in text:
        return f"the file is truncated: {text}"
    if number == errno.EAGAIN or "already open for write" in text:
        return f"another program has the file open for writing: {text}"
    return os.strerror(number) if number else f"cannot be opened: {text}"
