"""One version of a remote object, which sources read as they read a file."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt

from batchwell.base.errors import DataError
from batchwell.storage import open_files
from batchwell.storage.byte_ranges import Offsets
from batchwell.storage.courier.messages import Describe, Facts
from batchwell.storage.file_version import FileVersion, Stamp
from batchwell.storage.open_files import OpenFile
from batchwell.storage.read_ahead import Ranges
from batchwell.storage.remote import shared_spans, spans
from batchwell.storage.remote.answers import ask_of_each
from batchwell.storage.remote.forecast import Forecast, fetched
from batchwell.storage.remote.stream import BlockStream
from batchwell.storage.url import Url


@dataclass(unsafe_hash=True)
class ObjectVersion(FileVersion):
    """Every request names the version, and fails on any other. So reads need no check afterwards."""

    path: Url
    etag: str | None = None

    is_remote = True

    @classmethod
    def of_each(cls, urls: list[Url]) -> list[ObjectVersion]:
        """The objects as they are now."""
        return [
            cls(url, Stamp(0, facts.size, facts.modified * 10**9, 0), None, etag=facts.etag)
            for url, facts in zip(urls, ask_of_each(Describe, urls), strict=True)
        ]

    @property
    def facts(self) -> Facts:
        """As the courier compares them."""
        return Facts(self.size, self.etag, self.stamp.modified_ns // 10**9)

    def as_row(self) -> list[Any]:
        """With the URL's text, which holds no secret."""
        return [self.path, *self.stamp, None, self.etag]

    def read_ranges(self, offsets: list[int], lengths: list[int]) -> list[memoryview]:
        """The bytes of each range. One that runs past the end comes back short."""
        cut = [spans.parts_of(*each, self.size) for each in zip(offsets, lengths, strict=True)]
        version, all_parts = (self.path, self.facts), [part for parts in cut for part in parts]
        pieces = shared_spans.read(version, all_parts)
        if own := [part for part in all_parts if part not in pieces]:
            pieces.update(zip(own, (body for _, body in fetched(version, own)), strict=True))
        return [_joined([pieces[part] for part in parts]) for parts in cut]

    def gather(self, offsets: Offsets, length: int, out: npt.NDArray[Any]) -> None:
        """Fill contiguous `out` with `length` bytes from each offset."""
        if offsets.max() + length > self.size:
            raise OSError(f"the object is truncated: it ends at byte {self.size}")
        target = out.reshape(-1).view(np.uint8).data
        pieces = self.read_ranges(offsets.tolist(), [length] * len(offsets))
        for at, piece in zip(range(0, len(target), length), pieces, strict=True):
            target[at : at + length] = piece

    def expect(self, ranges: Ranges, forecast: Forecast, samples_in_a_block: int) -> None:
        """Add these to the forecast. Short ones come in pages if the rest of their blocks will be read."""
        version, offsets, length = (self.path, self.facts), ranges.offsets.tolist(), ranges.lengths
        if isinstance(length, int) and (page := shared_spans.page_size(length, samples_in_a_block)):
            pages = shared_spans.pages_of(offsets, length, page, self.size)
            if forecast.share(version, pages):
                return
        pairs = zip(offsets, np.broadcast_to(length, len(offsets)).tolist(), strict=True)
        parts = sorted({part for pair in pairs for part in spans.parts_of(*pair, self.size)})
        is_reused = ranges.is_shared and (samples_in_a_block > 1 or shared_spans.is_cache_roomy())
        if not (is_reused and forecast.share(version, parts)):
            forecast.add(version, parts)

    def stream(self) -> BinaryIO:
        """For a library that reads by itself. Call `check` afterwards, since it may swallow an error."""
        _unreported.errors.pop(self.path, None)
        return BlockStream(self._read_for_library, self.size)  # type: ignore[return-value]

    def check(self, subject: str) -> None:
        """Raise any error that this thread has met in a `stream`, whatever the library made of it."""
        if error := _unreported.errors.pop(self.path, None):
            raise type(error)(*error.args)

    @contextlib.contextmanager
    def library_reading(self, subject: str) -> Iterator[None]:
        """An error of the server is raised from this use, and from no other."""
        _unreported.errors.pop(self.path, None)
        try:
            yield
        finally:
            self.check(subject)

    def is_untouched(self) -> bool:
        """Whether the URL still holds this version."""
        return self.of_each([self.path]) == [self]

    @property
    def is_provable(self) -> bool:
        """Size and time, where a server gives no more, may stay the same through a change."""
        return self.etag is not None

    def opened(self) -> OpenFile:
        """The place for a library's handle. It has no descriptor."""
        return open_files.opened(self.path, self.facts)

    def mapped(self) -> None:
        """It cannot be mapped."""

    def _read_for_library(self, offset: int, length: int) -> bytes:
        # A library that goes on after an outage would otherwise wait it out again at each step.
        if error := _unreported.errors.get(self.path):
            raise type(error)(*error.args)
        try:
            return bytes(self.read_ranges([offset], [length])[0])
        except DataError as failure:
            _unreported.errors[self.path] = type(failure)(*failure.args)  # with no traceback to keep alive
            raise


def _joined(pieces: list[memoryview]) -> memoryview:
    if len(pieces) == 1:
        return pieces[0]
    return memoryview(b"".join(pieces))


class _Unreported(threading.local):
    def __init__(self) -> None:
        self.errors: dict[Url, DataError] = {}


_unreported = _Unreported()
