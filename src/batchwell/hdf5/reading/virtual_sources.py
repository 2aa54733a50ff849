"""The sources of a virtual dataset. Where HDF5 cannot open one it returns fill values, so we look first."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from batchwell.base.errors import DataError
from batchwell.hdf5.library import H5PY_ERRORS, H5Id, H5Object, h5py, reason
from batchwell.hdf5.reading.handles import Handle, handle_of, version_of
from batchwell.hdf5.reading.selection import Selection
from batchwell.storage.file_version import FileVersion

_DEEPEST = 16  # virtual datasets made of virtual datasets
_MOST_KEPT_OPEN = 8
_ENDLESS = np.iinfo(np.int64).max


@dataclass(frozen=True, slots=True)
class _MappedPart:
    """A source, as the virtual dataset names it."""

    file: str
    name: str
    box: tuple[tuple[int, ...], tuple[int, ...]]
    """The lowest and highest corner of what it fills."""
    corner: tuple[int, ...] | None = None
    """The highest that is taken from it, if that is known."""
    values: int = 0
    """How many are taken from it, if that is known."""


@dataclass(frozen=True, slots=True)
class _FoundPart:
    """A source, as it was when first read."""

    file: FileVersion
    home: FileVersion
    """The file that holds the bytes: another one behind an external link."""
    inner: VirtualSources | None
    """If the source is virtual too."""


class VirtualSources:
    """`shape` is the dataset's as its reader knows it. With an unlimited mapping, it follows the sources."""

    def __init__(self, file: FileVersion, name: str, shape: tuple[int, ...], depth: int = 0) -> None:
        self._file, self._name, self._shape, self._depth = file, name, shape, depth
        if depth > _DEEPEST:
            raise DataError(
                f"{file.path}: {name}: virtual datasets nest more than {_DEEPEST} deep, or in a loop"
            )
        dataset = handle_of(file).find(name)
        self._home: str = os.path.abspath(dataset.file.filename)
        self._intent, self._access = dataset.file.id.get_intent(), dataset.file.id.get_access_plist()
        properties = dataset.id.get_create_plist()
        mappings = range(properties.get_virtual_count())
        self._sources = [source for each in mappings for source in _sources_of(properties, each, shape)]
        boxes = np.array([source.box for source in self._sources], np.int64)
        self._boxes = boxes.reshape(len(self._sources), 2, len(shape))
        self._kept_open: set[int] = set()
        self._found: dict[int, _FoundPart] = {}

    @contextlib.contextmanager
    def present(self, selection: Selection | None = None) -> Iterator[None]:
        """Hold open every source that `selection` may touch, and check afterwards that none has changed."""
        numbers = self._touched(selection or ())
        with _reading, contextlib.ExitStack() as stack:
            if not all(each in self._found for each in numbers):
                self._close()  # HDF5 may hold an older version of a source than the one that is checked here
            self._kept_open.update(numbers)
            if len(self._kept_open) > _MOST_KEPT_OPEN:  # HDF5 holds a descriptor for each source it has read
                stack.callback(self._close)
            held = [self._hold(each, stack) for each in numbers]
            self._check_shape()
            yield
            for number, handle in zip(numbers, held, strict=True):
                for version in {handle.version, self._found[number].home}:
                    version.check(f"a source of {self._name} in {self._file.path}")

    def _touched(self, selection: Selection) -> list[int]:
        """The numbers of the sources whose boxes the selection meets."""
        touched = np.ones(len(self._sources), bool)
        for axis, positions in enumerate(selection):
            low, high = self._boxes[:, 0, axis], self._boxes[:, 1, axis]
            if isinstance(positions, range):
                touched &= (low <= positions[-1]) & (high >= positions[0])
            else:
                ordered = np.sort(positions)
                touched &= ordered.searchsorted(low) < ordered.searchsorted(high, "right")
        return np.flatnonzero(touched).tolist()

    def _check_shape(self) -> None:
        shape = handle_of(self._file).find(self._name).shape or ()
        if any(map(operator.lt, shape, self._shape)):
            raise DataError(
                f"{self._file.path}: {self._name}: this virtual dataset has shrunk from {self._shape} to "
                f"{shape} since it was opened: a source is gone, or is shorter"
            )

    def _close(self) -> None:
        handle_of(self._file).forget(self._name)
        self._kept_open.clear()

    def _hold(self, number: int, stack: contextlib.ExitStack) -> Handle:
        source = self._sources[number]
        try:
            if number not in self._found:
                self._found[number] = self._find(source)
            found = self._found[number]
            for version in {found.file, found.home}:
                version.check(source.name)
            handle = self._open(found.file)
        except H5PY_ERRORS as error:
            raise DataError(
                f"{self._file.path}: {self._name}: the source {source.file}:{source.name} of this virtual "
                f"dataset cannot be read: {reason(error)}"
            ) from error
        if found.inner is not None:
            stack.enter_context(found.inner.present())
        return handle

    def _open(self, file: FileVersion) -> Handle:
        handle = handle_of(file)
        handle.h5()
        try:
            # With the virtual file's own flags, as HDF5 will: that fails if the source is open with others.
            h5py.h5f.open(os.fsencode(file.path), self._intent, self._access)
        except H5PY_ERRORS:
            # Ours has those other flags too, and must not outlast the user's, in the pool or in a traceback.
            del handle
            file.release()
            raise
        return handle

    def _find(self, source: _MappedPart) -> _FoundPart:
        version = version_of(self._locate(source.file))
        handle_of(version).forget(source.name)  # it may have been opened when a link led elsewhere
        dataset = handle_of(version).find(source.name)
        _check_extent(dataset, source.corner, source.values)
        inner = None
        if dataset.is_virtual:
            inner = VirtualSources(version, source.name, dataset.shape, self._depth + 1)
        if dataset.file.filename == version.path:
            return _FoundPart(version, version, inner)
        return _FoundPart(version, version_of(dataset.file.filename), inner)

    def _locate(self, name: str) -> str:
        """In the order that HDF5 searches."""
        if name == ".":
            return self._home
        folder = os.path.dirname(self._home)
        prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(os.pathsep)
        folders = [*filter(None, prefixes), folder, "", os.path.dirname(os.path.realpath(self._home))]
        if os.path.isabs(name):
            candidates = [name, *(os.path.join(each, os.path.basename(name)) for each in folders)]
        else:
            candidates = [os.path.join(each, name) for each in folders]
        return next(filter(os.path.exists, candidates), os.path.join(folder, name))


def _sources_of(properties: H5Id, mapping: int, shape: tuple[int, ...]) -> Iterator[_MappedPart]:
    """One source, or for a numbered series (`%b` in a name) one for each block that begins within `shape`."""
    file, name = properties.get_virtual_filename(mapping), properties.get_virtual_dsetname(mapping)
    target = properties.get_virtual_vspace(mapping)
    everywhere = (0,) * len(shape), (_ENDLESS,) * len(shape)

    def spelled(block: int) -> tuple[str, str]:
        return _with_block_number(file, block), _with_block_number(name, block)

    if spelled(0) != spelled(1):
        start, stride, count, block = target.get_regular_hyperslab()
        axis = count.index(h5py.h5s.UNLIMITED)
        low, high = map(list, everywhere)
        values = math.prod(block) * math.prod(count[:axis] + count[axis + 1 :])
        for number, first in enumerate(range(start[axis], shape[axis], stride[axis])):
            low[axis], high[axis] = first, first + block[axis] - 1
            corner = _highest(properties.get_virtual_srcspace(mapping))
            yield _MappedPart(*spelled(number), (tuple(low), tuple(high)), corner, values)
    elif _is_endless(target) or not (values := target.get_select_npoints()):
        yield _MappedPart(*spelled(0), everywhere)
    else:
        box = target.get_select_bounds() if _is_hyperslab(target) else everywhere
        yield _MappedPart(*spelled(0), box, _highest(properties.get_virtual_srcspace(mapping)), values)


def _with_block_number(name: str, block: int) -> str:
    replacements = {"%%": "%", "%b": str(block)}
    return re.sub("%[%b]", lambda match: replacements[match[0]], name)


def _highest(space: H5Id) -> tuple[int, ...] | None:
    return space.get_select_bounds()[1] if _is_hyperslab(space) else None


def _is_hyperslab(space: H5Id) -> bool:
    return bool(space.get_select_type() == h5py.h5s.SEL_HYPERSLABS)


def _is_endless(space: H5Id) -> bool:
    if not _is_hyperslab(space) or not space.is_regular_hyperslab():
        return False
    _, _, count, block = space.get_regular_hyperslab()
    return h5py.h5s.UNLIMITED in count + block


def _check_extent(dataset: H5Object, corner: tuple[int, ...] | None, values: int) -> None:
    if not isinstance(dataset, h5py.Dataset):
        raise DataError("it is not a dataset")
    fits = corner is None or (len(corner) == dataset.ndim and all(map(int.__lt__, corner, dataset.shape)))
    if not fits or (dataset.size or 0) < values:
        raise DataError(f"its shape {dataset.shape} is smaller than what is mapped from it")


def _renew_lock() -> None:
    global _reading
    _reading = threading.RLock()


# HDF5 closes the sources only when no thread holds the dataset. It reads for one at a time anyway.
_reading = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
