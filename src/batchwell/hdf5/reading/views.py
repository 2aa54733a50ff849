"""Reading values as `Dataset.asstr`, `astype` and `fields` give them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from batchwell.hdf5.library import H5Object, h5py
from batchwell.hdf5.reading.reader import Array, Reader
from batchwell.hdf5.reading.selection import parse


def read_as_text(reader: Reader, key: Any, encoding: str, errors: str) -> Any:
    """`str` in place of bytes."""
    values = reader[key]
    if isinstance(values, bytes):
        return values.decode(encoding, errors)
    texts = [value.decode(encoding, errors) for value in values.flat]
    return np.array(texts, object).reshape(values.shape)


def read_as_type(reader: Reader, key: Any, dtype: np.dtype[Any]) -> Any:
    """Converted by HDF5, for which a number out of range becomes the nearest one in range."""
    are_real_numbers = reader.dtype.kind in "iuf" and dtype.kind in "iuf"
    if not are_real_numbers or reader.layout.encoding.obstacle:
        return _read_h5py_view(reader, key, lambda dataset: dataset.astype(dtype))
    values = reader[key]
    converted = _converted(np.asarray(values, reader.dtype), dtype)
    if isinstance(values, np.ndarray):
        return converted
    return converted[()]


def read_members(reader: Reader, key: Any, names: str | list[str]) -> Any:
    """Some members of a compound type."""
    return _read_h5py_view(reader, key, lambda dataset: dataset.fields(names))


def _converted(values: Array, dtype: np.dtype[Any]) -> Array:
    room = np.empty(values.size * max(values.itemsize, dtype.itemsize), np.uint8)  # HDF5 converts in place
    room[: values.nbytes].view(values.dtype)[:] = values.reshape(-1)
    if values.size:
        h5py.h5t.convert(h5py.h5t.py_create(values.dtype), h5py.h5t.py_create(dtype), values.size, room)
    return room[: values.size * dtype.itemsize].view(dtype).reshape(values.shape)


def _read_h5py_view(reader: Reader, key: Any, view: Callable[[H5Object], Any]) -> Any:
    """h5py takes an index list only if it rises. So read it sorted, and then put it in the order asked."""
    parts = list(key) if isinstance(key, tuple) else [key]
    list_at = next((at for at, part in enumerate(parts) if np.ndim(part) == 1), None)
    if list_at is None or (parsed := parse(key, reader.shape)) is None:
        return reader.through_h5py(key, view)
    selection, _ = parsed
    axis = next(axis for axis, positions in enumerate(selection) if not isinstance(positions, range))
    parts[list_at], order = np.unique(selection[axis], return_inverse=True)
    dropped_axes = sum(map(_is_single_index, parts[:list_at]))
    return reader.through_h5py(tuple(parts), view).take(order, axis - dropped_axes)


def _is_single_index(part: Any) -> bool:
    return np.ndim(part) == 0 and part is not Ellipsis and not isinstance(part, slice)
