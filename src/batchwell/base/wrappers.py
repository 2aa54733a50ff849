"""Datasets that wrap others, and looking through them to the dataset that really holds a sample."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Sequence
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset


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
    else:
        name = None
    return None if name is None else str(name)
