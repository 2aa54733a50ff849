"""A dataset whose samples are the rows of Parquet files."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from torch.utils.data import default_collate

from batchwell.base.blocks import Blocks
from batchwell.base.errors import DataError
from batchwell.base.source import BatchRequest
from batchwell.memory.flat_arrays import checked_index
from batchwell.parquet.footer import A_PARQUET_FILE, Footer
from batchwell.parquet.library import pa
from batchwell.parquet.reader import Reader, warn_of_waste
from batchwell.parquet.row_groups import RowGroups
from batchwell.parquet.values import Unreadable
from batchwell.storage.block_cache import cache_size, claim_warning
from batchwell.storage.field_source import FieldSource, FieldTransforms
from batchwell.storage.fields import Fields
from batchwell.storage.file_indexes import file_indexes
from batchwell.storage.paths import AnyPath, expand_paths, files_named
from batchwell.storage.read_ahead import Ranges
from batchwell.storage.url import StorageOptions

_WASTEFUL = 4  # rows in a row group, from which on it matters whether the cache holds it


class BadValue(DataError):
    """One row cannot be read, though its row group can."""


class Rows(FieldSource):
    """Sample i is row i, counting through the files in order. Only the columns in `fields` are read.

    `paths` is a path or URL, a glob pattern, braces as in "train-{000..127}.parquet", or a list of those.
    `fields` gives the sample its form: "image" a value, ["image", "label"] a tuple, {"x": "image"} a dict. A
    list of numbers gives an array, an image of Hugging Face its bytes, and a null None. `transform` is one
    for the sample, or a dict with one for some fields.
    """

    def __init__(
        self,
        paths: AnyPath | Iterable[AnyPath],
        fields: str | Sequence[str] | Mapping[Any, str],
        transform: FieldTransforms = None,
        *,
        storage_options: StorageOptions | None = None,
    ) -> None:
        self.paths = expand_paths(paths, storage_options)
        if not self.paths:
            raise DataError("Rows was given an empty list of files")
        self._fields = Fields.of(fields)
        names = list(dict.fromkeys(self._fields.names))
        indexes = file_indexes(
            self.paths,
            A_PARQUET_FILE,
            [pa.__version__, Footer._fields, names],
            lambda file: Footer.of(file, names).as_bytes(),
        )
        footers = [Footer.from_bytes(index) for _, index in indexes]
        _require_one_kind(self.paths, footers)
        self.classes = _classes_in(self.paths, footers)
        """The names of the labels, where exactly one field is a `ClassLabel` of Hugging Face. Else None."""
        self._groups = RowGroups([file for file, _ in indexes], footers, names)
        self._reader = Reader(self._groups)
        self._is_remote = any(file.is_remote for file in self._groups.files)
        self._has_warned = False
        self._set_transform(transform)

    def __len__(self) -> int:
        return int(self._groups.starts[-1])

    def __repr__(self) -> str:
        return f"<batchwell.parquet.Rows of {len(self):,} rows in {files_named(self.paths)}>"

    def sample_name(self, index: int) -> str:
        """The file, and the row within it."""
        return self._groups.name_of(checked_index(index, len(self)))

    def read_batch(self, request: BatchRequest) -> Any | None:
        """Rows are far quicker to read together, so that is done under any transform."""
        batch = super().read_batch(request)
        if batch is not None or not len(request.indices):
            return batch
        samples = self._stored_samples(request.indices.tolist())
        return default_collate([self._transformed_at(at, samples[row]) for row, at in request.samples()])

    def stored_blocks(self) -> Blocks:
        """The row groups."""
        rows = np.diff(self._groups.starts)
        return Blocks(rows, rows, self._groups.sizes / np.maximum(rows, 1))

    def expect_shuffle(self, window: int | None) -> None:
        """Warns if the row groups that this shuffle keeps in use do not fit the cache."""
        needed = int(self._groups.sizes.sum())
        if window is not None:
            needed = min(needed, window)
        waste = len(self) / max(len(self._groups.sizes), 1)
        if needed > cache_size() and waste >= _WASTEFUL and not self._has_warned:
            self._has_warned = True
            claim_warning()  # so that no worker repeats it
            warn_of_waste(self._groups, waste)

    def expect(self, indices: npt.NDArray[np.int64]) -> list[Ranges]:
        """The chosen columns of the row groups that are still to be decoded."""
        return self._reader.ranges(indices)

    @property
    def is_remote(self) -> bool:
        """Whether any file lies behind a URL."""
        return self._is_remote

    def _columns_of(self, indices: npt.NDArray[np.int64]) -> list[Sequence[Any]]:
        by_name = dict(zip(self._groups.names, self._reader.columns(indices), strict=True))
        for name, column in by_name.items():
            if Unreadable in (kinds := list(map(type, column))):
                row = kinds.index(Unreadable)
                raise BadValue(f"{self.sample_name(int(indices[row]))}, column {name}: {column[row].cause}")
        names = self._fields.names
        # A column that serves two fields is copied, or a transform of one might change the other.
        return [
            copy.deepcopy(by_name[name]) if name in names[:field] else by_name[name]
            for field, name in enumerate(names)
        ]


def _require_one_kind(paths: list[str], footers: list[Footer]) -> None:
    """A batch would otherwise take the type of its first sample, and round the others without a word."""
    first_seen: dict[str, tuple[str, str]] = {}
    for path, footer in zip(paths, footers, strict=True):
        for part, kind in footer.outline.items() if any(footer.rows) else ():
            first_kind, first_path = first_seen.setdefault(part, (kind, path))
            if kind != first_kind:
                raise DataError(f"{path}: the column {part} holds {kind}, but {first_kind} in {first_path}")


def _classes_in(paths: list[str], footers: list[Footer]) -> list[str] | None:
    """Files that name their labels differently would give one number to two classes."""
    labelled = [(path, footer.classes) for path, footer in zip(paths, footers, strict=True) if footer.classes]
    if not labelled:
        return None
    first_path, classes = labelled[0]
    for path, other in labelled:
        if other != classes:
            raise DataError(f"{path}: its labels stand for other classes than those in {first_path}")
    return classes[0] if len(classes) == 1 else None
