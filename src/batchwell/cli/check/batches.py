"""Looking inside batches of any structure, for `batchwell check`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from batchwell.workers.failures.messages import describe_sample

_MAX_NESTING = 32
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def first_nan(loader: Any, batch: Any) -> str | None:
    """A sentence on where the loader's last batch holds NaN."""
    indices = loader.last_batch.indices
    for place, is_nan in nans_in(batch):
        has_a_row_for_each = indices is not None and is_nan.shape[:1] == (len(indices),)
        if not has_a_row_for_each:
            return f"{place} holds NaN, in batch {loader.last_batch.step} (samples {indices})."
        row = int(is_nan.nonzero()[0, 0])
        return f"{place} holds NaN, in {describe_sample(loader.dataset, indices[row])}."
    return None


def nans_in(batch: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Each part that holds NaN: the expression that leads to it, and a mask."""
    for place, leaf in _leaves(batch, "batch"):
        is_nan = _nan_mask(leaf)
        if is_nan is not None and is_nan.any():
            yield place, is_nan


def are_equal(one: Any, other: Any) -> bool:
    """Whether two batches have the same structure and the same bits, NaN included."""
    return _contents(one) == _contents(other)


def _nan_mask(leaf: Any) -> torch.Tensor | None:
    is_float_array = isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"
    if is_float_array or isinstance(leaf, float | np.floating):
        return torch.from_numpy(np.array(leaf, np.float64)).isnan()
    if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided:
        return leaf.isnan()
    return None


def _contents(batch: Any) -> list[tuple[str, Any]]:
    return [(place, _comparable(leaf)) for place, leaf in _leaves(batch, "")]


def _leaves(item: Any, place: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each innermost thing in `item`, with the expression that leads to it."""
    parts = _parts(item)
    if parts is None or depth > _MAX_NESTING:
        yield place, item
        return
    for key, part in parts.items():
        yield from _leaves(part, f"{place}[{key!r}]", depth + 1)


def _parts(item: Any) -> Mapping[Any, Any] | None:
    if isinstance(item, Mapping):
        return item
    if isinstance(item, list | tuple):
        return dict(enumerate(item))
    if isinstance(item, torch.Tensor | type) or hasattr(type(item), "__array_interface__"):
        return None
    return getattr(item, "__dict__", None) or None


def _comparable(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        flat = leaf.detach().to_dense().cpu().clone(memory_format=torch.contiguous_format).view(-1)
        return leaf.shape, flat.view(torch.uint8).numpy().tobytes()
    if hasattr(type(leaf), "__array_interface__"):  # PIL images too
        array = np.asarray(leaf)
        if not array.dtype.hasobject:
            return array.shape, array.tobytes()
    if isinstance(leaf, set | frozenset):
        return leaf
    return _ADDRESS.sub("", repr(leaf))
