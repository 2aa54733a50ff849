"""Many threads that read one of our sources at once get what a single thread gets."""

import functools
import os
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ImageFile
from torch.utils.data import default_collate

from batchwell import DataError, augment, events, hdf5, images, lmdb
from batchwell.augment.gpu.deferral import GpuDeferral
from batchwell.base.scope import BatchScope
from batchwell.storage import open_files
from batchwell.storage.recent import Recent
from testdata.events import BLOSC_ZSTD, random_events, write_recording
from testdata.hdf5 import CODECS, numbers, write, write_virtual
from testdata.images import MEAN, STD, encoded, photo, write_folder
from testdata.lmdb import write_lmdb
from tests.support import assert_same

THREADS = 16


def at_once(function, values):
    """`map`, on threads that are switched as often as Python will."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(function, values))
    finally:
        sys.setswitchinterval(interval)


@pytest.fixture
def scarcity(monkeypatch):
    """Threads close each other's files, and overwrite each other's chunks."""
    monkeypatch.setattr(open_files, "_open_files", Recent(2))
    monkeypatch.setattr(open_files, "_mapped_files", Recent(2))
    size = hdf5.cache_size()
    hdf5.set_cache_size("128K")
    yield
    hdf5.set_cache_size(size)


def rows(folder):
    codecs = ["none", "gzip+shuffle+fletcher32", "lzf", "blosc-lz4", "blosc2", "zstd", "lz4"]
    paths = [write(folder / "plain.h5", {"data": numbers((64, 256))})]
    for seed, codec in enumerate(codecs, 1):
        values = {"data": numbers((64, 256), seed=seed)}
        paths.append(write(folder / f"{seed}.h5", values, chunks=(16, 128), **CODECS[codec]))
    return hdf5.Rows(paths, "data")


def virtual_rows(folder):
    parts = [write(folder / f"{seed}.h5", {"data": numbers((4, 8), seed=seed)}) for seed in range(20)]
    return hdf5.Rows(write_virtual(folder / "all.h5", parts, (4, 8)), "data")


def keyed(folder):
    values = {f"{key}/x": numbers((key + 1, 3), seed=key) for key in range(300)}
    return hdf5.Keyed(write(folder / "keyed.h5", values | {"0/text": "words"}))


class OpensForEachSample:
    def __init__(self, folder):
        self.paths = rows(folder).paths

    def __len__(self):
        return 64

    def __getitem__(self, index):
        with hdf5.File(self.paths[index % len(self.paths)]) as file:
            return file["data"][index]


def kept_dataset(folder):
    values = {"data": numbers((256, 256))}
    return hdf5.File(write(folder / "a.h5", values, chunks=(16, 64), **CODECS["gzip"]))["data"]


def windows(folder):
    path = write_recording(folder / "events.h5", random_events(20_000, 100_000, 12, 16), **BLOSC_ZSTD)
    return events.Windows(path, 2000, transform=events.VoxelGrid(3, 12, 16))


def pipeline():
    steps = [augment.RandomResizedCrop(24), augment.RandomHorizontalFlip(), augment.RandAugment()]
    return augment.Compose([*steps, augment.Normalize(MEAN, STD)])


def folder_of_pictures(folder):
    write_folder(folder, size=(96, 128))
    (folder / "ant" / "other.png").write_bytes(encoded(photo(), "PNG"))
    return images.Folder(folder, transform=pipeline())


def records(folder):
    pictures = {b"%03d" % seed: encoded(photo(40, 50, seed)) for seed in range(20)}
    return lmdb.Records(write_lmdb(folder / "db", pictures), transform=pipeline())


@pytest.mark.filterwarnings("ignore:.*shuffled reads decode")
@pytest.mark.parametrize(
    "build",
    [rows, virtual_rows, keyed, OpensForEachSample, kept_dataset, windows, folder_of_pictures, records],
)
def test_threads_read_what_one_thread_reads(tmp_path, scarcity, build):
    dataset = pickle.loads(pickle.dumps(build(tmp_path)))  # so that the threads are the first to open it
    indices = np.random.default_rng(0).integers(len(dataset), size=160).tolist()

    def read(position):
        with BatchScope((1,), [position], [0]):
            return dataset[indices[position]]

    positions = range(len(indices))
    assert_same(at_once(read, positions), list(map(read, positions)))


def test_threads_do_not_keep_all_sources_of_a_virtual_dataset_open(tmp_path, scarcity):
    parts = [write(tmp_path / f"{seed}.h5", {"data": numbers((1, 8), seed=seed)}) for seed in range(64)]
    dataset = hdf5.Rows(write_virtual(tmp_path / "all.h5", parts, (1, 8)), "data")
    before = len(os.listdir("/proc/self/fd"))

    def descriptors_after(index):
        dataset[index]
        return len(os.listdir("/proc/self/fd"))

    assert max(at_once(descriptors_after, [*range(64)] * 2)) < before + 48


def test_no_thread_pads_a_truncated_picture_while_another_restores_pillows_settings(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    truncated = encoded(photo(8, 8), "BMP")[:-40]

    def is_refused(_):
        try:
            images.decode(truncated)
        except DataError:
            return True
        return False

    assert all(at_once(is_refused, range(1000)))
    assert ImageFile.LOAD_TRUNCATED_IMAGES is True


def test_recent_values_survive_threads_and_keys_that_run_python_code():
    class Key(int):
        def __hash__(self):
            time.sleep(0)  # lets another thread run
            return hash(int(self))

        def __eq__(self, other):
            time.sleep(0)
            return int(self) == int(other)

    class Value(int):
        def __del__(self):
            time.sleep(0)

    recent = Recent(8)

    def churn(seed):
        for number in np.random.default_rng(seed).integers(24, size=200).tolist():
            assert recent.get(Key(number), functools.partial(Value, -number)) == -number
            recent.drop(Key(number + 1))

    at_once(churn, range(THREADS))
    assert len(recent._entries) <= 8


def test_threads_that_share_a_deferral_get_the_placeholders_of_one_thread(tmp_path):
    dataset = folder_of_pictures(tmp_path)

    def program(mapping):
        deferral = GpuDeferral(is_required=True, has_engines=True, refusal=None)

        def read(position):
            with BatchScope((1,), [position], [0], deferral):
                return dataset[position % len(dataset)]

        with BatchScope((1,), [], [-1], deferral):
            sealed, counts = deferral.seal(default_collate(list(mapping(read, range(64)))), np.zeros)
        return sealed.program, counts

    assert_same(program(at_once), program(map))
