"""One process's copy of a stream, as it lives through passes and is given saved states."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from batchwell.libraries import hugging_face_streams
from batchwell.order import held_generators, own_state, stream_epoch
from batchwell.order.bookmark import Start
from batchwell.order.own_state import OwnState

_COUNTER_NAME = re.compile("epoch|pass|iteration|round")


class StreamCopy:
    """What must be remembered about a copy from one pass to the next."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.is_stateful = own_state.is_stateful(dataset)
        self.passes = 0
        self.is_in_step = False
        """Whether it stands where the loader's last pass left it. A new copy does not."""
        self.untouched: bytes | None = None
        """Its own state before it was first given one."""
        self.echo: bytes | None = None
        """Its state one sample after a loaded one. Hugging Face's streams begin every later pass there."""
        self.unfinished_start: Start | None = None
        """Of the pass that it stands in the middle of."""
        self._unload: Callable[[], None] | None = None
        self._epoch_when_read = 0

    def state(self, may_be_early: bool = False) -> OwnState:
        """If it `may_be_early`, before the first sample, the stream need not have one yet."""
        state = None
        if self.is_stateful:
            state = own_state.ask_if_ready(self.dataset) if may_be_early else own_state.ask(self.dataset)
        return OwnState(state, generators=held_generators.to_texts(self._generators()))

    def load(self, own: OwnState) -> None:
        """Give it its own state and its generators."""
        if own.holder is not None:
            if self._unload is None:
                self.untouched = own_state.ask_if_ready(self.dataset)
                self._unload = hugging_face_streams.prepare_unloading(self.dataset)
            self.echo = None
            own_state.give(self.dataset, own.holder)
        self.load_generators(own)

    def load_for_new_pass(self, own: OwnState) -> None:
        """`own` is from before a pass, and not from within one."""
        self.load(own)
        if own.holder is None or self._unload is None:
            return
        if hugging_face_streams.is_bare(self.dataset) or own_state.is_same(own.holder, self.untouched):
            self._unload()

    def load_generators(self, own: OwnState) -> None:
        held = self._generators()
        if len(held) == len(own.generators):  # some are made only by the first pass
            held_generators.from_texts(held, own.generators)

    def counters(self) -> tuple[tuple[str, int], ...]:
        """The attributes in which a stream without state may count its passes."""
        if self.is_stateful:
            return ()
        attributes = getattr(self.dataset, "__dict__", {}).items()
        return tuple(each for each in attributes if type(each[1]) is int and _COUNTER_NAME.search(each[0]))

    def load_counters(self, counters: dict[str, int]) -> None:
        """Only for those that it has moved by itself; the others are the user's."""
        vars(self.dataset).update(counters)

    def note_epoch(self) -> None:
        """Call it after reading, which may move the stream's epoch on."""
        self._epoch_when_read = self._epoch()

    def epoch_chosen_by_user(self) -> int | None:
        """If its epoch has changed since it was last read."""
        epoch = self._epoch()
        return None if epoch == self._epoch_when_read else epoch

    def _epoch(self) -> int:
        return max([0, *stream_epoch.epochs_in(self.dataset)])

    def _generators(self) -> list[held_generators.Generator]:
        return held_generators.private(held_generators.held_by([self.dataset]))
