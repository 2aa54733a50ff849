"""A small cache of the values that were used last."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """Keeps at most `limit` values. It takes no lock, so it is safe across forks. It pickles as empty."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._values: OrderedDict[Hashable, Value] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """The value that is kept under `key`, or else a new one from `make`."""
        try:
            self._values.move_to_end(key)
            return self._values[key]
        except KeyError:
            pass
        value = self._values[key] = make()
        try:
            while len(self._values) > self._limit:
                self._values.popitem(last=False)
        except KeyError:
            pass  # another thread emptied it
        return value

    def drop(self, key: Hashable) -> None:
        """Forget the value under `key`, if there is one."""
        self._values.pop(key, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self._limit,)
