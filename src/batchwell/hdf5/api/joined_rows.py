"""The `Rows` of a `ConcatDataset`, read as one `Rows` of all their files is."""

from __future__ import annotations

import copy
import itertools
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from batchwell.base.joined import Joined
from batchwell.base.source import BatchRequest
from batchwell.base.wrappers import Leaves
from batchwell.hdf5.api.column import Column
from batchwell.hdf5.index.catalog import Catalog
from batchwell.hdf5.reading.reader import Reader

if TYPE_CHECKING:
    from batchwell.hdf5.api.rows import Rows


class JoinedRows(Joined):
    """The parts keep their own indexes and file versions, and no file is opened to join them."""

    def __init__(self, leaves: Leaves) -> None:
        super().__init__(leaves)
        parts: list[Rows] = leaves.datasets
        catalog = _JoinedCatalog(parts)
        self._whole = whole = copy.copy(parts[0])
        whole.transform = None
        whole.paths = [path for part in parts for path in part.paths]
        whole._catalog = cast(Catalog, catalog)
        whole._columns = [
            Column.joined(columns, whole._catalog, catalog.entries_of(field))
            for field, columns in enumerate(zip(*(part._columns for part in parts), strict=True))
        ]
        whole._files = np.concatenate(
            [part._files + first for part, first in zip(parts, catalog.first_files, strict=True)]
        )
        lengths = whole._columns[0].lengths
        whole._starts = [0, *itertools.accumulate(lengths[file] for file in whole._files.tolist())]
        whole._start_array = np.array(whole._starts)

    @staticmethod
    def can_join(first: Rows, other: Rows) -> bool:
        """Whether one `Rows` could have been made of both."""
        if other._fields != first._fields or other._window is not None:  # windows must not run across parts
            return False
        return all(map(Column.is_like, first._columns, other._columns))

    def read_batch(self, request: BatchRequest) -> Any | None:
        """As `Rows.read_batch`: under a transform, the samples are only read, and each part keeps its own."""
        if all(part.transform is None for part in self.leaves.datasets):
            return self._whole.read_batch(request)
        samples = self._whole._stored_samples(request.indices.tolist())
        for part, rows, indices in self.leaves.shares(request.indices):
            pairs = zip(indices.tolist(), rows.tolist(), strict=True)
            part._read_ahead = {index: samples[row] for index, row in pairs}
        return None


class _JoinedCatalog:
    """What a column asks of a catalog. Datasets are numbered file by file, as in each part's own."""

    def __init__(self, parts: list[Rows]) -> None:
        self._field_count = len(parts[0]._columns)
        self._origins: list[tuple[Catalog, int]] = []  # of each file: its catalog, and its number there
        self.first_files: list[int] = []
        for part in parts:
            self.first_files.append(len(self._origins))
            self._origins += [(part._catalog, file) for file in range(len(part._columns[0].lengths))]
        self.files = [catalog.files[file] for catalog, file in self._origins]

    def entries_of(self, field: int) -> range:
        return range(field, len(self.files) * self._field_count, self._field_count)

    def reader(self, number: int) -> Reader:
        file, field = divmod(number, self._field_count)
        catalog, own_file = self._origins[file]
        return catalog.reader(own_file * self._field_count + field)
