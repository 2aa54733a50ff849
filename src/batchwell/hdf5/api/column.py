"""One field of `Rows`: the same dataset in each of several files, laid end to end."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchwell.base.errors import DataError
from batchwell.hdf5.api.bands import Band
from batchwell.hdf5.api.cf import Packing
from batchwell.hdf5.api.picks import Picks, Stretches
from batchwell.hdf5.api.values import NUMBERS, as_sample, collates_as_tensor, sample_type
from batchwell.hdf5.index.catalog import Catalog
from batchwell.hdf5.reading.chunked_reader import ChunkedReader
from batchwell.hdf5.reading.contiguous_reader import ContiguousReader
from batchwell.hdf5.reading.reader import Array, Reader, direct_target
from batchwell.hdf5.reading.resident_bands import ResidentBands
from batchwell.hdf5.reading.resident_rows import LONGEST_ROW, ResidentRows
from batchwell.hdf5.reading.selection import Axis, along
from batchwell.hdf5.reading.waste import row_waste
from batchwell.storage.block_cache import Numbers
from batchwell.storage.byte_ranges import AcrossFiles
from batchwell.storage.read_ahead import Ranges


class Column:
    """`entries` are the dataset's numbers in `catalog`, one for each file."""

    _packings: Mapping[int, Packing] = {}
    """Under `decode_cf`, for the files whose values are not as they are stored."""

    are_rows_read_again = False
    """Whether each row is part of several samples."""

    def __init__(self, catalog: Catalog, entries: range, axis: int, cast: np.dtype[Any] | None) -> None:
        self._catalog = catalog
        self._entries = entries
        self._axis = axis
        self._cast = cast
        self._across = AcrossFiles()
        first = catalog.new_reader(entries[0])
        self._name = first.location.name
        self._stored = first.dtype
        self._packings = self._found_packings()
        self.row_shape, self.dtype = self._form(0, first)

        self.lengths: list[int] = []
        self.wastes: list[tuple[float, int]] = []
        """For each file: the bytes decoded for one returned, and the bytes that the cache would need."""
        self.mismatch: str | None = None
        """How the rows of one file differ from those of the first, if any do."""
        offsets = []
        for file, reader in enumerate(map(catalog.new_reader, entries)):
            self.lengths.append(reader.shape[self._axis_of(reader)])
            self.wastes.append((self._waste(reader), math.prod(reader.shape) * reader.dtype.itemsize))
            self.mismatch = self.mismatch or self._difference(file, reader, first)
            offsets.append(self._offset_of_plain_rows(reader))

        self._offsets: Numbers | None = None  # of row 0 in each file, if all rows can be gathered as bytes
        self._resident: ResidentRows | ResidentBands | None = None
        if None not in offsets and not self.mismatch and not self._packings:
            self._offsets = np.array(offsets)
            row_bytes = math.prod(self.row_shape) * self._stored.itemsize
            if len(entries) == 1 and row_bytes <= LONGEST_ROW:
                self._resident = ResidentRows(self.lengths[0], row_bytes)
        elif len(entries) == 1 and not self._packings and self._has_bands(first):
            self._resident = ResidentBands()

    @staticmethod
    def joined(columns: Sequence[Column], catalog: Catalog, entries: range) -> Column:
        """Columns that are alike as one, where `catalog` lists the files of each in turn."""
        whole = copy.copy(columns[0])
        whole._catalog, whole._entries = catalog, entries
        whole._resident = whole._offsets = None
        packings = [column._packings.get(file) for column in columns for file in range(len(column.lengths))]
        whole._packings = {file: packing for file, packing in enumerate(packings) if packing}
        whole.lengths = [length for column in columns for length in column.lengths]
        whole.wastes = [waste for column in columns for waste in column.wastes]
        offsets = [column._offsets for column in columns if column._offsets is not None]
        if len(offsets) == len(columns) and len({column._stored for column in columns}) == 1:
            whole._offsets = np.concatenate(offsets)
        return whole

    def is_like(self, other: Column) -> bool:
        """Whether all rows of both have one form, and are read with the same options."""
        if self.mismatch or other.mismatch or (self._cast is None) != (other._cast is None):
            return False
        form = operator.attrgetter("row_shape", "dtype", "_axis", "_cast", "_stored.shape")
        return bool(form(self) == form(other))

    @property
    def fills_tensors(self) -> bool:
        """Whether a batch is one tensor, which `fill` can write."""
        return collates_as_tensor(self.dtype) and not self.mismatch

    def bands(self) -> list[Band]:
        """How the rows are stored in each file."""
        return [
            Band.of(reader, self._axis_of(reader)) for reader in map(self._catalog.new_reader, self._entries)
        ]

    def sample(self, file: int, row: int) -> Any:
        """The value of one row."""
        shape, dtype = self.row_shape, self.dtype
        if self.mismatch or dtype.kind == "S":  # the width of text may differ from file to file
            shape, dtype = self._form(file, self._reader(file))
        out = np.empty((1, *shape), dtype)
        self._read(file, range(row, row + 1), out)
        return as_sample(out[0], dtype, self._cast)

    def samples(self, picks: Picks | Stretches) -> list[Any]:
        """The value of each row. Arrays are copies, so that one that is kept does not keep its batch."""
        if self.dtype.kind not in NUMBERS or self.mismatch:
            return self._samples_by_file(picks)
        out = self._numbers(picks)
        if not self.row_shape:
            return list(out)
        return [row.copy() for row in out]

    def windows(self, picks: Picks | Stretches, length: int) -> list[Any]:
        """The rows in groups of `length`. Numbers and records are stacked, and all else comes in lists."""
        starts = range(0, len(picks), length)
        if self.dtype.kind in NUMBERS:
            numbers = self._numbers(picks)
            return [numbers[start : start + length].copy() for start in starts]
        rows = self._samples_by_file(picks)
        if self.dtype.names:
            return [np.stack(rows[start : start + length]) for start in starts]
        return [rows[start : start + length] for start in starts]

    def fill(self, picks: Picks | Stretches, out: Array) -> bool:
        """Read numbers of one shape and type in all files. True if the files still need their `check`."""
        if isinstance(picks, Picks) and self._fill_at_once(picks, out):
            return True
        for file, rows, places in picks.parts:
            if isinstance(places, slice):
                self._read(file, rows, out[places])
            else:
                part = np.empty_like(out[: len(rows)])
                self._read(file, rows, part)
                out[places] = part
        return False

    def expect(self, picks: Picks | Stretches) -> Iterator[Ranges]:
        """What reading these rows will read."""
        if self._resident is not None and self._resident.is_held:
            return
        for file, rows, _ in picks.parts:
            reader = self._reader(file)
            yield from reader.expect(along(self._axis_of(reader), rows, reader.shape))

    def check(self, picks: Picks | Stretches) -> None:
        """Raise if one of the files has changed."""
        for file in picks.files:
            self._catalog.files[file].check(self._name)

    def _numbers(self, picks: Picks | Stretches) -> Array:
        out = np.empty((len(picks), *self.row_shape), self.dtype)
        needs_check = self.fill(picks, out)
        if needs_check:
            self.check(picks)
        return out

    def _fill_at_once(self, picks: Picks, out: Array) -> bool:
        return self._fill_from_cache(picks, out) or self._fill_across_files(picks, out)

    def _fill_from_cache(self, picks: Picks, out: Array) -> bool:
        if self._resident is None:
            return False
        target = direct_target(out, self._stored)
        if not self._resident.take(picks.rows, target):
            self._resident.note_read(self._reader(0), len(out))
            return False
        if target is not out:
            out[...] = target
        return True

    def _fill_across_files(self, picks: Picks, out: Array) -> bool:
        if self._offsets is None or picks.file_of_row is None:
            return False
        target = direct_target(out, self._stored)
        length = target.nbytes // len(out)
        offsets = self._offsets[picks.files][picks.file_of_row] + picks.rows * length
        versions = [self._catalog.files[file] for file in picks.files]
        if not self._across.gather(versions, picks.file_of_row, offsets, length, target):
            return False
        if target is not out:
            out[...] = target
        return True

    def _samples_by_file(self, picks: Picks | Stretches) -> list[Any]:
        samples: list[Any] = [None] * len(picks)
        all_places = np.arange(len(picks))
        for file, rows, places in picks.parts:
            shape, dtype = self._form(file, self._reader(file))
            out = np.empty((len(rows), *shape), dtype)
            self._read(file, rows, out)
            for place, value in zip(all_places[places].tolist(), out, strict=True):
                samples[place] = as_sample(value.copy() if shape else value, dtype, self._cast)
        return samples

    def _read(self, file: int, rows: Axis, out: Array) -> None:
        reader, packing = self._reader(file), self._packings.get(file)
        axis = self._axis % len(reader.shape)
        if packing is None:
            reader.rows(axis, rows, out)
            return
        numbers = np.empty(out.shape, sample_type(reader.dtype, None))
        reader.rows(axis, rows, numbers)
        out[...] = packing.unpacked(numbers)

    def _reader(self, file: int) -> Reader:
        reader = self._catalog.reader(self._entries[file])
        if self.are_rows_read_again and isinstance(reader, ChunkedReader):
            reader.are_rows_read_again = True
        return reader

    def _found_packings(self) -> dict[int, Packing]:
        notes = self._catalog.arrays.get("cf")
        if notes is None:
            return {}
        packings = {}
        for file, entry in enumerate(self._entries):
            reader = self._catalog.new_reader(entry)
            packing = Packing.of(self._catalog.text(notes[entry]), reader.dtype, reader.location)
            if packing is None:
                continue
            if packing.dtype.kind == "f" and self._cast is not None and self._cast.kind in "biu":
                raise DataError(
                    f"{reader.location}: decode_cf gives NaN for masked values, which {self._cast} lacks"
                )
            packings[file] = packing
        return packings

    def _form(self, file: int, reader: Reader) -> tuple[tuple[int, ...], np.dtype[Any]]:
        """The shape and type of a row in this file."""
        axis = self._axis_of(reader)
        shape = (*reader.shape[:axis], *reader.shape[axis + 1 :], *reader.dtype.shape)
        if packing := self._packings.get(file):
            return shape, sample_type(packing.dtype, self._cast)
        return shape, sample_type(reader.dtype, self._cast)

    def _axis_of(self, reader: Reader) -> int:
        rank = len(reader.shape)
        if not rank:
            raise DataError(f"{reader.location}: a scalar has no rows")
        if not -rank <= self._axis < rank:
            raise DataError(f"{reader.location}: its shape {reader.shape} has no axis {self._axis}")
        return self._axis % rank

    def _difference(self, file: int, reader: Reader, first: Reader) -> str | None:
        shape, dtype = self._form(file, reader)
        are_both_text = dtype.kind == self.dtype.kind == "S"
        if are_both_text or (shape, dtype) == (self.row_shape, self.dtype):
            return None
        return (
            f"{reader.location}: rows of {dtype} {shape} differ from "
            f"the {self.dtype} {self.row_shape} in {first.location.file.path}"
        )

    def _waste(self, reader: Reader) -> float:
        if not reader.layout.encoding.filters:
            return 1.0  # such rows are read in place
        return row_waste(reader.shape, reader.layout.chunks, self._axis_of(reader))

    def _has_bands(self, reader: Reader) -> bool:
        """Whether its rows, of plain numbers in the file itself, may come to lie in the cache as bands."""
        if not isinstance(reader, ChunkedReader) or reader.location.is_linked:
            return False
        return self._axis_of(reader) == 0 and reader.dtype.kind in NUMBERS

    def _offset_of_plain_rows(self, reader: Reader) -> int | None:
        """Where the rows start, if they follow each other in the file itself and have the first's type."""
        if not isinstance(reader, ContiguousReader) or self._axis_of(reader) != 0:
            return None
        if reader.dtype != self._stored or reader.location.is_linked:
            return None
        return reader.layout.offset
