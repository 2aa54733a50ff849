"""The h5py handle that this process keeps on a version of a file."""

from __future__ import annotations

import dataclasses
from typing import Any

from batchwell.base.errors import DataError
from batchwell.hdf5.library import NOT_HDF5, H5File, H5Object, find, open_h5
from batchwell.hdf5.reading.remote_file import open_object
from batchwell.storage.file_version import FileVersion
from batchwell.storage.paths import AnyPath
from batchwell.storage.recent import Recent

_MOST_OPEN_OBJECTS = 32
_CLASSIC_NETCDF = (b"CDF\x01", b"CDF\x02", b"CDF\x05")


class Handle:
    """An `h5py.File` that opens on first use, and the objects that were last found in it."""

    def __init__(self, version: FileVersion) -> None:
        self.version = version
        self._file: H5File | None = None
        self._objects: Recent[H5Object] = Recent(_MOST_OPEN_OBJECTS)

    def h5(self) -> H5File:
        """The file, opened again if someone has closed it."""
        if not self._file:
            self._file = open_version(self.version)
        return self._file

    def find(self, name: str) -> H5Object:
        """A group or dataset, kept open so that HDF5's own cache of its chunks lasts."""
        return self._objects.get(name, lambda: find(self.h5(), name, self.version.path))

    def forget(self, name: str) -> None:
        """Close an object, so that the next `find` follows its links anew."""
        self._objects.drop(name)


def open_version(version: FileVersion) -> H5File:
    """A new `h5py.File`, which the caller closes."""
    try:
        if version.is_remote:
            return open_object(version)
        return open_h5(version.path, **version.options)
    except DataError as error:
        if NOT_HDF5 in str(error) and bytes(version.read_ranges([0], [4])[0]) in _CLASSIC_NETCDF:
            raise DataError(
                f"{version.path}: this is classic netCDF (netCDF-3), which is not HDF5. "
                "Convert it with `nccopy -k netCDF-4 SRC DST`."
            ) from None
        raise


def version_of(path: AnyPath, **options: Any) -> FileVersion:
    """An HDF5 file as it is now. `options` are for `h5py.File`."""
    version = FileVersion.of(path, kind="an HDF5 file")
    if not options:
        return version
    if version.is_remote and options.get("swmr"):
        raise ValueError(f"{version.path}: an object cannot grow, so swmr=True does not apply to it")
    return dataclasses.replace(version, may_grow=bool(options.get("swmr")), options=options)


def handle_of(version: FileVersion) -> Handle:
    """Hold the result while reading: the pool may drop it at any time, and the last holder closes it."""
    handle = version.opened().handle(lambda: Handle(version))
    if version.may_grow and not handle.version.may_grow:
        version.release()  # that handle would not see what is appended
        return Handle(version)
    return handle
