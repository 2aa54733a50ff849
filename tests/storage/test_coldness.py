"""Local files are read ahead while reads wait, and only then."""

import itertools
import os
import time

import numpy as np
import pytest

from batchwell import DataLoader
from batchwell.base.source import Source
from batchwell.storage.byte_ranges import joined_ranges
from batchwell.storage.coldness import Coldness
from batchwell.storage.file_version import FileVersion
from batchwell.storage.read_ahead import Ranges, begin_fetching
from tests.support import wait_until


class SlowDevice(Source):
    """A sample says whether it was expected. Of the first 200, one that was not has to wait."""

    def __init__(self):
        self.expected = set()

    def __len__(self):
        return 3000

    def __getitem__(self, index):
        if index < 200 and index not in self.expected:
            time.sleep(0.005)
        return index, index in self.expected

    def expect(self, indices):
        self.expected.update(indices.tolist())
        return []


@pytest.mark.parametrize("workers", [0, 1])
def test_a_source_is_asked_while_it_is_cold_and_left_alone_afterwards(workers):
    indices, expected = map(
        np.concatenate, zip(*DataLoader(SlowDevice(), 4, num_workers=workers), strict=True)
    )
    assert indices.tolist() == list(range(3000))
    assert expected[:200].mean() > 0.8 and expected[1000:].mean() < 0.5


def test_spells_grow_while_waits_come_back_and_start_small_after_a_calm():
    coldness, states = Coldness(), []
    for is_device_slow in [True] * 1000 + [False] * 400 + [True] + [False] * 20:
        waits = is_device_slow and not coldness.is_cold
        coldness.changes_with(0.05 * waits, 0.1)
        states.append(coldness.is_cold)
    spells = [len(list(run)) for is_cold, run in itertools.groupby(states) if is_cold]
    assert spells == [4, 8, 16, 32, 64, 128, 256, 256, 256, 4]


def test_joined_ranges_cover_the_pieces():
    offsets, lengths = np.array([50_000, 0, 10, 9000, 20_000]), np.array([5, 8000, 5, 100, 1])
    assert list(joined_ranges(offsets, lengths)) == [(0, 9100), (20_000, 1), (50_000, 5)]
    assert list(joined_ranges(offsets[:0], 5)) == []


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the system takes no advice")
def test_the_system_is_told_of_ranges_and_of_whole_files(tmp_path, monkeypatch):
    told = []
    monkeypatch.setattr(
        os, "posix_fadvise", lambda fd, *range_: told.append((os.fstat(fd).st_size, *range_[:2]))
    )
    (tmp_path / "a").write_bytes(bytes(100_000))
    (tmp_path / "b").write_bytes(bytes(7))
    ranges = Ranges(FileVersion.of(tmp_path / "a"), np.array([90_000, 5]), 10)
    assert begin_fetching([ranges, str(tmp_path / "b"), str(tmp_path / "missing")]) is None
    wait_until(lambda: len(told) == 3)
    assert told[:2] == [(100_000, 5, 10), (100_000, 90_000, 10)] and told[2][:2] == (7, 0)
