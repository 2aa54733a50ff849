"""A decoded row group as flat bytes, from which a reader copies only the rows that it wants.

Arrow's own layout would do, but a block in the shared cache may be overwritten while it is read, and Arrow
would then follow wrong offsets into a crash. Here NumPy checks every offset.

A block starts with two words for each column: the number of its coding, and the offset of its data. The
data of numbers is an array. That of all else is a word for the start of each row and one for the end of
the last, followed by the rows.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.parquet import values
from batchwell.parquet.library import ArrowArray, pa
from batchwell.parquet.values import DTYPES
from batchwell.storage.block_cache import Numbers

Bytes = npt.NDArray[np.uint8]

WORD = 8  # bytes: every array starts at a multiple

# Codings. Each of the first two is the first of a row, with one for each dtype.
_NUMBERS, _ARRAYS = 0, len(DTYPES)
_BYTES, _TEXT, _PICKLES = range(2 * len(DTYPES), 2 * len(DTYPES) + 3)


def packed(columns: Sequence[Sequence[ArrowArray]]) -> list[Bytes]:
    """The parts of a block, to be laid end to end. Each column is given in pieces."""
    head = np.zeros((len(columns), 2), np.int64)
    parts = [_as_bytes(head)]
    for number, pieces in enumerate(columns):
        coding, data = _coded(pieces)
        head[number] = coding, sum(map(len, parts))
        parts += map(_as_bytes, data)
        parts.append(np.zeros(-sum(map(len, parts)) % WORD, np.uint8))
    return parts


def unpacked(
    memory: Bytes, starts: Numbers, rows: Numbers, column: int, confirm: Callable[[], None]
) -> list[Any]:
    """One column's value in each of `rows`, whose blocks lie at `starts` in `memory`.

    `confirm` raises if a block has been overwritten. It is called before anything that was read is used.
    """
    words = memory.view(np.int64)
    heads = starts // WORD + 2 * column
    codings, offsets = words[heads], starts + words[heads + 1]
    confirm()
    if (codings == codings[0]).all():
        return _decoded(int(codings[0]), memory, offsets, rows, confirm)
    found: list[Any] = [None] * len(rows)
    for coding in np.unique(codings).tolist():
        places = np.flatnonzero(codings == coding)
        own = _decoded(coding, memory, offsets[places], rows[places], confirm)
        for place, value in zip(places.tolist(), own, strict=True):
            found[place] = value
    return found


def _coded(pieces: Sequence[ArrowArray]) -> tuple[int, list[npt.NDArray[Any]]]:
    """The quickest coding that holds all of the column, and its data."""
    cores = [core for core in map(_core_of, pieces) if core is not None]
    if len(cores) < len(pieces):
        return _PICKLES, _with_bounds(list(map(_pickled, pieces)))
    kind = cores[0].type
    if values.is_number(kind):
        numbers = list(map(values.numbers_in, cores))
        return _NUMBERS + DTYPES.index(numbers[0].dtype), numbers
    if values.is_list(kind):
        runs = list(map(_number_runs, cores))
        return _ARRAYS + DTYPES.index(runs[0][1].dtype), _with_bounds(runs)
    coding = _TEXT if values.is_text(kind) else _BYTES
    return coding, _with_bounds(list(map(_byte_runs, cores)))


def _core_of(array: ArrowArray) -> ArrowArray | None:
    """The array as numbers, lists of numbers, text or bytes, all without nulls. None if it is not that."""
    if isinstance(array.type, pa.FixedShapeTensorType):
        return None
    array = values.plain(array)
    if not array.null_count and values.is_image(array.type):
        array = array.field("bytes")
    kind = array.type
    if array.null_count:
        return None
    if values.is_list(kind):
        is_flat = values.is_number(kind.value_type) and not array.flatten().null_count
    else:
        is_flat = values.is_number(kind) or values.is_text(kind) or values.is_bytes(kind)
    return array if is_flat else None


Runs = tuple[Numbers, npt.NDArray[Any]]
"""The bytes that each row takes, and all rows end to end."""


def _number_runs(lists: ArrowArray) -> Runs:
    numbers = values.numbers_in(lists.flatten())
    return values.lengths_in(lists) * numbers.itemsize, numbers


def _byte_runs(array: ArrowArray) -> Runs:
    _, bounds, data = array.cast(pa.large_binary()).buffers()
    bounds = np.frombuffer(bounds, np.int64)[array.offset : array.offset + len(array) + 1]
    return np.diff(bounds), np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]]


def _pickled(array: ArrowArray) -> Runs:
    rows = list(map(pickle.dumps, values.values_of(array)))
    return np.array(list(map(len, rows)), np.int64), np.frombuffer(b"".join(rows), np.uint8)


def _with_bounds(runs: list[Runs]) -> list[npt.NDArray[Any]]:
    lengths = np.concatenate([own for own, _ in runs])
    table_size = WORD * (len(lengths) + 1)
    return [np.cumsum(np.concatenate([[table_size], lengths])), *(data for _, data in runs)]


def _decoded(
    coding: int, memory: Bytes, offsets: Numbers, rows: Numbers, confirm: Callable[[], None]
) -> list[Any]:
    if coding < _ARRAYS:
        dtype = DTYPES[coding]
        numbers = memory.view(dtype)[offsets // dtype.itemsize + rows]
        confirm()
        return values.scalars(numbers)
    words, at = memory.view(np.int64), offsets // WORD + rows
    bounds = list(zip((offsets + words[at]).tolist(), (offsets + words[at + 1]).tolist(), strict=True))
    confirm()
    view = memory.data
    copy = bytearray if coding < _BYTES else bytes  # an array must be writable
    copies = [copy(view[start:stop]) for start, stop in bounds]
    confirm()
    if coding < _BYTES:
        return [np.frombuffer(data, DTYPES[coding - _ARRAYS]) for data in copies]
    return list(map(_FROM_BYTES[coding], copies))


def _text(data: bytes) -> str | values.Unreadable:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        return values.Unreadable(f"the text is not UTF-8 ({error.reason} at byte {error.start})")


def _as_bytes(array: npt.NDArray[Any]) -> Bytes:
    return array.reshape(-1).view(np.uint8)


# The pickles are those of `_pickled`, never a file's.
_FROM_BYTES: dict[int, Callable[[Any], Any]] = {_BYTES: bytes, _TEXT: _text, _PICKLES: pickle.loads}
