"""From stored values to samples: native byte order, text as `str`, images as bytes, and an optional cast."""

from __future__ import annotations

import functools
import re
from typing import Any

import numpy as np

from batchwell.hdf5.library import decoded, h5py

NUMBERS = "biufc"

# How images start, in enough detail that no caption is taken for one. First JPEG, PNG and GIF.
_ENDS_IN_MARKER = re.compile(rb"\xff\xd8\xff.*?\0|\x89PNG\r\n\x1a\n|GIF8[79]a.*?\0", re.DOTALL)
_MAY_END_IN_ZEROS = re.compile(
    rb"""RIFF.{4}WEBP.*?\0 | BM.{4}\0{4} | II[*+]\0 | MM\0[*+]  # WebP, BMP, TIFF
       | \0\0\0.(ftyp|jP\ \ ) | \xff\x4f\xff\x51\0              # AVIF, JPEG 2000
       | P[56]\n(\#[^\n]*\n)*\d+\s\d+\n(255|65535)\n            # PGM, PPM""",
    re.DOTALL | re.VERBOSE,
)


class ImageBytes(bytes):
    """An encoded image that HDF5 stores as an opaque value, or as a string of fixed length."""

    def tobytes(self) -> bytes:
        """For code that was written for the `np.void` that h5py gives."""
        return bytes(self)

    item = tolist = tobytes

    def encode(self, encoding: str = "utf-8", errors: str = "strict") -> bytes:
        """For code that was written for the first release, which gave such a string as `str`."""
        return bytes(self)


def sample_type(stored: np.dtype[Any], cast: np.dtype[Any] | None) -> np.dtype[Any]:
    """The type of a sample's array. Only numbers are cast."""
    base = stored.base  # of HDF5's array types
    if base.names:
        return base.newbyteorder("=")
    if base.kind not in NUMBERS:
        return base
    if cast is None:
        return _native(base.str)
    return _native(cast.str)


def checked_cast(dtype: Any) -> np.dtype[Any] | None:
    """The user's `dtype` argument, which may be NumPy's or torch's, as NumPy's."""
    if dtype is None:
        return None
    name = str(dtype)
    if name.startswith("torch."):
        dtype = name.removeprefix("torch.")
    try:
        cast: np.dtype[Any] = np.dtype(dtype)
    except TypeError:
        raise TypeError(
            f"dtype must be a type that NumPy has, not {name}; cast to that in a transform"
        ) from None
    if cast.kind not in NUMBERS:
        raise TypeError(f"dtype must be a type of numbers, not {cast}")
    return cast


def as_sample(value: Any, dtype: np.dtype[Any], cast: np.dtype[Any] | None) -> Any:
    """One value or an array of them, read as `dtype`, in the form that a sample has."""
    if dtype.kind in NUMBERS or dtype.names:
        return value
    if dtype.kind == "V":
        return _opaque(value)
    if dtype.kind == "S":
        return _strings(value, dtype.itemsize)
    if h5py.check_string_dtype(dtype):
        return _strings(value, 0)
    return _ragged(value, cast)


def collates_as_tensor(dtype: np.dtype[Any]) -> bool:
    """Whether torch has this type."""
    return dtype.kind in NUMBERS and dtype.char not in "gG"  # torch has no long double


@functools.cache
def _native(name: str) -> np.dtype[Any]:
    return np.dtype(np.dtype(name).name)


def _opaque(value: Any) -> Any:
    if not isinstance(value, np.void):
        return value
    return _image(value.tobytes(), value.itemsize) or value


def _strings(value: Any, width: int) -> Any:
    """Text, or images. Several come in a list. `width` is 0 for strings of variable length."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list):
        return [_strings(item, width) for item in value]
    if not isinstance(value, bytes):
        return value  # h5py.Empty
    return _image(value, width) or decoded(value)


def _image(data: bytes, width: int) -> ImageBytes | None:
    """A column pads its values with zeros to one width, and NumPy cuts all trailing zeros off a string."""
    if _ENDS_IN_MARKER.match(data):
        return ImageBytes(data.rstrip(b"\0"))
    if _MAY_END_IN_ZEROS.match(data):
        return ImageBytes(data.ljust(width, b"\0"))  # decoders ignore those that are not the image's own
    return None


def _ragged(value: Any, cast: np.dtype[Any] | None) -> Any:
    """Numbers of variable length, or an array of such values."""
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind in NUMBERS:
        return value.astype(sample_type(value.dtype, cast), copy=False)
    if value.dtype.kind == "O":
        for place in np.ndindex(value.shape):
            value[place] = _ragged(value[place], cast)
    return value
