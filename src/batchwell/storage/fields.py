"""The `fields` argument of a source: which parts of a file are read, and the form of a sample."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import default_collate

from batchwell.libraries.dtypes import TORCH_DTYPES


@dataclass(frozen=True, slots=True)
class Fields:
    """One name gives a bare value, a list of names a tuple, and a dict of names a dict."""

    names: list[str]
    keys: list[Any] | None = None
    """Of a sample that is a dict."""
    is_single: bool = False

    @classmethod
    def of(cls, fields: str | Sequence[str] | Mapping[Any, str]) -> Fields:
        """From what the user wrote."""
        if isinstance(fields, str):
            return cls([fields], is_single=True)
        if isinstance(fields, Mapping):
            parsed = cls(list(fields.values()), keys=list(fields))
        else:
            parsed = cls(list(fields))
        if not parsed.names or not all(isinstance(name, str) for name in parsed.names):
            raise ValueError(f"fields must be a name, or a list or dict of names, not {fields!r}")
        return parsed

    def sample(self, values: Sequence[Any]) -> Any:
        """A sample, from the value of each field."""
        if self.is_single:
            return values[0]
        if self.keys:
            return dict(zip(self.keys, values, strict=True))
        return tuple(values)

    def mapped(self, sample: Any, change: Callable[[int, Any], Any]) -> Any:
        """The sample with `change(number of the field, value)` for each value. A dict may lack some."""
        if self.is_single:
            return change(0, sample)
        if self.keys:
            return {key: change(field, sample[key]) for field, key in enumerate(self.keys) if key in sample}
        return tuple(change(field, value) for field, value in enumerate(sample))

    def batch(self, collated: list[Any]) -> Any:
        """A batch as `default_collate` gives it, from the collated values of each field."""
        if self._gives_tuples:
            return collated  # torch turns tuples into a list
        return self.sample(collated)

    def collate(self, values: list[Any]) -> Any:
        """What `default_collate` makes of one field's values, when it meets them within whole samples."""
        if self._gives_tuples:
            return default_collate(tuple(values))  # type: ignore[arg-type]  # text stays in this container
        return default_collate(values)

    def collate_into(self, empty: Callable[..., npt.NDArray[Any]], values: Sequence[Any]) -> Any:
        """As `collate`. Arrays are stacked in memory from `empty`."""
        if not _stack_as_they_are(values):
            return self.collate(list(values))
        out = empty((len(values), *values[0].shape), values[0].dtype)
        return torch.from_numpy(np.stack(values, out=out))

    def option_for_each(self, option: str, value: Any, default: Any) -> list[Any]:
        """An option's value for each field. The user gives one for all, or a dict for some."""
        if not isinstance(value, Mapping):
            return [value] * len(self.names)
        keys = self.keys or self.names
        for key in value:
            if key not in keys and key not in self.names:
                raise ValueError(f"{option} names {key!r}, which is not one of the fields {keys}")
        return [value.get(key, value.get(name, default)) for key, name in zip(keys, self.names, strict=True)]

    @property
    def _gives_tuples(self) -> bool:
        return not self.is_single and not self.keys


def _stack_as_they_are(values: Sequence[Any]) -> bool:
    """Whether all are plain arrays of one shape, and of one type that torch has."""
    if any(type(value) is not np.ndarray for value in values):
        return False
    forms = {(value.shape, value.dtype) for value in values}
    return len(forms) == 1 and values[0].dtype in TORCH_DTYPES
