"""What the datasets and transforms behind a loader tell about its samples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_INNER_ATTRIBUTES = ("dataset", "datasets", "transform", "transforms", "steps", "step", "batch_transform")
_MAX_NESTING = 16


class Normalization(NamedTuple):
    """One value for each channel, or one for all."""

    mean: Sequence[float]
    std: Sequence[float]

    def suits(self, channels: int) -> bool:
        """Whether it can have been applied to such an image."""
        return len(self.mean) in (1, channels) and len(self.std) in (1, channels)


def find_normalization(data: Any) -> Normalization | None:
    """That of the one Normalize in use, ours or torchvision's."""
    found = set()
    for part in _parts(data):
        if "Normalize" in type(part).__name__ and hasattr(part, "mean") and hasattr(part, "std"):
            found.add(Normalization(_numbers(part.mean), _numbers(part.std)))
    if len(found) != 1:
        return None
    return found.pop()


def find_classes(data: Any) -> list[Any]:
    """The names of the labels, or an empty list."""
    for part in _parts(data):
        classes = getattr(part, "classes", None)
        if isinstance(classes, list):
            return classes
    return []


def _parts(owner: Any, depth: int = 0) -> Iterator[Any]:
    """`owner`, and the datasets and transforms within it."""
    yield owner
    if depth >= _MAX_NESTING:
        return
    for name in _INNER_ATTRIBUTES:
        inner = getattr(owner, name, None)
        if isinstance(inner, Mapping) and name != "dataset":  # a transform for each field
            inner = list(inner.values())
        if isinstance(inner, list | tuple) and name != "dataset":  # a dataset may be a list of samples
            for part in inner:
                yield from _parts(part, depth + 1)
        elif inner is not None:
            yield from _parts(inner, depth + 1)


def _numbers(values: Any) -> tuple[float, ...]:
    return tuple(np.asarray(values, float).ravel().tolist())
