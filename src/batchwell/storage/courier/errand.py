"""Carrying out one request: from the disk cache or the server, and again while faults may pass."""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Callable
from typing import TypeVar

from batchwell.storage.courier.client import Body, Client
from batchwell.storage.courier.disk_cache import DiskCache, Entry
from batchwell.storage.courier.faults import CHANGED, explained
from batchwell.storage.courier.messages import (
    Describe,
    Facts,
    Fault,
    ListFolder,
    Listing,
    Read,
    Request,
    Settings,
    Trouble,
)
from batchwell.storage.meter import StorageCounts

Answer = TypeVar("Answer")

# Larger than the gaps across which reads are merged. So all epochs touch the same blocks.
CACHE_BLOCK = 64 << 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_KEYS_IN_A_PAGE = 1000


class Errand:
    """`counts` says afterwards what it took."""

    def __init__(
        self, client: Client, cache: DiskCache | None, settings: Settings, is_wanted: Callable[[], bool]
    ) -> None:
        self._client, self._cache, self._settings, self._is_wanted = client, cache, settings, is_wanted
        self._requests = self._bytes = self._retries = self._cache_hits = 0

    @property
    def counts(self) -> StorageCounts:
        """So far."""
        return StorageCounts(self._requests, self._bytes, self._retries, self._cache_hits)

    def run(self, request: Request) -> tuple[Facts | Listing | Fault, Body]:
        """The answer and its bytes. It never raises, since somebody waits for it."""
        try:
            if isinstance(request, Describe):
                return self._describe(request), b""
            if isinstance(request, ListFolder):
                return self._list(request), b""
            return self._read(request)
        except BaseException as error:  # a panic of the client is no Exception
            return explained(error), b""

    def _describe(self, request: Describe) -> Facts:
        """By its first byte: that shows whether ranges work, and a URL signed for GET allows no HEAD."""
        try:
            return self._get(Read(*request, start=0, end=1))[0]
        except Fault as fault:
            if fault.trouble is not Trouble.PAST_THE_END:
                raise
        return self._get(Read(*request, most_bytes=0))[0]

    def _list(self, request: ListFolder) -> Listing:
        listing = self._persist(lambda: self._client.list_folder(request))
        self._requests += (len(listing.folders) + len(listing.files)) // _KEYS_IN_A_PAGE
        return listing

    def _read(self, request: Read) -> tuple[Facts, Body]:
        if self._cache is None:
            return self._get(request)
        if request.version is None:
            return self._read_if_changed(self._cache, request)
        if request.version.etag is None:  # size and time do not prove that the bytes are the same
            return self._get(request)
        return request.version, self._read_by_blocks(self._cache, request, request.version)

    def _read_if_changed(self, cache: DiskCache, request: Read) -> tuple[Facts, Body]:
        """Only the server knows which version is the present one, so it is asked, but need send no bytes."""
        key = repr((self._client.identity(request), request.start, request.end))
        kept = cache.get(key)
        try:
            facts, body = self._get(request, unless_etag=kept and kept.etag)
        except Fault as fault:
            if kept is None or fault.trouble is not Trouble.NOT_MODIFIED:
                raise
            self._cache_hits += 1
            return Facts(len(kept.data), kept.etag, 0), kept.data
        if facts.etag is not None:
            cache.put(key, Entry(facts.etag, body))
        return facts, body

    def _read_by_blocks(self, cache: DiskCache, request: Read, version: Facts) -> Body:
        end = request.end or version.size
        name = self._client.identity(request), version.etag, version.size
        starts = range(request.start - request.start % CACHE_BLOCK, end, CACHE_BLOCK)
        blocks = {start: entry.data for start in starts if (entry := cache.get(repr((*name, start))))}
        if len(blocks) == len(starts):
            self._cache_hits += 1
        elif not cache.has_room(CACHE_BLOCK):
            return self._get(request)[1]  # whole blocks would be fetched for nothing
        lacking_runs = [
            list(run) for is_kept, run in itertools.groupby(starts, blocks.__contains__) if not is_kept
        ]
        for run in lacking_runs:
            _, body = self._get(request._replace(start=run[0], end=min(run[-1] + CACHE_BLOCK, version.size)))
            for start in run:
                blocks[start] = body[start - run[0] : start - run[0] + CACHE_BLOCK]
                cache.put(repr((*name, start)), Entry("", blocks[start]))
        joined = b"".join(blocks[start] for start in starts)
        return memoryview(joined)[request.start - starts[0] : end - starts[0]]

    def _get(self, request: Read, unless_etag: str | None = None) -> tuple[Facts, Body]:
        try:
            facts, body = self._persist(lambda: self._client.get(request, unless_etag))
        except Fault as fault:
            if request.version is not None and fault.trouble is Trouble.PAST_THE_END:
                raise Fault(Trouble.CHANGED, CHANGED) from None
            raise
        self._bytes += len(body)
        if request.version not in (None, facts):  # not every server heeds If-Match
            raise Fault(Trouble.CHANGED, CHANGED)
        return facts, body

    def _persist(self, attempt: Callable[[], Answer]) -> Answer:
        """Repeat the request, at growing distances, until it ends in anything but a fault that may pass."""
        failing_since = None
        pause = _FIRST_PAUSE
        while True:
            self._requests += 1
            try:
                return attempt()
            except Fault as error:
                fault = error
            if fault.trouble not in (Trouble.PASSING, Trouble.UNREACHABLE):
                raise fault
            failing_since = failing_since or time.monotonic()
            seconds = time.monotonic() - failing_since
            if seconds >= self._patience_with(fault) or not self._is_wanted():
                raise Fault(fault.trouble, f"{fault.cause}; gave up after {seconds:.0f} s")
            time.sleep(pause * random.uniform(0.5, 1))  # so that those who failed together do not return so
            pause = min(2 * pause, _LONGEST_PAUSE)
            self._retries += 1

    def _patience_with(self, fault: Fault) -> float:
        if fault.trouble is Trouble.UNREACHABLE and not self._client.has_connected:
            return self._settings.first_patience
        return self._settings.patience
