"""A dataset whose samples are the rows of HDF5 datasets."""

from __future__ import annotations

import bisect
import itertools
import operator
import os
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from batchwell.base.blocks import Blocks
from batchwell.base.errors import DataError, warn
from batchwell.base.source import BatchRequest
from batchwell.base.wrappers import Leaves
from batchwell.hdf5.api import cf, netcdf
from batchwell.hdf5.api.bands import common_band
from batchwell.hdf5.api.column import Column
from batchwell.hdf5.api.joined_rows import JoinedRows
from batchwell.hdf5.api.picks import Picks, Stretches
from batchwell.hdf5.api.sliding_window import SlidingWindow
from batchwell.hdf5.api.values import checked_cast
from batchwell.hdf5.index.catalog import CatalogBuilder, cached_catalog
from batchwell.hdf5.index.survey import Survey, joined
from batchwell.hdf5.library import blaming, h5py
from batchwell.hdf5.reading.handles import open_version
from batchwell.hdf5.reading.waste import WASTEFUL, warn_of_waste
from batchwell.memory.flat_arrays import checked_index
from batchwell.storage.block_cache import Numbers, cache_size, claim_warning
from batchwell.storage.field_source import FieldSource, FieldTransforms
from batchwell.storage.fields import Fields
from batchwell.storage.file_version import release, versions_of
from batchwell.storage.numbering import out_of_order
from batchwell.storage.paths import AnyPath, expand_paths
from batchwell.storage.progress_bar import with_progress
from batchwell.storage.read_ahead import Ranges
from batchwell.storage.url import StorageOptions

_FEWEST_BLOCKS = 3  # a smaller window mixes nothing
# From so many rows on, a slice for each window is quicker than a list of all rows.
_LONG_WINDOW, _LONG_REMOTE_WINDOW = 256, 16


class Rows(FieldSource):
    """Sample i is row i of each field, counting through the files in order.

    `paths` is a path, a glob pattern (its matches are sorted) or a list of those. `fields` gives the sample
    its form: "data" an array, ["data", "label"] a tuple, {"x": "data"} a dict. `axis` is the axis that
    runs over samples and `dtype` casts numbers; each is one value, or a dict with a value for some fields.
    `transform` is one for the whole sample, or such a dict. Paths may be URLs, which `storage_options` give
    access to.

    With `window`, sample i is so many rows from row `i * stride` on, also across files. `decode_cf` applies
    each file's scale, offset and fill values as netCDF4 does, and gives NaN for what is masked.
    """

    _has_warned = False
    _window: SlidingWindow | None = None

    def __init__(
        self,
        paths: AnyPath | Iterable[AnyPath],
        fields: str | Sequence[str] | Mapping[Any, str],
        axis: int | Mapping[Any, int] = 0,
        dtype: Any = None,
        transform: FieldTransforms = None,
        window: int | None = None,
        stride: int = 1,
        decode_cf: bool = False,
        *,
        storage_options: StorageOptions | None = None,
    ) -> None:
        self.paths = expand_paths(paths, storage_options)
        if not self.paths:
            raise DataError("Rows was given an empty list of files")
        self._window = SlidingWindow.of(window, stride)
        if self._window is not None and isinstance(paths, str | os.PathLike):
            self._warn_if_misnumbered()
        self._read_ahead: dict[int, Any] = {}  # samples of the running batch that await their transform
        self._fields = Fields.of(fields)
        names = self._fields.names
        axes = map(operator.index, self._fields.option_for_each("axis", axis, 0))
        casts = map(checked_cast, self._fields.option_for_each("dtype", dtype, None))

        distinct = list(dict.fromkeys(self.paths))  # a file may be listed twice
        is_netcdf_meant = bool(decode_cf) or self._window is not None
        self._catalog = cached_catalog(
            ["rows", distinct, names, is_netcdf_meant, bool(decode_cf)],
            distinct,
            lambda into: _index(into, distinct, names, is_netcdf_meant, decode_cf),
        )
        self._columns = [
            Column(self._catalog, range(field, len(self._catalog), len(names)), own_axis, cast)
            for field, (own_axis, cast) in enumerate(zip(axes, casts, strict=True))
        ]
        for column in self._columns:
            column.are_rows_read_again = self._window is not None and self._window.overlaps
        self._check_lengths()
        release(self._catalog.files)

        # For each of `paths`: its number in the catalog, and the index of its first sample.
        numbers = {path: number for number, path in enumerate(distinct)}
        self._files = np.array([numbers[path] for path in self.paths])
        self._starts = [0, *itertools.accumulate(self._columns[0].lengths[file] for file in self._files)]
        self._start_array = np.array(self._starts)
        self._set_transform(transform)
        self._check_forms()
        self._warn_if_no_shuffle_fits()

    def __len__(self) -> int:
        if self._window is None:
            return self._starts[-1]
        return self._window.count(self._starts[-1])

    def __getitem__(self, index: int) -> Any:
        index = checked_index(index, len(self))
        sample = self._read_ahead.pop(index, None)
        if sample is None:
            sample = self._stored_sample(index)
        return self._transformed_at(index, sample)

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], list[Any]] | None:
        """How torch's loader reads several samples together. None where user code runs for each sample."""
        if self.transform is not None or type(self).__getitem__ is not Rows.__getitem__:
            return None
        return self._stored_samples

    def __repr__(self) -> str:
        files = self.paths[0] if len(self.paths) == 1 else f"{len(self.paths)} files"
        return f"<Rows: {len(self)} of {', '.join(self._fields.names)} in {files}>"

    def read_batch(self, request: BatchRequest) -> Any | None:
        """The collated batch. With a transform, the samples are only read, and kept until asked for."""
        if self._transforms_columns and len(request.indices):
            return self._batch_of(request, self._columns_of(request.indices))
        if self.transform is not None or not len(request.indices):
            indices = request.indices.tolist()
            self._read_ahead = dict(zip(indices, self._stored_samples(indices), strict=True))
            return None
        picks = self._picks(request.indices)
        batch_axes = [len(request.indices)]
        if self._window is not None:
            batch_axes.append(self._window.length)
        needs_check = False
        collated = []
        for column in self._columns:
            if column.fills_tensors:
                out = request.empty((*batch_axes, *column.row_shape), column.dtype)
                needs_check |= column.fill(picks, out.reshape(len(picks), *column.row_shape))
                collated.append(torch.from_numpy(out))
            else:
                collated.append(self._fields.collate(self._values(column, picks)))
        if needs_check:
            self._columns[0].check(picks)  # once for all fields
        return self._fields.batch(collated)

    def joined(self, leaves: Leaves) -> JoinedRows | None:
        """Where all have the same fields, of the same form."""
        if all(type(other) is Rows and JoinedRows.can_join(self, other) for other in leaves.datasets):
            return JoinedRows(leaves)
        return None

    def expect(self, indices: Numbers) -> list[Ranges]:
        """The rows of each field, or the chunks that hold them."""
        picks = self._picks(indices)
        return [ranges for column in self._columns for ranges in column.expect(picks)]

    @property
    def is_remote(self) -> bool:
        """Whether any file lies behind a URL."""
        return self._catalog.is_remote

    def sample_name(self, index: int) -> str:
        """The file, and the sample's first row within it."""
        index = checked_index(index, len(self))
        if self._window is not None:
            index *= self._window.stride
        file, row = self._locate(index)
        return f"{self._catalog.files[file].path}, row {row}"

    def stored_blocks(self) -> Blocks:
        """The rows that share their chunks."""
        bands_by_file = list(zip(*(column.bands() for column in self._columns), strict=True))
        release(self._catalog.files)
        blocks = {bands: common_band(bands) for bands in set(bands_by_file)}
        chosen = [blocks[bands_by_file[file]] for file in self._files]
        if self._window is not None:
            return self._window.blocks(self._start_array, chosen)
        return Blocks(
            np.diff(self._starts), [each.rows for each in chosen], [each.row_bytes for each in chosen]
        )

    def expect_shuffle(self, window: int | None) -> None:
        """Warns if the chunks that this shuffle keeps in use do not fit the cache."""
        rows = 1 if self._window is None else self._window.length
        wasteful = [
            (waste / rows, size, file, name)
            for column, name in zip(self._columns, self._fields.names, strict=True)
            for file, (waste, size) in enumerate(column.wastes)
            if waste / rows >= WASTEFUL
        ]
        needed = sum(size for _, size, _, _ in wasteful)
        if window is not None:
            needed = min(needed, window)
        if wasteful and needed > cache_size() and not self._has_warned:
            waste, _, file, name = max(wasteful, key=lambda entry: entry[0] * entry[1])
            self._has_warned = True
            claim_warning()  # so that no worker repeats it
            warn_of_waste(self._catalog.files[file].path, name, waste, needed)

    def _stored_sample(self, index: int) -> Any:
        if self._window is not None:
            return super()._stored_sample(index)
        file, row = self._locate(index)
        return self._fields.sample([column.sample(file, row) for column in self._columns])

    def _columns_of(self, indices: Numbers) -> list[Sequence[Any]]:
        picks = self._picks(indices)
        return [self._values(column, picks) for column in self._columns]

    def _values(self, column: Column, picks: Picks | Stretches) -> list[Any]:
        if self._window is None:
            return column.samples(picks)
        return column.windows(picks, self._window.length)

    def _locate(self, row: int) -> tuple[int, int]:
        """For a row of all files: the number of its file in the catalog, and the row there."""
        place = bisect.bisect_right(self._starts, row) - 1
        return int(self._files[place]), row - self._starts[place]

    def _picks(self, indices: Numbers) -> Picks | Stretches:
        """All rows of these samples."""
        if self._window is None:
            return self._single_rows(indices)
        long_window = _LONG_REMOTE_WINDOW if self.is_remote else _LONG_WINDOW
        if self._window.length < long_window:
            return self._single_rows(self._window.rows(indices))
        return self._stretches((indices * self._window.stride).tolist(), self._window.length)

    def _stretches(self, starts: list[int], length: int) -> Stretches:
        stretches = Stretches()
        for start in starts:
            done = 0
            while done < length:
                file, row = self._locate(start + done)
                rows = range(row, min(row + length - done, self._columns[0].lengths[file]))
                stretches.add(file, rows)
                done += len(rows)
        return stretches

    def _single_rows(self, indices: Numbers) -> Picks:
        if len(self.paths) == 1:
            return Picks([0], None, indices)
        places = self._start_array.searchsorted(indices, "right") - 1
        rows = indices - self._start_array[places]
        files, file_of_row = np.unique(self._files[places], return_inverse=True)
        if len(files) == 1:
            return Picks(files.tolist(), None, rows)
        return Picks(files.tolist(), file_of_row, rows)

    def _check_lengths(self) -> None:
        lengths_by_file = zip(*(column.lengths for column in self._columns), strict=True)
        for file, lengths in enumerate(lengths_by_file):
            if len(set(lengths)) > 1:
                pairs = zip(self._fields.names, lengths, strict=True)
                counts = ", ".join(f"{name} has {length} rows" for name, length in pairs)
                raise DataError(f"{self._catalog.files[file].path}: the fields differ in length: {counts}")

    def _check_forms(self) -> None:
        if self._window is not None and not len(self):
            rows = self._starts[-1]
            raise DataError(
                f"{self.paths[0]}: window is {self._window.length:,}, but all files have {rows:,} rows"
            )
        transforms = self._field_transforms() or [self.transform] * len(self._columns)
        for column, transform in zip(self._columns, transforms, strict=True):
            if column.mismatch and self._window is not None:
                raise DataError(
                    f"{column.mismatch}. A window needs rows of one form; dtype= gives them one type."
                )
            if column.mismatch and transform is None:
                raise DataError(f"{column.mismatch}. Make them alike with dtype= or transform=.")

    def _warn_if_misnumbered(self) -> None:
        if disorder := out_of_order(self.paths):
            warn(f"{disorder}, and windows run across the files so. Pass a list in the order of time.")

    def _warn_if_no_shuffle_fits(self) -> None:
        """Where the cache has room for a window of blocks, any warning waits until the order is known."""
        blocks = (
            waste * size / max(length, 1)
            for column in self._columns
            for (waste, size), length in zip(column.wastes, column.lengths, strict=True)
            if waste >= WASTEFUL
        )
        self.expect_shuffle(window=int(_FEWEST_BLOCKS * max(blocks, default=0)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_fields" not in state:  # from the first release
            self._fields = Fields(state["_names"], state["_labels"], state["_is_single"])


def _index(
    builder: CatalogBuilder, paths: list[str], names: list[str], checks_netcdf: bool, notes_cf: bool
) -> None:
    """The datasets are numbered file by file, and within a file in the order of `names`."""
    versions = list(with_progress(versions_of(paths, "an HDF5 file"), "opening", "file"))
    for version in versions:  # first, so that a file's number is its place in `paths`
        builder.add_file(version)
    release(versions)
    for version in with_progress(versions, "indexing", "file"):
        with open_version(version) as h5:
            survey = Survey(version, h5)
            for name in names:
                dataset = survey.require(name, h5py.h5d.DatasetID)
                builder.add(survey, dataset, joined("/", name))
                if checks_netcdf:
                    netcdf.require_whole_variable(h5py.Dataset(dataset), version.path, joined("/", name))
                if notes_cf:
                    with blaming(version.path, name):
                        notes = cf.noted(h5py.Dataset(dataset).attrs)
                    builder.arrays.setdefault("cf", array("q")).append(builder.add_text(notes))
