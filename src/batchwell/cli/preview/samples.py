"""Taking samples from any dataset or loader, and taking them apart."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset

from batchwell import DataError

_MAX_NESTING = 16


class Leaf(NamedTuple):
    """One innermost thing in a sample."""

    key: Any
    """That of the nearest dict around it, or None."""
    value: Any
    """Tensors and PIL images have become arrays."""


def take_samples(data: Any, count: int) -> list[Any]:
    """A loader's first batch taken apart, or samples from all over a dataset."""
    if isinstance(data, IterableDataset):
        return list(itertools.islice(data, count))
    if hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        generator = np.random.default_rng(torch.initial_seed())
        indices = generator.choice(len(data), min(count, len(data)), replace=False)
        return [data[index] for index in indices.tolist()]
    if not hasattr(data, "__iter__"):
        raise DataError(f"expected a dataset or a loader, not {type(data).__name__}")
    gives_single_samples = hasattr(data, "batch_sampler") and data.batch_sampler is None
    if gives_single_samples:
        return list(itertools.islice(data, count))
    return _samples_in(next(iter(data), []), count)


def leaves_of(value: Any, key: Any = None, depth: int = 0) -> Iterator[Leaf]:
    """All of them, in order."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        if value.is_floating_point():
            value = value.float()  # NumPy has no bfloat16
        yield Leaf(key, value.numpy())
    elif hasattr(value, "getbands"):  # a PIL image
        yield Leaf(key, np.asarray(value.convert("RGB")))
    elif depth >= _MAX_NESTING:
        yield Leaf(key, value)
    elif isinstance(value, Mapping):
        for name, part in value.items():
            yield from leaves_of(part, name, depth + 1)
    elif not isinstance(value, list | tuple) or not value:
        yield Leaf(key, value)
    elif len(value) > 1 and all(isinstance(part, str) for part in value):  # a collated column of text
        yield Leaf(key, np.array(value))
    else:
        for part in value:
            yield from leaves_of(part, key, depth + 1)


def _samples_in(batch: Any, count: int) -> list[Any]:
    arrays = [leaf for leaf in leaves_of(batch) if isinstance(leaf.value, np.ndarray)]
    stacked_images = [leaf.value for leaf in arrays if leaf.value.ndim >= 3]
    if isinstance(batch, list):
        holds_whole_samples = all(isinstance(each, tuple | Mapping) for each in batch)
        if holds_whole_samples or not stacked_images:
            return batch[:count]
    if not stacked_images:
        return [batch]
    rows = len(stacked_images[0])
    columns = [leaf for leaf in arrays if leaf.value.shape[:1] == (rows,)]
    return [[{key: column[row]} for key, column in columns] for row in range(min(rows, count))]
