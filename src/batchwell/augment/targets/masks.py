"""Masks through moves, by nearest neighbour. All moves but warps only choose rows and columns."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from batchwell.augment.cpu.warps import warped
from batchwell.augment.plan import Crop, Matrix, Mirror, Pad, Scale, Size, UpsideDown, Warp
from batchwell.augment.targets.moves import Move
from batchwell.images.pixels import Pixels

Places = npt.NDArray[np.intp]
OUTSIDE = -1


class Lookup(NamedTuple):
    """For each row and each column of the result, the one that it comes from, or `OUTSIDE`."""

    source_size: Size
    rows: Places
    columns: Places
    fill: float | None = None
    """None if no place is outside."""

    def then(self, later: Lookup) -> Lookup:
        """Both in one. At most one of them has a fill."""
        if later.fill is None:
            return Lookup(self.source_size, self.rows[later.rows], self.columns[later.columns], self.fill)
        # OUTSIDE, as an index, finds the entry that is added at the end.
        rows, columns = np.append(self.rows, OUTSIDE), np.append(self.columns, OUTSIDE)
        return Lookup(self.source_size, rows[later.rows], columns[later.columns], later.fill)


class Resampling(NamedTuple):
    """A `Warp`, for a mask."""

    matrix: Matrix
    fill: float


def passes_for(moves: Sequence[Move]) -> list[Lookup | Resampling]:
    """The same work in as few passes over the mask as give the same result."""
    passes: list[Lookup | Resampling] = []
    for move in moves:
        if isinstance(move.operation, Warp):
            passes.append(Resampling(move.operation.matrix, move.rules.mask_fill))
            continue
        lookup = _LOOKUPS[type(move.operation)](move)
        earlier = passes[-1] if passes else None
        if isinstance(earlier, Lookup) and None in (earlier.fill, lookup.fill):
            passes[-1] = earlier.then(lookup)
        else:
            passes.append(lookup)
    return passes


def moved_planes(planes: Pixels, moves: Sequence[Move]) -> Pixels:
    """A new array for planes x height x width of any type."""
    if not moves:
        return planes.copy()
    for each in passes_for(moves):
        planes = _PASSES[type(each)](planes, each)
    return planes


def checked_fill(fill: float, dtype: np.dtype[Any]) -> Pixels:
    """`fill` as one value of a mask's type. Raises if that would change it."""
    with np.errstate(all="ignore"):
        value = np.array([fill]).astype(dtype)
    if dtype.kind != "f" and (math.isnan(fill) or value.item() != fill):
        raise ValueError(f"mask_fill={fill!r} does not fit a mask of {dtype}; give the mask a wider type")
    return value


def _looked_up(planes: Pixels, lookup: Lookup) -> Pixels:
    # Columns are dearer to choose than rows, so they are chosen where the rows are fewest.
    first, last = max(lookup.rows.min(), 0), max(lookup.rows.max(), 0)
    if last - first < len(lookup.rows):
        narrow = planes[:, first : last + 1].take(lookup.columns, 2, mode="clip")
        result = narrow.take(lookup.rows - first, 1, mode="clip")
    else:
        result = planes.take(lookup.rows, 1, mode="clip").take(lookup.columns, 2, mode="clip")
    if lookup.fill is not None:
        fill = checked_fill(lookup.fill, planes.dtype)
        result[:, lookup.rows == OUTSIDE] = fill
        result[:, :, lookup.columns == OUTSIDE] = fill
    return result


def _resampled(planes: Pixels, resampling: Resampling) -> Pixels:
    """With the loop for pictures, so that both choose the same pixels. Each byte of a value is a plane."""
    count, height, width = planes.shape
    octets = np.ascontiguousarray(planes)[..., None].view(np.uint8)
    byte_planes = np.moveaxis(octets, 3, 1).copy().reshape(-1, height, width)
    fill = checked_fill(resampling.fill, planes.dtype).view(np.uint8).tolist() * count
    byte_planes = warped(byte_planes, Warp(resampling.matrix, "nearest", tuple(fill)))
    octets = np.moveaxis(byte_planes.reshape(count, planes.itemsize, height, width), 1, 3)
    return np.ascontiguousarray(octets).view(planes.dtype)[..., 0]


def _cropping(move: Move) -> Lookup:
    assert isinstance(move.operation, Crop)
    top, left, height, width = move.operation.box
    return Lookup(move.size, np.arange(top, top + height), np.arange(left, left + width))


def _padding(move: Move) -> Lookup:
    pad = move.operation
    assert isinstance(pad, Pad)
    rows = _padded_places(move.size[0], pad.top, pad.size[0], pad.mode)
    columns = _padded_places(move.size[1], pad.left, pad.size[1], pad.mode)
    if pad.mode == "constant":
        return Lookup(move.size, rows, columns, move.rules.mask_fill)
    return Lookup(move.size, rows, columns)


def _padded_places(old: int, before: int, new: int, mode: Any) -> Places:
    widths = before, new - old - before
    if mode == "constant":
        return np.pad(np.arange(old), widths, constant_values=OUTSIDE)
    return np.pad(np.arange(old), widths, mode)


def _scaling(move: Move) -> Lookup:
    """The old pixel under the centre of each new one."""
    sides = zip(move.size, move.new_size, strict=True)
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in sides)
    return Lookup(move.size, rows, columns)


_PASSES: dict[type, Callable[[Pixels, Any], Pixels]] = {Lookup: _looked_up, Resampling: _resampled}
_LOOKUPS: dict[type, Callable[[Move], Lookup]] = {
    Crop: _cropping,
    Pad: _padding,
    Scale: _scaling,
    Mirror: lambda move: Lookup(move.size, np.arange(move.size[0]), np.arange(move.size[1])[::-1]),
    UpsideDown: lambda move: Lookup(move.size, np.arange(move.size[0])[::-1], np.arange(move.size[1])),
}
