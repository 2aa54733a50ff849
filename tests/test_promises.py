"""Every source keeps the same promises. Sample i of each is made to hold the numbers `VALUES[i]`.

Those about URLs are in `storage/remote/test_promises.py`.
"""

import os
import pickle
import re
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, default_collate

import batchwell
from batchwell import DataError, DataLoader, Indexed
from batchwell.cli.main import main
from testdata.events import write_recording
from testdata.hdf5 import write as write_hdf5
from testdata.images import encoded
from testdata.lmdb import write_lmdb
from testdata.shards import write_parquet, write_tar
from tests.support import assert_same, first_time

SAMPLES, WIDTH = 48, 120
VALUES = np.random.default_rng(0).integers(0, 256, (SAMPLES, WIDTH), np.uint8)


def as_array(data):
    return np.frombuffer(data, np.uint8).copy()


def only_x(window):
    return window["x"]


def write_events(path, values):
    x = values.reshape(-1)
    write_recording(path, {"x": x, "y": x, "p": x, "t": np.arange(x.size, dtype="u4")}, indexed=False)


def write_pictures(root, values):
    """As a tree with one class, and with a list of its files."""
    (root / "class").mkdir(parents=True, exist_ok=True)
    for number, row in enumerate(values):
        (root / f"class/{number:02}.png").write_bytes(encoded(row[None], "PNG"))
    (root / "list.txt").write_text("".join(f"class/{number:02}.png\n" for number in range(len(values))))


def write_npy(path, values):
    with open(path, "wb") as file:
        np.save(file, values)


def write_packed(path, values):
    with h5py.File(path, "w") as file:
        file["data"] = 2 * values.reshape(-1, WIDTH // 4).astype(np.int16)
        file["data"].attrs["scale_factor"] = 0.5


def by_key(values, key):
    return {key % number: row for number, row in enumerate(values)}


def bytes_by_key(values, key):
    return {name: row.tobytes() for name, row in by_key(values, key).items()}


def write_shard(path, values):
    write_tar(path, bytes_by_key(values, "%d.bin"))


def write_shard_and_index(path, values):
    write_shard(path, values)
    assert main(["index", str(path), "-o", f"{path}.index"]) == 0


def open_shards(paths, index=None):
    return batchwell.tar.Samples(paths, ["bin", "__key__"], {"bin": as_array}, index)


class Format(NamedTuple):
    write: Callable
    open: Callable
    is_indexed: bool = True
    """Whether it is one file whose offsets are kept. Pictures in a folder may change."""
    needs_listing: bool = False


def in_three_files(format):
    """The first has the samples that the tests of changes read, and the usual name."""

    def paths(path):
        return [str(path), f"{path}.1", f"{path}.2"]

    def write(path, values):
        for part, own in zip(paths(path), np.split(values, [41, 42]), strict=True):
            format.write(Path(part), own)
            os.utime(part, (0, 0))

    return Format(write, lambda path: format.open(paths(path)))


FORMATS = {
    "hdf5.Rows": Format(
        lambda path, values: write_hdf5(path, {"data": values}),
        lambda path: batchwell.hdf5.Rows(path, "data"),
    ),
    "hdf5.Rows in chunks": Format(
        lambda path, values: write_hdf5(path, {"data": values}, chunks=(8, 50), fletcher32=True),
        lambda path: batchwell.hdf5.Rows(path, "data"),
    ),
    "hdf5.Rows in packed windows": Format(
        write_packed, lambda path: batchwell.hdf5.Rows(path, "data", window=4, stride=4, decode_cf=True)
    ),
    "hdf5.Keyed": Format(
        lambda path, values: write_hdf5(path, by_key(values, "%02d")), lambda path: batchwell.hdf5.Keyed(path)
    ),
    "events.Windows": Format(
        write_events, lambda path: batchwell.events.Windows(path, WIDTH, transform=only_x)
    ),
    "lmdb.Records": Format(
        lambda path, values: write_lmdb(path, bytes_by_key(values, b"%d"), subdir=False),
        lambda path: batchwell.lmdb.Records(path, decode=as_array),
    ),
    "images.Folder": Format(
        write_pictures,
        lambda path: batchwell.images.Folder(path, mode="unchanged"),
        is_indexed=False,
        needs_listing=True,
    ),
    "images.List": Format(
        write_pictures,
        lambda path: batchwell.images.List(f"{path}/list.txt", mode="unchanged"),
        is_indexed=False,
    ),
    "tar.Samples": Format(write_shard, open_shards),
    "tar.Samples with an index": Format(
        write_shard_and_index, lambda path: open_shards(path, f"{path}.index")
    ),
    "parquet.Rows": Format(
        lambda path, values: write_parquet(path, {"x": list(values)}, 8),
        lambda path: batchwell.parquet.Rows(path, "x"),
    ),
    "arrays.Rows": Format(write_npy, lambda path: batchwell.arrays.Rows(path)),
    "arrays.Rows in Fortran order": Format(
        lambda path, values: write_npy(path, np.asfortranarray(values, ">i2")),
        lambda path: batchwell.arrays.Rows(path),
    ),
    "arrays.Tokens": Format(
        lambda path, values: values.astype("<u2").tofile(path),
        lambda path: batchwell.arrays.Tokens(path, WIDTH, "uint16"),
    ),
}
FORMATS |= {
    f"{name} in three files": in_three_files(FORMATS[name])
    for name in ("hdf5.Rows", "tar.Samples", "parquet.Rows", "arrays.Rows", "arrays.Tokens")
}
INDEXED = [name for name, format in FORMATS.items() if format.is_indexed]


def made(name, folder, values=VALUES):
    """The source, and the path of its data."""
    path = Path(folder, "data")
    FORMATS[name].write(path, values)
    os.utime(path, (0, 0))  # or a file this new is waited for
    return FORMATS[name].open(path), path


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {name: made(name, tmp_path_factory.mktemp("source"))[0] for name in FORMATS}


@pytest.fixture(params=FORMATS)
def source(request, sources):
    return sources[request.param]


def numbers_in(sample_or_batch):
    """Without any label."""
    if isinstance(sample_or_batch, tuple | list):
        sample_or_batch = sample_or_batch[0]
    return np.asarray(sample_or_batch).reshape(-1, WIDTH)


def indices_read(loader):
    """Of a loader over `Indexed`, after comparing every batch with the values that were written."""
    order = []
    for batch, indices in loader:
        np.testing.assert_array_equal(numbers_in(batch), VALUES[indices.numpy() % SAMPLES])
        order += indices.tolist()
    return order


def assert_gives_all(source, **options):
    order = indices_read(DataLoader(Indexed(source), 5, **{"shuffle": True, "seed": 0, **options}))
    assert sorted(order) == list(range(len(source)))


def test_it_is_a_sequence_whose_samples_have_names(source):
    assert len(source) == SAMPLES
    np.testing.assert_array_equal(numbers_in(source[-1]), VALUES[-1:])
    assert_same(source[np.int64(3)], source[3])
    with pytest.raises(IndexError):
        source[SAMPLES]
    names = [source.sample_name(index) for index in range(SAMPLES)]
    assert len(set(names)) == SAMPLES
    assert all(re.search(r"/source[0-9]+/data\b", name) for name in names)


def test_a_batch_is_the_collation_of_its_samples_under_either_loader(source):
    order = [7, 47, 7, 0, 21, 22]
    expected = [default_collate([source[index] for index in order])]
    assert_same(list(DataLoader(source, batch_sampler=[order])), expected)
    assert_same(list(torch.utils.data.DataLoader(source, batch_sampler=[order])), expected)


def test_a_sample_can_be_changed_without_changing_the_data(source):
    numbers_in(source[2])[:] = 0
    np.testing.assert_array_equal(numbers_in(source[2]), VALUES[2:3])


def test_a_pickle_reads_the_same_on_many_threads(source, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    copy = pickle.loads(pickle.dumps(source))
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_array_equal(
            np.concatenate(list(pool.map(lambda index: numbers_in(copy[index]), range(SAMPLES)))), VALUES
        )


def test_spawned_workers_read_the_same(sources):
    """All in one test, since a spawned process is slow to start."""
    batches = [range(start, start + 12) for start in range(0, len(sources) * SAMPLES, 12)]
    joined = Indexed(ConcatDataset(sources.values()))
    loader = DataLoader(joined, batch_sampler=batches, num_workers=1, multiprocessing_context="spawn")
    assert indices_read(loader) == list(range(len(joined)))


def test_a_killed_worker_changes_no_batch(source, tmp_path):
    def collate_or_die(samples):
        if 20 in (index for _, index in samples) and first_time(tmp_path):
            os.kill(os.getpid(), signal.SIGKILL)
        return default_collate(samples)

    loader = DataLoader(Indexed(source), 5, num_workers=2, collate_fn=collate_or_die)
    with pytest.warns(batchwell.BatchwellWarning):
        assert indices_read(loader) == list(range(SAMPLES))
    assert loader.stats().restarts == 1


@pytest.mark.filterwarnings("ignore:The data has only")
@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_ranks_read_each_sample_once_and_resume_exactly(source, shuffle):
    def loader(rank):
        return DataLoader(Indexed(source), 4, shuffle, seed=3, shard=(rank, 2))

    shares = [indices_read(loader(rank)) for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == list(range(SAMPLES))
    assert shares[0] != sorted(shares[0])
    stopped, resumed = loader(1), loader(1)
    next(iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    assert indices_read(resumed) == shares[1][4:]


@pytest.mark.filterwarnings("ignore:shuffle_window is")
def test_blocks_reach_through_wrappers(source):
    assert_gives_all(
        ConcatDataset([source, Subset(source, range(30))]), shuffle="blocks", shuffle_window=4000
    )


@pytest.mark.parametrize("name", INDEXED)
def test_a_file_that_changes_is_an_error_and_a_new_source_reads_it(name, tmp_path):
    source, path = made(name, tmp_path)
    assert_gives_all(source)
    (tmp_path / "other").mkdir()
    os.replace(made(name, tmp_path / "other", ~VALUES)[1], path)
    with pytest.raises(DataError, match=r"data\b.* has changed"):
        source[3]
    with pytest.raises(DataError, match="has changed"):
        list(DataLoader(source, 5))
    np.testing.assert_array_equal(numbers_in(FORMATS[name].open(path)[3]), ~VALUES[3:4])


@pytest.mark.parametrize("name", INDEXED)
def test_a_file_that_is_cut_is_an_error_and_kills_no_worker(name, tmp_path):
    source, path = made(name, tmp_path)
    assert_gives_all(source)
    os.truncate(path, path.stat().st_size // 2 | 1)
    loader = DataLoader(source, 24, num_workers=1)
    with pytest.raises(DataError, match=r"data\b.*truncated"):
        list(loader)
    assert loader.stats().restarts == 0
    with pytest.raises(DataError, match=r"data\b"):
        FORMATS[name].open(path)
