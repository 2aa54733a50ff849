"""The sources of a virtual dataset. Where HDF5 cannot open one it returns fill values, so we look first."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchwell.base.errors import DataError
from batchwell.hdf5.files import FileVersion, OpenFile, opened
from batchwell.hdf5.library import H5PY_ERRORS, h5py, reason
from batchwell.hdf5.selection import Selection

_DEEPEST = 16  # virtual datasets made of virtual datasets
_MOST_KEPT_OPEN = 8
_ENDLESS = np.iinfo(np.int64).max


class VirtualSources:
    def __init__(self, file: FileVersion, name: str, depth: int = 0) -> None:
        self._file, self._name, self._depth = file, name, depth
        if depth > _DEEPEST:
            raise DataError(
                f"{file.path}: {name}: virtual datasets nest more than {_DEEPEST} deep, or in a loop"
            )
        dataset = opened(file).find(name)
        self._home: str = os.path.abspath(dataset.file.filename)
        self._intent, self._access = dataset.file.id.get_intent(), dataset.file.id.get_access_plist()
        properties = dataset.id.get_create_plist()
        count = properties.get_virtual_count()
        self._names = [
            (properties.get_virtual_filename(each), properties.get_virtual_dsetname(each))
            for each in range(count)
        ]
        boxes = [_box(properties.get_virtual_vspace(each), dataset.ndim) for each in range(count)]
        self._boxes = np.array(boxes, np.int64).reshape(count, 2, dataset.ndim)
        self._needs = [_needed(properties, each) for each in range(count)]
        self._found: dict[int, tuple[FileVersion, VirtualSources | None]] = {}

    @contextlib.contextmanager
    def present(self, selection: Selection | None = None) -> Iterator[None]:
        """Hold open every source that `selection` may touch, and check afterwards that none has changed."""
        touched = np.ones(len(self._names), bool)
        for axis, positions in enumerate(selection or ()):
            low, high = self._boxes[:, 0, axis], self._boxes[:, 1, axis]
            if isinstance(positions, range):
                touched &= (low <= positions[-1]) & (high >= positions[0])
            else:
                ordered = np.sort(positions)
                touched &= ordered.searchsorted(low) < ordered.searchsorted(high, "right")
        with contextlib.ExitStack() as stack:
            if len(self._names) > _MOST_KEPT_OPEN:  # HDF5 holds a descriptor for each source it has read
                stack.callback(opened(self._file).forget, self._name)
            held = [self._hold(each, stack) for each in np.flatnonzero(touched).tolist()]
            yield
            for file in filter(None, held):
                file.version.check(f"a source of {self._name} in {self._file.path}")

    def _hold(self, number: int, stack: contextlib.ExitStack) -> OpenFile | None:
        if any("%b" in re.findall("%.", name) for name in self._names[number]):
            return None  # a numbered series, which ends where its files end
        file_name, name = (text.replace("%%", "%") for text in self._names[number])
        try:
            if number not in self._found:
                version = FileVersion.of(self._locate(file_name))
                source = opened(version).find(name)
                _check_extent(source, *self._needs[number])
                inner = VirtualSources(version, name, self._depth + 1) if source.is_virtual else None
                self._found[number] = version, inner
            version, inner = self._found[number]
            version.check(name)
            file = opened(version)
            file.h5()
            # With the virtual file's own flags, as HDF5 will: that fails if the source is open with others.
            h5py.h5f.open(os.fsencode(version.path), self._intent, self._access)
        except H5PY_ERRORS as error:
            raise DataError(
                f"{self._file.path}: {self._name}: the source {file_name}:{name} of this virtual dataset "
                f"cannot be read: {reason(error)}"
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


def _box(space: Any, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The lowest and highest corner of what a mapping fills."""
    if space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and not _is_endless(space):
        return space.get_select_bounds()  # type: ignore[no-any-return]
    return (0,) * rank, (_ENDLESS,) * rank


def _needed(properties: Any, number: int) -> tuple[tuple[int, ...] | None, int]:
    """The highest corner, if known, and the number of values that a mapping takes from its source."""
    target = properties.get_virtual_vspace(number)
    if _is_endless(target) or not (values := target.get_select_npoints()):
        return None, 0
    source = properties.get_virtual_srcspace(number)
    return source.get_select_bounds()[
        1
    ] if source.get_select_type() == h5py.h5s.SEL_HYPERSLABS else None, values


def _is_endless(space: Any) -> bool:
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    _, _, count, block = space.get_regular_hyperslab()
    return h5py.h5s.UNLIMITED in count + block


def _check_extent(source: Any, corner: tuple[int, ...] | None, values: int) -> None:
    if not isinstance(source, h5py.Dataset):
        raise DataError("it is not a dataset")
    fits = corner is None or (len(corner) == source.ndim and all(map(int.__lt__, corner, source.shape)))
    if not fits or (source.size or 0) < values:
        raise DataError(f"its shape {source.shape} is smaller than what is mapped from it")
