"""The shared cache of decoded chunks."""

import multiprocessing
import os
import signal
import time
import warnings

import numpy as np
import pytest
import torch

import batchwell
from batchwell import BatchwellWarning, hdf5
from batchwell.hdf5.reading import filters
from batchwell.memory.limits import memory_limit
from batchwell.memory.shared_file import family_file
from batchwell.storage import block_cache
from testdata import hdf5 as files
from tests.hdf5.same import assert_same, batch_of
from tests.support import count_ours

DATA = files.numbers((512, 32, 32))  # 2 MiB
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def path(tmp_path):
    return files.write(tmp_path / "a.h5", {"data": DATA}, chunks=(64, 8, 16), compression="gzip")


def memory_taken():
    return os.fstat(family_file().fd).st_blocks * 512


def forbid_decoding(monkeypatch):
    monkeypatch.setattr(filters._library("deflate"), "zlib_decompress", None)


@pytest.mark.parametrize("chunks", [(7, 3, 5), (64, 1, 1), (600, 32, 4)])
def test_rows_that_are_spread_over_many_chunks_equal_h5pys(tmp_path, chunks):
    data = DATA[:, :31, :29].astype(">f4")
    options = {"chunks": chunks, "maxshape": (None, None, None), "compression": "gzip"}
    rows = hdf5.File(files.write(tmp_path / "a.h5", {"data": data}, **options))["data"]
    for picks in ([511], [3, 500, 3, 64, 0], [510, 511, 2]):
        assert_same(rows[picks], data[picks])


class OpensInWorker(torch.utils.data.Dataset):
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        with hdf5.File(self.path) as file:
            return file["data"][index]


@pytest.mark.parametrize(
    ("ours", "context", "lazily"),
    [(True, "fork", False), (True, "spawn", True), (False, "fork", True), (False, "spawn", False)],
)
def test_what_a_worker_decoded_is_not_decoded_again(path, monkeypatch, ours, context, lazily):
    dataset = OpensInWorker(path) if lazily else hdf5.Rows(path, "data")
    loader = batchwell.DataLoader if ours else torch.utils.data.DataLoader
    list(loader(dataset, 8, sampler=range(0, 512, 32), num_workers=1, multiprocessing_context=context))
    forbid_decoding(monkeypatch)
    assert_same(batch_of(hdf5.Rows(path, "data"), range(1, 512, 9)).numpy(), DATA[1::9])
    assert_same(hdf5.File(path)["data"][300:303], DATA[300:303])


def test_reads_that_waste_little_leave_the_cache_empty(path, cache_of):
    cache_of("16M")
    hdf5.Keyed(path)[0], hdf5.File(path)["data"][10:400]
    assert memory_taken() < 1 << 16


@pytest.mark.parametrize("bound", [0, 1 << 16, 1 << 19])
def test_data_larger_than_the_cache_is_right_bounded_and_warned_of_once(path, cache_of, capfd, bound):
    cache_of(bound)
    with pytest.warns(BatchwellWarning, match=r"a.h5: data: .* decode 64x .*batchwell rechunk") as caught:
        rows = hdf5.Rows(path, "data")
    order = np.random.default_rng(0).permutation(512)[:96].tolist()
    with warnings.catch_warnings():
        warnings.simplefilter("error", BatchwellWarning)
        batches = list(batchwell.DataLoader(rows, 4, sampler=order, num_workers=2))
    assert_same(torch.cat(batches).numpy(), DATA[order])
    assert count_ours(caught) == 1 and memory_taken() <= max(bound, 4096)


def test_a_users_own_reads_are_warned_of_with_the_waste_measured(path, cache_of):
    cache_of("512K")
    data = hdf5.File(path)["data"]
    with warnings.catch_warnings():
        warnings.simplefilter("error", BatchwellWarning)
        for index in [*range(512)] * 3:  # in order, each chunk is decoded once for each pass
            data[index]
    with pytest.warns(BatchwellWarning, match=r"decode \d+x") as caught:
        for index in np.random.default_rng(0).permutation(512)[:150]:
            assert_same(data[index], DATA[index])
    assert count_ours(caught) == 1


def test_the_bound_can_be_set_but_not_past_the_memory_limit(cache_of):
    cache_of("1.5M")
    assert hdf5.cache_size() == 3 << 19
    cache_of("1000T")
    assert hdf5.cache_size() <= memory_limit() // 2
    with pytest.raises(ValueError, match="not a cache size"):
        cache_of(-1)


@pytest.mark.parametrize("dtype", [None, "f8"])
def test_short_rows_in_heavy_use_move_into_spare_room_and_stay_right(tmp_path, cache_of, dtype):
    values, random = files.numbers((70_001, 11), ">i2"), np.random.default_rng(0)
    rows = hdf5.Rows(path := files.write(tmp_path / "short.h5", {"data": values}), "data", dtype=dtype)
    for bound, is_copied in [("16M", True), ("4M", False), ("32M", True)]:
        cache_of(bound)
        for _ in range(12):
            order = [0, 70_000, *random.integers(0, 70_001, 4000)]
            assert_same(batch_of(rows, order).numpy(), values[order].astype(dtype or "i2"))
        assert (memory_taken() > values.nbytes) == is_copied
    os.truncate(path, 5000)
    with pytest.raises(batchwell.DataError, match="truncated"):
        batch_of(rows, [0, 1])


@pytest.mark.parametrize("dtype", [None, "f8"])
def test_rows_stay_right_when_their_bands_have_all_come_and_when_they_go(tmp_path, cache_of, dtype):
    values, random = files.numbers((1001, 9, 10), ">i2"), np.random.default_rng(0)
    path = files.write(tmp_path / "a.h5", {"data": values}, chunks=(50, 2, 4), compression="gzip")
    rows = hdf5.Rows(path, "data", dtype=dtype)

    def read_many():
        for _ in range(12):
            order = [0, 1000, *random.integers(0, 1001, 100)]
            assert_same(batch_of(rows, order).numpy(), values[order].astype(dtype or "i2"))
        return rows._columns[0]._resident.is_held

    for bound, is_held in [("16M", True), (0, False), ("2M", True)]:
        cache_of(bound)
        assert read_many() == is_held
    for number in range(100):  # several laps of the ring
        block_cache.shared_cache().put(block_cache.token_of("other"), number, bytes(100_000))
    assert not read_many()
    cache_of("16M")
    assert read_many()
    os.truncate(path, 5000)
    with pytest.raises(batchwell.DataError, match="truncated"):
        batch_of(rows, [0, 1])


def halt_half_way(path, signal_number):
    write = os.pwrite

    def write_half(fd, part, offset):
        if len(part) > block_cache.UNIT:  # not the key
            write(fd, part[: len(part) // 2], offset)
            os.kill(os.getpid(), signal_number)
        return write(fd, part, offset)

    os.pwrite = write_half
    hdf5.File(path)["data"][0, 0, 0]


@pytest.mark.filterwarnings("ignore::batchwell.BatchwellWarning")
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_writer_halted_half_way_through_an_entry_harms_nobody(path, cache_of, signal_number):
    cache_of("512K")
    writer = FORK.Process(target=halt_half_way, args=(path, signal_number))
    writer.start()
    os.waitid(os.P_PID, writer.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    data, rows = hdf5.File(path)["data"], [63, 100, 150]  # the third takes the ring past the halted entry
    assert_same([data[row] for row in rows], list(DATA[rows]))
    if signal_number == signal.SIGSTOP:
        os.kill(writer.pid, signal.SIGCONT)
    writer.join()
    assert_same([data[row] for row in rows[::-1]], list(DATA[rows[::-1]]))


def stop_with_the_lock():
    with block_cache._head_lock(family_file().fd, tries=1):
        os.kill(os.getpid(), signal.SIGSTOP)


def test_a_stopped_holder_of_the_lock_blocks_no_read(path):
    block_cache.shared_cache()
    holder = FORK.Process(target=stop_with_the_lock)
    holder.start()
    try:
        os.waitid(os.P_PID, holder.pid, os.WSTOPPED | os.WNOWAIT)
        assert_same(hdf5.Rows(path, "data")[5], DATA[5])
    finally:
        holder.kill()
        holder.join()


def read_and_compare(path, seed):
    rows, data, random = hdf5.Rows(path, "data"), hdf5.File(path)["data"], np.random.default_rng(seed)
    while True:
        order = random.integers(0, 192, 2)
        assert_same(batch_of(rows, order).numpy(), DATA[order])
        assert_same(data[order, 9], DATA[order, 9])


@pytest.mark.filterwarnings("ignore::batchwell.BatchwellWarning")
def test_readers_stay_right_while_others_evict_stop_die_and_resize(path, cache_of):
    cache_of("600K")
    random = np.random.default_rng(0)
    readers = [FORK.Process(target=read_and_compare, args=(path, seed)) for seed in range(4)]
    for reader in readers:
        reader.start()
    try:
        for turn in range(int(os.environ.get("BATCHWELL_FUZZ_ROUNDS", 100))):
            os.kill(victim := readers[random.integers(3)].pid, signal.SIGSTOP)
            time.sleep(0.01)
            os.kill(victim, signal.SIGCONT)
            if turn % 25 == 24:
                readers[3].kill()
                cache_of(int(random.integers(300_000, 700_000)))
    finally:
        for reader in readers:
            reader.kill()
            reader.join()
    assert [reader.exitcode for reader in readers] == [-signal.SIGKILL] * 4
