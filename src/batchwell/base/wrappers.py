"""Datasets that wrap others, and looking through them to the dataset that really holds a sample."""

from __future__ import annotations

import bisect
import itertools
import operator
import struct
from collections.abc import Sequence, Sized
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

Numbers = npt.NDArray[np.int64]


class Indexed(Dataset[Any]):
    """`Indexed(dataset)[i]` is `(dataset[i], i)`. Batched reads of the dataset stay batched."""

    def __init__(self, dataset: Any) -> None:
        if isinstance(dataset, IterableDataset):
            raise TypeError("Indexed needs a map-style dataset: an IterableDataset has no indices")
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        return self.dataset[index], index

    def __getitems__(self, indices: Sequence[Any]) -> list[tuple[Any, Any]]:
        if not getattr(self.dataset, "__getitems__", None):
            return [self[index] for index in indices]
        samples = self.dataset.__getitems__(indices)
        if not isinstance(samples, Sequence) or len(samples) != len(indices):
            name = type(self.dataset).__name__
            raise TypeError(f"Indexed needs {name}.__getitems__ to return one sample for each index")
        return list(zip(samples, indices, strict=True))

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__getitem__" in vars(cls) and "__getitems__" not in vars(cls):
            cls.__getitems__ = None  # type: ignore[assignment]  # it would bypass the override


def is_plain(dataset: Any, wrapper: type) -> bool:
    """Whether `dataset` is a `wrapper` that reads exactly as that class does."""
    return isinstance(dataset, wrapper) and all(
        getattr(type(dataset), method, None) is getattr(wrapper, method, None)
        for method in ("__getitem__", "__getitems__")
    )


def unwrap(dataset: Any) -> tuple[list[Any], Any]:
    """The plain `Subset` and `Indexed` layers, outermost first, and the dataset within them."""
    layers = []
    while is_plain(dataset, Subset) or is_plain(dataset, Indexed):
        layers.append(dataset)
        dataset = dataset.dataset
    return layers, dataset


def leaves_of(dataset: Any) -> list[Any]:
    """The datasets within all plain wrappers, with repeats. Unlike `Leaves`, it runs none of their code."""
    inner = unwrap(dataset)[1]
    if is_plain(inner, ConcatDataset):
        return [leaf for part in inner.datasets for leaf in leaves_of(part)]
    return [inner]


class Share(NamedTuple):
    """The samples of a batch that one dataset holds."""

    leaf: Any
    rows: Numbers
    """Their places in the batch, rising."""
    indices: Numbers
    """Their indices in `leaf`."""


class Leaves:
    """The datasets within all plain `Subset`, `ConcatDataset` and `Indexed` layers, each once.

    A sample's *place* is its index if the leaves were laid end to end. Make this once for many batches.
    """

    def __init__(self, dataset: Any) -> None:
        self.datasets: list[Any] = []
        self._starts = [0]
        self._known: dict[int, _Leaf] = {}
        self._outermost = self._layer(dataset)
        self._start_array = np.array(self._starts)

    def resolve(self, indices: Sequence[Any]) -> list[Share] | None:
        """Which leaf holds each of these samples, and where. None as for `places`."""
        places = self.places(indices)
        return None if places is None else self.shares(places)

    def places(self, indices: Sequence[Any]) -> Numbers | None:
        """None where only `__getitem__` knows what to make of them: none, keys, negative or too large."""
        try:
            return self._outermost.places(_as_numbers(indices))
        except (LookupError, TypeError):
            return None

    def shares(self, places: Numbers) -> list[Share]:
        """These places, leaf by leaf."""
        owners, indices = self._owners(places)
        rows = np.argsort(owners, kind="stable")
        owners, indices = owners[rows], indices[rows]
        edges = [0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(rows)]
        return [
            Share(self.datasets[owners[start]], rows[start:end], indices[start:end])
            for start, end in itertools.pairwise(edges)
        ]

    def samples(self, places: Numbers) -> list[tuple[Any, int]]:
        """The leaf at each place, and the index within it."""
        owners, indices = self._owners(places)
        return list(zip(map(self.datasets.__getitem__, owners.tolist()), indices.tolist(), strict=True))

    @property
    def indexed_depth(self) -> int | None:
        """How many `Indexed` layers lie round each sample, or None if that differs."""
        return self._outermost.indexed_depth

    def added_indices(self, indices: Sequence[Any]) -> list[Sequence[Any]]:
        """For each `Indexed` layer, outermost first, what it adds to these samples."""
        return self._outermost.added_indices(indices) if self.indexed_depth else []

    def _owners(self, places: Numbers) -> tuple[Numbers, Numbers]:
        owners = self._start_array.searchsorted(places, "right") - 1
        return owners, places - self._start_array[owners]

    def _layer(self, dataset: Any) -> _Layer:
        if is_plain(dataset, Subset):
            return _SubsetLayer(dataset, self._layer(dataset.dataset))
        if is_plain(dataset, Indexed):
            return _IndexedLayer(self._layer(dataset.dataset))
        if is_plain(dataset, ConcatDataset):
            return _ConcatLayer(dataset, [self._layer(part) for part in dataset.datasets])
        if id(dataset) not in self._known:
            length = len(dataset) if isinstance(dataset, Sized) else 0
            self._known[id(dataset)] = _Leaf(self._starts[-1], length)
            self.datasets.append(dataset)
            self._starts.append(self._starts[-1] + length)
        return self._known[id(dataset)]


def sample_name(dataset: Any, index: Any) -> str | None:
    """The path or key of a sample, where the dataset that holds it can tell."""
    try:
        return _leaf_name(*_leaf(dataset, index))
    except Exception:  # a name is a courtesy, and must not hide the failure that it describes
        return None


def _leaf(dataset: Any, index: Any) -> tuple[Any, Any]:
    """The dataset within all plain wrappers that holds a sample, and its index there."""
    if is_plain(dataset, Subset):
        return _leaf(dataset.dataset, dataset.indices[index])
    if is_plain(dataset, Indexed):
        return _leaf(dataset.dataset, index)
    if is_plain(dataset, ConcatDataset):
        index = range(len(dataset))[index]  # which may count from the end
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        starts = [0, *dataset.cumulative_sizes]
        return _leaf(dataset.datasets[part], index - starts[part])
    if hasattr(index, "__index__"):
        return dataset, operator.index(index)
    return dataset, index


def _leaf_name(dataset: Any, index: Any) -> str | None:
    if callable(getattr(dataset, "sample_name", None)):
        name = dataset.sample_name(index)
    elif any(base.__name__ == "DatasetFolder" for base in type(dataset).__mro__):  # torchvision's
        name = dataset.samples[index][0]
    elif any(base.__module__ == "timm.data.dataset" for base in type(dataset).__mro__):
        name = dataset.filename(index, absolute=True)
    else:
        name = None
    return None if name is None else str(name)


class _Layer(Protocol):
    """A wrapper or a leaf. `place` and `places` raise LookupError or TypeError for an unusual index."""

    indexed_depth: int | None

    def place(self, index: int) -> int: ...
    def places(self, indices: Numbers) -> Numbers: ...
    def added_indices(self, indices: Sequence[Any]) -> list[Sequence[Any]]: ...


class _Leaf:
    indexed_depth: int | None = 0

    def __init__(self, start: int, length: int) -> None:
        self.start, self.length = start, length

    def place(self, index: int) -> int:
        if not 0 <= index < self.length:
            raise IndexError
        return self.start + index

    def places(self, indices: Numbers) -> Numbers:
        _require_within(indices, self.length)
        return indices + self.start if self.start else indices

    def added_indices(self, indices: Sequence[Any]) -> list[Sequence[Any]]:
        return []


class _SubsetLayer:
    def __init__(self, subset: Subset[Any], inner: _Layer) -> None:
        self._subset, self._inner = subset, inner
        self.indexed_depth = inner.indexed_depth

    def place(self, index: int) -> int:
        return self._inner.place(operator.index(self._subset.indices[index]))

    def places(self, indices: Numbers) -> Numbers:
        chosen: Any = self._subset.indices
        if isinstance(chosen, np.ndarray | torch.Tensor):
            return self._inner.places(_as_numbers(chosen[indices].tolist()))
        return self._inner.places(_as_numbers([chosen[index] for index in indices.tolist()]))

    def added_indices(self, indices: Sequence[Any]) -> list[Sequence[Any]]:
        if not self.indexed_depth:
            return []
        return self._inner.added_indices([self._subset.indices[index] for index in indices])


class _IndexedLayer:
    def __init__(self, inner: _Layer) -> None:
        self._inner = inner
        self.indexed_depth = None if inner.indexed_depth is None else inner.indexed_depth + 1

    def place(self, index: int) -> int:
        return self._inner.place(index)

    def places(self, indices: Numbers) -> Numbers:
        return self._inner.places(indices)

    def added_indices(self, indices: Sequence[Any]) -> list[Sequence[Any]]:
        return [indices, *self._inner.added_indices(indices)]


class _ConcatLayer:
    def __init__(self, concat: ConcatDataset[Any], parts: list[_Layer]) -> None:
        self._parts = parts
        self._starts = [0, *concat.cumulative_sizes]
        self._start_array = np.array(self._starts)
        depths = {part.indexed_depth for part in parts}
        self.indexed_depth = depths.pop() if len(depths) == 1 else None
        # Where each part is a whole leaf, an index becomes a place by one addition.
        self._shifts: Numbers | None = None
        shifts = [
            part.start - start
            for part, (start, end) in zip(parts, itertools.pairwise(self._starts), strict=False)
            if isinstance(part, _Leaf) and part.length == end - start
        ]
        if len(shifts) == len(parts):
            self._shifts = np.array(shifts)

    def place(self, index: int) -> int:
        if not 0 <= index < self._starts[-1]:
            raise IndexError
        part = bisect.bisect_right(self._starts, index) - 1
        return self._parts[part].place(index - self._starts[part])

    def places(self, indices: Numbers) -> Numbers:
        if self._shifts is None:
            return _as_numbers([self.place(index) for index in indices.tolist()])
        _require_within(indices, self._starts[-1])
        return indices + self._shifts[self._start_array.searchsorted(indices, "right") - 1]

    def added_indices(self, indices: Sequence[Any]) -> list[Sequence[Any]]:
        if not self.indexed_depth:
            return []
        added = []
        for index in indices:
            part = bisect.bisect_right(self._starts, index) - 1
            columns = self._parts[part].added_indices([index - self._starts[part]])
            added.append([column[0] for column in columns])
        return list(zip(*added, strict=True))


def _as_numbers(indices: Sequence[Any]) -> Numbers:
    try:
        packed = bytearray(struct.pack(f"{len(indices)}q", *indices))  # twice as fast as NumPy's own ways
    except struct.error:
        raise TypeError from None
    if not packed:
        raise IndexError
    return np.frombuffer(packed, np.int64)


def _require_within(indices: Numbers, length: int) -> None:
    if np.maximum.reduce(indices.view(np.uint64)) >= length:  # as a negative one is, when seen unsigned
        raise IndexError
