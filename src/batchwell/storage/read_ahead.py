"""Having the bytes of coming reads fetched: from a server, or from a device into the page cache."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from batchwell.storage.advice import announce_file, announce_ranges
from batchwell.storage.byte_ranges import Offsets, joined_ranges
from batchwell.storage.url import Url

if TYPE_CHECKING:
    from batchwell.storage.file_version import FileVersion
    from batchwell.storage.remote.forecast import Forecast

_OPENING_THREADS = 8  # on a network file system, opening a file is a wait of its own


class Ranges(NamedTuple):
    """Parts of one file. `lengths` is one for each offset, or one for all."""

    file: FileVersion
    offsets: Offsets
    lengths: Offsets | int
    is_shared: bool = False
    """Whether other batches will soon need the same, as with a chunk of many rows."""


Need = Ranges | str
"""What a source's `expect` gives. Text is the path or `Url` of a file that is read whole."""


def begin_fetching(
    needs: Iterable[Need], most_bytes: int | None = None, samples_in_a_block: int = 1
) -> Forecast | None:
    """The caller drops the forecast when it has read. There is none if all files are local.

    `most_bytes` lowers the bound on what this process holds of remote bytes. `samples_in_a_block` says how
    many neighbours the order reads close together.
    """
    remote: list[Ranges | Url] = []
    local_files = []
    for need in needs:
        if isinstance(need, Url):
            remote.append(need)
        elif isinstance(need, str):
            local_files.append(need)
        elif need.file.is_remote:
            remote.append(need)
        else:
            file = need.file.opened()  # held, or another thread might close the descriptor
            announce_ranges(file.fd, joined_ranges(need.offsets, need.lengths))
    _announce_files(local_files)
    if not remote:
        return None
    return _forecast_of(remote, most_bytes, samples_in_a_block)


@contextlib.contextmanager
def fetching(*ranges: Ranges) -> Iterator[None]:
    """For a source that is about to read these ranges one by one. The remote ones come together."""
    forecast = begin_fetching(each for each in ranges if each.file.is_remote)
    try:
        yield
    finally:
        if forecast is not None:
            forecast.drop()


def _forecast_of(needs: list[Ranges | Url], most_bytes: int | None, samples_in_a_block: int) -> Forecast:
    from batchwell.storage.remote.forecast import Forecast
    from batchwell.storage.remote.version import ObjectVersion

    forecast = Forecast(most_bytes)
    for need in needs:
        if isinstance(need, Url):
            forecast.add_object(need)
        else:
            assert isinstance(need.file, ObjectVersion)
            need.file.expect(need, forecast, samples_in_a_block)
    forecast.begin()
    return forecast


def _announce_files(paths: list[str]) -> None:
    def announce(share: list[str]) -> None:
        for path in share:
            announce_file(path)

    for first in range(min(len(paths), _OPENING_THREADS)):
        threading.Thread(target=announce, args=(paths[first::_OPENING_THREADS],), daemon=True).start()
