"""What a user can say about a list file, so that nothing has to be judged from its text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import TypeGuard, cast

Column = str | int
"""A column's title in the header, or its position from 0."""
Columns = Sequence[Column | Sequence[Column]]


@dataclass(frozen=True, slots=True)
class ListOptions:
    """The arguments that every source with a list file takes. None leaves a matter to the file."""

    classes: Iterable[str] | None = None
    columns: Columns | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None

    def __post_init__(self) -> None:
        if self.header is not None and not isinstance(self.header, bool):
            raise TypeError(f"header must be True, False or None, not {self.header!r}")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ValueError(f"delimiter must be one character, and no quote or line end: {self.delimiter!r}")
        if self.columns is not None and not _are_columns(self.columns):
            raise ValueError(
                f"columns must be (path,), (path, label) or (path, labels), not {self.columns!r}"
            )

    def refuse_any(self, reason: str) -> None:
        """For a source that has no list file: raise if an option was given."""
        for field in fields(self):
            if getattr(self, field.name) is not None:
                raise ValueError(f"{field.name}= {reason}")

    @property
    def chosen_columns(self) -> list[Column]:
        """The name's column, then each label's. Empty without `columns`."""
        return [column for part in self.columns or () for column in _as_sequence(part)]

    @property
    def labels_are_vectors(self) -> bool:
        """True for several label columns, and for a list of one: `("file", ["age"])`."""
        labels = list(self.columns or ())[1:]
        return len(labels) > 1 or any(map(_is_several, labels))


def _are_columns(columns: Columns) -> bool:
    if isinstance(columns, str) or len(columns) == 0:
        return False
    parts = [_as_sequence(part) for part in columns]
    return len(parts[0]) == 1 and all(len(part) > 0 for part in parts)


def _is_several(part: Column | Sequence[Column]) -> TypeGuard[Sequence[Column]]:
    return isinstance(part, Iterable) and not isinstance(part, str)


def _as_sequence(part: Column | Sequence[Column]) -> Sequence[Column]:
    if _is_several(part):
        return part
    return [cast(Column, part)]
