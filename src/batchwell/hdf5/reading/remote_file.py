"""Opening a remote object with h5py."""

from __future__ import annotations

from batchwell.base.errors import DataError
from batchwell.hdf5.library import H5PY_ERRORS, H5File, h5py, why_not_open
from batchwell.storage.file_version import FileVersion


def open_object(version: FileVersion) -> H5File:
    """A read-only `h5py.File`. It cannot follow links into other files, which `Survey` therefore refuses."""
    try:
        return h5py.File(version.stream(), "r")
    except H5PY_ERRORS as failure:
        version.check("/")
        raise DataError(f"{version.path}: {why_not_open(failure)}") from failure
