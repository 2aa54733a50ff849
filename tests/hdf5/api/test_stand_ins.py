import errno
import gc
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import torch

import batchwell
from batchwell import hdf5
from testdata import hdf5 as files
from tests.hdf5.same import assert_same

DATA = files.numbers((50, 8, 6), "i4") * 5 - 100


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        data = file.create_dataset("scans/data", data=DATA, chunks=(20, 4, 4), compression="gzip")
        data.attrs["unit"], file.attrs["sizes"] = "mm", [1, 2]
        file["names"], file["pi"] = ["ann", "bö", "cy"], np.pi
        file["table"] = np.array([(1, 2.5), (3, 4.5)], [("a", "i2"), ("b", "f4")])
        file["soft"], file["refs"] = h5py.SoftLink("/scans"), np.array([data.ref], h5py.ref_dtype)
    return tmp_path / "a.h5"


class UsersDataset(torch.utils.data.Dataset):
    def __init__(self, path):
        self.data = hdf5.File(path, "r")["scans/data"]
        self.data[0]

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[[index, 0]][0]  # a list that h5py would refuse


def visited(file):
    seen = []
    file.visititems(lambda name, item: seen.append((name, isinstance(item, h5py.Dataset))))
    return seen


def read_directly(file):
    out = np.zeros((4, 8, 6), "f4")
    file["scans/data"].read_direct(out, np.s_[5:7], np.s_[1:3])
    return out


USES = [
    lambda f: (list(f), len(f), list(f.keys()), [name for name, _ in f["scans"].items()], f.mode, f.filename),
    lambda f: list(reversed(f)),
    lambda f: [name in f for name in ("scans/data", "/soft/data", "scans/none", "none/data")],
    lambda f: (
        f.get("none"),
        f.get("pi/none", 5),
        f.get("soft", getlink=True).path,
        f.get("pi", getclass=True),
    ),
    lambda f: (f["soft"]["data"].name, f["scans"]["/pi"][()], f["pi"][...], f["scans/data"].parent.name),
    lambda f: (dict(f.attrs), f["scans/data"].attrs["unit"], f["pi"].attrs.get("none"), "sizes" in f.attrs),
    lambda f: [
        getattr(f["scans/data"], name) for name in ("shape", "dtype", "chunks", "size", "compression")
    ],
    lambda f: (f["names"][1], f["names"].asstr()[1], f["names"].asstr()[:], np.asarray(f["names"].asstr())),
    lambda f: (np.asarray(f["scans/data"]), np.array(f["scans/data"], "f8"), list(f["scans/data"])),
    lambda f: (f["scans/data"].astype("u1")[3:9], f["scans/data"].astype("f4")[1, 2, 3]),
    lambda f: (f["scans/data"][DATA > 0], f["scans/data"][DATA[:, 0, 0] > 0], f["scans/data"][[]]),
    lambda f: (f["scans/data"][np.int8(3), ..., 1], f["scans/data"][7:3], f["scans/data"][range(2, 5)]),
    lambda f: (f["table"]["b"], f["table"].fields("a")[1], f["table"][0], f[f["refs"][0]][2]),
    visited,
    read_directly,
]


@pytest.mark.parametrize("use", USES)
def test_code_written_for_h5py_gives_the_same(path, use):
    with h5py.File(path, "r") as theirs, hdf5.File(path, "r", libver="latest", rdcc_nbytes=1 << 20) as ours:
        assert_same(use(ours), use(theirs))


@pytest.mark.parametrize("key", [50, -51, (0, 0, 0, 0), np.s_[::-1], None, 1.5, ([0], [1]), (..., ...), "x"])
def test_a_key_that_h5py_refuses_raises_the_same_kind_of_error(path, key):
    with h5py.File(path) as theirs, pytest.raises((IndexError, ValueError, TypeError)) as expected:
        theirs["scans/data"][key]
    with pytest.raises(expected.type):
        hdf5.File(path)["scans/data"][key]


@pytest.mark.parametrize(
    "use",
    [
        lambda f: f["far"]["/x"][()],
        lambda f: f["far"][f["far/refs"][0]][()],
        lambda f: f["far/refs"].file[f["far/refs"][0]][()],
        lambda f: f["far"].parent["x"][()],
        lambda f: (f["far/refs"].name, f["far/refs"].file.filename, f["x"].file.filename),
    ],
)
def test_behind_an_external_link_names_and_references_belong_to_the_other_file(tmp_path, use):
    with h5py.File(tmp_path / "far.h5", "w") as file:
        file["x"] = [1]
        file["group/refs"] = np.array([file["x"].ref], h5py.ref_dtype)
    with h5py.File(path := tmp_path / "near.h5", "w") as file:
        file["x"], file["far"] = [100], h5py.ExternalLink("far.h5", "group")
    with h5py.File(path) as theirs, hdf5.File(path) as ours:
        assert_same(use(ours), use(theirs))


@pytest.mark.parametrize("options", [{}, {"libver": "latest", "userblock_size": 512}])
def test_references_are_followed_without_a_search_for_each(tmp_path, monkeypatch, options):
    with h5py.File(path := tmp_path / "cells.mat", "w", **options) as file:
        cells = [file.create_dataset(f"#refs#/{number}", data=[number]).ref for number in range(20)]
        file["cells"] = np.array([*cells, file.ref, file["#refs#"].ref, h5py.Reference()], h5py.ref_dtype)
    monkeypatch.delattr(h5py.h5i, "get_name")  # HDF5's search through the whole file
    file = hdf5.File(path)
    *cells, root, group, null = file["cells"]
    assert [file[cell][0] for cell in cells] == list(range(20))
    assert (file[root].name, file[group].name) == ("/", "/#refs#")
    with pytest.raises(ValueError, match="null reference"):
        file[null]


def test_an_unknown_field_is_named_with_those_that_exist(path):
    with pytest.raises(ValueError, match=r"/table has no field 'c'\. It has: a, b"):
        hdf5.File(path)["table"].fields(["a", "c"])


def test_index_lists_may_fall_and_repeat(path):
    file = hdf5.File(path)
    assert_same(file["scans/data"][torch.tensor([9, 2, 9]), 1], DATA[[9, 2, 9], 1])
    assert_same(file["scans/data"][4, :, [5, 0, 5]], DATA[4][:, [5, 0, 5]])
    assert file["names"].asstr()[[2, 0, 2]].tolist() == ["cy", "ann", "cy"]
    assert file["table"].fields("a")[[1, 0, 1]].tolist() == [3, 1, 3]


def test_it_only_reads_and_only_while_open(path):
    with pytest.raises(ValueError, match="only reads"):
        hdf5.File(path, "a")
    with pytest.raises(FileNotFoundError):
        hdf5.File(path.with_name("missing.h5"))
    with hdf5.File(path) as file:
        data = file["scans/data"]
        with pytest.raises(TypeError, match="read-only"):
            data[0] = 1
        with pytest.raises(KeyError):
            file["none"]
    assert not file and not data
    for leftover in (data, pickle.loads(pickle.dumps(data))):
        with pytest.raises(ValueError, match="closed"):
            leftover[0]


def test_a_python_file_object_is_read_by_its_path(path):
    with path.open("rb") as raw:
        assert_same(pickle.loads(pickle.dumps(hdf5.File(raw)["scans"]))["data"][3], DATA[3])


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_users_dataset_crosses_into_workers(path, context):
    loader = batchwell.DataLoader(UsersDataset(path), 7, num_workers=1, multiprocessing_context=context)
    assert_same(torch.cat(list(loader)).numpy(), DATA)


def test_threads_share_one_file_while_others_open_and_close_it(path):
    shared = hdf5.File(path)

    def read(index):
        with hdf5.File(path) as own:
            return shared["scans/data"][index % 50] + own["scans/data"][index % 50], shared["names"][
                index % 3
            ]

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(read, range(500)))
    assert_same(results, [(2 * DATA[i % 50], ["ann", "bö", "cy"][i % 3].encode()) for i in range(500)])


@pytest.mark.parametrize("options", [{}, {"locking": False}, {"swmr": True}, {"mode": "r+"}])
def test_it_opens_beside_the_users_own_handle(path, options):
    with h5py.File(path, **options) as theirs:
        with hdf5.File(path) as ours:
            assert_same(ours["scans/data"][3], DATA[3])
            assert ours["names"][0] == b"ann"
        assert_same(hdf5.Rows(path, "scans/data")[4], DATA[4])
        assert_same(theirs["scans/data"][5], DATA[5])


def test_the_user_can_open_and_later_write_the_file(path):
    rows = hdf5.Rows(path, "scans/data")
    rows[0]
    h5py.File(path, locking=False).close()  # direct reads keep no h5py handle
    with hdf5.File(path) as ours:
        assert ours["names"][0] == b"ann"
        h5py.File(path).close()
        assert ours["names"][2] == b"cy"
    hdf5.Rows(path, "names")[0]
    gc.collect()
    with h5py.File(path, "r+") as file:
        file["pi"][()] = 3
    assert hdf5.File(path)["pi"][()] == 3


def test_a_file_system_without_locks(path, monkeypatch):
    real = h5py.File

    def file_on_lockless_mount(name, mode, locking=None, **options):
        if locking is not False:
            raise OSError(errno.ENOLCK, "Unable to synchronously open file (unable to lock file)")
        return real(name, mode, locking=locking, **options)

    monkeypatch.setattr(h5py, "File", file_on_lockless_mount)
    assert hdf5.File(path)["names"][0] == b"ann"


WRITER = """
import sys, h5py
with h5py.File(sys.argv[1], "w", libver="latest") as file:
    data = file.create_dataset("data", data=[1, 2], maxshape=(None,), chunks=(16,), compression="gzip")
    file.swmr_mode = True
    print(flush=True), input()
    data.resize((3,))
    data[2] = 3
    data.flush()
    print(flush=True), input()
"""


def test_a_file_that_is_being_appended_to(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path / "a.h5"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as writer:
        writer.stdout.readline()
        with pytest.raises(batchwell.DataError, match="open for writing"):
            hdf5.File(tmp_path / "a.h5")
        data = hdf5.File(tmp_path / "a.h5", swmr=True)["data"]
        assert data[:].tolist() == [1, 2]
        writer.stdin.write(b"\n")
        writer.stdout.readline()
        data.refresh()
        assert data[:].tolist() == [1, 2, 3]
        writer.stdin.write(b"\n")
