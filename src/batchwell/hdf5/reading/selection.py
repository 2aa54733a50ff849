"""From what is written between brackets to the positions wanted along each axis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.memory.flat_arrays import checked_index

Axis = range | npt.NDArray[np.int64]
"""Positions within one axis: a rising range, or an array in any order and with repeats."""

ArrayIndex = slice | npt.NDArray[np.int64]

Selection = tuple[Axis, ...]
"""One for each axis, and at most one of them an array."""


def parse(key: Any, shape: Sequence[int]) -> tuple[Selection, tuple[int, ...]] | None:
    """The selection and the shape of the result; None for a key that is h5py's to read or refuse."""
    parts = _one_for_each_axis(key, len(shape))
    if parts is None:
        return None
    axes: list[Axis] = []
    result_shape = []
    has_list = False
    for part, extent in zip(parts, shape, strict=True):
        if isinstance(part, slice):
            positions = range(*part.indices(extent))
            if positions.step < 1:
                return None
            axes.append(positions)
            result_shape.append(len(positions))
        elif (index := _as_integer(part)) is not None:
            start = checked_index(index, extent)
            axes.append(range(start, start + 1))
        elif not has_list and (listed := _as_positions(part, extent)) is not None:
            has_list = True
            axes.append(listed)
            result_shape.append(len(listed))
        else:
            return None
    return tuple(axes), tuple(result_shape)


def along(axis: int, positions: Axis, shape: Sequence[int]) -> Selection:
    """`positions` on one axis, and all of every other."""
    return tuple(positions if each == axis else range(extent) for each, extent in enumerate(shape))


def as_array(positions: Axis) -> npt.NDArray[np.int64]:
    """The positions, written out."""
    if isinstance(positions, range):
        return np.arange(positions.start, positions.stop, positions.step, dtype=np.int64)
    return positions


def is_whole(positions: Axis, extent: int) -> bool:
    """Whether these are all positions of the axis, in order."""
    return isinstance(positions, range) and len(positions) == extent


def by_chunk(positions: Axis, side: int) -> Iterator[tuple[int, ArrayIndex, ArrayIndex]]:
    """For each chunk touched along one axis: its place, the index within it, and the index in the result."""
    if isinstance(positions, range):
        done, count, step = 0, len(positions), positions.step
        while done < count:
            place, first = divmod(positions[done], side)
            taken = min(count - done, -(-(side - first) // step))
            yield place, slice(first, first + (taken - 1) * step + 1, step), slice(done, done + taken)
            done += taken
    else:
        places, within = np.divmod(positions, side)
        for place, members in grouped(places):
            yield place, within[members], members


def grouped(labels: npt.NDArray[np.int64]) -> Iterator[tuple[int, npt.NDArray[np.int64]]]:
    """Each distinct label, rising, with the places that hold it."""
    order = np.argsort(labels, kind="stable")
    ordered = labels[order]
    starts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist()]
    for label, start, end in zip(ordered[starts].tolist(), starts, [*starts[1:], len(order)], strict=True):
        yield label, order[start:end]


def _one_for_each_axis(key: Any, rank: int) -> list[Any] | None:
    """The key's parts, with whole slices for `...` and for the axes that it leaves out."""
    parts = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, part in enumerate(parts) if part is Ellipsis]
    missing = rank - len(parts) + len(ellipses)
    if len(ellipses) > 1 or missing < 0:
        return None
    gap = ellipses[0] if ellipses else len(parts)
    parts[gap : gap + 1] = [slice(None)] * missing
    return parts


def _as_integer(part: Any) -> int | None:
    if type(part) is int:
        return part
    if getattr(part, "shape", None) == () and np.asarray(part).dtype.kind in "iu":
        return int(part)
    return None


def _as_positions(part: Any, extent: int) -> npt.NDArray[np.int64] | None:
    if not isinstance(part, list | tuple | range) and not hasattr(part, "__array__"):
        return None
    array = np.asarray(part)
    if array.ndim != 1:
        return None
    if array.dtype == bool:
        return np.flatnonzero(array) if len(array) == extent else None
    if not len(array):
        return np.empty(0, np.int64)
    if array.dtype.kind not in "iu":
        return None
    checked_index(int(array.min()), extent)
    checked_index(int(array.max()), extent)
    return array.astype(np.int64) % extent
