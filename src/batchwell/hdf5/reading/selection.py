"""From what is written between brackets to the positions wanted along each axis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.memory.flat_arrays import checked_index

Axis = range | npt.NDArray[np.int64]
"""Positions within one axis: a rising range, or an array in any order and with repeats."""

Selection = tuple[Axis, ...]
"""One for each axis, and at most one of them an array."""


def parse(key: Any, shape: Sequence[int]) -> tuple[Selection, tuple[int, ...]] | None:
    """The selection and the shape of the result; None for a key that is h5py's to read or refuse."""
    parts = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, part in enumerate(parts) if part is Ellipsis]
    missing = len(shape) - len(parts) + len(ellipses)
    if len(ellipses) > 1 or missing < 0:
        return None
    gap = ellipses[0] if ellipses else len(parts)
    parts[gap : gap + 1] = [slice(None)] * missing

    axes: list[Axis] = []
    result, lists = [], 0
    for part, extent in zip(parts, shape, strict=True):
        if isinstance(part, slice):
            positions: Axis = range(*part.indices(extent))
            if part.step is not None and part.step < 1:
                return None
        elif (index := _as_integer(part)) is not None:
            axes.append(range(start := checked_index(index, extent), start + 1))
            continue
        elif (lists := lists + 1) > 1 or (listed := _as_positions(part, extent)) is None:
            return None
        else:
            positions = listed
        axes.append(positions)
        result.append(len(positions))
    return tuple(axes), tuple(result)


def along(axis: int, positions: Axis, shape: Sequence[int]) -> Selection:
    """`positions` on one axis, and all of every other."""
    return tuple(positions if each == axis else range(extent) for each, extent in enumerate(shape))


def as_array(positions: Axis) -> npt.NDArray[np.int64]:
    if isinstance(positions, range):
        return np.arange(positions.start, positions.stop, positions.step, dtype=np.int64)
    return positions


def is_whole(positions: Axis, extent: int) -> bool:
    return isinstance(positions, range) and len(positions) == extent


def by_chunk(positions: Axis, side: int) -> Iterator[tuple[int, Any, Any]]:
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
