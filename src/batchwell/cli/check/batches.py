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
    for place, leaf in _leaves(batch, "batch"):
        if isinstance(leaf, float | np.floating) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"):
            leaf = torch.from_numpy(np.array(leaf, np.float64))
        if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided and (bad := leaf.isnan()).any():
            if indices is None or not bad.ndim or len(bad) != len(indices):
                return f"{place} holds NaN, in batch {loader.last_batch.step} (samples {indices})."
            index = indices[int(bad.nonzero()[0, 0])]
            return f"{place} holds NaN, in {describe_sample(loader.dataset, index)}."
    return None


def are_equal(one: Any, other: Any) -> bool:
    first, second = ([(place, _content(leaf)) for place, leaf in _leaves(each, "")] for each in (one, other))
    return first == second


def _leaves(item: Any, place: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    parts: Mapping[Any, Any] | None
    if isinstance(item, Mapping):
        parts = item
    elif isinstance(item, list | tuple):
        parts = dict(enumerate(item))
    elif isinstance(item, torch.Tensor | type) or hasattr(type(item), "__array_interface__"):
        parts = None
    else:
        parts = getattr(item, "__dict__", None) or None
    if parts is None or depth > _MAX_NESTING:
        yield place, item
    else:
        for key, part in parts.items():
            yield from _leaves(part, f"{place}[{key!r}]", depth + 1)


def _content(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        flat = leaf.detach().to_dense().cpu().clone(memory_format=torch.contiguous_format).view(-1)
        return leaf.shape, flat.view(torch.uint8).numpy().tobytes()
    if hasattr(type(leaf), "__array_interface__") and not (array := np.asarray(leaf)).dtype.hasobject:
        return array.shape, array.tobytes()  # PIL images too
    if isinstance(leaf, set | frozenset):
        return leaf
    return _ADDRESS.sub("", repr(leaf))
