# ruff: noqa: F811 (a fixture is imported)
"""Bytes that several batches need cross the network once, however many workers read them."""

import itertools
import os
import random

import numpy as np
import pytest

from batchwell import DataError, DataLoader, arrays, hdf5
from batchwell.storage.block_cache import shared_cache
from batchwell.storage.file_version import FileVersion
from batchwell.storage.read_ahead import Ranges, begin_fetching
from batchwell.storage.remote import shared_spans
from testdata.hdf5 import write
from tests.hdf5.conftest import cache_of  # noqa: F401

VALUES = np.random.default_rng(0).integers(0, 256, (4000, 256), np.uint8)


def check_epoch(source, expected, **options):
    loader = DataLoader(source, 64, "blocks", **options)
    for batch in loader:
        np.testing.assert_array_equal(batch, expected[loader.last_batch.indices])


def test_workers_fetch_each_chunk_once(server, tmp_path, cache_of):
    write(tmp_path / "a.h5", {"x": VALUES}, chunks=(25, 256), compression="gzip")
    cache_of("4M")
    rows = hdf5.Rows(f"{server.url}/a.h5", "x")
    server.forget()
    check_epoch(rows, VALUES, shuffle_window="256K", num_workers=2)
    assert server.bytes_sent <= 1.1 * VALUES.nbytes


@pytest.mark.parametrize("workers", [0, 2])
def test_short_rows_come_in_pages_under_blocks_and_singly_otherwise(server, tmp_path, cache_of, workers):
    tokens = VALUES.reshape(-1, 16)[:16384]
    tokens.tofile(tmp_path / "a.bin")
    cache_of("4M")
    source = arrays.Tokens(f"{server.url}/a.bin", 16, "u1")
    server.forget()
    next(iter(DataLoader(source, sampler=[5000])))
    assert server.bytes_sent == 16
    attempts = itertools.count()
    server.mischief = lambda request: {3: 503, 5: "cut short"}.get(next(attempts))
    check_epoch(source, tokens, num_workers=workers)
    assert server.bytes_sent <= 1.5 * tokens.nbytes and len(server.sent) <= 100


def test_a_full_shuffle_fetches_no_more_with_a_small_cache_than_with_none_and_heeds_max_memory(
    server, tmp_path, cache_of
):
    write(tmp_path / "a.h5", {"x": VALUES.reshape(250, -1)}, chunks=(2, 4096), compression="gzip")
    rows, sent = hdf5.Rows(f"{server.url}/a.h5", "x"), {}
    for size in (0, "512K"):
        cache_of(size)
        server.forget()
        list(DataLoader(rows, 2, True, seed=0))
        sent[size] = server.bytes_sent
    assert sent["512K"] <= 1.2 * sent[0]
    cache_of("8M")
    batches = iter(DataLoader(rows, 2, True, seed=0, max_memory=200_000))
    next(batches)
    assert 0 < shared_spans._held._bytes_ahead <= 50_000


@pytest.mark.parametrize("cache_size", [0, "64K", "4M"])
def test_any_range_reads_right_among_pages_of_several_sizes(server, tmp_path, cache_of, cache_size):
    choices, content = random.Random(0), VALUES.tobytes()[:200_001]
    (tmp_path / "a").write_bytes(content)
    cache_of(cache_size)
    version, forecasts = FileVersion.of(f"{server.url}/a"), []
    for _ in range(30):
        offsets, length = choices.sample(range(len(content)), 4), choices.choice([1, 100, 3000])
        ranges = Ranges(version, np.array(offsets), length, is_shared=choices.random() < 0.5)
        forecasts.append(begin_fetching([ranges], samples_in_a_block=choices.choice([1, 50, 5000])))
        lengths = [length, length, 9000, 70_000]
        expected = [content[at : at + count] for at, count in zip(offsets, lengths, strict=True)]
        assert version.read_ranges(offsets, lengths) == expected
        if len(forecasts) > 3:
            forecasts.pop(choices.randrange(4)).drop()
    for forecast in forecasts:
        forecast.drop()
    assert not shared_spans._held.covers((version.path, version.facts), [(at, at + 1) for at in offsets])


def test_a_claim_that_never_ends_is_not_waited_for_for_ever_and_errors_reach_the_reader(
    server, tmp_path, cache_of, monkeypatch
):
    monkeypatch.setattr(shared_spans, "_PATIENCE", 0.05)
    (tmp_path / "a").write_bytes(b"0123456789")
    cache_of("4M")
    version = FileVersion.of(f"{server.url}/a")
    with shared_cache().claim(*shared_spans._key((version.path, version.facts), (0, 5))):
        forecast = begin_fetching([Ranges(version, np.array([0]), 5, is_shared=True)])
        assert version.read_ranges([1], [3]) == [b"123"]
    forecast.drop()
    os.remove(tmp_path / "a")
    forecast = begin_fetching([Ranges(version, np.array([5]), 5, is_shared=True)])
    with pytest.raises(DataError, match=server.url):
        version.read_ranges([5], [5])
    forecast.drop()


@pytest.mark.parametrize("window", [3, 100])
def test_windows_read_only_what_they_expect(server, tmp_path, window):
    write(tmp_path / "a.h5", {"x": VALUES[:2000]})
    write(tmp_path / "b.h5", {"x": VALUES[2000:]}, chunks=(1, 256), compression="gzip")
    rows = hdf5.Rows([f"{server.url}/{name}.h5" for name in "ab"], "x", window=window)
    server.forget()
    (batch,) = DataLoader(rows, 3, sampler=[5, 1999, 3500])
    np.testing.assert_array_equal(batch, [VALUES[at : at + window] for at in (5, 1999, 3500)])
    assert len(server.sent) == 4 and server.bytes_sent <= 1.2 * batch.numel()
