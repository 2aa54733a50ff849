"""Remote bytes that will be read soon. They are fetched in turn, as far ahead as a bound on memory allows."""

from __future__ import annotations

import bisect
import contextlib
import os
import queue
import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from batchwell.base.errors import DataError
from batchwell.storage.courier.messages import Facts, Read
from batchwell.storage.remote import connection, shared_spans, spans
from batchwell.storage.remote.answers import answer_to, present_answer_to
from batchwell.storage.remote.connection import Delivery
from batchwell.storage.remote.spans import Span
from batchwell.storage.url import Url

MOST_HELD_BYTES = 128 << 20
"""For all forecasts of a process together."""
LARGEST_OBJECT = 1 << 32
"""That is read whole."""

Target = tuple[Url, Facts | None]
"""An object and its version. Without one, it is read whole in whichever version it then has."""
WHOLE: Span = (0, 0)

_FIRST_GUESS = 2 << 20  # of an object's size, until one has been read
_SIZES_AVERAGED = 16


class Forecast:
    """What one batch will read. `add` to it, `begin` it, and `drop` it when the batch is done."""

    def __init__(self, most_bytes: int | None = None) -> None:
        """Its fetches wait while the process holds `most_bytes`."""
        self._most_bytes = MOST_HELD_BYTES if most_bytes is None else min(most_bytes, MOST_HELD_BYTES)
        self._needs: dict[Target, set[Span]] = {}
        self._fetches: set[Fetch] = set()
        self._shared: list[tuple[shared_spans.Version, list[Span]]] = []
        self._window = _window

    def add(self, target: Target, parts: Iterable[Span]) -> None:
        """Targets are fetched in the order in which they were first added."""
        self._needs.setdefault(target, set()).update(parts)

    def share(self, version: shared_spans.Version, wanted: list[Span]) -> bool:
        """As `add`, for spans that other batches need too. False if the shared cache has no room for them."""
        is_held = shared_spans.hold(version, wanted, self._most_bytes)
        if is_held:
            self._shared.append((version, wanted))
        return is_held

    def add_object(self, url: Url) -> None:
        """All of it, in whichever version it then has."""
        self.add((url, None), [WHOLE])

    def begin(self) -> None:
        """Fetch what was added. What another forecast already fetches is shared."""
        self._window = window = _window
        _drop_abandoned()
        with window.lock:
            for target, parts in self._needs.items():
                shared = {part: window.find(target, part) for part in parts}
                self._fetches.update(filter(None, shared.values()))
                lacking = (part for part, fetch in shared.items() if fetch is None)
                for span in spans.merged(lacking):
                    self._fetches.add(window.enter(Fetch(target, span, self._most_bytes)))
            self._needs = {}
            for fetch in self._fetches:
                fetch.holders += 1
            window.advance()

    def drop(self) -> None:
        """Free what no other forecast needs."""
        fetches, self._fetches = self._fetches, set()
        shared, self._shared = self._shared, []
        if self._window is not _window:  # after a fork they are the parent's
            return
        for version, held in shared:
            shared_spans.release(version, held)
        with _window.lock:
            for fetch in fetches:
                fetch.holders -= 1
                if not fetch.holders:
                    _window.end(fetch)
            _window.advance()

    def abandon(self) -> None:
        """Have it dropped before the next read. It takes no lock, so a finalizer may call it."""
        self._window.abandoned.put(self)


def fetched(target: Target, parts: list[Span]) -> list[tuple[Facts, memoryview]]:
    """The bytes of each part. Those that no forecast has asked for are asked for now, all at once."""
    window = _window
    _drop_abandoned()
    with window.lock:
        sources = {part: window.claim(target, part) for part in parts}
    lacking = spans.merged(part for part, source in sources.items() if source is None)
    own = [Delivery(_request(target, span)) for span in lacking]
    try:
        connection.send(own, is_urgent=True)
        pieces = []
        for part in parts:
            if (source := sources[part]) is not None:
                span, (facts, body) = source[0].span, window.collect(*source)
            else:
                place = bisect.bisect_left(lacking, (part[0] + 1, 0)) - 1
                span, (facts, body) = lacking[place], answer_to(target[0], own[place])
            pieces.append((facts, _cut(memoryview(body), span, part)))
        return pieces
    finally:
        connection.cancel(own)


@dataclass(slots=True, eq=False)
class Fetch:
    """One request of a forecast. It waits for room, then is held, and then is over."""

    target: Target
    span: Span
    most_bytes: int
    """That the process may hold, with this."""
    holders: int = 0
    delivery: Delivery | None = None
    """Only while it is held."""
    size: int = 0
    """What it counts for while it is held."""
    is_over: bool = False


class _Window:
    """The fetches of all forecasts. Hold `lock` to call anything but `collect`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.abandoned: queue.SimpleQueue[Forecast] = queue.SimpleQueue()
        self._by_target: dict[Target, list[Fetch]] = {}  # each sorted by span
        self._waiting: deque[Fetch] = deque()
        self._read: dict[Fetch, None] = {}  # held, but read at least once: the first to go when room is short
        self._held_bytes = 0
        self._object_size = _FIRST_GUESS
        self._sizes_seen = 0

    def enter(self, fetch: Fetch) -> Fetch:
        """Let a new fetch wait for its turn."""
        bisect.insort(self._by_target.setdefault(fetch.target, []), fetch, key=_start)
        self._waiting.append(fetch)
        return fetch

    def find(self, target: Target, part: Span) -> Fetch | None:
        """One that has all of the part."""
        fetches = self._by_target.get(target, [])
        for place in reversed(range(bisect.bisect_right(fetches, part[0], key=_start))):
            start, end = fetches[place].span
            if end >= part[1]:
                return fetches[place]
            if start + spans.LONGEST_SPAN < part[1]:
                break
        return None

    def claim(self, target: Target, part: Span) -> tuple[Fetch, Delivery] | None:
        """What to `collect` for a part that is read now. None if it has not been asked for."""
        fetch = self.find(target, part)
        if fetch is None:
            return None
        if fetch.delivery is None:  # its turn has not come, and will now be too late
            self.end(fetch)
            return None
        return fetch, fetch.delivery

    def collect(self, fetch: Fetch, delivery: Delivery) -> tuple[Facts, bytes]:
        """Wait for the answer. A failure is raised once: whoever reads again asks the server again."""
        try:
            facts, body = present_answer_to(fetch.target[0], delivery)
        except DataError:
            with self.lock:
                self.end(fetch)
            raise
        with self.lock:
            if not fetch.is_over and fetch not in self._read:
                self._read[fetch] = None
                self._held_bytes += len(body) - fetch.size
                fetch.size = len(body)
                if fetch.span == WHOLE:
                    self._sizes_seen = min(self._sizes_seen + 1, _SIZES_AVERAGED)
                    self._object_size += (len(body) - self._object_size) // self._sizes_seen
                self.advance()
        return facts, body

    def advance(self) -> None:
        """Send as many waiting fetches as there is room for."""
        due = []
        while self._waiting:
            fetch = self._waiting[0]
            if not fetch.is_over:
                size = fetch.span[1] - fetch.span[0] or self._object_size
                if not self._make_room(size, fetch.most_bytes):
                    break
                fetch.delivery, fetch.size = Delivery(_request(fetch.target, fetch.span)), size
                self._held_bytes += size
                due.append(fetch.delivery)
            self._waiting.popleft()
        connection.send(due, is_urgent=False)

    def end(self, fetch: Fetch) -> None:
        """Forget it, and free its bytes."""
        if fetch.is_over:
            return
        fetch.is_over = True
        fetches = self._by_target[fetch.target]
        del fetches[fetches.index(fetch, bisect.bisect_left(fetches, fetch.span[0], key=_start))]
        if not fetches:
            del self._by_target[fetch.target]
        self._read.pop(fetch, None)
        self._held_bytes -= fetch.size
        if fetch.delivery is not None:
            connection.cancel([fetch.delivery])
            fetch.delivery = None

    def _make_room(self, size: int, most_bytes: int) -> bool:
        while self._held_bytes + size > most_bytes and self._read:
            self.end(next(iter(self._read)))
        return self._held_bytes + size <= most_bytes or not self._held_bytes


def _drop_abandoned() -> None:
    with contextlib.suppress(queue.Empty):  # another thread may take the last one
        while not _window.abandoned.empty():
            _window.abandoned.get_nowait().drop()


def _start(fetch: Fetch) -> int:
    return fetch.span[0]


def _request(target: Target, span: Span) -> Read:
    url, version = target
    if version is None:
        return Read(url.address, url.options, most_bytes=LARGEST_OBJECT)
    return Read(url.address, url.options, *span, version)


def _cut(body: memoryview, span: Span, part: Span) -> memoryview:
    if part == WHOLE:
        return body
    return body[part[0] - span[0] : part[1] - span[0]]


def _start_afresh() -> None:
    global _window
    _window = _Window()


_window = _Window()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
