"""From stored values to samples that collate: native byte order, text as `str`, and an optional cast."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from batchwell.hdf5.library import decoded, h5py

NUMBERS = "biufc"


def sample_type(stored: np.dtype[Any], cast: np.dtype[Any] | None) -> np.dtype[Any]:
    """The type of a sample's array. Only numbers are cast."""
    base = stored.base  # of HDF5's array types
    if base.kind in NUMBERS:
        return _native(base.str if cast is None else cast.str)
    return base.newbyteorder("=") if base.names else base


def checked_cast(dtype: Any) -> np.dtype[Any] | None:
    if dtype is None:
        return None
    name = str(dtype)
    try:
        cast: np.dtype[Any] = np.dtype(name.removeprefix("torch.") if name.startswith("torch.") else dtype)
    except TypeError:
        raise TypeError(
            f"dtype must be a type that NumPy has, not {name}; cast to that in a transform"
        ) from None
    if cast.kind not in NUMBERS:
        raise TypeError(f"dtype must be a type of numbers, not {cast}")
    return cast


def as_sample(value: Any, dtype: np.dtype[Any], cast: np.dtype[Any] | None) -> Any:
    """One value or an array of them, read as `dtype`, with text as `str` (in lists) in place of bytes."""
    if dtype.kind not in "SO":
        return value
    if dtype.kind == "S" or h5py.check_string_dtype(dtype):
        return _text(value.tolist() if isinstance(value, np.ndarray) else value)
    return _ragged(value, cast)


def collates_as_tensor(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in NUMBERS and dtype.char not in "gG"  # torch has no long double


@functools.cache
def _native(name: str) -> np.dtype[Any]:
    return np.dtype(np.dtype(name).name)


def _ragged(value: Any, cast: np.dtype[Any] | None) -> Any:
    """Numbers of variable length, or an array of such values."""
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind in NUMBERS:
        return value.astype(sample_type(value.dtype, cast), copy=False)
    for place in np.ndindex(value.shape) if value.dtype.kind == "O" else ():
        value[place] = _ragged(value[place], cast)
    return value


def _text(value: Any) -> Any:
    return [_text(item) for item in value] if isinstance(value, list) else decoded(value)
