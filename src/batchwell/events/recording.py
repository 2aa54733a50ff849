"""The events of one camera, looked up by time."""

from __future__ import annotations

import bisect
import operator
import os
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.base.errors import DataError, warn
from batchwell.hdf5 import Dataset, File
from batchwell.storage.read_ahead import Ranges
from batchwell.storage.url import StorageOptions, as_url

Column = npt.NDArray[Any]
Events = dict[str, Column]

_SEARCH_STEP = 4096  # events, where `events/t` has no chunks to go by
_NAMES_SHOWN = 30


class Recording:
    """An HDF5 file with `events/{x,y,p,t}`, and optionally `t_offset` and `ms_to_idx`.

    All times are microseconds and include the offset. The recording spans `start_us <= t < end_us`.
    `path` may be a URL, which `storage_options` give access to.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, storage_options: StorageOptions | None = None
    ) -> None:
        self.path = as_url(path, storage_options) or os.fspath(path)
        file = File(self.path)
        self._columns = {name: self._column(file, f"events/{name}") for name in "xypt"}
        self._times = self._columns["t"]
        if len({len(column) for column in self._columns.values()}) > 1:
            counts = ", ".join(f"{name} has {len(column)}" for name, column in self._columns.items())
            raise DataError(f"{self.path}: events: the columns differ in length: {counts}")
        if self._times.dtype.kind not in "iu":
            raise DataError(f"{self.path}: events/t: holds {self._times.dtype}, not whole microseconds")
        self._index: Dataset | Column | None = None
        if "ms_to_idx" in file:
            self._index = self._column(file, "ms_to_idx")
        if file.version.is_remote:
            self._fetch_indexes()
        self.start_us = self._offset(file)
        self.end_us = self.start_us + self._duration()
        file.release_handles()

    def __len__(self) -> int:
        """The number of events."""
        return len(self._times)

    def __repr__(self) -> str:
        return f"<Recording: {len(self)} events from {self.start_us} to {self.end_us} µs in {self.path}>"

    @property
    def event_bytes(self) -> int:
        """The size of one event in all four columns, once decoded."""
        return sum(column.dtype.itemsize for column in self._columns.values())

    @property
    def chunk_events(self) -> int:
        """How many events the longest chunk holds; 1 without chunks."""
        return max((column.chunks or (1,))[0] for column in self._columns.values())

    def between(self, start_us: int, end_us: int) -> Events:
        """`x`, `y`, `p` and `t` of the events with `start_us <= t < end_us`. `t` is int64."""
        start_us, end_us = operator.index(start_us), operator.index(end_us)
        if not self.start_us <= start_us <= end_us <= self.end_us:
            problem = "ends before it starts" if end_us < start_us else "is not within the recording"
            raise ValueError(
                f"{self.path}: the window from {start_us} to {end_us} µs {problem}; the recording runs "
                f"from {self.start_us} to {self.end_us} µs, with t_offset included"
            )
        start, end = start_us - self.start_us, end_us - self.start_us
        first, times = self._bracket_by_index(start, end) or self._bracket_by_search(start, end)
        falls = times[1:] < times[:-1]
        if falls.any():
            raise DataError(
                f"{self.path}: events/t: time runs backwards at event {first + falls.argmax() + 1}"
            )
        low, high = (bisect.bisect_left(times, edge, key=int) for edge in (start, end))
        events = {name: _native(self._columns[name][first + low : first + high]) for name in "xyp"}
        events["t"] = times[low:high].astype(np.int64)
        events["t"] += self.start_us
        return events

    def expect(self, start_us: int, end_us: int) -> list[Ranges]:
        """What `between` will read, if `ms_to_idx` tells."""
        events = self._run_by_index(start_us - self.start_us, end_us - self.start_us)
        if not events:
            return []
        return [ranges for column in self._columns.values() for ranges in column.expect(events)]

    def _fetch_indexes(self) -> None:
        """Once for all workers. Each would otherwise wait for the server to learn what to ask it for."""
        for column in self._columns.values():
            column.list_chunks()
        if self._index is not None:
            self._index = self._index[:]

    def _duration(self) -> int:
        """From 0 to just past the last event."""
        if not len(self):
            return 0
        first, last = int(self._times[0]), int(self._times[-1])
        if not 0 <= first <= last:
            raise DataError(
                f"{self.path}: events/t: runs from {first} to {last}, "
                "but times must start at 0 or later and never fall"
            )
        return last + 1

    def _run_by_index(self, start: int, end: int) -> range | None:
        """The events among which the index says that the window lies."""
        index = self._index
        start_ms, end_ms = start // 1000, -(-end // 1000)
        if index is None or not len(index) or end_ms > len(index):
            return None
        if end_ms < len(index):
            low, high = map(int, index[[start_ms, end_ms]])
        else:  # the index ends with the last millisecond's start
            low, high = int(index[min(start_ms, len(index) - 1)]), len(self)
        # With one more event on each side, the times themselves show whether the index is right.
        low = min(max(low - 1, 0), len(self))
        high = min(max(high + 1, 0), len(self))
        return range(low, high)

    def _bracket_by_index(self, start: int, end: int) -> tuple[int, Column] | None:
        """A run of events that holds the window: the number of the first, and their times."""
        if (events := self._run_by_index(start, end)) is None:
            return None
        low, high = events.start, events.stop
        times = self._times[low:high]
        is_covered = (
            len(times)
            and (low == 0 or int(times[0]) < start)
            and (high == len(self) or int(times[-1]) >= end)
        )
        if is_covered or not len(self):
            return low, times
        warn(f"{self.path}: ms_to_idx does not match events/t; searching the times instead")
        self._index = None
        return None

    def _bracket_by_search(self, start: int, end: int) -> tuple[int, Column]:
        low, high = self._block_before(start), self._block_before(end)
        return low, self._times[low : max(low, high) + self._block]

    @property
    def _block(self) -> int:
        """How many times are read at once anyway."""
        return (self._times.chunks or (_SEARCH_STEP,))[0]

    def _block_before(self, time: int) -> int:
        """The start of the last block of events that begins before `time`."""
        starts = range(0, len(self), self._block)
        earlier_blocks = bisect.bisect_left(starts, time, key=lambda at: int(self._times[at]))
        return max(earlier_blocks - 1, 0) * self._block

    def _column(self, file: File, name: str) -> Dataset:
        column = file.get(name)
        if not isinstance(column, Dataset):
            raise DataError(
                f"{self.path}: there is no dataset {name!r}, which the DSEC layout needs. "
                f"The file holds: {', '.join(list(file)[:_NAMES_SHOWN]) or 'nothing'}"
            )
        if column.ndim != 1 or column.dtype.kind not in "biuf":
            raise DataError(
                f"{self.path}: {name}: {column.dtype} {column.shape} is not one column of numbers"
            )
        return column

    def _offset(self, file: File) -> int:
        if (offset := file.get("t_offset")) is None:
            return 0
        if isinstance(offset, Dataset) and offset.size == 1 and offset.dtype.kind in "iuf":
            value = offset[...].item()
            if abs(value) < 2**62 and value == int(value):
                return int(value)
        raise DataError(f"{self.path}: t_offset: is not one whole number of microseconds")


def _native(values: Column) -> Column:
    return values.astype(values.dtype.newbyteorder("="), copy=False)
