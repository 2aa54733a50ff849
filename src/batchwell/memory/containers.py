"""Read-only containers that all workers read from one copy.

Reading a Python object writes its reference count, so a forked worker slowly copies every list that it
reads. These keep their items pickled in one shared buffer instead.
"""

from __future__ import annotations

import array
import enum
import io
import numbers
import operator
import pickle
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np
import torch

from batchwell.memory import mapping
from batchwell.memory.shared_file import SharedFile, is_spawning

Item = TypeVar("Item")
Key = TypeVar("Key")

_ListState = tuple[SharedFile | bytes, int, int]  # the content, the size of its items, and their count


class SharedList(Sequence[Item]):
    """A read-only list. Each read gives a new object, which is the reader's own to change."""

    def __init__(self, items: Iterable[Item] = ()) -> None:
        file = SharedFile("list")
        ends = array.array("q", [0])
        with open(file.fd, "wb", closefd=False) as stream:
            for item in items:
                ends.append(ends[-1] + stream.write(pickle_compactly(item)))
            padding = stream.write(bytes(-ends[-1] % 8))  # so that `ends` is aligned
            stream.write(ends)
        self._attach(file, ends[-1] + padding, len(ends) - 1)

    @property
    def nbytes(self) -> int:
        """The shared memory that the list takes."""
        return self._items.nbytes + self._ends.nbytes

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise IndexError(f"index {position} is outside a SharedList of {len(self)} items")
        position %= len(self)
        return pickle.loads(self._items[self._ends[position] : self._ends[position + 1]])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SharedList | list):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        return f"<SharedList of {len(self):,} items, {self.nbytes:,} bytes>"

    def __getstate__(self) -> _ListState:
        if is_spawning():
            return self._file, len(self._items), len(self)
        return self._items.tobytes() + self._ends.tobytes(), len(self._items), len(self)

    def __setstate__(self, state: _ListState) -> None:
        content, size, count = state
        if isinstance(content, bytes):
            file = SharedFile("list")
            with open(file.fd, "wb", closefd=False) as stream:
                stream.write(content)
            content = file
        self._attach(content, size, count)

    def _attach(self, file: SharedFile, size: int, count: int) -> None:
        self._file = file
        whole = mapping.Mapping(file.fd, size + 8 * (count + 1)).bytes().data
        self._items = whole[:size]
        self._ends = whole[size:].cast("q")


class SharedDict(Mapping[Key, Item]):
    """A read-only dict that keeps its order. Each read gives a new object.

    Keys are strings, bytes, numbers, None, paths, enum members, or tuples and frozensets of those.
    """

    def __init__(self, mapping: Mapping[Key, Item] | Iterable[tuple[Key, Item]] = ()) -> None:
        entries = mapping if isinstance(mapping, Mapping) else dict(mapping)
        buckets: list[list[tuple[Key, int]]] = [[] for _ in range(len(entries) // 2 + 1)]
        for position, key in enumerate(entries):
            buckets[zlib.crc32(_canonical(key)) % len(buckets)].append((key, position))
        self._buckets = SharedList(buckets)
        self._keys = SharedList(entries)
        self._values = SharedList(entries.values())

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Key]:
        return iter(self._keys)

    def __contains__(self, key: object) -> bool:
        return self._position(key) is not None

    def __getitem__(self, key: Key) -> Item:
        if (position := self._position(key)) is None:
            raise KeyError(key)
        return self._values[position]  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"<SharedDict of {len(self):,} items>"

    def _position(self, key: object) -> int | None:
        bucket = self._buckets[zlib.crc32(_canonical(key)) % len(self._buckets)]
        return next((position for stored, position in bucket if stored == key), None)


def _canonical(key: object) -> bytes:
    """Equal keys give equal bytes in every process, which `hash` does not promise for text."""
    if isinstance(key, str):
        return key.encode("utf-8", "surrogatepass")
    if isinstance(key, bytes):
        return key
    if isinstance(key, numbers.Number | np.bool_):
        return b"%d" % hash(key)
    if isinstance(key, tuple):
        return b",".join(map(_canonical, key))
    if isinstance(key, frozenset):
        return b",".join(sorted(map(_canonical, key)))
    if key is None or isinstance(key, PurePath | enum.Enum):
        return _canonical(str(key).lower())
    raise TypeError(f"a SharedDict cannot have keys of type {type(key).__name__}")


def pickle_compactly(item: object) -> bytes:
    """As `pickle.dumps`, but a tensor takes only its own values along."""
    if type(item) in (str, bytes, int, float):
        return pickle.dumps(item, 4)
    stream = io.BytesIO()
    _TensorsByValue(stream, 4).dump(item)
    return stream.getvalue()


class _TensorsByValue(pickle.Pickler):
    """torch would store the whole storage behind a view, and take ten times as long to load it."""

    def reducer_override(self, item: Any) -> Any:
        """A plain tensor as its bytes, type and shape."""
        if not _is_plain_tensor(item):
            return NotImplemented
        flat = item.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format).view(-1)
        return _tensor, (bytearray(flat.view(torch.uint8).numpy()), item.dtype, tuple(item.shape))


def _is_plain_tensor(item: object) -> bool:
    """Whether its values, type and shape are all that there is to it."""
    if type(item) is not torch.Tensor or item.layout is not torch.strided or not item.is_cpu:
        return False
    if item.is_quantized or item.is_nested or item.requires_grad:
        return False
    return item.numel() > 0


def _tensor(content: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(content, dtype=dtype).view(shape)
