import os
import pickle
import subprocess
import sys
import textwrap

import h5py
import numpy as np
import pytest
import torch

import batchwell
from batchwell import DataError, hdf5
from testdata import hdf5 as files
from tests.hdf5.same import assert_batch_is_collated_samples, assert_same, batch_of

DATA, LABELS = files.numbers((40, 3, 5)), np.arange(40)


@pytest.fixture
def path(tmp_path):
    return files.write(tmp_path / "a.h5", {"data": DATA, "meta/label": LABELS})


def shards(folder, lengths, **options):
    ends = np.cumsum(lengths)
    for number, (length, end) in enumerate(zip(lengths, ends, strict=True)):
        part = {"data": DATA[end - length : end], "label": LABELS[end - length : end]}
        files.write(folder / f"part{number:03}.h5", part, **(options if length else {}))
    return str(folder / "part*.h5")


def test_fields_give_the_sample_its_form(path):
    assert_same(hdf5.Rows(path, "data")[3], DATA[3])
    assert_same(hdf5.Rows(path, ["data", "meta/label"])[-1], (DATA[-1], LABELS[-1]))
    assert_same(hdf5.Rows(path, {"x": "data", "y": "/meta/label"})[0], {"x": DATA[0], "y": LABELS[0]})
    assert hdf5.Rows(path, ["data", "meta/label"], transform=lambda sample: sample[1] * 2)[4] == 8
    with pytest.raises(IndexError):
        hdf5.Rows(path, "data")[40]


@pytest.mark.parametrize("form", [list, lambda names: {name: name for name in names}, lambda names: names[1]])
def test_big_endian_and_text_columns_collate(tmp_path, form):
    words = [f"wörd {number}" for number in range(40)]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["big"], file["fixed"] = DATA.astype(">f4"), np.array([word.encode() for word in words])
        file["free"], file["flag"], file["small"] = words, LABELS % 2 == 0, LABELS.astype(">u2")
    names = ["big", "free", "fixed", "flag", "small"]
    assert_same(
        hdf5.Rows(tmp_path / "a.h5", names)[7], (DATA[7], words[7], words[7], np.False_, np.uint16(7))
    )
    assert_batch_is_collated_samples(hdf5.Rows(tmp_path / "a.h5", form(names)), [9, 2, 9, 39])


def test_dtype_casts_all_fields_or_some(path):
    names = ["data", "meta/label"]
    assert_same(hdf5.Rows(path, names, dtype="f2")[1], (DATA[1].astype("f2"), np.float16(1)))
    rows = hdf5.Rows(path, names, dtype={"data": torch.uint8})
    assert_same(batch_of(rows, range(40)), [torch.tensor(DATA).byte(), torch.tensor(LABELS)])
    with pytest.raises(TypeError, match=r"not torch\.bfloat16; cast to that in a transform"):
        hdf5.Rows(path, names, dtype=torch.bfloat16)


def test_a_matlab_file_has_its_samples_on_the_last_axis(tmp_path):
    path = files.write(tmp_path / "a.mat", {"X": DATA.T, "y": LABELS[None]}, {"userblock_size": 512})
    batch = batch_of(hdf5.Rows(path, ["X", "y"], axis=-1), [5, 0, 5])
    assert_same(
        [part.numpy() for part in batch], [DATA.transpose(0, 2, 1)[[5, 0, 5]], LABELS[[5, 0, 5], None]]
    )


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_files_are_laid_end_to_end(tmp_path, options):
    rows = hdf5.Rows(shards(tmp_path, [7, 1, 20, 12], **options), ["data", "label"])
    order = [39, 0, 7, 8, 6, 39, 27, 28]
    assert_same(batch_of(rows, order), [torch.tensor(DATA[order]), torch.tensor(order)])
    assert_same(rows.__getitems__(order), [(DATA[index], LABELS[index]) for index in order])
    assert rows.sample_name(8) == f"{tmp_path}/part002.h5, row 0"


def test_a_file_may_be_empty_or_listed_twice(tmp_path):
    shards(tmp_path, [2, 0, 3])
    rows = hdf5.Rows([tmp_path / f"part00{number}.h5" for number in (2, 1, 0, 2)], "label")
    assert batch_of(rows, range(len(rows))).tolist() == [2, 3, 4, 0, 1, 2, 3, 4]


def test_samples_are_writable_and_private(tmp_path):
    rows = hdf5.Rows(files.write(tmp_path / "a.h5", {"d": DATA}, chunks=(40, 3, 5), compression="gzip"), "d")
    for _ in range(3):
        assert_same(sample := rows[1], DATA[1])
        sample[...] = -1


@pytest.mark.parametrize("loader", [torch.utils.data.DataLoader, batchwell.DataLoader])
def test_any_loader_delivers_every_row(tmp_path, loader):
    rows = hdf5.Rows(shards(tmp_path, [25, 15], chunks=True, compression="gzip"), ["data", "label"])
    rows[0]  # a read in the main process must not spoil the dataset
    batches = list(loader(rows, 16, shuffle=True, num_workers=2))
    data, labels = map(torch.cat, zip(*batches, strict=True))
    assert sorted(labels.tolist()) == list(range(40))
    assert_same(data.numpy(), DATA[labels])


@pytest.mark.parametrize("collate_fn", [None, np.stack])
def test_a_transform_gets_its_own_copy_and_its_own_generator(path, collate_fn):
    def jitter(sample):
        sample += batchwell.rng().integers(1000)
        return sample

    def stream(batch_size):
        rows = hdf5.Rows(path, "data", transform=jitter)
        loader = batchwell.DataLoader(rows, batch_size, sampler=[3, 3, 9, 3], seed=0, collate_fn=collate_fn)
        return np.concatenate(list(loader))

    assert_same(stream(4), stream(1))
    assert not np.ptp(stream(4) - DATA[[3, 3, 9, 3]], axis=(1, 2)).any()


def test_a_subclass_is_not_bypassed(path):
    class Negated(hdf5.Rows):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    for loader in (torch.utils.data.DataLoader, batchwell.DataLoader):
        assert next(iter(loader(Negated(path, "meta/label"), 3))).tolist() == [0, -1, -2]


def test_a_pickle_is_usable_after_the_working_folder_changes(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    stored = pickle.dumps(hdf5.Rows("a.h5", "data"))
    monkeypatch.chdir("/")
    assert_same(pickle.loads(stored)[2], DATA[2])


@pytest.mark.parametrize("no_mmap", ["0", "1"])
def test_there_may_be_more_files_than_descriptors(tmp_path, no_mmap):
    with h5py.File(tmp_path / "0.h5", "w") as file:
        file["plain"], file["text"] = np.arange(3), ["a", "b", "c"]
        file.create_dataset("packed", data=np.arange(3), compression="gzip")
    for number in range(1, 100):
        (tmp_path / f"{number}.h5").write_bytes((tmp_path / "0.h5").read_bytes())
    script = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        from batchwell import hdf5
        from tests.hdf5.same import batch_of
        plain, packed, text = batch_of(hdf5.Rows("{tmp_path}/*.h5", ["plain", "packed", "text"]), range(300))
        assert plain.tolist() == packed.tolist() == [0, 1, 2] * 100 and "".join(text) == "abc" * 100
    """
    environment = {**os.environ, "BATCHWELL_NO_MMAP": no_mmap}
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, env=environment)


def test_the_index_is_made_once_and_again_when_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE", str(tmp_path / "cache"))
    pattern = shards(tmp_path, [10, 30], compression="gzip")
    hdf5.Rows(pattern, "label")
    with monkeypatch.context() as without_h5py:
        without_h5py.delattr(h5py, "File")
        assert batch_of(hdf5.Rows(pattern, "label"), range(40)).tolist() == list(range(40))
    files.write(tmp_path / "part001.h5", {"label": [-1]})
    assert list(hdf5.Rows(pattern, "label")) == [*range(10), -1]


def test_a_damaged_or_unwritable_index_costs_only_time(path, tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE", str(tmp_path / "cache"))
    hdf5.Rows(path, "data")
    (index,) = (tmp_path / "cache/hdf5-index").iterdir()
    intact = index.read_bytes()
    for place in range(0, len(intact), 7):
        index.write_bytes(intact[:place] + bytes([intact[place] ^ 8]) + intact[place + 1 :])
        assert_same(hdf5.Rows(path, "data")[5], DATA[5])
    monkeypatch.setenv("BATCHWELL_CACHE", str(path / "not a folder"))
    assert_same(hdf5.Rows(path, "data")[5], DATA[5])


def test_fields_that_cannot_be_rows_are_refused(path, tmp_path):
    with h5py.File(path, "a") as file:
        file["short"], file["scalar"] = LABELS[:39], 1
    for fields, options, message in [
        ("label", {}, "a.h5: there is no dataset 'label'. Its datasets are: data, meta/label, scalar, short"),
        ("meta", {}, "a.h5: 'meta' is not a dataset"),
        (["data", "short"], {}, "a.h5: the fields differ in length: data has 40 rows, short has 39 rows"),
        ("scalar", {}, "a.h5: /scalar: a scalar has no rows"),
        ("short", {"axis": 1}, r"a.h5: /short: its shape \(39,\) has no axis 1"),
    ]:
        with pytest.raises(DataError, match=message):
            hdf5.Rows(path, fields, **options)
    other = files.write(tmp_path / "b.h5", {"data": DATA[:, :2]})
    with pytest.raises(DataError, match=r"b.h5: /data: rows of float32 \(2, 5\) differ"):
        hdf5.Rows([path, other], "data")
    sizes = batchwell.DataLoader(hdf5.Rows([path, other], "data", transform=np.size), 2, sampler=[0, 40])
    assert next(iter(sizes)).tolist() == [15, 10]
