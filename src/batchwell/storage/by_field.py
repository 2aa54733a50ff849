"""`transform={"jpg": train}` for sources whose fields are known only once a sample has been read."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

from batchwell.storage.encoded import is_user_code

Transform = Callable[[Any], Any] | Mapping[Any, Any]
"""One for the whole sample, or a dict with one for some of its keys or positions. Dicts may be nested."""


def by_field(transform: Transform | None) -> Callable[[Any], Any] | None:
    """As one for the whole sample."""
    if transform is None or callable(transform):
        return transform
    if not isinstance(transform, Mapping):
        kind = type(transform).__name__
        raise TypeError(f"transform must be callable, or a dict of transforms by field, not {kind}")
    return ByField(transform)


class ByField:
    """Transforms some fields of a dict, list or tuple, in the sample's order, and keeps the others."""

    def __init__(self, transforms: Mapping[Any, Any]) -> None:
        self.transforms = {field: by_field(each) for field, each in transforms.items()}

    def __call__(self, sample: Any) -> Any:
        fields = self._fields_of(sample)
        for field in self.transforms:
            if field not in fields:
                raise ValueError(f"transform names {field!r}, which is not one of the fields {fields}")
        changed: Any = list(sample) if isinstance(sample, tuple) else copy.copy(sample)
        for field in fields:
            if (transform := self.transforms.get(field)) is not None:
                changed[field] = transform(sample[field])
        if isinstance(sample, tuple):
            return getattr(sample, "_make", tuple)(changed)  # a named tuple keeps its names
        return changed

    def __repr__(self) -> str:
        return repr(self.transforms)

    @property
    def runs_user_code(self) -> bool:
        """Whether any of them is the user's own."""
        return any(map(is_user_code, self.transforms.values()))

    def _fields_of(self, sample: Any) -> list[Any]:
        if isinstance(sample, dict):
            return list(sample)
        if isinstance(sample, list | tuple):
            return list(range(len(sample)))
        kind = type(sample).__name__
        raise TypeError(f"transform names the fields {list(self.transforms)}, but a {kind} has none")
