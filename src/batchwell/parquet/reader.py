"""Reading rows through the shared cache, so that a row group is decoded once for all workers."""

from __future__ import annotations

import functools
import json
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from tqdm import tqdm

from batchwell.base.errors import warn
from batchwell.parquet.packing import Bytes, unpacked
from batchwell.parquet.row_groups import RowGroups
from batchwell.storage.block_cache import (
    UNIT,
    BlockCache,
    CacheTicket,
    Numbers,
    cache_size,
    claim_warning,
    shared_cache,
    token_of,
)
from batchwell.storage.read_ahead import Ranges
from batchwell.storage.recent import Recent

_PATIENCE = 20.0  # seconds that another process may take over a row group, before this one decodes it too
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.01
_PRIVATE_BLOCKS = 2  # kept by each process where the cache cannot: enough to read in order
_WASTEFUL = 16  # rows decoded for each row returned. Ranks that read in order stay below it, or nearly
_FEWEST_BYTES = 16 << 20  # are decoded before waste is judged

Columns = list[list[Any]]


class Reader:
    """Any number of threads may use it at once."""

    def __init__(self, groups: RowGroups) -> None:
        self._groups = groups
        self._ticket = CacheTicket()
        self._token = token_of(
            "parquet", json.dumps([groups.names, [file.as_row() for file in groups.files]])
        )
        self._private: Recent[Bytes] = Recent(_PRIVATE_BLOCKS)
        self._decoded_rows = self._decoded_bytes = self._returned_rows = 0

    def columns(self, samples: Numbers) -> Columns:
        """For each of the columns, its value in each sample."""
        groups, rows = self._groups.locate(samples)
        wanted = _Wanted(groups, rows, len(self._groups.names))
        cache = shared_cache()
        deadline, pause = time.monotonic() + _PATIENCE, _SHORTEST_PAUSE
        while not self._has_read(wanted, cache, waits_for_others=time.monotonic() < deadline):
            time.sleep(pause)
            pause = min(pause * 1.25, _LONGEST_PAUSE)
        for number in set(self._groups.files_of(groups).tolist()):
            self._groups.files[number].check("its rows")
        self._returned_rows += len(samples)
        return wanted.columns

    def ranges(self, samples: Numbers) -> list[Ranges]:
        """Those of the samples' row groups that are not decoded yet."""
        groups = list(dict.fromkeys(self._groups.locate(samples)[0].tolist()))
        if groups and (cache := shared_cache()) is not None:
            groups = np.array(groups)[cache.find(self._token, np.array(groups)) == 0].tolist()
        lacking = (group for group in groups if group not in self._private)
        return [ranges for group in lacking for ranges in self._groups.ranges_of(group)]

    def _has_read(self, wanted: _Wanted, cache: BlockCache | None, waits_for_others: bool) -> bool:
        """Read what can be read now. False if other workers are still decoding the rest."""
        if cache is not None:
            self._copy_from(cache, wanted)
        for group in wanted.lacking_groups():
            if cache is None or group in self._private:
                wanted.copy_from_block(
                    self._private.get(group, functools.partial(self._block_of, group)), group
                )
                continue
            with cache.claim(self._token, group) as is_mine:
                if is_mine or not waits_for_others:
                    self._decode_into(cache, wanted, group)
        return not wanted.lacking_groups()

    def _copy_from(self, cache: BlockCache, wanted: _Wanted, group: int | None = None) -> bool:
        """Copy the lacking rows that the cache holds, of one row group or all. False if there were none."""
        places = wanted.lacking(group)
        stamps = cache.find(self._token, wanted.groups[places])
        places, stamps = places[stamps != 0], stamps[stamps != 0]
        if not len(places):
            return False
        oldest = int(stamps.min())

        def confirm() -> None:
            if not cache.intact(oldest):
                raise _Overwritten

        try:
            wanted.copy(
                cache.entries((UNIT,), np.uint8).reshape(-1), cache.position(stamps) * UNIT, places, confirm
            )
        except _Overwritten:
            return False
        return True

    def _decode_into(self, cache: BlockCache, wanted: _Wanted, group: int) -> None:
        if self._copy_from(cache, wanted, group):  # another has just finished it
            return
        parts = self._decoded(group)
        size = sum(map(len, parts))
        if cache.fits(size):
            cache.put_parts(self._token, group, size, parts)
        if not self._copy_from(cache, wanted, group):
            wanted.copy_from_block(self._private.get(group, lambda: np.concatenate(parts)), group)

    def _block_of(self, group: int) -> Bytes:
        return np.concatenate(self._decoded(group))

    def _decoded(self, group: int) -> list[Bytes]:
        parts = self._groups.decoded(group)
        self._decoded_rows += int(self._groups.starts[group + 1] - self._groups.starts[group])
        self._decoded_bytes += sum(map(len, parts))
        if self._decoded_bytes > max(4 * cache_size(), _FEWEST_BYTES):
            waste = self._decoded_rows / max(self._returned_rows, 1)
            self._decoded_rows = self._decoded_bytes = self._returned_rows = 0
            if waste >= _WASTEFUL and claim_warning():
                warn_of_waste(self._groups, waste)
        return parts


def warn_of_waste(groups: RowGroups, waste: float) -> None:
    """`waste` is how many rows are decoded for each that is returned."""
    needed, held = (tqdm.format_sizeof(size, "iB", 1024) for size in (int(groups.sizes.sum()), cache_size()))
    warn(
        f"{groups.files[0].path}: shuffled reads decode up to {waste:,.0f} rows for each that they return, "
        f"since about {needed} of row groups do not fit the cache ({held}). Give batchwell's loader "
        'shuffle="blocks" with a shuffle_window that fits, or call batchwell.parquet.set_cache_size().'
    )


class _Overwritten(Exception):
    """The cache has given a block's place to another, so what was read from it is void."""


class _Wanted:
    """The rows of one read, and the values that have been found so far."""

    def __init__(self, groups: Numbers, rows: Numbers, column_count: int) -> None:
        self.groups, self._rows = groups, rows
        self.columns: Columns = [[None] * len(rows) for _ in range(column_count)]
        self._is_lacking = np.ones(len(rows), bool)

    def lacking(self, group: int | None = None) -> Numbers:
        """The places of the rows that have no values yet, in one row group or in all."""
        if group is None:
            return np.flatnonzero(self._is_lacking)
        return np.flatnonzero(self._is_lacking & (self.groups == group))

    def lacking_groups(self) -> list[int]:
        return list(dict.fromkeys(self.groups[self._is_lacking].tolist()))

    def copy_from_block(self, block: Bytes, group: int) -> None:
        places = self.lacking(group)
        self.copy(block, np.zeros_like(places), places, lambda: None)

    def copy(self, memory: Bytes, starts: Numbers, places: Numbers, confirm: Callable[[], None]) -> None:
        """The arguments are those of `unpacked`."""
        rows = self._rows[places]
        for number, column in enumerate(self.columns):
            values = unpacked(memory, starts, rows, number, confirm)
            if len(values) == len(column):
                column[:] = values
                continue
            for place, value in zip(places.tolist(), values, strict=True):
                column[place] = value
        self._is_lacking[places] = False
