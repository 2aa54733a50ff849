"""From a member's bytes to its value, by its last ending. Nothing is unpickled."""

from __future__ import annotations

import io
import json
import tarfile
from collections.abc import Callable
from typing import Any

import numpy as np

LARGEST_MEMBER = 2_000_000_000  # about what Linux reads in one call


def value_of(ending: str, data: bytes) -> Any:
    """Raises ValueError if the bytes are not what the ending says."""
    decode = _DECODERS.get(ending.rpartition(".")[2])
    if decode is None:
        return data
    try:
        return decode(data)
    except Exception as error:  # NumPy alone raises many types for a damaged header
        raise ValueError(str(error)) from None


def filled_in(entry: bytes) -> bytes:
    """The content of a sparse file, from all blocks of its entry. Raises ValueError."""
    try:
        with tarfile.open(fileobj=io.BytesIO(entry), mode="r:") as archive:
            member = archive.next()
            if member is None or member.size > LARGEST_MEMBER:
                raise ValueError(f"it is over the limit of {LARGEST_MEMBER:,} bytes")
            return archive.extractfile(member).read()  # type: ignore[union-attr]
    except tarfile.TarError as error:
        raise ValueError(str(error)) from None


def _text(data: bytes) -> str:
    return data.decode("utf-8-sig")


def _class_number(data: bytes) -> int:
    try:
        return int(_text(data))
    except ValueError:
        raise ValueError(f"expected a whole number, not {data[:40]!r}") from None


def _array(data: bytes) -> Any:
    stream = io.BytesIO(data)
    array = np.lib.format.read_array(stream, allow_pickle=False)
    if rest := len(data) - stream.tell():
        raise ValueError(f"{rest:,} bytes follow the {array.dtype} {array.shape} that its header tells of")
    return array.astype(array.dtype.newbyteorder("="), copy=False)  # torch takes no other byte order


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "cls": _class_number,
    "txt": _text,
    "json": json.loads,
    "npy": _array,
}
