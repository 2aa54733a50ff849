"""The rows that a batch needs, and the files that hold them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from batchwell.hdf5.reading.selection import ArrayIndex, Axis, grouped
from batchwell.storage.block_cache import Numbers


class Part(NamedTuple):
    """What is read from one file in one call."""

    file: int
    rows: Axis
    """Counted within the file."""
    places: ArrayIndex
    """Where they go in the result."""


@dataclass(frozen=True, slots=True)
class Picks:
    """Single rows, in any order."""

    files: list[int]
    file_of_row: Numbers | None
    """For each row, which of `files` holds it. None if there is only one."""
    rows: Numbers
    """Each counted within its own file."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def parts(self) -> list[Part]:
        """One for each file."""
        if self.file_of_row is None:
            return [Part(self.files[0], self.rows, slice(None))]
        return [self._part(self.files[file], places) for file, places in grouped(self.file_of_row)]

    def _part(self, file: int, places: Numbers) -> Part:
        if len(places) > 1:
            return Part(file, self.rows[places], places)
        place = int(places[0])
        row = int(self.rows[place])
        return Part(file, range(row, row + 1), slice(place, place + 1))


class Stretches:
    """Long runs of rows, which are quicker to read as slices."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._length = 0

    def __len__(self) -> int:
        return self._length

    @property
    def files(self) -> list[int]:
        """Those that hold any of the rows."""
        return sorted({part.file for part in self.parts})

    def add(self, file: int, rows: range) -> None:
        """These come next in the result."""
        self.parts.append(Part(file, rows, slice(self._length, self._length + len(rows))))
        self._length += len(rows)
