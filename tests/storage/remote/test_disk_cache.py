"""The disk cache saves traffic, keeps to its size, and never gives other bytes than the server would."""

import errno
import multiprocessing
import os
import random
import struct
import time
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest

import batchwell
from batchwell import DataLoader, storage
from batchwell.storage.courier.disk_cache import DiskCache, Entry
from tests.support import assert_same, wait_until

VALUES = np.random.default_rng(0).integers(0, 255, (48, 20_000), np.uint8)


@pytest.fixture
def folder(tmp_path):
    storage.configure(cache_size="64M", cache_folder=tmp_path / "cache")
    return tmp_path / "cache"


def write_rows(path, values):
    with h5py.File(path, "w") as file:
        file["x"] = values


def entries_in(folder):
    return sorted(Path(folder).glob("*/??/*"))


def bytes_in(folder):
    return sum(path.stat().st_size for path in entries_in(folder))


def read_epoch(dataset, seed, **options):
    loader = DataLoader(batchwell.Indexed(dataset), 8, shuffle=True, seed=seed, **options)
    batches, indices = zip(*loader, strict=True)
    return np.concatenate(batches)[np.argsort(np.concatenate(indices))], loader.stats().storage


def test_with_room_the_second_epoch_transfers_no_data(server, folder, pictures, tmp_path):
    write_rows(tmp_path / "a.h5", VALUES)
    rows = batchwell.hdf5.Rows(f"{server.url}/a.h5", "x")
    images = batchwell.images.List(pictures, root=server.url)
    assert_same(read_epoch(rows, 0, num_workers=2)[0], VALUES)
    first = list(DataLoader(images, 8))
    server.forget()

    values, counts = read_epoch(rows, 1)
    assert_same(values, VALUES)
    assert counts.cache_hits and not counts.requests and not server.requests
    loader = DataLoader(images, 8)
    assert_same(list(loader), first)
    assert loader.stats().storage.cache_hits == 24 and server.bytes_sent == 0


def test_a_renewed_signature_finds_what_the_old_one_fetched(server, folder, tmp_path):
    (tmp_path / "a").write_bytes(b"content")
    assert {storage.read(f"{server.url}/a?X-Amz-Signature={day}") for day in (1, 2)} == {b"content"}
    assert server.bytes_sent == 7


@pytest.mark.parametrize("etags", ["strong", "weak"])
def test_another_versions_bytes_are_never_served(server, folder, tmp_path, etags):
    server.etags = etags
    for values in (VALUES, ~VALUES):
        write_rows(tmp_path / "new", values)
        os.utime(tmp_path / "new", (1e9, 1e9))  # so that only a strong ETag tells them apart
        os.replace(tmp_path / "new", tmp_path / "a.h5")
        assert storage.read(f"{server.url}/a.h5") == (tmp_path / "a.h5").read_bytes()
        assert_same(batchwell.hdf5.Rows(f"{server.url}/a.h5", "x")[20], values[20])


def test_damaged_entries_a_small_cache_and_an_unusable_folder_cost_only_speed(server, folder, tmp_path):
    write_rows(tmp_path / "a.h5", VALUES)
    storage.configure(cache_size=400_000)
    rows = batchwell.hdf5.Rows(f"{server.url}/a.h5", "x")
    assert_same(read_epoch(rows, 0)[0], VALUES)
    assert 200_000 < bytes_in(folder) <= 400_000

    cut, zeroed, swapped, other, *_ = entries_in(folder)
    os.truncate(cut, 100)
    zeroed.write_bytes(bytes(zeroed.stat().st_size))
    swapped.write_bytes(other.read_bytes())
    assert_same(read_epoch(rows, 1)[0], VALUES)

    with pytest.warns(batchwell.BatchwellWarning, match="below a file: the disk cache cannot write here"):
        storage.configure(cache_folder=tmp_path / "a.h5" / "below a file")
    assert_same(read_epoch(rows, 2)[0], VALUES)
    server.forget()
    assert_same(rows[7], VALUES[7])
    assert server.bytes_sent == VALUES[7].nbytes  # not a whole block, which could not be kept


def test_a_full_disk_leaves_no_entry_that_would_be_served(tmp_path, monkeypatch):
    cache, real_open = DiskCache(str(tmp_path), 1 << 20), Path.open

    def full(path, mode="r", *arguments, **options):
        if mode == "r+b":
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(path, mode, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", full)
        cache.put("key", Entry("", b"value"))
    assert cache.get("key") is None and not cache.has_room(5)
    cache = DiskCache(str(tmp_path), 1 << 20)
    cache.put("key", Entry("", b"value"))
    assert cache.get("key").data == b"value"


def test_idle_entries_make_room_and_recent_ones_do_not(tmp_path):
    cache = DiskCache(str(tmp_path), 10 * 4096)
    for number in range(12):
        cache.put(f"old {number}", Entry("", b"x"))
    assert [cache.get(f"old {number}") is not None for number in range(12)] == [True] * 10 + [False] * 2
    for path in entries_in(tmp_path):
        os.utime(path, (1e9, 1e9))
    next(tmp_path.glob("*/ledger")).unlink()  # which brings on a sweep at once
    cache.put("new", Entry("", b"y"))
    assert cache.get("new").data == b"y" and len(entries_in(tmp_path)) <= 10


@pytest.mark.parametrize("hours", [0.3, 10])
def test_half_the_room_gives_half_the_hits_and_the_next_dataset_gets_its_turn(tmp_path, hours):
    cache, numbers = DiskCache(str(tmp_path), 30 * 4096), random.Random(0)
    ledger = tmp_path / "batchwell-objects-1" / "ledger"

    def let_time_pass(seconds):
        for path in [*entries_in(tmp_path), *tmp_path.glob("*/reused-*")]:
            os.utime(path, (path.stat().st_mtime - seconds,) * 2)
        used, next_sweep = struct.unpack_from("<qd", ledger.read_bytes())
        values = struct.pack("<qd", used, next_sweep - seconds)
        ledger.write_bytes(values + struct.pack("<I", zlib.crc32(values)))

    def hits_of_an_epoch(dataset):
        hits = 0
        for step, number in enumerate(numbers.sample(range(60), 60), 1):
            if cache.get(f"{dataset} {number}"):
                hits += 1
            else:
                cache.put(f"{dataset} {number}", Entry("", b"x"))
            if step % 6 == 0:
                let_time_pass(360 * hours)
        return hits

    assert [hits_of_an_epoch("a") for _ in range(4)][-1] >= 28
    assert [hits_of_an_epoch("b") for _ in range(12)][-1] >= 28


def content_of(number):
    return bytes([number]) * (1000 * number)


def keep_writing(folder, seed):
    cache, numbers = DiskCache(folder, 1 << 20), random.Random(seed)
    while True:
        number = numbers.randrange(60)
        cache.put(str(number), Entry("tag", content_of(number)))


def test_writers_that_are_killed_at_any_moment_leave_it_right_and_bounded(tmp_path):
    cache, context = DiskCache(str(tmp_path), 1 << 20), multiprocessing.get_context("fork")
    hits = 0
    for turn in range(6):
        writers = [context.Process(target=keep_writing, args=(str(tmp_path), turn + at)) for at in (0, 99)]
        for writer in writers:
            writer.start()
        wait_until(lambda: entries_in(tmp_path))
        time.sleep(0.01 * turn)
        for writer in writers:
            writer.kill()
            writer.join()
        kept = {number: entry for number in range(60) if (entry := cache.get(str(number)))}
        assert all(entry == ("tag", content_of(number)) for number, entry in kept.items())
        assert bytes_in(tmp_path) <= 1 << 20
        hits += len(kept)
    assert hits


def test_a_damaged_ledger_neither_closes_the_cache_nor_lifts_its_limit(tmp_path):
    for at in range(20):
        cache = DiskCache(str(tmp_path / str(at)), 3 * 4096)
        cache.put("first", Entry("", b"x"))
        ledger = next(tmp_path.glob(f"{at}/*/ledger"))
        content = bytearray(ledger.read_bytes())
        content[at] ^= 0x90
        ledger.write_bytes(content)
        for number in range(5):
            cache.put(str(number), Entry("", b"x"))
        assert len(entries_in(tmp_path / str(at))) == 3
