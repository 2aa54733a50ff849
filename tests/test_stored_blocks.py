"""Each source says which samples are stored together, and `shuffle="blocks"` then reads each byte once."""

# ruff: noqa: F811 (a fixture is imported)

import os
import random
import warnings

import h5py
import numpy as np
import pytest
import torch
from lmdb import open as open_lmdb
from PIL import Image

from batchwell import BatchwellWarning, DataLoader, events, hdf5, images, lmdb
from batchwell.storage import byte_ranges
from testdata import hdf5 as files
from testdata.events import random_events, write_recording
from testdata.lmdb import write_lmdb
from tests.hdf5.conftest import cache_of  # noqa: F401
from tests.order.test_blocks import most_open

ROWS = files.numbers((4000, 16, 16))  # 1 KiB each
WINDOW = ROWS.nbytes // 20


def order_of(dataset, window):
    order = list(DataLoader(dataset, 10, "blocks", shuffle_window=window).sampler)
    assert sorted(order) == list(range(len(dataset)))
    return order


def most_blocks_open(blocks):
    return most_open(blocks, lambda block: 1)


@pytest.fixture
def bytes_read(monkeypatch, tmp_path):
    """Gives how many bytes of chunks this process and its forked workers have read."""
    read, log = byte_ranges.read, tmp_path / "reads"

    def logged(version, offsets, lengths):
        with log.open("a") as file:
            file.write(f"{sum(lengths)}\n")
        return read(version, offsets, lengths)

    monkeypatch.setattr(byte_ranges, "read", logged)
    return lambda: sum(map(int, log.read_text().split()))


@pytest.mark.filterwarnings("error::batchwell.BatchwellWarning")
@pytest.mark.parametrize(("chunks", "batch_size"), [((25, 8, 8), 8), ((40, 16, 16), 64)])
def test_a_cache_of_one_window_is_enough_to_read_each_chunk_once(
    tmp_path, cache_of, bytes_read, chunks, batch_size
):
    path = files.write(tmp_path / "a.h5", {"data": ROWS}, chunks=chunks, compression="gzip")
    cache_of(2 * WINDOW)
    for rank in range(2):
        loader = DataLoader(
            hdf5.Rows(path, "data"), batch_size, "blocks", shuffle_window=2 * WINDOW, shard=(rank, 2)
        )
        for batch in loader:
            np.testing.assert_array_equal(batch, ROWS[loader.last_batch.indices])
    with h5py.File(path) as file:
        assert 0.9 <= bytes_read() / file["data"].id.get_storage_size() <= 1.1


@pytest.mark.filterwarnings("error::batchwell.BatchwellWarning")
@pytest.mark.parametrize("chunks", [(1, 64, 64), (3, 64, 32)])
def test_windows_that_overlap_read_each_chunk_about_once(tmp_path, cache_of, bytes_read, chunks):
    steps = files.numbers((600, 64, 64))
    path = files.write(tmp_path / "a.h5", {"data": steps}, chunks=chunks, compression="gzip")
    cache_of(steps.nbytes // 4)
    loader = DataLoader(hdf5.Rows(path, "data", window=4), 4, "blocks", shuffle_window=steps.nbytes // 4)
    for batch in loader:
        np.testing.assert_array_equal(batch, [steps[at : at + 4] for at in loader.last_batch.indices])
    assert bytes_read() <= 1.2 * os.path.getsize(path)


def test_workers_that_want_one_chunk_at_once_read_it_once(tmp_path, cache_of, bytes_read, monkeypatch):
    monkeypatch.setattr("batchwell.hdf5.reading.chunk_store._PATIENCE", 60)
    path = files.write(tmp_path / "a.h5", {"data": ROWS}, chunks=(2000, 16, 16), compression="gzip")
    cache_of("32M")
    assert len(list(DataLoader(hdf5.Rows(path, "data"), 100, "blocks", num_workers=2))) == 40
    assert bytes_read() <= os.path.getsize(path)


def test_the_warning_of_waste_offers_blocks_and_is_silent_once_their_window_fits(tmp_path, cache_of):
    path = files.write(tmp_path / "a.h5", {"data": ROWS}, chunks=(25, 8, 8), compression="gzip")
    cache_of("1M")
    for options in ({"shuffle": True}, {"shuffle": "blocks"}, {"shuffle": "blocks", "shuffle_window": "2M"}):
        with pytest.warns(BatchwellWarning, match=r'a.h5: data: .* decode 25x .*shuffle="blocks"'):
            DataLoader(torch.utils.data.Subset(hdf5.Rows(path, "data"), range(3999)), **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", BatchwellWarning)
        DataLoader(hdf5.Rows(path, "data"), shuffle="blocks", shuffle_window="1M")
        DataLoader(hdf5.Rows(path, "data"))


def test_blocks_of_rows_end_with_their_file_and_suit_every_field(tmp_path):
    for name, rows in (("a.h5", 1030), ("b.h5", 0), ("c.h5", 900)):
        with h5py.File(tmp_path / name, "w") as file:
            file.create_dataset("x", (256, rows), "f4", chunks=(256, 40), maxshape=(256, None))
            file.create_dataset("y", (rows, 256), "f4", chunks=(50, 100), maxshape=(None, 256))
            file.create_dataset("label", (rows,), "i1", chunks=(700,), maxshape=(None,))
    order = order_of(hdf5.Rows(tmp_path / "*.h5", ["x", "y", "label"], axis={"x": 1}), "1400K")
    blocks = [(0, index // 100) if index < 1030 else (1, (index - 1030) // 100) for index in order]
    assert 3 <= most_blocks_open(blocks) <= 6


@pytest.mark.parametrize("options", [{}, {"chunks": (8, 16)}])
def test_keys_go_together_as_they_lie_in_the_file(tmp_path, options):
    names = random.Random(0).sample([f"clip{number}" for number in range(300)], 300)
    path = files.write(tmp_path / "a.h5", {f"{name}/x": ROWS[0] for name in names}, **options)
    with h5py.File(path, "a") as file:
        file.create_group("zero datasets")
    store = hdf5.Keyed(path)
    blocks = store.stored_blocks()
    by_offset = [store.keys()[index] for index in np.argsort(blocks.offsets)]
    assert by_offset[0] != by_offset[1] and sum(blocks.sample_bytes) == 300 * 1024
    assert [name for name in by_offset if name in names] == names
    order_of(store, "64K")


def test_records_go_together_as_they_lie_in_the_file(tmp_path):
    values = {b"%d" % number: b"<%04d>" % number * 5 for number in range(4096)}
    records = lmdb.Records(path := write_lmdb(tmp_path / "db", values))
    with open_lmdb(str(path), readonly=True) as environment, environment.begin(buffers=True) as mapped:
        addresses = [np.frombuffer(mapped.get(key), np.uint8).ctypes.data for key in values]
    places = np.argsort(np.argsort(addresses))
    # The window is 256 blocks, since small records are joined only so far: here by fours.
    assert 200 <= most_blocks_open((places[order_of(records, 256 * 4 * 30)] // 4).tolist()) <= 256
    order_of(lmdb.Records(path, keys=[b"7", b"3"]), None)


def test_windows_go_together_by_time(tmp_path):
    path = write_recording(tmp_path / "a.h5", random_events(100_000, 1_000_000, 8, 8), chunks=(500,))
    ends = np.random.default_rng(0).permutation(np.arange(2000, 999_000, 1000))
    for windows in (events.Windows(path, 2000, ends), events.Windows(path, 1000)):
        chunks = [int(windows.ends_us[index]) // 5000 for index in order_of(windows, "200K")]
        assert 20 <= most_blocks_open(chunks) <= 200 * 1024 // (500 * 9) + 8
    assert events.Windows(path, 1000, []).stored_blocks().samples == 0


def test_image_files_are_shuffled_one_by_one_whatever_the_window(tmp_path):
    for label in range(10):
        (tmp_path / str(label)).mkdir()
        for number in range(20):
            Image.new("L", (1, 1)).save(tmp_path / str(label) / f"{number}.png")
    folder = images.Folder(tmp_path)
    assert len(set(folder.targets[order_of(folder, "2M")[:40]])) >= 9
