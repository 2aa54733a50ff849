"""Remote bytes that several batches need, fetched once for all of a rank's workers.

A forecast is one process's own, so each worker would fetch a chunk that all of them are about to read. Such
spans go through the shared block cache. Whoever first claims one fetches it, on a thread that waits for no
batch. So a worker can wait for another's claim, and no two wait for each other.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import os
import queue
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from batchwell.storage import meter
from batchwell.storage.block_cache import BlockCache, Token, shared_cache, token_of
from batchwell.storage.courier.messages import Facts, Read
from batchwell.storage.meter import StorageCounts
from batchwell.storage.remote import connection
from batchwell.storage.remote.answers import answer_to
from batchwell.storage.remote.connection import Delivery
from batchwell.storage.remote.spans import LONGEST_SPAN, Span
from batchwell.storage.url import Url

Version = tuple[Url, Facts]
Cover = dict[Span, Span]
"""A part in *cuts*, from first to last, and the span that holds each."""

_SMALLEST_PAGE, _LARGEST_PAGE = 4 << 10, 64 << 10
_PAGES_IN_A_BLOCK = 16  # one more lies across its ends, and is read for both neighbours
_FEWEST_IN_A_BLOCK = 8  # samples
_LARGEST_SHARE = 4  # one process fetches at most a quarter of the cache ahead
_THREADS = 8
_MOST_CLAIMS = 32  # of one thread
# Whoever has claimed a span may have been stopped. It is waited for this many seconds, and for as long as a
# thread's spans take at this many bytes a second.
_PATIENCE, _SLOWEST_READ = 2.0, 1e6
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.02


def page_size(length: int, samples_in_a_block: int) -> int | None:
    """In what pages to fetch samples of `length` bytes, whose neighbours will be read too. None: singly."""
    wanted = min(max(length * samples_in_a_block // _PAGES_IN_A_BLOCK, _SMALLEST_PAGE), _LARGEST_PAGE)
    page = 1 << (wanted.bit_length() - 1)
    if samples_in_a_block < _FEWEST_IN_A_BLOCK or not 0 < 2 * length <= page:
        return None
    return page


def pages_of(offsets: Iterable[int], length: int, page: int, size: int) -> list[Span]:
    """The pages that hold these ranges, which are no longer than one, of an object of `size` bytes."""
    starts = {at - at % page for offset in offsets for at in (offset, offset + length - 1)}
    return [(start, min(start + page, size)) for start in sorted(starts) if start < size]


def is_cache_roomy() -> bool:
    """Whether all that was ever put into it is still there. If not, a full shuffle would soon drop a span."""
    cache = shared_cache()
    return cache is not None and not cache.has_overflowed


def hold(version: Version, spans: list[Span], most_bytes: int) -> bool:
    """Have these fetched, and read them from the cache until `release`.

    False if this process would then have fetched more than `most_bytes` ahead, or too much for the cache.
    """
    cache = shared_cache()
    if cache is None:
        return False
    room = min(most_bytes, cache.bound // _LARGEST_SHARE)
    lacking = _held.add(version, spans, _not_in(cache, version, spans), room)
    if lacking is None:
        return False
    for group in _groups(lacking):
        _held.fetch_soon(version, group)
    return True


def release(version: Version, spans: list[Span]) -> None:
    """Those that are neither held again nor begun are not fetched."""
    _held.remove(version, spans)


def read(version: Version, parts: Iterable[Span]) -> dict[Span, memoryview]:
    """The bytes of those parts that lie in held spans."""
    covers = _held.covers(version, parts)
    cuts: dict[Span, set[Span]] = defaultdict(set)
    for cover in covers.values():
        for cut, span in cover.items():
            cuts[span].add(cut)
    pieces = _pieces(version, cuts)
    return {part: memoryview(b"".join(pieces[cut] for cut in cover)) for part, cover in covers.items()}


def _pieces(version: Version, cuts: dict[Span, set[Span]]) -> dict[Span, bytes]:
    """The bytes of each span's cuts: from the cache, from whoever is fetching it, or from the server."""
    pieces: dict[Span, bytes] = {}
    lacking, waited = sorted(cuts), 0.0
    patience = _PATIENCE + min(sum(end - start for start, end in lacking), LONGEST_SPAN) / _SLOWEST_READ
    while True:
        cache = shared_cache()
        if cache is not None:
            stamps = _stamps(cache, version, lacking)
            lacking = [
                span for span in lacking if not _has_copied(cache, stamps[span], span, cuts[span], pieces)
            ]
        if not lacking:
            break
        bodies = _fetch(version, lacking, cache if waited < patience else None, is_urgent=True)
        for span, body in bodies.items():
            pieces.update((cut, bytes(body[cut[0] - span[0] : cut[1] - span[0]])) for cut in cuts[span])
        lacking = [span for span in lacking if span not in bodies]
        if not bodies:
            waited += _pause(waited)
    return pieces


def _has_copied(
    cache: BlockCache, stamp: int, span: Span, cuts: set[Span], pieces: dict[Span, bytes]
) -> bool:
    if not stamp:
        return False
    body = cache.entries((span[1] - span[0],), np.uint8)[cache.position(stamp)]
    copies = {cut: body[cut[0] - span[0] : cut[1] - span[0]].tobytes() for cut in cuts}
    if not cache.intact(stamp):
        return False
    pieces.update(copies)
    return True


def _fetch(
    version: Version, spans: list[Span], cache: BlockCache | None, is_urgent: bool
) -> dict[Span, memoryview]:
    """Fetches and keeps those that nobody has, or is fetching. Without a cache, it fetches all."""
    (url, facts), bodies = version, {}
    with contextlib.ExitStack() as stack:
        if cache is not None:
            mine = [span for span in spans if stack.enter_context(cache.claim(*_key(version, span)))]
            spans = _not_in(cache, version, mine)
        runs = _runs(spans)
        deliveries = [Delivery(Read(url.address, url.options, run[0][0], run[-1][1], facts)) for run in runs]
        stack.callback(connection.cancel, deliveries)
        connection.send(deliveries, is_urgent)
        for run, delivery in zip(runs, deliveries, strict=True):
            body, first = memoryview(answer_to(url, delivery)[1]), run[0][0]
            for span in run:
                bodies[span] = body[span[0] - first : span[1] - first]
                if cache is not None and cache.fits(len(bodies[span])):
                    cache.put(*_key(version, span), bodies[span])
    return bodies


class _Held:
    """The spans that this process's forecasts hold, and the threads that fetch them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: Counter[tuple[Version, Span]] = Counter()
        self._ahead: dict[tuple[Version, Span], int] = {}  # the sizes of those that the cache lacked
        self._bytes_ahead = 0
        self._sorted: dict[Version, list[Span]] = {}
        self._due: queue.SimpleQueue[tuple[Version, list[Span]]] = queue.SimpleQueue()
        self._threads = 0

    def add(self, version: Version, spans: list[Span], lacking: list[Span], room: int) -> list[Span] | None:
        """Returns those of `lacking` that are now to be fetched. None if they do not fit `room`."""
        with self._lock:
            due = {
                (version, span): span[1] - span[0] for span in lacking if (version, span) not in self._ahead
            }
            if self._bytes_ahead + sum(due.values()) > room:
                return None
            self._ahead.update(due)
            self._bytes_ahead += sum(due.values())
            new = [span for span in spans if (version, span) not in self._holders]
            self._holders.update((version, span) for span in spans)
            self._sorted[version] = sorted([*self._sorted.get(version, ()), *new])
        return [span for _, span in due]

    def remove(self, version: Version, spans: list[Span]) -> None:
        with self._lock:
            for span in spans:
                self._holders[version, span] -= 1
                if self._holders[version, span] <= 0:
                    del self._holders[version, span]
                    self._bytes_ahead -= self._ahead.pop((version, span), 0)
            left = [span for span in self._sorted.pop(version, ()) if (version, span) in self._holders]
            if left:
                self._sorted[version] = left

    def covers(self, version: Version, parts: Iterable[Span]) -> dict[Span, Cover]:
        """For each part that held spans cover."""
        with self._lock:
            held = self._sorted.get(version)  # never changed, only replaced
        if not held:
            return {}
        return {part: cover for part in parts if (cover := _cover(held, part))}

    def fetch_soon(self, version: Version, spans: list[Span]) -> None:
        self._due.put((version, spans))
        with self._lock:
            if self._threads < _THREADS:
                threading.Thread(target=self._fetch_all_that_is_due, daemon=True).start()
                self._threads += 1

    def _fetch_all_that_is_due(self) -> None:
        meter.leave_waits_uncounted()
        while True:
            version, spans = self._due.get()
            # What is wrong shows again when the batch is read, and can then be blamed on its sample.
            with contextlib.suppress(Exception):
                if (cache := shared_cache()) is not None:
                    still_held = [span for span in spans if (version, span) in self._holders]
                    _fetch(version, still_held, cache, is_urgent=False)


def _cover(held: list[Span], part: Span) -> Cover:
    """Empty unless all of the part is held."""
    cover, at = {}, part[0]
    while at < part[1]:
        place = bisect.bisect_left(held, (at + 1, 0)) - 1
        while place >= 0 and held[place][1] <= at < held[place][0] + LONGEST_SPAN:  # pages of two sizes
            place -= 1
        if place < 0 or held[place][1] <= at:
            return {}
        end = min(held[place][1], part[1])
        cover[at, end] = held[place]
        at = end
    return cover


def _groups(spans: Iterable[Span]) -> Iterator[list[Span]]:
    """As many as one thread fetches at once."""
    group: list[Span] = []
    size = 0
    for span in spans:
        if group and (len(group) == _MOST_CLAIMS or size + span[1] - span[0] > LONGEST_SPAN):
            yield group
            group, size = [], 0
        group.append(span)
        size += span[1] - span[0]
    if group:
        yield group


def _runs(spans: list[Span]) -> list[list[Span]]:
    """Spans that touch make one request."""
    runs: list[list[Span]] = []
    for span in sorted(spans):
        if runs and runs[-1][-1][1] == span[0] and span[1] - runs[-1][0][0] <= LONGEST_SPAN:
            runs[-1].append(span)
        else:
            runs.append([span])
    return runs


def _pause(waited: float) -> float:
    pause = min(max(waited / 8, _SHORTEST_PAUSE), _LONGEST_PAUSE)
    time.sleep(pause)
    meter.add(StorageCounts(wait_seconds=pause))
    meter.still_waiting()
    return pause


def _not_in(cache: BlockCache, version: Version, spans: list[Span]) -> list[Span]:
    stamps = _stamps(cache, version, spans)
    return [span for span in spans if not stamps[span]]


def _stamps(cache: BlockCache, version: Version, spans: list[Span]) -> dict[Span, int]:
    """That of each span in the cache, or 0."""
    by_token: dict[Token, dict[Span, int]] = defaultdict(dict)
    for span in spans:
        token, number = _key(version, span)
        by_token[token][span] = number
    stamps: dict[Span, int] = {}
    for token, numbers in by_token.items():
        stamps.update(zip(numbers, cache.find(token, np.array(list(numbers.values()))).tolist(), strict=True))
    return stamps


def _key(version: Version, span: Span) -> tuple[Token, int]:
    """Pages of one size have one token, so that they are looked up together."""
    length = span[1] - span[0]
    number, phase = divmod(span[0], length)
    return _token(version, length, phase), number


@functools.lru_cache(4096)
def _token(version: Version, length: int, phase: int) -> Token:
    url, facts = version
    return token_of(url.address, url.options, f"{tuple(facts)} {length} {phase}")


def _start_afresh() -> None:
    global _held
    _held = _Held()


_held = _Held()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
