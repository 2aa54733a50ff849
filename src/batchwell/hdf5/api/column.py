"""One field of `Rows`: the same dataset in each of several files, laid end to end."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell.base.errors import DataError
from batchwell.hdf5.api.values import NUMBERS, as_sample, sample_type
from batchwell.hdf5.index.catalog import Catalog
from batchwell.hdf5.reading.layout import row_waste
from batchwell.hdf5.reading.reader import Array, ContiguousReader, Reader, direct_target
from batchwell.hdf5.reading.resident_rows import LONGEST_ROW, ResidentRows
from batchwell.hdf5.reading.selection import grouped
from batchwell.storage.block_cache import Numbers
from batchwell.storage.byte_ranges import AcrossFiles


@dataclass(frozen=True, slots=True)
class Picks:
    """Some rows: the files that hold them, and for each row its file among those and its place there."""

    files: list[int]
    file_of_row: Numbers | None
    rows: Numbers


class Column:
    def __init__(self, catalog: Catalog, entries: range, axis: int, cast: np.dtype[Any] | None) -> None:
        self._catalog, self._entries, self._axis, self._cast = catalog, entries, axis, cast
        self._across = AcrossFiles()
        self.lengths: list[int] = []
        self.wastes: list[tuple[float, int]] = []
        """For each file: the bytes decoded for one returned, and the bytes that the cache would need."""
        self.mismatch: str | None = None
        """How the rows of one file differ from those of the first, if any do."""
        first = catalog.new_reader(entries[0])
        self.row_shape, self.dtype = self._form(first)
        self._stored = first.dtype
        offsets = []
        for reader in map(catalog.new_reader, entries):
            form, axis = self._form(reader), self._axis_of(reader)
            if form != (self.row_shape, self.dtype) and not form[1].kind == self.dtype.kind == "S":
                self.mismatch = self.mismatch or (
                    f"{reader.place.file.path}: {reader.place.name}: rows of {form[1]} {form[0]} differ from "
                    f"the {self.dtype} {self.row_shape} in {first.place.file.path}"
                )
            self.lengths.append(reader.shape[axis])
            layout = reader.layout
            waste = row_waste(layout.shape, layout.chunks, axis) if layout.encoding.filters else 1.0
            self.wastes.append((waste, math.prod(reader.shape) * reader.dtype.itemsize))
            in_one_piece = isinstance(reader, ContiguousReader) and axis == 0 and reader.dtype == first.dtype
            offsets.append(layout.offset if in_one_piece and reader.place.home is reader.place.file else 0)
        self._offsets = np.array(offsets) if all(offsets) and not self.mismatch else None
        self._name = first.place.name
        self._resident = None
        row_bytes = math.prod(self.row_shape) * self._stored.itemsize
        if len(entries) == 1 and self._offsets is not None and row_bytes <= LONGEST_ROW:
            self._resident = ResidentRows(self.lengths[0], row_bytes)

    def reader(self, file: int) -> Reader:
        return self._catalog.reader(self._entries[file])

    def sample(self, file: int, row: int) -> Any:
        reader = self.reader(file)
        is_usual = not self.mismatch and self.dtype.kind != "S"
        shape, dtype = (self.row_shape, self.dtype) if is_usual else self._form(reader)
        out = np.empty((1, *shape), dtype)
        reader.rows(self._axis % len(reader.shape), range(row, row + 1), out)
        return as_sample(out[0], dtype, self._cast)

    def samples(self, picks: Picks) -> list[Any]:
        if self.dtype.kind in NUMBERS and not self.mismatch:
            out = np.empty((len(picks.rows), *self.row_shape), self.dtype)
            if self.fill(picks, out):
                self.check(picks)
            return [row.copy() for row in out] if self.row_shape else list(out)
        samples: list[Any] = [None] * len(picks.rows)
        for reader, members in self._by_file(picks):
            shape, dtype = self._form(reader)
            out = np.empty((len(members), *shape), dtype)
            reader.rows(self._axis % len(reader.shape), picks.rows[members], out)
            for member, value in zip(members.tolist(), out, strict=True):
                # A copy, so that a sample that is kept does not keep its whole batch.
                samples[member] = as_sample(value.copy() if shape else value, dtype, self._cast)
        return samples

    def fill(self, picks: Picks, out: Array) -> bool:
        """Read numbers of one shape and type in all files. True if the files still need their `check`."""
        if self._resident is not None:
            if self._resident.take(picks.rows, target := direct_target(out, self._stored)):
                if target is not out:
                    out[...] = target
                return True
            self._resident.note_read(self.reader(0), len(out))
        axis = self._axis % (len(self.row_shape) + 1 - len(self._stored.shape))
        if picks.file_of_row is None:
            self.reader(picks.files[0]).rows(axis, picks.rows, out)
            return False
        if self._offsets is not None:
            target = direct_target(out, self._stored)
            length, files = target.nbytes // len(out), self._catalog.files
            offsets = self._offsets[picks.files][picks.file_of_row] + picks.rows * length
            if self._across.gather(
                [files[file] for file in picks.files], picks.file_of_row, offsets, length, target
            ):
                if target is not out:
                    out[...] = target
                return True
        for reader, members in self._by_file(picks):
            if len(members) == 1:
                at = members[0]
                reader.rows(axis, range(row := int(picks.rows[at]), row + 1), out[at : at + 1])
            else:
                reader.rows(axis, picks.rows[members], part := np.empty_like(out[: len(members)]))
                out[members] = part
        return False

    def check(self, picks: Picks) -> None:
        for file in picks.files:
            self._catalog.files[file].check(self._name)

    def _by_file(self, picks: Picks) -> list[tuple[Reader, Numbers]]:
        labels = np.zeros(len(picks.rows), np.int64) if picks.file_of_row is None else picks.file_of_row
        return [(self.reader(picks.files[label]), members) for label, members in grouped(labels)]

    def _form(self, reader: Reader) -> tuple[tuple[int, ...], np.dtype[Any]]:
        axis, shape = self._axis_of(reader), reader.shape
        return (*shape[:axis], *shape[axis + 1 :], *reader.dtype.shape), sample_type(reader.dtype, self._cast)

    def _axis_of(self, reader: Reader) -> int:
        rank = len(reader.shape)
        if not -rank <= self._axis < rank:
            problem = f"its shape {reader.shape} has no axis {self._axis}" if rank else "a scalar has no rows"
            raise DataError(f"{reader.place.file.path}: {reader.place.name}: {problem}")
        return self._axis % rank
