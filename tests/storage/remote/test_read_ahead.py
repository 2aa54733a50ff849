"""The loader has the bytes of coming batches fetched: together, early, once, and within its memory."""

import gc
import threading

import h5py
import numpy as np
import pytest
from torch.utils.data import ConcatDataset, Subset

import batchwell
from batchwell import DataLoader
from batchwell.storage.remote import connection, forecast, spans
from testdata.events import random_events, write_recording
from testdata.lmdb import write_lmdb
from tests.support import assert_same

ROW = 2 * spans.MERGE_GAP
VALUES = np.random.default_rng(0).integers(0, 255, (96, ROW), np.uint8)


@pytest.fixture
def rows(server, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = VALUES
    dataset = batchwell.hdf5.Rows(f"{server.url}/a.h5", "x")
    server.forget()
    return dataset


def answer_only_together(server, count):
    """No request is answered before so many are in flight."""
    enough = threading.Event()

    def hold(request):
        if len(server.requests) >= count:
            enough.set()
        return None if enough.wait(10) else 400

    server.forget()
    server.mischief = hold


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"threads": 2}, {"num_workers": 2, "threads": 2}]
)
def test_later_batches_are_fetched_beside_the_first_through_wrappers(server, pictures, options):
    def wrapped(root):
        images = batchwell.images.List(pictures, root=root)
        return ConcatDataset([Subset(images, range(0, 24, 2)), Subset(images, [1, 3]), [images[5]]])

    remote = wrapped(server.url)
    answer_only_together(server, 14)
    loader = DataLoader(remote, 2, shuffle=True, seed=3, **options)
    assert_same(list(loader), list(DataLoader(wrapped(None), 2, shuffle=True, seed=3)))
    names = [f"/{number}.jpg" for number in (*range(0, 24, 2), 1, 3)]
    assert sorted(request.path for request in server.requests) == sorted(names)
    stats = loader.stats()
    assert stats.storage[:4] == (14, server.bytes_sent, 0, 0) and stats.storage.wait_seconds > 0
    assert stats.as_dict()["storage_requests"] == 14 and "storage   14 requests" in str(stats)


def test_every_source_knows_all_that_it_will_read(server, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("chunked", data=VALUES[:12], chunks=(1, ROW), compression="gzip")
        for number in range(12):
            file[f"keyed/{number:02}"] = VALUES[number]
    write_lmdb(tmp_path / "db", {b"%d" % number: VALUES[number].tobytes() for number in range(12)})
    write_recording(tmp_path / "events.h5", random_events(120_000, 125_000, 24, 32), chunks=(5000,))
    for make in (
        lambda root: batchwell.hdf5.Rows(f"{root}/a.h5", "chunked"),
        lambda root: batchwell.hdf5.Keyed(f"{root}/a.h5", "keyed"),
        lambda root: batchwell.lmdb.Records(f"{root}/db"),
        lambda root: batchwell.events.Windows(f"{root}/events.h5", 10_000),
    ):
        server.mischief = lambda request: None
        remote = make(server.url)
        server.forget()
        batches = iter(DataLoader(remote, 3, sampler=[8, 0, 4, 10, 2, 6], collate_fn=list))
        first = next(batches)
        await_all_fetches()
        server.mischief = lambda request: 403
        local = make(tmp_path)
        assert_same([first, *batches], [[local[at] for at in batch] for batch in ([8, 0, 4], [10, 2, 6])])


def test_near_rows_are_one_request_and_nothing_else_is_read(server, rows):
    indices = [5, 3, 4, 40, 90, 91, 60, 20]
    assert_same(next(iter(DataLoader(rows, 8, sampler=indices))).numpy(), VALUES[indices])
    assert sorted(length // ROW for _, _, length in server.sent) == [1, 1, 1, 2, 3]
    assert server.bytes_sent == 8 * ROW


@pytest.mark.parametrize("workers", [0, 1])
def test_no_more_is_held_than_max_memory_allows(server, rows, workers):
    loader = DataLoader(rows, 2, shuffle=True, seed=0, num_workers=workers, max_memory=16 * ROW)
    for step, batch in enumerate(loader, 1):
        assert_same(batch.numpy(), VALUES[loader.last_batch.indices])
        most_rows_ahead = 16 if workers else 4  # without workers, no finished batch waits
        assert server.bytes_sent <= (2 * step + most_rows_ahead) * ROW
    assert server.bytes_sent == VALUES.nbytes


def test_a_pass_that_is_left_holds_nothing(rows):
    loader = DataLoader(rows, 2, shuffle=True, seed=0)
    next(iter(loader))
    assert held_fetches()
    del loader
    gc.collect()
    assert_same(rows[0], VALUES[0])
    assert not held_fetches()


def test_advice_names_the_storage(server, pictures):
    server.delay = 0.3
    loader = DataLoader(batchwell.images.List(pictures, root=server.url), 8)
    list(loader)
    assert loader.stats().advice.startswith("Training waits for remote storage")


def test_merged_spans_hold_every_part_and_no_wide_gap():
    random = np.random.default_rng(0)
    for _ in range(200):
        size = int(random.integers(1, 3 * spans.LONGEST_SPAN))
        lengths = (2.0 ** random.uniform(0, 23, 20)).astype(int).tolist()
        ranges = list(zip(random.integers(0, size, 20).tolist(), lengths, strict=True))
        cut = [spans.parts_of(offset, length, size) for offset, length in ranges]
        for (offset, length), parts in zip(ranges, cut, strict=True):
            assert sum(end - start for start, end in parts) == min(length, size - offset)
        parts = [part for parts in cut for part in parts]
        merged = spans.merged(parts)
        assert all(any(low <= start and end <= high for low, high in merged) for start, end in parts)
        for low, high in merged:
            reached = low
            for start, end in sorted(part for part in parts if low <= part[0] < high):
                assert start - reached <= spans.MERGE_GAP
                reached = max(reached, end)
            assert high - low <= spans.LONGEST_SPAN and reached >= high


def await_all_fetches():
    for fetch in held_fetches():
        connection.wait(fetch.delivery)


def held_fetches():
    return [fetch for fetches in forecast._window._by_target.values() for fetch in fetches]
