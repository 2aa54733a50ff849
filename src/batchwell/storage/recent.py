"""A small cache of the values that were used last."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

_SHARE_FORGOTTEN = 16  # a full cache forgets a sixteenth at once, so that it seldom has to sort
_ticks = itertools.count()


class Recent(Generic[Value]):
    """Keeps at most `limit` values. It takes no lock, so it is safe across forks. It pickles as empty."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        # Not an OrderedDict, which can crash when threads switch within a key's `__eq__` or a finalizer.
        self._entries: dict[Hashable, _Entry[Value]] = {}

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """The value that is kept under `key`, or else a new one from `make`."""
        entry = self._entries.get(key)
        if entry is not None:
            entry.last_used = next(_ticks)
            return entry.value
        entry = self._entries.setdefault(key, _Entry(key, make(), next(_ticks)))
        if len(self._entries) > self._limit:
            self._forget_oldest()
        return entry.value

    def drop(self, key: Hashable) -> None:
        """Forget the value under `key`, if there is one."""
        self._entries.pop(key, None)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self._limit,)

    def _forget_oldest(self) -> None:
        newest_first = sorted(self._entries.values(), key=operator.attrgetter("last_used"), reverse=True)
        for entry in newest_first[self._limit - self._limit // _SHARE_FORGOTTEN :]:
            self.drop(entry.key)


@dataclass(slots=True)
class _Entry(Generic[Value]):
    key: Hashable
    value: Value
    last_used: int
