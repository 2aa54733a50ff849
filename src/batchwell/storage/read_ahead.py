"""Having the bytes of coming batches fetched: from a server, or from a device into the page cache."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from batchwell.storage.advice import announce_file, announce_ranges, device_activity
from batchwell.storage.url import Url

if TYPE_CHECKING:
    from batchwell.storage.byte_ranges import Offsets
    from batchwell.storage.file_version import FileVersion
    from batchwell.storage.remote.forecast import Forecast

_OPENING_THREADS = 8  # on a network file system, opening a file is a wait of its own
_BATCHES_BETWEEN_LOOKS = 8
_BATCHES_THOUGHT_COLD = 32
_FEWEST_WAITS = 8  # in one batch, to count as cold: a few have other causes


class Ranges(NamedTuple):
    """Parts of one file. `lengths` is one for each offset, or one for all."""

    file: FileVersion
    offsets: Offsets
    lengths: Offsets | int


Need = Ranges | str
"""What a source's `expect` gives. Text is the path or `Url` of a file that is read whole."""


class Coldness:
    """Whether local reads have lately waited for a device. While they have not, it seldom looks."""

    def __init__(self) -> None:
        self.is_cold = False
        self._batches = 0
        self._cold_until = 0
        self._before: int | None = None

    def batch_begins(self) -> None:
        """Call it before a batch is read."""
        if self.is_cold or not self._batches % _BATCHES_BETWEEN_LOOKS:
            self._before = device_activity()

    def batch_ends(self) -> None:
        """And this afterwards."""
        self._batches += 1
        if self._before is None:
            return
        # Reading ahead hides the waits that called for it, so it goes on for a while without them.
        if device_activity() - self._before >= _FEWEST_WAITS:
            self._cold_until = self._batches + _BATCHES_THOUGHT_COLD
        self.is_cold = self._batches < self._cold_until
        self._before = None


def begin_fetching(needs: Iterable[Need]) -> Forecast | None:
    """The caller drops the forecast when it has read. There is none if all files are local."""
    remote: list[Need] = []
    local_files = []
    for need in needs:
        if isinstance(need, Url) or (isinstance(need, Ranges) and need.file.is_remote):
            remote.append(need)
        elif isinstance(need, Ranges):
            file = need.file.opened()
            announce_ranges(file.fd, _pairs(need))
        else:
            local_files.append(need)
    _announce_files(local_files)
    if not remote:
        return None
    return _forecast_of(remote)


@contextlib.contextmanager
def fetching(*ranges: Ranges) -> Iterator[None]:
    """For a source that is about to read these ranges one by one. The remote ones come together."""
    remote: list[Need] = [each for each in ranges if each.file.is_remote]
    if not remote:
        yield
        return
    forecast = _forecast_of(remote)
    try:
        yield
    finally:
        forecast.drop()


def _forecast_of(needs: list[Need]) -> Forecast:
    from batchwell.storage.remote.forecast import Forecast

    forecast = Forecast()
    for need in needs:
        if isinstance(need, Ranges):
            need.file.expect(_pairs(need), forecast)  # type: ignore[attr-defined]
        elif isinstance(need, Url):
            forecast.add_object(need)
    forecast.begin()
    return forecast


def _pairs(ranges: Ranges) -> Iterator[tuple[int, int]]:
    lengths = np.broadcast_to(ranges.lengths, ranges.offsets.shape)
    return zip(ranges.offsets.tolist(), lengths.tolist(), strict=True)


def _announce_files(paths: list[str]) -> None:
    def announce(share: list[str]) -> None:
        for path in share:
            announce_file(path)

    for first in range(min(len(paths), _OPENING_THREADS)):
        threading.Thread(target=announce, args=(paths[first::_OPENING_THREADS],), daemon=True).start()
