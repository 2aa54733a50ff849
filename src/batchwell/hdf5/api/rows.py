"""A dataset whose samples are the rows of HDF5 datasets."""

from __future__ import annotations

import bisect
import glob
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from batchwell.base.errors import DataError
from batchwell.base.source import BatchRequest, Source
from batchwell.hdf5.api.column import Column, Picks
from batchwell.hdf5.api.values import checked_cast, collates_as_tensor
from batchwell.hdf5.index.catalog import CatalogBuilder, cached_catalog, with_progress
from batchwell.hdf5.index.survey import Survey, joined
from batchwell.hdf5.library import h5py, open_h5
from batchwell.hdf5.reading.chunk_store import WASTEFUL, warn_of_waste
from batchwell.memory.flat_arrays import checked_index
from batchwell.storage.block_cache import Numbers, cache_size, claim_warning
from batchwell.storage.file_version import AnyPath, FileVersion, absolute, release


class Rows(Source):
    """Sample i is row i of each field, counting through the files in order.

    `paths` is a path, a glob pattern (its matches are sorted) or a list of those. `fields` gives the sample
    its form: "data" an array, ["data", "label"] a tuple, {"x": "data"} a dict. `axis` is the axis that
    runs over samples and `dtype` casts numbers; each is one value, or a dict with a value for some fields.
    """

    def __init__(
        self,
        paths: AnyPath | Iterable[AnyPath],
        fields: str | Sequence[str] | Mapping[Any, str],
        axis: int | Mapping[Any, int] = 0,
        dtype: Any = None,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        self.paths = _expand(paths)
        self.transform = transform
        self._read_ahead: dict[int, Any] = {}
        self._labels = list(fields) if isinstance(fields, Mapping) else None
        self._is_single = isinstance(fields, str)
        names = [fields] if isinstance(fields, str) else [*(fields.values() if self._labels else fields)]  # type: ignore[union-attr]
        if not names or not all(isinstance(name, str) for name in names):
            raise ValueError(
                f"fields must be the name of a dataset, or a list or dict of names, not {fields!r}"
            )
        self._names = names
        axes = map(operator.index, self._per_field("axis", axis, 0))
        casts = map(checked_cast, self._per_field("dtype", dtype, None))

        distinct = list(dict.fromkeys(self.paths))
        numbers = {path: number for number, path in enumerate(distinct)}
        self._catalog = cached_catalog(["rows", distinct, names], lambda into: _index(into, distinct, names))
        self._columns = [
            Column(self._catalog, range(field, len(self._catalog), len(names)), *form)
            for field, form in enumerate(zip(axes, casts, strict=True))
        ]
        self._check_columns()
        release(self._catalog.files)
        self._files = np.array([numbers[path] for path in self.paths])
        self._starts = [0, *itertools.accumulate(self._columns[0].lengths[file] for file in self._files)]
        self._start_array = np.array(self._starts)
        self._warn_if_cache_is_too_small()

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        if self._read_ahead and (sample := self._read_ahead.pop(index, None)) is not None:
            return self._transformed(sample)
        file, row = self._locate(index)
        return self._transformed(self._pack([column.sample(file, row) for column in self._columns]))

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], list[Any]] | None:
        """How torch's loader reads several samples together. None where user code runs for each sample."""
        is_plain = self.transform is None and type(self).__getitem__ is Rows.__getitem__
        return self._read_together if is_plain else None

    def __repr__(self) -> str:
        files = self.paths[0] if len(self.paths) == 1 else f"{len(self.paths)} files"
        return f"<Rows: {len(self)} of {', '.join(self._names)} in {files}>"

    def read_batch(self, request: BatchRequest) -> Any | None:
        if self.transform is not None or not len(request.indices):
            # The loader now asks for each sample, and stacks what the transform makes of it.
            indices = request.indices.tolist()
            self._read_ahead = dict(zip(indices, self._read_together(indices), strict=True))
            return None
        picks, unchecked = self._picks(request.indices), False
        fields = []
        for column in self._columns:
            if collates_as_tensor(column.dtype) and not column.mismatch:
                out = request.empty((len(picks.rows), *column.row_shape), column.dtype)
                unchecked |= column.fill(picks, out)
                fields.append(torch.from_numpy(out))
            else:
                samples = column.samples(picks)
                fields.append(default_collate(samples if self._is_single or self._labels else tuple(samples)))  # type: ignore[arg-type]
        if unchecked:
            self._columns[0].check(picks)  # once for all fields
        return self._pack(fields) if self._is_single or self._labels else fields

    def sample_name(self, index: int) -> str:
        file, row = self._locate(index)
        return f"{self._catalog.files[file].path}, row {row}"

    def _read_together(self, indices: Sequence[int]) -> list[Any]:
        if not len(indices):
            return []
        picks = self._picks(np.array([checked_index(each, len(self)) for each in indices]))
        fields = [column.samples(picks) for column in self._columns]
        return [self._pack(values) for values in zip(*fields, strict=True)]

    def _locate(self, index: int) -> tuple[int, int]:
        index = checked_index(index, len(self))
        place = bisect.bisect_right(self._starts, index) - 1
        return int(self._files[place]), index - self._starts[place]

    def _picks(self, indices: Numbers) -> Picks:
        if len(self.paths) == 1:
            return Picks([0], None, indices)
        places = self._start_array.searchsorted(indices, "right") - 1
        files, file_of_row = np.unique(self._files[places], return_inverse=True)
        return Picks(
            files.tolist(), file_of_row if len(files) > 1 else None, indices - self._start_array[places]
        )

    def _pack(self, values: Sequence[Any]) -> Any:
        if self._labels:
            return dict(zip(self._labels, values, strict=True))
        return values[0] if self._is_single else tuple(values)

    def _per_field(self, option: str, value: Any, default: Any) -> list[Any]:
        if not isinstance(value, Mapping):
            return [value] * len(self._names)
        labels = self._labels or self._names
        if unknown := [key for key in value if key not in labels and key not in self._names]:
            raise ValueError(f"{option} names {unknown[0]!r}, which is not one of the fields {labels}")
        return [
            value.get(label, value.get(name, default))
            for label, name in zip(labels, self._names, strict=True)
        ]

    def _check_columns(self) -> None:
        for file, lengths in enumerate(zip(*(column.lengths for column in self._columns), strict=True)):
            if len(set(lengths)) > 1:
                counts = ", ".join(
                    f"{name} has {n} rows" for name, n in zip(self._names, lengths, strict=True)
                )
                raise DataError(f"{self._catalog.files[file].path}: the fields differ in length: {counts}")
        for column in self._columns:
            if column.mismatch and self.transform is None:
                raise DataError(f"{column.mismatch}. Make them alike with dtype= or transform=.")

    def _warn_if_cache_is_too_small(self) -> None:
        wasteful = [
            (waste, size, file, name)
            for column, name in zip(self._columns, self._names, strict=True)
            for file, (waste, size) in enumerate(column.wastes)
            if waste >= WASTEFUL
        ]
        if wasteful and (needed := sum(size for _, size, _, _ in wasteful)) > cache_size():
            waste, _, file, name = max(wasteful, key=lambda entry: entry[0] * entry[1])
            claim_warning()  # so that no worker repeats it
            warn_of_waste(self._catalog.files[file].path, name, waste, needed)


def _expand(paths: AnyPath | Iterable[AnyPath]) -> list[str]:
    found = []
    for path in map(os.fsdecode, [paths] if isinstance(paths, str | bytes | os.PathLike) else paths):
        path = os.path.expanduser(path)
        if os.path.lexists(path) or glob.escape(path) == path:
            found.append(path)
        elif matches := sorted(glob.glob(path, recursive=True)):
            found += matches
        else:
            raise DataError(f"{path}: no file matches this pattern")
    if not found:
        raise DataError("Rows was given an empty list of files")
    return [absolute(path) for path in found]


def _index(builder: CatalogBuilder, paths: list[str], names: list[str]) -> None:
    versions = [FileVersion.of(path) for path in paths]
    for version in versions:  # first, so that a file's number is its place in `paths`
        builder.add_file(version)
    release(versions)
    for version in with_progress(versions, "indexing", "file"):
        with open_h5(version.path) as h5:
            survey = Survey(version, h5)
            for name in names:
                builder.add(survey, survey.require(name, h5py.h5d.DatasetID), joined("/", name))
