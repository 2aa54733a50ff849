"""Packed and masked values, as the CF conventions describe them and as netCDF4 reads them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell.base.errors import DataError, warn
from batchwell.hdf5.library import decoded
from batchwell.hdf5.reading.reader import Array, Location

_PACKING = ("scale_factor", "add_offset")
_MASKING = ("_FillValue", "missing_value", "valid_range", "valid_min", "valid_max")
CF_ATTRIBUTES = (*_PACKING, *_MASKING, "_Unsigned")

# What netCDF leaves where nothing was written. Bytes have too few values to spare one.
_DEFAULT_FILLS = {
    "int16": -32767,
    "uint16": 65535,
    "int32": -2147483647,
    "uint32": 4294967295,
    "int64": -9223372036854775806,
    "uint64": 18446744073709551614,
    "float32": 9.969209968386869e36,
    "float64": 9.969209968386869e36,
}


def is_packed(attributes: Mapping[str, Any]) -> bool:
    """Whether a dataset with these attributes stores other numbers than it means."""
    return any(name in attributes for name in _PACKING)


def noted(attributes: Mapping[str, Any]) -> bytes:
    """What `Packing.of` needs of a dataset's attributes, as text for an index."""
    notes: dict[str, Any] = {}
    for name in CF_ATTRIBUTES:
        if name not in attributes:
            continue
        values = np.ravel(attributes[name])
        if values.dtype.kind in "iuf" and values.size:
            notes[name] = [values.tolist(), values.dtype.name]
        else:
            notes[name] = " ".join(map(_as_text, values.tolist()))
    return json.dumps(notes).encode()


@dataclass(frozen=True, slots=True)
class Packing:
    """How one dataset's stored numbers become its values."""

    stored: np.dtype[Any]
    """In native byte order, and unsigned if an attribute says so."""
    dtype: np.dtype[Any]
    scale: Any = None
    offset: Any = None
    missing: tuple[Any, ...] = ()
    least: Any = None
    most: Any = None

    @staticmethod
    def of(notes: bytes, stored: np.dtype[Any], location: Location) -> Packing | None:
        """None if the values are as they are stored."""
        attributes = _Attributes(notes, stored, location)
        if stored.kind not in "iuf":
            return None
        scale, offset = attributes.factor("scale_factor"), attributes.factor("add_offset")
        fill, missing = attributes.as_stored("_FillValue"), attributes.as_stored("missing_value")
        least, most = attributes.valid_range()
        is_masked = bool(fill or missing) or least is not None or most is not None
        if stored.kind != "f" and scale is None and offset is None and not is_masked:
            return attributes.for_plain_integers()
        factors = [each.dtype for each in (scale, offset) if each is not None]
        dtype = np.result_type(attributes.stored, *factors)
        if dtype.kind != "f":  # it has to hold NaN
            dtype = np.result_type(dtype, np.float32)
        missing += fill or attributes.default_fill()
        comparable = tuple(each for each in missing if not np.isnan(each))  # a NaN stays one anyway
        return Packing(attributes.stored, dtype, scale, offset, comparable, least, most)

    def unpacked(self, numbers: Array) -> Array:
        """The values of these numbers, which are in native byte order and may be overwritten."""
        numbers = numbers.view(self.stored)
        masks = [numbers == each for each in self.missing]
        if self.least is not None:
            masks.append(numbers < self.least)
        if self.most is not None:
            masks.append(numbers > self.most)
        values = numbers
        with np.errstate(over="ignore", invalid="ignore"):  # fill values are huge
            if self.scale is not None:
                values = values.astype(self._type_of_product(), copy=False)
                values *= self.scale
            values = values.astype(self.dtype, copy=False)
            if self.offset is not None:
                values += self.offset
        for mask in masks:
            np.copyto(values, np.nan, where=mask)
        return values

    def _type_of_product(self) -> np.dtype[Any]:
        """It is rounded to the scale's precision even where the offset has more."""
        product: np.dtype[Any] = np.result_type(self.stored, self.scale.dtype)
        if product.kind == "f":
            return product
        return self.dtype


class _Attributes:
    """One dataset's, from what `noted` gave."""

    def __init__(self, notes: bytes, stored: np.dtype[Any], location: Location) -> None:
        self._notes, self._location = json.loads(notes), location
        self._declared = self.stored = stored.newbyteorder("=")
        if stored.kind == "i" and self.text("_Unsigned") in ("true", "True"):
            self.stored = np.dtype(f"u{stored.itemsize}")

    def text(self, name: str) -> str:
        return str(self._notes.get(name, ""))

    def factor(self, name: str) -> Any:
        """A single number in its own type, or None."""
        if name not in self._notes:
            return None
        numbers = self._numbers(name)
        if len(numbers) != 1:
            raise DataError(f"{self._location}: its {name} is not one number, but {self._notes[name]!r}")
        return numbers[0]

    def as_stored(self, name: str) -> list[Any]:
        """Numbers to compare the stored ones with. None at all if their type cannot hold one exactly."""
        if name not in self._notes:
            return []
        numbers = self._numbers(name)
        with np.errstate(all="ignore"):
            cast = numbers.astype(self._declared)
        if len(numbers) and np.array_equal(cast, numbers, equal_nan=True):
            return list(cast.view(self.stored))
        warn(f"{self._location}: its {name} is not used, since it is no value of {self._declared}.")
        return []

    def valid_range(self) -> tuple[Any, Any]:
        both = self.as_stored("valid_range")
        if len(both) == 2:
            return both[0], both[1]
        least, most = self.as_stored("valid_min"), self.as_stored("valid_max")
        return next(iter(least), None), next(iter(most), None)

    def default_fill(self) -> list[Any]:
        if self._declared.name not in _DEFAULT_FILLS:
            return []
        return list(np.array([_DEFAULT_FILLS[self._declared.name]], self._declared).view(self.stored))

    def for_plain_integers(self) -> Packing | None:
        """Labels and counts stay integers, so nothing in them is masked."""
        if self.stored == self._declared:
            return None
        return Packing(self.stored, self.stored)

    def _numbers(self, name: str) -> Array:
        if isinstance(self._notes[name], str):
            return np.empty(0)
        return np.array(*self._notes[name])


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return decoded(value)
    return str(value)
