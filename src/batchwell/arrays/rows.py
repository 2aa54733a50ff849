"""A dataset whose samples are the rows of .npy files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from batchwell.arrays.npy import header_of, heads_of
from batchwell.arrays.series import Series
from batchwell.arrays.stored_array import Array, StoredArray
from batchwell.base.blocks import Blocks
from batchwell.base.errors import DataError, warn
from batchwell.base.source import BatchRequest
from batchwell.memory.flat_arrays import checked_index
from batchwell.storage.byte_ranges import Offsets
from batchwell.storage.encoded import is_user_code
from batchwell.storage.field_source import FieldSource, FieldTransforms
from batchwell.storage.fields import Fields
from batchwell.storage.file_version import FileVersion
from batchwell.storage.numbering import out_of_order
from batchwell.storage.paths import AnyPath, expand_paths, files_named
from batchwell.storage.read_ahead import Ranges
from batchwell.storage.url import StorageOptions

Paths = AnyPath | Iterable[AnyPath]

_TEXT = "US"  # kinds of dtype


class Rows(FieldSource):
    """Sample i is row i of the array, counting through the files in order.

    `paths` is a path, a glob pattern (its matches are sorted) or a list of those. A dict of such gives
    samples that are dicts, and `transform` may then be a dict too. Paths may be URLs, which `storage_options`
    give access to.
    """

    def __init__(
        self,
        paths: Paths | Mapping[Any, Paths],
        transform: FieldTransforms = None,
        *,
        storage_options: StorageOptions | None = None,
    ) -> None:
        if isinstance(paths, Mapping):
            self._fields = Fields.of({key: str(key) for key in paths})
            paths_by_field = list(paths.values())
        else:
            self._fields = Fields.of("array")
            paths_by_field = [paths]
        files_by_field = [expand_paths(each, storage_options) for each in paths_by_field]
        _warn_if_paired_out_of_order(paths_by_field, files_by_field)
        self._columns = [_Column(files) for files in files_by_field]
        self._check_lengths()
        self._set_transform(transform)
        for column, own in zip(self._columns, self._transform_of_each_field(), strict=True):
            if column.mismatch and own is None:
                raise DataError(f"{column.mismatch}. Make them alike with transform=.")

    def __len__(self) -> int:
        return len(self._columns[0].series)

    def __repr__(self) -> str:
        paths = [array.file.path for column in self._columns for array in column.series.arrays]
        return f"<batchwell.arrays.Rows of {len(self):,} rows in {files_named(paths)}>"

    def read_batch(self, request: BatchRequest) -> Any | None:
        """Without a transform, numbers go straight into the batch."""
        if self.transform is not None or not len(request.indices):
            return super().read_batch(request)
        collated = []
        for column in self._columns:
            if column.fills_tensors:
                out = request.empty((len(request.indices), *column.row_shape), column.dtype)
                column.series.fill(request.indices, out)
                collated.append(torch.from_numpy(out))
            else:
                collated.append(self._fields.collate(column.samples(request.indices)))
        return self._fields.batch(collated)

    def sample_name(self, index: int) -> str:
        """The first field's file, and the row within it."""
        array, row = self._columns[0].series.locate(checked_index(index, len(self)))
        return f"{array.file.path}, row {row}"

    def stored_blocks(self) -> Blocks:
        """Runs of rows, which end with the files of the first field."""
        first, *others = (column.series.arrays for column in self._columns)
        other_bytes = sum(max(array.sample_bytes for array in arrays) for arrays in others)
        return Blocks([each.count for each in first], 1, [each.sample_bytes + other_bytes for each in first])

    def expect(self, indices: Offsets) -> list[Ranges]:
        """The rows of each field."""
        return [ranges for column in self._columns for ranges in column.series.ranges(indices)]

    @property
    def is_remote(self) -> bool:
        """Whether any file lies behind a URL."""
        return any(column.series.is_remote for column in self._columns)

    @property
    def _transforms_columns(self) -> bool:
        """Also for a transform of the user's, since a row costs much more to read by itself."""
        transforms = self._field_transforms()
        return transforms is not None and sum(map(is_user_code, transforms)) <= 1

    def _columns_of(self, indices: Offsets) -> list[Sequence[Any]]:
        return [column.samples(indices) for column in self._columns]

    def _stored_sample(self, index: int) -> Any:
        return self._fields.sample([column.sample(index) for column in self._columns])

    def _transform_of_each_field(self) -> list[Any]:
        return self._field_transforms() or [self.transform] * len(self._columns)

    def _check_lengths(self) -> None:
        lengths = [len(column.series) for column in self._columns]
        if len(set(lengths)) > 1:
            pairs = zip(self._fields.names, lengths, strict=True)
            counts = ", ".join(f"{name} has {length:,} rows" for name, length in pairs)
            raise DataError(f"the fields differ in length: {counts}")


class _Column:
    """One field: its files, and the form of its rows."""

    def __init__(self, paths: list[str]) -> None:
        self.series = Series([_rows_in(version, head) for version, head in heads_of(paths)])
        first, *others = self.series.arrays
        slow = [each.file.path for each in (first, *others) if each.is_scattered and each.file.is_remote]
        if slow:
            warn(
                f"{slow[0]} is in Fortran order, so each value of a row lies elsewhere, and reading it "
                "from a URL is very slow. Save numpy.ascontiguousarray(array) in its place."
            )
        self.row_shape, self.dtype = first.shape, first.dtype.newbyteorder("=")
        self.mismatch = next((_difference(each, first) for each in others if not _is_like(each, first)), None)
        """How the rows of one file differ from those of the first, if any do."""
        self.fills_tensors = self.dtype.kind in "biufc" and self.dtype.char not in "gG"  # no long double

    def sample(self, index: int) -> Any:
        """The value of one row."""
        array, row = self.series.locate(index)
        return _as_samples(array.read(np.array([row])))[0]

    def samples(self, indices: Offsets) -> list[Any]:
        """The value of each row."""
        samples: list[Any] = [None] * len(indices)
        for places, values in self.series.parts(indices):
            for place, sample in zip(places.tolist(), _as_samples(values), strict=True):
                samples[place] = sample
        return samples


def _warn_if_paired_out_of_order(paths_by_field: list[Paths], files_by_field: list[list[str]]) -> None:
    """Where all fields are out of order, they are so alike. A list is the user's own choice."""
    disorders = list(map(out_of_order, files_by_field))
    if all(disorders):
        return
    for paths, disorder in zip(paths_by_field, disorders, strict=True):
        if disorder and isinstance(paths, str | os.PathLike):
            warn(
                f"{disorder}. Its rows may not be those of the other fields: pass a list in the right order."
            )


def _rows_in(version: FileVersion, head: bytes) -> StoredArray:
    dtype, shape, is_fortran, offset = header_of(version, head)
    if not shape:
        raise DataError(f"{version.path}: a scalar has no rows")
    count, row_shape = shape[0], shape[1:]
    if is_fortran and row_shape:
        return StoredArray(version, dtype, row_shape, count, offset, dtype.itemsize, is_scattered=True)
    step = int(np.prod(row_shape, dtype=np.int64)) * dtype.itemsize
    return StoredArray(version, dtype, row_shape, count, offset, step)


def _as_samples(values: Array) -> list[Any]:
    """Text as `str` or `bytes`, all else in native byte order. Copies, so that none keeps its batch."""
    if values.dtype.kind in _TEXT:
        return list(values.tolist())
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if values.ndim == 1 or len(values) == 1:
        return list(values)
    return [row.copy() for row in values]


def _is_like(array: StoredArray, first: StoredArray) -> bool:
    """The byte order and the width of text may differ."""
    if array.shape != first.shape:
        return False
    if first.dtype.kind in _TEXT:
        return array.dtype.kind == first.dtype.kind
    return bool(array.dtype.newbyteorder("=") == first.dtype.newbyteorder("="))


def _difference(array: StoredArray, first: StoredArray) -> str:
    return (
        f"{array.file.path}: rows of {array.dtype} {array.shape} differ from "
        f"the {first.dtype} {first.shape} in {first.file.path}"
    )
