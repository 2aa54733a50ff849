"""Datasets as people write them today work unchanged."""

import gzip
import multiprocessing
import pickle
import tarfile
import zipfile

import h5py
import hdf5plugin
import lmdb
import numpy as np
import pytest
import torch

from batchwell import BatchwellWarning, DataLoader
from tests.support import run_python, write_script

COUNT = 400
ROWS = np.random.default_rng(0).integers(0, 9, (COUNT, 3000), np.uint8)


class Holder(torch.utils.data.Dataset):
    def __init__(self, handle, read):
        self.handle, self.read = handle, read

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return np.frombuffer(bytes(self.read(self.handle, index)), np.uint8).copy()


def read_at(file, index):
    file.seek(index * ROWS.shape[1])
    return file.read(ROWS.shape[1])


def read_record(environment, index):
    with environment.begin() as transaction:
        return transaction.get(b"%d" % index)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("handles")
    with h5py.File(folder / "rows.h5", "w") as file:
        file.create_dataset("group/rows", data=ROWS, chunks=(1, 3000), compression="gzip")
        file.create_dataset("blosc", data=ROWS, chunks=(1, 3000), **hdf5plugin.Blosc("zstd"))
    (folder / "rows.bin").write_bytes(ROWS.tobytes())
    (folder / "rows.gz").write_bytes(gzip.compress(ROWS[:1].tobytes()))
    np.savez(folder / "rows.npz", **{str(index): row for index, row in enumerate(ROWS)})
    with tarfile.open(folder / "rows.tar", "w") as archive, open(folder / "rows.bin", "rb") as source:
        for index in range(COUNT):
            member = tarfile.TarInfo(str(index))
            member.size = ROWS.shape[1]
            archive.addfile(member, source)
    with lmdb.open(str(folder / "db"), 1 << 26) as environment, environment.begin(write=True) as transaction:
        for index, row in enumerate(ROWS):
            transaction.put(b"%d" % index, row.tobytes())
    return folder


def holders(folder):
    opened = lambda name: open(folder / name, "rb")  # noqa: E731, SIM115
    return {
        "h5py file": Holder(h5py.File(folder / "rows.h5"), lambda file, i: file["blosc"][i]),
        "h5py group": Holder(h5py.File(folder / "rows.h5")["group"], lambda group, i: group["rows"][i]),
        "h5py file object": Holder(h5py.File(opened("rows.h5"))["group/rows"], lambda rows, i: rows[i]),
        "h5py stdio": Holder(
            h5py.File(folder / "rows.h5", driver="stdio")["group/rows"], lambda rows, i: rows[i]
        ),
        "plain": Holder(opened("rows.bin"), read_at),
        "gzip": Holder(gzip.GzipFile(folder / "rows.gz"), lambda file, i: read_at(file, 0) and ROWS[i]),
        "npz": Holder(np.load(folder / "rows.npz"), lambda arrays, i: arrays[str(i)]),
        "zip": Holder(
            zipfile.ZipFile(folder / "rows.npz"), lambda archive, i: archive.read(f"{i}.npy")[-3000:]
        ),
        "tar": Holder(
            tarfile.TarFile(folder / "rows.tar"), lambda archive, i: archive.extractfile(str(i)).read()
        ),
        "lmdb": Holder(lmdb.open(str(folder / "db"), readonly=True, lock=False), read_record),
    }


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_handles_opened_in_init_give_right_data(files, method):
    datasets = holders(files)

    class Local(torch.utils.data.StackDataset):
        pass

    loader = DataLoader(Local(**datasets), 4, num_workers=2, multiprocessing_context=method)
    batches = list(loader)
    datasets["lmdb"].handle.close()
    for name in datasets:
        assert np.array_equal(torch.cat([batch[name] for batch in batches]), ROWS), name


def test_each_worker_finds_an_inherited_file_where_it_was_left(files):
    with open(files / "rows.bin", "rb", buffering=0) as file:
        file.seek(3000)
        batches = iter(DataLoader(Holder(file, lambda file, i: file.read(3000)), None, num_workers=2))
        file.seek(0)
        assert np.array_equal([next(batches) for _ in range(4)], ROWS[[1, 1, 2, 2]])
        assert file.tell() == 0


def test_a_handle_open_for_writing_is_flagged_and_not_damaged(tmp_path):
    with h5py.File(tmp_path / "live.h5", "w") as file:
        dataset = Holder(file.create_dataset("rows", data=ROWS, chunks=(1, 3000)), lambda rows, i: rows[i])
        file.flush()
        with pytest.warns(BatchwellWarning, match="dataset.handle is an HDF5 file open for writing"):
            assert np.array_equal(torch.cat(list(DataLoader(dataset, 50, num_workers=2))), ROWS)
        with pytest.raises(pickle.PicklingError, match="open for writing"):
            iter(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))
        before = (tmp_path / "live.h5").read_bytes()
        dataset.read = lambda rows, i: (rows.__setitem__(i, 0), rows.file.flush(), rows[i])[2]
        with pytest.warns(BatchwellWarning), pytest.raises((OSError, RuntimeError)):
            list(DataLoader(dataset, num_workers=1))
        assert (tmp_path / "live.h5").read_bytes() == before


@pytest.mark.filterwarnings("ignore::batchwell.BatchwellWarning")
@pytest.mark.parametrize("lazily", [False, True])
def test_lmdb_gives_right_data_or_says_what_to_change(files, lazily):
    with lmdb.open(str(files / "db")) as environment:
        reopen = lambda _, i: read_record(lmdb.open(str(files / "db"), readonly=True), i)  # noqa: E731
        dataset = Holder(environment, reopen if lazily else read_record)
        try:
            assert np.array_equal(torch.cat(list(DataLoader(dataset, 4, num_workers=2))), ROWS)
        except lmdb.Error as error:
            assert "readonly=True, lock=False" in str(error)


def test_thread_pools_neither_freeze_nor_oversubscribe(tmp_path):
    pytest.importorskip("cv2")
    code = """
        import cv2, numpy as np, threadpoolctl, torch, batchwell

        class Busy:
            def __len__(self): return 4
            def __getitem__(self, index):
                cv2.GaussianBlur(np.zeros((1500, 1500), np.uint8), (9, 9), 0)
                np.ones((400, 400)) @ np.ones((400, 400)); torch.ones(400, 400) @ torch.ones(400, 400)
                pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
                return max(cv2.getNumThreads(), torch.get_num_threads(), *pools)

        cv2.setNumThreads(4); torch.set_num_threads(4)
        print(Busy()[0], *batchwell.DataLoader(Busy(), None, num_workers=2, timeout=60), cv2.getNumThreads())
    """
    assert run_python(write_script(tmp_path, code)).stdout.split() == ["4", "1", "1", "1", "1", "4"]


def test_under_spawn_shared_things_stay_shared_and_script_classes_cross(tmp_path):
    code = """
        import dataclasses, multiprocessing, os, sys, torch, batchwell
        from tests.support import first_time

        if __name__ == "__main__":
            @dataclasses.dataclass
            class Sample:
                values: tuple

            class Shared:
                def __len__(self): return 2
                def __getitem__(self, index):
                    if first_time(self.folder): os._exit(1)
                    return Sample((self.value.value, self.tensor.item(), self.names[1], self.scale(index)))

            torch.multiprocessing.set_sharing_strategy(sys.argv[1])
            dataset = Shared()
            dataset.value = multiprocessing.get_context("spawn").Value("i")
            dataset.tensor = torch.zeros(1).share_memory_()
            dataset.names = batchwell.SharedList("ab")
            dataset.scale, dataset.folder = lambda x: 2 * x, sys.path[0]
            loader = batchwell.DataLoader(
                dataset, None, num_workers=1, persistent_workers=True, multiprocessing_context="spawn"
            )
            assert list(loader)[1] == Sample((0, 0.0, "b", 2))
            dataset.value.value, dataset.tensor[0] = 5, 7
            assert list(loader)[1] == Sample((5, 7.0, "b", 2))
    """
    run_python(write_script(tmp_path, code), "file_system")


def test_a_manager_proxy_works_from_all_workers():
    with multiprocessing.Manager() as manager:
        shared = manager.dict({index: index for index in range(COUNT)})
        dataset = Holder(shared, lambda table, i: ROWS[table[i]])
        dataset[0]
        assert np.array_equal(torch.cat(list(DataLoader(dataset, 4, num_workers=2))), ROWS)
