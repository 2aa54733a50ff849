import pickle

import h5py
import numpy as np
import pytest

import batchwell
from batchwell import DataError, hdf5
from testdata import hdf5 as files
from tests.hdf5.same import assert_batch_is_collated_samples, assert_same, batch_of


@pytest.mark.parametrize("track_order", [False, True])
def test_keys_come_in_h5pys_order_and_shapes_may_differ(tmp_path, track_order):
    arrays = {key: files.numbers((len(key), 7), ">f8", len(key)) for key in ("zebra", "10", "9", "äpfel2")}
    path = files.write(tmp_path / "a.h5", arrays, {"track_order": track_order}, compression="gzip")
    store = pickle.loads(pickle.dumps(hdf5.Keyed(path, dtype=np.uint16)))
    expected = list(arrays) if track_order else sorted(arrays)
    assert store.keys() == list(hdf5.File(path)) == expected
    with h5py.File(path) as file:
        assert list(file["/"]) == expected  # h5py 3.11 sorts by name if `file` itself is asked
    for index, key in enumerate(store.keys()):
        assert_same([store[index], store[key]], [arrays[key].astype(np.uint16)] * 2)
        assert key in store and store.keys().index(key) == index
        assert store.sample_name(index) == f"{path}, key {key}"
    assert batch_of(store, [0, 1]) is None
    assert_batch_is_collated_samples(store, [2, 2])
    with pytest.raises(KeyError, match="no key 'yak'"):
        store["yak"]
    with pytest.raises(IndexError):
        store[4]


@pytest.mark.parametrize("dtype", [None, "f2"])
def test_many_small_arrays_are_read_together(tmp_path, dtype):
    values = files.numbers((30, 5), ">i4")
    path = files.write(tmp_path / "a.h5", {f"{number:02}": row for number, row in enumerate(values)})
    order = [*range(29, 0, -2), 29]
    assert_same(batch_of(hdf5.Keyed(path, dtype=dtype), order).numpy(), values[order].astype(dtype or "i4"))


def test_dtype_casts_numbers_of_variable_length(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        tokens = file.create_dataset("tokens", (2,), h5py.vlen_dtype("i4"))
        tokens[0], tokens[1] = [1, 2], [3]
    expected = [np.array([1, 2], "f4"), np.array([3], "f4")]
    assert_same(list(hdf5.Keyed(tmp_path / "a.h5", dtype="f4")["tokens"]), expected)
    assert_same(list(hdf5.Rows(tmp_path / "a.h5", "tokens", dtype="f4")), expected)


def test_a_group_is_a_dict(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(3):
            clip = file.create_group(f"train/clip{number}")
            clip["rgb"], clip["label"], clip["deep/flow"] = files.numbers((2, 3), seed=number), number, [1.5]
            clip["back"], clip.attrs["fps"] = file["train"], 25 + number
            file[f"texts/{number}/caption"] = f"nº {number}"
    store = hdf5.Keyed(tmp_path / "a.h5", "train")
    expected = {"deep": {"flow": np.array([1.5])}, "label": np.int64(1), "rgb": files.numbers((2, 3), seed=1)}
    assert_same(store["clip1"], expected)
    assert store.attrs("clip2") == store.attrs(2) == {"fps": 27}
    assert_batch_is_collated_samples(store, [2, 0])
    assert next(iter(batchwell.DataLoader(hdf5.Keyed(tmp_path / "a.h5", "texts"), 2))) == {
        "caption": ["nº 0", "nº 1"]
    }
    with pytest.raises(DataError, match=r"there is no group '/test'\. Its groups are: /, texts"):
        hdf5.Keyed(tmp_path / "a.h5", "test")


@pytest.mark.parametrize("path", files.third_party_files(), ids=lambda path: path.name)
def test_numbers_in_real_files_are_h5pys(path):
    try:
        theirs = h5py.File(path)
    except OSError:
        pytest.skip("h5py cannot open it")
    with theirs:
        store = hdf5.Keyed(path)
        assert store.keys() == [key for key in theirs if not isinstance(theirs.get(key), h5py.Datatype)]
        for key in store.keys():  # noqa: SIM118
            if isinstance(item := theirs.get(key), h5py.Dataset) and item.dtype.kind in "biufc":
                assert_same(store[key], item[()], types=False)


def test_spawned_workers_map_one_index_and_do_not_copy_it(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(1000):
            file[f"{number:0200}"] = [number]
    loader = batchwell.DataLoader(
        hdf5.Keyed(tmp_path / "a.h5", transform=with_mappings),
        sampler=[999],
        num_workers=1,
        multiprocessing_context="spawn",
    )
    ((value, mappings),) = loader
    assert value.item() == 999 and "batchwell-index" in mappings[0]


def with_mappings(sample):
    with open("/proc/self/maps") as maps:
        return sample, maps.read()
