"""Running a user's sampler so that its random draws can be had again: seeded, or recorded and replayed."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from batchwell.base.errors import warn
from batchwell.base.scope import derive_seed
from batchwell.libraries.generators import GeneratorStates, seed_generators
from batchwell.order import held_generators, own_state, sampler_chain
from batchwell.order.held_generators import Isolation
from batchwell.order.own_state import OwnState

Answer = TypeVar("Answer")
Snapshots = dict[str, Any]
"""The generators before `iter(sampler)` ("iter", if that runs code) and before its first item ("next")."""

_STOCK_READ_AHEAD = 8192  # nothing can steer torch's samplers during a pass, and isolation has a cost


class SamplerRun:
    """One pass over a sampler."""

    def __init__(self, sampler: Any, isolation: Isolation | None) -> None:
        self._sampler = sampler
        self._isolation = isolation
        self._holder = sampler_chain.holder_of_state(sampler)
        self._items: Iterator[Any] | None = None
        self._is_iterator_stateful = False
        self._before_first_item: Callable[[], None] | None = None
        self._ahead: Iterator[Any] = iter(())
        self._has_ended = False
        self._gives_state = True

    @classmethod
    def seeded(cls, sampler: Any, *key: int) -> SamplerRun:
        """With all generators seeded from `key`. Outside the sampler they stay as they are."""
        held = sampler_chain.generators_of(sampler)

        def begin() -> None:
            for number, generator in enumerate(held):
                held_generators.reseed(generator, derive_seed(*key, "sampler", number))
            seed_generators(derive_seed(*key, "sampler"))
            run._open()

        run = cls(sampler, Isolation(held_generators.private(held)))
        run._isolated(begin)
        return run

    @classmethod
    def recorded(cls, sampler: Any, snapshots: Snapshots, lazy: bool) -> SamplerRun:
        """Drawing as torch's loader would, and filling in `snapshots` for `replayed`.

        A `lazy` sampler is not touched until the first item is asked for, as inside torch's BatchSampler.
        """
        run = cls(sampler, None)
        if not lazy:
            if not inspect.isgeneratorfunction(getattr(type(sampler), "__iter__", None)):
                snapshots["iter"] = take_snapshot(sampler)
            run._open()
        run._before_first_item = lambda: snapshots.update(next=take_snapshot(sampler))
        return run

    @classmethod
    def replayed(cls, sampler: Any, snapshots: Snapshots) -> SamplerRun:
        """With the draws of a recorded run. The generators that the sampler holds move on as they did."""

        def begin() -> None:
            _restore(sampler, snapshots.get("iter") or snapshots["next"])
            run._open()
            if snapshots.keys() == {"iter", "next"}:
                _restore(sampler, snapshots["next"])

        run = cls(sampler, Isolation())
        run._isolated(begin)
        return run

    @property
    def has_state(self) -> bool:
        return self._holder is not None or self._is_iterator_stateful

    def take(self, count: int) -> list[Any]:
        """The next `count` items, or all that are left."""
        taken = list(itertools.islice(self._ahead, count))
        missing = count - len(taken)
        if not missing or self._has_ended:
            return taken
        wanted = missing
        if self._isolation is not None and type(self._sampler) in sampler_chain.STOCK_SAMPLERS:
            wanted = max(missing, _STOCK_READ_AHEAD)
        drawn = self._isolated(lambda: self._draw(wanted))
        self._has_ended = len(drawn) < wanted
        self._ahead = iter(drawn[missing:])
        return taken + drawn[:missing]

    def state(self) -> OwnState:
        """The sampler's own state and its iterator's, after the items that have been taken."""
        return self._isolated(self._state)

    def state_or_warning(self) -> OwnState | None:
        """None from the first time that it fails."""
        try:
            return self.state() if self._gives_state else None
        except Exception as error:
            self._gives_state = False
            warn(own_state.notice_of_failure(self._sampler, error))
            return None

    def is_in(self, state: OwnState) -> bool:
        return self.state().matches(state)

    def load(self, state: OwnState) -> None:
        """Give the sampler `state` in the middle of this pass."""
        self._isolated(lambda: own_state.give(self._holder, state.holder))

    def state_follows_draws(self) -> bool:
        """Whether its own state holds its position. This takes items, so the run is of no further use."""
        self.take(1)
        before = self.state()
        self.take(1)
        return not self.is_in(before)

    def start_from(self, state: OwnState) -> None:
        """Go on from `state` with a new iterator, as torchdata resumes."""

        def begin() -> None:
            own_state.give(self._holder, state.holder)
            self._open()
            own_state.give(self._items, state.iterator)

        self._isolated(begin)
        self._ahead, self._has_ended = iter(()), False

    def _isolated(self, function: Callable[[], Answer]) -> Answer:
        return function() if self._isolation is None else self._isolation.run(function)

    def _open(self) -> None:
        self._items = iter(self._sampler)
        self._is_iterator_stateful = self._items is not self._holder and own_state.is_stateful(self._items)

    def _draw(self, count: int) -> list[Any]:
        if self._before_first_item is not None:
            self._before_first_item()
            self._before_first_item = None
        if self._items is None:
            self._open()
        assert self._items is not None
        return list(itertools.islice(_Started(self._items), count))

    def _state(self) -> OwnState:
        holder = None if self._holder is None else own_state.ask(self._holder)
        iterator = own_state.ask(self._items) if self._is_iterator_stateful else None
        return OwnState(holder, iterator)


class _Started:
    """Some iterators start over when `iter` is called on them again."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return self._items


def take_snapshot(sampler: Any) -> dict[str, Any]:
    """Strings and numbers only."""
    held = held_generators.to_texts(sampler_chain.generators_of(sampler))
    return {"global": GeneratorStates.capture().to_plain(), "own": list(held)}


def check_snapshots(sampler: Any, snapshots: Snapshots) -> None:
    """Raises if they cannot be replayed with this sampler. Changes nothing."""
    isolation = Isolation(sampler_chain.generators_of(sampler))
    for snapshot in (snapshots["next"], *snapshots.values()):
        isolation.run(lambda: _restore(sampler, snapshot))  # noqa: B023 (it is called at once)


def _restore(sampler: Any, snapshot: dict[str, Any]) -> None:
    GeneratorStates.from_plain(snapshot["global"]).restore()
    held_generators.from_texts(sampler_chain.generators_of(sampler), snapshot["own"])
