"""Reading a dataset that lies in one piece, straight from its file."""

from __future__ import annotations

import math

import numpy as np

from batchwell.hdf5.reading.layout import Layout
from batchwell.hdf5.reading.reader import Array, Location, Reader, direct_target
from batchwell.hdf5.reading.selection import Selection, as_array, is_whole
from batchwell.storage.byte_ranges import Offsets
from batchwell.storage.mapped_file import can_gather
from batchwell.storage.read_ahead import Ranges

_MOST_PIECES = 1 << 18  # offsets held at once
_MANY_PIECES, _SHORT_PIECE = 4096, 256  # past both, a system call for each piece is slower than HDF5


class ContiguousReader(Reader):
    """Turns a selection into pieces of equal length, and gathers those."""

    def __init__(self, location: Location, layout: Layout) -> None:
        super().__init__(location, layout)
        self._strides = [
            self.dtype.itemsize * math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))
        ]

    def read_alike(self, offsets: Offsets, out: Array) -> None:
        """Stack the datasets at these offsets, which have this one's file, shape and type."""
        try:
            self._gather(offsets, math.prod(self.shape) * self.dtype.itemsize, out)
        except OSError as error:
            raise self.failure(error) from error
        self.check()

    def expect(self, selection: Selection) -> list[Ranges]:
        """Its pieces, unless they are too many."""
        outer_axes, start, length = self._first_piece(selection)
        if not length or not 0 < math.prod(map(len, selection[:outer_axes])) <= _MOST_PIECES:
            return []
        return [Ranges(self.location.home, self._offsets(selection[:outer_axes], start), length)]

    def _fill(self, selection: Selection, out: Array) -> None:
        outer_axes, start, length = self._first_piece(selection)
        pieces = out.size * self.dtype.itemsize // length
        if pieces > _MANY_PIECES and length < _SHORT_PIECE and not can_gather():
            super()._fill(selection, out)  # HDF5 sieves small pieces out of larger reads
        elif pieces > _MOST_PIECES:
            self._fill_by_halves(selection, out)
        else:
            self._gather(self._offsets(selection[:outer_axes], start), length, out)

    def _first_piece(self, selection: Selection) -> tuple[int, int, int]:
        """The last axes, as far as they are adjacent in the file, make one piece.

        Gives how many axes are left, where a piece at their origin would start, and the length of each.
        """
        outer_axes, start, length = len(selection), self.layout.offset, self.dtype.itemsize
        for axis in reversed(range(len(selection))):
            positions = selection[axis]
            if not isinstance(positions, range):
                break
            if positions.step != 1 and len(positions) > 1:
                break
            outer_axes = axis
            start += positions.start * self._strides[axis]
            length *= len(positions)
            if not is_whole(positions, self.shape[axis]):
                break
        return outer_axes, start, length

    def _offsets(self, outer: Selection, start: int) -> Offsets:
        """Where each piece starts, in the order of the result."""
        if not outer:
            return np.array([start])
        offsets = as_array(outer[0]) * self._strides[0] + start
        for axis in range(1, len(outer)):
            offsets = np.add.outer(offsets, as_array(outer[axis]) * self._strides[axis]).reshape(-1)
        return offsets

    def _gather(self, offsets: Offsets, length: int, out: Array) -> None:
        target = direct_target(out, self.dtype)
        self.location.home.gather(offsets, length, target)
        if target is not out:
            out[...] = target

    def _fill_by_halves(self, selection: Selection, out: Array) -> None:
        axis = next(axis for axis, positions in enumerate(selection) if len(positions) > 1)
        middle = len(selection[axis]) // 2
        for half in (slice(middle), slice(middle, None)):
            part = (*selection[:axis], selection[axis][half], *selection[axis + 1 :])
            self._fill(part, out[(slice(None),) * axis + (half,)])
