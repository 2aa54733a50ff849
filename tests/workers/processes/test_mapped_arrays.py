"""Memory-mapped arrays reach spawned workers by path."""

import os
import pickle
import warnings

import numpy as np
import pytest
import torch

from batchwell import DataError, DataLoader
from batchwell.workers.processes.shipment import Shipment
from tests.support import assert_same

VALUES = np.arange(1 << 18, dtype=np.int32).reshape(-1, 64)


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "values.npy", VALUES)
    return tmp_path / "values.npy"


def shipped(content):
    """The bytes that travel, and a function that unpacks them as a worker does."""
    shipment = Shipment(content)
    delivery, arguments = shipment.__reduce__()
    return os.fstat(shipment._file.fd).st_size, delivery(*arguments).open


def as_tensor(array):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is read-only
        return torch.from_numpy(array)


VIEWS = [
    lambda array: array,
    lambda array: array[100:, 3],
    lambda array: array[::-3, ::-1].T,
    lambda array: np.asarray(array)[7:].view(np.uint8),
    lambda array: array.view([("a", "<i2"), ("b", ">i2")])["b"],
    lambda array: np.lib.stride_tricks.sliding_window_view(array[:, 0], 5),
    lambda array: np.memmap(array.filename, np.int32, array.mode, offset=8196),
    lambda array: as_tensor(array[9:])[::2, 1:],
]


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_every_view_travels_without_its_bytes(path, mode):
    array = np.load(path, mmap_mode=mode)
    views = [view(array) for view in VIEWS]
    size, unpack = shipped(views)
    arrived = unpack()
    assert size < 5000
    assert_same(arrived, views)
    for there, here in zip(arrived[:-1], views[:-1], strict=True):
        assert (there.strides, there.flags.writeable) == (here.strides, here.flags.writeable)
    assert (arrived[0].filename, arrived[0].offset, arrived[0].mode) == (array.filename, array.offset, mode)
    assert np.shares_memory(arrived[0], arrived[1])
    assert_same(pickle.loads(pickle.dumps(arrived[1])), views[1])


def test_a_file_that_was_mapped_for_writing_is_neither_emptied_nor_written_to(tmp_path):
    array = np.memmap(tmp_path / "new.bin", np.int32, "w+", shape=VALUES.shape)
    array[:] = VALUES
    size, unpack = shipped(array)
    arrived = unpack()
    assert size < 1000
    assert np.array_equal(arrived, VALUES)
    arrived[0, 0] = -1
    arrived.flush()
    assert np.array_equal(np.fromfile(tmp_path / "new.bin", np.int32), VALUES.ravel())


def test_changes_in_copy_on_write_mode_arrive_and_never_reach_the_file(path):
    array = np.load(path, mmap_mode="c")
    shipped(array)[1]()[0, 0] = -2
    array[2000, 1] = -1
    assert_same(shipped(array)[1](), array)
    assert np.array_equal(np.load(path), VALUES)


def test_a_copy_of_a_mapped_array_is_not_taken_for_the_file(path):
    changed = np.load(path, mmap_mode="r").copy()
    changed[0] = -1
    assert_same(shipped(changed)[1](), changed)


def replace(path):
    np.save(path.with_name("other.npy"), -VALUES)
    path.with_name("other.npy").replace(path)


@pytest.mark.parametrize("change", [os.remove, replace])
def test_a_file_that_has_left_its_path_is_copied_or_else_named(path, change):
    array = np.load(path, mmap_mode="r")
    _, unpack_late = shipped(array)
    change(path)
    assert np.array_equal(shipped(array)[1](), VALUES)
    with pytest.raises(DataError, match=r"values\.npy.*before this worker could map it"):
        unpack_late()


class Mapped:
    def __init__(self, path):
        self.array = np.load(path, mmap_mode="r")[::-1]
        self.tensor = as_tensor(np.load(path, mmap_mode="c"))

    def __len__(self):
        return 4

    def __getitem__(self, index):
        with open("/proc/self/maps") as maps:
            return self.array[index].copy(), self.tensor[index], maps.read().count("renamed.npy")


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_map_a_file_that_was_opened_by_a_relative_path_and_renamed(path, monkeypatch, method):
    monkeypatch.chdir(path.parent)
    dataset = Mapped(path.name)
    monkeypatch.undo()
    path.rename(path.with_name("renamed.npy"))
    ((rows, tensors, mappings),) = DataLoader(dataset, 4, num_workers=1, multiprocessing_context=method)
    assert np.array_equal(rows, VALUES[::-1][:4])
    assert np.array_equal(tensors, VALUES[:4])
    assert mappings.tolist() == [2] * 4
