"""From Arrow's arrays to the values of samples."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.parquet.library import ArrowArray, ArrowType, pa

DTYPES = list(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]))
"""Those of all columns of numbers."""

_DTYPE_OF = {pa.from_numpy_dtype(dtype): dtype for dtype in DTYPES}
_INSTEAD_OF_VIEWS = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
# By name, since pyarrow 15 lacks some.
_LIST_TYPES = ("ListType", "LargeListType", "FixedSizeListType", "ListViewType", "LargeListViewType")
_types = pa.types


@dataclass(frozen=True, slots=True)
class Unreadable:
    """Stands for a value that cannot be given, so that only its own row fails."""

    cause: str


def values_of(array: ArrowArray) -> list[Any]:
    """As `to_pylist`, but a list of numbers is an array, an image its bytes, and float32 stays that."""
    kind = array.type
    array = plain(array)
    values = _values_with_no_regard_to_nulls(array)
    if array.null_count:
        values = [
            value if is_valid else None for value, is_valid in zip(values, _validity(array), strict=True)
        ]
    return _shaped(values, kind)


def scalars(numbers: npt.NDArray[Any]) -> list[Any]:
    """Python's own numbers, but for short floats: those would be collated as float64."""
    if numbers.dtype in (np.float16, np.float32):
        return list(numbers)
    return numbers.tolist()  # type: ignore[no-any-return]


def plain(array: ArrowArray) -> ArrowArray:
    """Without a dictionary, views, or an extension's wrapping."""
    if isinstance(array, pa.ExtensionArray):
        return plain(array.storage)
    if _types.is_dictionary(array.type):
        return plain(array.dictionary_decode())
    if str(array.type) in _INSTEAD_OF_VIEWS:
        return array.cast(_INSTEAD_OF_VIEWS[str(array.type)])
    return array


def numbers_in(array: ArrowArray) -> npt.NDArray[Any]:
    """Of an array of numbers. A null gives any number."""
    # Not `to_numpy`, which imports pandas: half a second and much memory in each worker.
    dtype = _DTYPE_OF[array.type]
    if not len(array):
        return np.empty(0, dtype)
    data, end = array.buffers()[1], array.offset + len(array)
    if _types.is_boolean(array.type):
        bits = np.unpackbits(np.frombuffer(data, np.uint8), count=end, bitorder="little")
        return bits[array.offset :].view(bool)
    return np.frombuffer(data, dtype, end)[array.offset :]


def lengths_in(lists: ArrowArray) -> npt.NDArray[np.int64]:
    """Of an array of lists. A null has no items."""
    lengths = (
        lists.type.list_size if _types.is_fixed_size_list(lists.type) else numbers_in(lists.value_lengths())
    )
    return (lengths * _validity(lists)).astype(np.int64)  # type: ignore[no-any-return]


def is_number(kind: ArrowType) -> bool:
    """Booleans count too."""
    return bool(_types.is_integer(kind) or _types.is_floating(kind) or _types.is_boolean(kind))


def is_list(kind: ArrowType) -> bool:
    """Of any of Arrow's forms. A map is not one."""
    return type(kind).__name__ in _LIST_TYPES


def is_text(kind: ArrowType) -> bool:
    """With bounds of either width."""
    return bool(_types.is_string(kind) or _types.is_large_string(kind))


def is_bytes(kind: ArrowType) -> bool:
    """With bounds of either width."""
    return bool(_types.is_binary(kind) or _types.is_large_binary(kind))


def is_image(kind: ArrowType) -> bool:
    """Whether it is the struct in which Hugging Face keeps an image, a sound or a video."""
    if not _types.is_struct(kind) or sorted(field.name for field in kind) != ["bytes", "path"]:
        return False
    return str(kind.field("bytes").type) in ("binary", "large_binary", "binary_view", "null")


def outline_of(kind: ArrowType, path: str, is_in_list: bool = False) -> dict[str, str]:
    """What a column and each part of it holds, in words that differ where one batch cannot hold both.

    A part that has only nulls goes with any other, and is left out.
    """
    if isinstance(kind, pa.BaseExtensionType):
        return outline_of(kind.storage_type, path, is_in_list)
    if _types.is_dictionary(kind):
        return outline_of(kind.value_type, path, is_in_list)
    if _types.is_null(kind):
        return {}
    if is_list(kind):
        return {path: "lists", **outline_of(kind.value_type, f"{path}[]", is_in_list=True)}
    if _types.is_struct(kind) and not is_image(kind):
        outline = {path: f"structs of {', '.join(sorted(field.name for field in kind))}"}
        for field in kind:
            outline |= outline_of(field.type, f"{path}.{field.name}")
        return outline
    if is_number(kind):
        is_pythons_int = _types.is_integer(kind) and not is_in_list
        return {path: "integers" if is_pythons_int else _DTYPE_OF[kind].name}
    name = re.split(r"\W", str(kind))[0]  # without a unit, a precision or the like
    if name.endswith(("binary", "binary_view")) or is_image(kind):
        return {path: "bytes"}
    return {path: "text" if "string" in name else name}


def _values_with_no_regard_to_nulls(array: ArrowArray) -> list[Any]:
    if is_number(array.type):
        return scalars(numbers_in(array))
    if is_list(array.type):
        return _lists(array)
    if is_image(array.type):
        pairs = zip(array.field("bytes").to_pylist(), array.field("path").to_pylist(), strict=True)
        return list(itertools.starmap(_image, pairs))
    if _types.is_struct(array.type):
        names = [field.name for field in array.type]
        rows = zip(*map(values_of, array.flatten()), strict=True)
        return [_unreadable_among(row) or dict(zip(names, row, strict=True)) for row in rows]
    return array.to_pylist()  # type: ignore[no-any-return]


def _validity(array: ArrowArray) -> npt.NDArray[np.bool_]:
    return numbers_in(array.is_valid())


def _image(data: bytes | None, path: str | None) -> bytes | Unreadable | None:
    if data is None and path:
        return Unreadable(f"the file holds only the path of this image, {path}, and not its bytes")
    return data


def _unreadable_among(parts: Iterable[Any]) -> Unreadable | None:
    return next((part for part in parts if type(part) is Unreadable), None)


def _lists(array: ArrowArray) -> list[Any]:
    bounds = list(itertools.pairwise([0, *np.cumsum(lengths_in(array)).tolist()]))
    items = array.flatten()
    if is_number(plain(items).type) and not items.null_count:
        numbers = numbers_in(plain(items))
        return [numbers[start:stop].copy() for start, stop in bounds]
    values = values_of(items)
    lists: list[Any] = [values[start:stop] for start, stop in bounds]
    if is_number(plain(items).type):  # whether a list is an array must not depend on its neighbours
        dtype = _DTYPE_OF[plain(items).type]
        return [own if None in own else np.array(own, dtype) for own in lists]
    if (
        empty := _empty_array_of(array.type)
    ) is not None:  # a picture without boxes still has an array of them
        lists = [own or empty.copy() for own in lists]
    return [_unreadable_among(own) or _stacked_if_alike(own) for own in lists]


def _empty_array_of(kind: ArrowType) -> npt.NDArray[Any] | None:
    """For nested lists of numbers. An axis whose length is not fixed has none."""
    shape = []
    while is_list(kind := kind.value_type):
        shape.append(getattr(kind, "list_size", 0))
    if not is_number(kind):
        return None
    return np.empty((0, *shape), _DTYPE_OF[kind])


def _stacked_if_alike(items: list[Any]) -> Any:
    if all(type(item) is np.ndarray for item in items) and len({item.shape for item in items}) == 1:
        return np.stack(items)
    return items


def _shaped(values: list[Any], kind: ArrowType) -> list[Any]:
    """Arrow's tensors are stored flat."""
    if not isinstance(kind, pa.FixedShapeTensorType):
        return values
    axes = list(kind.permutation or range(len(kind.shape)))
    if axes != np.argsort(axes).tolist():
        raise ValueError(
            f"the axes of its tensors are stored in the order {axes}, which pyarrow and Arrow's "
            "specification take differently. Write the tensors from arrays in C order"
        )
    return [
        np.ascontiguousarray(value.reshape(kind.shape).transpose(axes))
        if type(value) is np.ndarray
        else value
        for value in values
    ]
