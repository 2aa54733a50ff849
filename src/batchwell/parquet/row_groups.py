"""The row groups of many files, numbered through, and the decoding of one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from batchwell.memory.flat_arrays import FlatArray
from batchwell.memory.limits import memory_limit
from batchwell.parquet.footer import Footer, metadata_at
from batchwell.parquet.library import Metadata, blaming, parquet_file
from batchwell.parquet.packing import Bytes, packed
from batchwell.storage.block_cache import Numbers
from batchwell.storage.file_version import FileVersion
from batchwell.storage.read_ahead import Ranges, fetching
from batchwell.storage.recent import Recent

_FOOTERS_KEPT = 16
_PIECE_BYTES = 256 << 20  # pyarrow cannot make a nested column of more than 2 GiB in one piece
_PIECE_ROWS = 8192  # text that repeats takes more than the footer tells, so memory is looked at now and then
_SURELY_FITS = 256 << 20


class RowGroups:
    """Of the columns `names`. The tables are held once for all workers."""

    def __init__(self, files: Sequence[FileVersion], footers: Sequence[Footer], names: Sequence[str]) -> None:
        self.files, self.names = files, names
        self._footer_starts = [footer.start for footer in footers]
        self._first_groups = np.cumsum([0, *(len(footer.rows) for footer in footers)])
        self._starts = _running_sum(footer.rows for footer in footers)
        self._sizes = FlatArray([footer.decoded_sizes for footer in footers], np.int64)
        self._range_starts = _running_sum(map(_chunk_counts, footers))
        self._ranges = FlatArray([footer.ranges for footer in footers], np.int64)
        self._metadata: Recent[Metadata] = Recent(_FOOTERS_KEPT)

    @property
    def starts(self) -> Numbers:
        """The first sample of each row group, and then the number of all."""
        return self._starts.values

    @property
    def sizes(self) -> Numbers:
        """About how many bytes each takes when it is decoded."""
        return self._sizes.values

    def locate(self, samples: Numbers) -> tuple[Numbers, Numbers]:
        """The row group of each, and its row there."""
        groups = self.starts.searchsorted(samples, "right") - 1
        return groups, samples - self.starts[groups]

    def files_of(self, groups: Numbers) -> Numbers:
        """The place of each one's file in `files`."""
        return self._first_groups.searchsorted(groups, "right") - 1

    def name_of(self, sample: int) -> str:
        """The file, and the row within it."""
        file = int(self.files_of(self.locate(np.array([sample]))[0])[0])
        return f"{self.files[file].path}, row {sample - self.starts[self._first_groups[file]]}"

    def ranges_of(self, group: int) -> list[Ranges]:
        """What `decoded` will read."""
        number = int(self.files_of(np.array(group)))
        file = self.files[number]
        first, end = self._range_starts.values[group : group + 2]
        offsets, lengths = self._ranges.values.reshape(-1, 2)[first:end].T
        ranges = [Ranges(file, offsets, lengths, is_shared=True)]
        if number not in self._metadata:
            footer_start = self._footer_starts[number]
            ranges.append(Ranges(file, np.array([footer_start]), file.size - footer_start))
        return ranges

    def decoded(self, group: int) -> list[Bytes]:
        """The parts of its block, as `packing` lays it out."""
        number = int(self.files_of(np.array(group)))
        file, within = self.files[number], int(group - self._first_groups[number])
        rows, size = int(self.starts[group + 1] - self.starts[group]), int(self.sizes[group])
        subject = f"row group {within}"
        with blaming(file, subject), fetching(*self.ranges_of(group)):
            _require_room(size)
            metadata = self._metadata.get(number, lambda: self._checked_metadata(number))
            piece_rows = max(min(rows * _PIECE_BYTES // max(size, 1), _PIECE_ROWS), 1)
            reader = parquet_file(file, metadata)
            pieces, decoded_size = [], 0
            for piece in reader.iter_batches(piece_rows, [within], self.names, use_threads=False):
                pieces.append(piece)
                decoded_size += piece.get_total_buffer_size()
                _require_room(decoded_size)
            if (found := sum(piece.num_rows for piece in pieces)) != rows:
                raise ValueError(f"it holds {found:,} rows, but the footer says {rows:,}")
            for piece in pieces:
                piece.validate()
            parts = packed([[piece.column(name) for piece in pieces] for name in self.names])
        file.check(subject)  # or the bytes of a newer file would be kept under this version's name
        return parts

    def _checked_metadata(self, number: int) -> Metadata:
        file = self.files[number]
        metadata = metadata_at(file, self._footer_starts[number])
        file.check("the footer")
        return metadata


def _require_room(size: int) -> None:
    if size > _SURELY_FITS and size > memory_limit() // 2:
        raise ValueError("decoded, it takes more than half of the memory. Write smaller row groups")


def _chunk_counts(footer: Footer) -> list[int]:
    """Of each row group."""
    return [len(footer.ranges) // (2 * len(footer.rows)) for _ in footer.rows]


def _running_sum(counts: Iterable[Sequence[int]]) -> FlatArray:
    """From 0 on."""
    sums = FlatArray([[0], *counts], np.int64)
    np.cumsum(sums.values, out=sums.values)
    return sums
