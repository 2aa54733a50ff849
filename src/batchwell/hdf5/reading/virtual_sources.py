"""The sources of a virtual dataset. Where HDF5 cannot open one it returns fill values, so we look first."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell.base.errors import DataError
from batchwell.hdf5.library import H5PY_ERRORS, h5py, reason
from batchwell.hdf5.reading.selection import Selection
from batchwell.storage.file_version import FileVersion, OpenFile, opened

_DEEPEST = 16  # virtual datasets made of virtual datasets
_MOST_KEPT_OPEN = 8
_ENDLESS = np.iinfo(np.int64).max


@dataclass(frozen=True, slots=True)
class _Source:
    file: str
    name: str
    box: tuple[tuple[int, ...], tuple[int, ...]]
    """The lowest and highest corner of what it fills."""
    corner: tuple[int, ...] | None = None
    """The highest that is taken from it, if that is known."""
    values: int = 0


class VirtualSources:
    """`shape` is the dataset's as its reader knows it. With an unlimited mapping, it follows the sources."""

    def __init__(self, file: FileVersion, name: str, shape: tuple[int, ...], depth: int = 0) -> None:
        self._file, self._name, self._shape, self._depth = file, name, shape, depth
        if depth > _DEEPEST:
            raise DataError(
                f"{file.path}: {name}: virtual datasets nest more than {_DEEPEST} deep, or in a loop"
            )
        dataset = opened(file).find(name)
        self._home: str = os.path.abspath(dataset.file.filename)
        self._intent, self._access = dataset.file.id.get_intent(), dataset.file.id.get_access_plist()
        properties = dataset.id.get_create_plist()
        mappings = range(properties.get_virtual_count())
        self._sources = [source for each in mappings for source in _sources_of(properties, each, shape)]
        boxes = np.array([source.box for source in self._sources], np.int64)
        self._boxes = boxes.reshape(len(self._sources), 2, len(shape))
        self._kept_open: set[int] = set()
        self._found: dict[int, tuple[FileVersion, FileVersion, VirtualSources | None]] = {}

    @contextlib.contextmanager
    def present(self, selection: Selection | None = None) -> Iterator[None]:
        """Hold open every source that `selection` may touch, and check afterwards that none has changed."""
        touched = np.ones(len(self._sources), bool)
        for axis, positions in enumerate(selection or ()):
            low, high = self._boxes[:, 0, axis], self._boxes[:, 1, axis]
            if isinstance(positions, range):
                touched &= (low <= positions[-1]) & (high >= positions[0])
            else:
                ordered = np.sort(positions)
                touched &= ordered.searchsorted(low) < ordered.searchsorted(high, "right")
        numbers = np.flatnonzero(touched).tolist()
        with contextlib.ExitStack() as stack:
            if not all(each in self._found for each in numbers):
                self._close()  # HDF5 may hold an older version of a source than the one that is checked here
            self._kept_open.update(numbers)
            if len(self._kept_open) > _MOST_KEPT_OPEN:  # HDF5 holds a descriptor for each source it has read
                stack.callback(self._close)
            held = [self._hold(each, stack) for each in numbers]
            shape = opened(self._file).find(self._name).shape or ()
            if any(map(operator.lt, shape, self._shape)):
                raise DataError(
                    f"{self._file.path}: {self._name}: this virtual dataset has shrunk from {self._shape} to "
                    f"{shape} since it was opened: a source is gone, or is shorter"
                )
            yield
            for number, file in zip(numbers, held, strict=True):
                for version in {file.version, self._found[number][1]}:
                    version.check(f"a source of {self._name} in {self._file.path}")

    def _close(self) -> None:
        opened(self._file).forget(self._name)
        self._kept_open.clear()

    def _hold(self, number: int, stack: contextlib.ExitStack) -> OpenFile:
        source = self._sources[number]
        try:
            if number not in self._found:
                version = FileVersion.of(self._locate(source.file))
                opened(version).forget(source.name)  # it may have been opened when a link led elsewhere
                dataset, inner = opened(version).find(source.name), None
                _check_extent(dataset, source.corner, source.values)
                if dataset.is_virtual:
                    inner = VirtualSources(version, source.name, dataset.shape, self._depth + 1)
                is_linked = dataset.file.filename != version.path
                home = FileVersion.of(dataset.file.filename) if is_linked else version
                self._found[number] = version, home, inner
            version, home, inner = self._found[number]
            for each in {version, home}:
                each.check(source.name)
            file = opened(version)
            file.h5()
            # With the virtual file's own flags, as HDF5 will: that fails if the source is open with others.
            h5py.h5f.open(os.fsencode(version.path), self._intent, self._access)
        except H5PY_ERRORS as error:
            raise DataError(
                f"{self._file.path}: {self._name}: the source {source.file}:{source.name} of this virtual "
                f"dataset cannot be read: {reason(error)}"
            ) from error
        if inner is not None:
            stack.enter_context(inner.present())
        return file

    def _locate(self, name: str) -> str:
        """In the order that HDF5 searches."""
        if name == ".":
            return self._home
        folder, candidates = os.path.dirname(self._home), [name] if os.path.isabs(name) else []
        relative = os.path.basename(name) if candidates else name
        prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(os.pathsep)
        folders = [*filter(None, prefixes), folder, "", os.path.dirname(os.path.realpath(self._home))]
        candidates += [os.path.join(each, relative) for each in folders]
        return next(filter(os.path.exists, candidates), os.path.join(folder, name))


def _sources_of(properties: Any, mapping: int, shape: tuple[int, ...]) -> Iterator[_Source]:
    """One source, or for a numbered series (`%b` in a name) one for each block that begins within `shape`."""
    names = properties.get_virtual_filename(mapping), properties.get_virtual_dsetname(mapping)
    target, everywhere = properties.get_virtual_vspace(mapping), ((0,) * len(shape), (_ENDLESS,) * len(shape))

    def spelled(block: int) -> tuple[str, str]:
        file, name = (re.sub("%[%b]", lambda at: "%" if at[0] == "%%" else str(block), n) for n in names)
        return file, name

    if spelled(0) != spelled(1):
        start, stride, count, block = target.get_regular_hyperslab()
        axis, low, high = count.index(h5py.h5s.UNLIMITED), *map(list, everywhere)
        values = math.prod(block) * math.prod(count[:axis] + count[axis + 1 :])
        for number, first in enumerate(range(start[axis], shape[axis], stride[axis])):
            low[axis], high[axis] = first, first + block[axis] - 1
            corner = _highest(properties.get_virtual_srcspace(mapping))
            yield _Source(*spelled(number), (tuple(low), tuple(high)), corner, values)
    elif _is_endless(target) or not (values := target.get_select_npoints()):
        yield _Source(*spelled(0), everywhere)
    else:
        box = target.get_select_bounds() if _is_hyperslab(target) else everywhere
        yield _Source(*spelled(0), box, _highest(properties.get_virtual_srcspace(mapping)), values)


def _highest(space: Any) -> tuple[int, ...] | None:
    return space.get_select_bounds()[1] if _is_hyperslab(space) else None


def _is_hyperslab(space: Any) -> bool:
    return bool(space.get_select_type() == h5py.h5s.SEL_HYPERSLABS)


def _is_endless(space: Any) -> bool:
    if not _is_hyperslab(space) or not space.is_regular_hyperslab():
        return False
    _, _, count, block = space.get_regular_hyperslab()
    return h5py.h5s.UNLIMITED in count + block


def _check_extent(dataset: Any, corner: tuple[int, ...] | None, values: int) -> None:
    if not isinstance(dataset, h5py.Dataset):
        raise DataError("it is not a dataset")
    fits = corner is None or (len(corner) == dataset.ndim and all(map(int.__lt__, corner, dataset.shape)))
    if not fits or (dataset.size or 0) < values:
        raise DataError(f"its shape {dataset.shape} is smaller than what is mapped from it")
