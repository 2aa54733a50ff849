"""`arrays.Rows` gives what `numpy.load` gives."""

import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from batchwell import BatchwellWarning, DataError, DataLoader, arrays, rng
from batchwell.arrays import stored_array
from batchwell.base.source import BatchRequest
from tests.support import assert_same


def saved(path, values, version=None):
    with open(path, "wb") as file:
        np.lib.format.write_array(file, np.asanyarray(values), version)
    return path


def batch_of(source, indices):
    return source.read_batch(BatchRequest(np.array(indices)))


@pytest.mark.parametrize("seed", range(40))
def test_any_type_shape_byte_order_and_layout_reads_as_numpy_loads_it(tmp_path, seed, monkeypatch):
    choices = random.Random(seed)
    monkeypatch.setattr(stored_array, "_MOST_PIECES", choices.choice([5, 1000]))
    kind = choices.choice(["?", "u1", "i2", "i4", "i8", "f2", "f4", "f8", "c8"])
    shape = choices.choice([(), (1,), (5,), (2, 3, 4), (0, 2), (17000,)])
    forms = [(choices.choice("<>"), choices.choice("CF")) for _ in range(choices.choice([1, 1, 3]))]
    paths = []
    for number in range(choices.choice([1, 4])):
        values = np.random.default_rng([seed, number]).integers(0, 99, (choices.randint(1, 9), *shape))
        byte_order, layout = choices.choice(forms)
        values = values.astype(byte_order + kind, order=layout)
        paths.append(saved(tmp_path / f"{number}.npy", values, (choices.randint(1, 3), 0)))
    expected = np.concatenate(list(map(np.load, paths))).astype(kind)
    rows = arrays.Rows(tmp_path / "*.npy")
    assert len(rows) == len(expected)
    for index in range(-1, len(rows)):
        np.testing.assert_array_equal(rows[index], expected[index], strict=True)
    for count in (1, 3, 20):
        indices = choices.choices(range(len(rows)), k=count)
        np.testing.assert_array_equal(batch_of(rows, indices).numpy(), expected[indices], strict=True)
    with pytest.raises(IndexError):
        rows[len(rows)]


def test_fields_may_be_split_differently_and_each_has_its_transform(tmp_path):
    x, names = np.arange(40.0).reshape(10, 4), np.array(["é" * count for count in range(10)])
    saved(tmp_path / "x0.npy", x[:3]), saved(tmp_path / "x1.npy", []), saved(tmp_path / "x2.npy", x[3:])
    saved(tmp_path / "n0.npy", names[:6].astype(">U5")), saved(tmp_path / "n1.npy", names[6:])
    paths = {"x": tmp_path / "x*.npy", "name": tmp_path / "n*.npy", 7: saved(tmp_path / "y.npy", range(10))}
    for transform, factor in ((None, 1), ({"x": np.negative}, -1)):
        rows = arrays.Rows(paths, transform)
        (batch,) = DataLoader(rows, 10, shuffle=True, seed=0, num_workers=1)
        assert torch.equal(batch["x"], torch.from_numpy(factor * x[batch[7]]))
        assert (
            batch["name"]
            == names[batch[7]].tolist()
            == default_collate([rows[at] for at in batch[7]])["name"]
        )
    assert arrays.Rows(paths, lambda sample: sample["name"] + "!")[2] == "éé!"
    assert rows.sample_name(4) == f"{tmp_path / 'x2.npy'}, row 1"


@pytest.mark.filterwarnings("ignore:Stored array in format")
def test_records_times_and_long_headers_read(tmp_path):
    records = np.zeros(3, [("温度", ">f4", (2,)), *((f"field{number}", ">i2") for number in range(900))])
    records["温度"], records["field7"] = 1.5, [1, 2, 3]
    sample = arrays.Rows(saved(tmp_path / "a.npy", records))[2]
    assert sample["温度"].tolist() == [1.5, 1.5] and sample["field7"] == 3 and sample.dtype.isnative
    days = np.arange("2020-01-01", "2020-02-01", dtype="datetime64[D]")
    rows = arrays.Rows(saved(tmp_path / "b.npy", days))
    assert [rows[3], *rows._columns_of(np.arange(31))[0]] == [days[3], *days]


def test_a_transform_draws_and_fails_as_it_does_sample_by_sample(tmp_path):
    def noisy(row):
        if row[0] == 6:
            raise ValueError("bad row")
        return {"x": row + rng().random(), "name": str(row[0])}

    rows = arrays.Rows(saved(tmp_path / "a.npy", np.arange(20.0).reshape(10, 2)), noisy)
    with pytest.warns(BatchwellWarning, match="a.npy, row 3"):
        ours, singly = (
            list(DataLoader(rows, 4, True, seed=0, on_error="skip", collate_fn=collate))
            for collate in (None, lambda samples: default_collate(samples))
        )
    assert_same(ours, singly)


def test_samples_alias_nothing(tmp_path):
    rows = arrays.Rows(saved(tmp_path / "a.npy", np.ones((4, 2))))
    rows[0][:] = 0
    assert rows[0].tolist() == [1, 1] == np.load(tmp_path / "a.npy")[0].tolist()


def test_unlike_files_and_fields_are_named_and_a_transform_may_make_them_alike(tmp_path):
    paths = [saved(tmp_path / "a.npy", np.ones((2, 3))), saved(tmp_path / "b.npy", np.ones((2, 5)))]
    with pytest.raises(DataError, match=r"b.npy: rows of float64 \(5,\) differ from .*a.npy"):
        arrays.Rows({"x": paths, "y": paths}, {"x": np.sum})
    assert next(iter(DataLoader(arrays.Rows(paths, np.sum), 4))).tolist() == [3, 3, 5, 5]
    with pytest.raises(DataError, match="x has 4 rows, y has 2 rows"):
        arrays.Rows({"x": paths, "y": paths[0]})


def test_fields_whose_files_sort_differently_get_a_warning(tmp_path, recwarn):
    for name in ("x2", "x10", "y02", "y10", "z2", "z10"):
        saved(tmp_path / f"{name}.npy", [0])
    arrays.Rows({name: tmp_path / f"{name}*.npy" for name in "xz"})
    assert not recwarn
    with pytest.warns(BatchwellWarning, match="x10.npy comes before .*x2.npy"):
        arrays.Rows({name: tmp_path / f"{name}*.npy" for name in "xy"})


def rewritten(change):
    def write(path):
        path.write_bytes(change(saved(path, np.ones((20, 3))).read_bytes()))

    return write


def savez(path):
    with path.open("wb") as file:
        np.savez(file, x=[1])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "no such file"),
        (os.mkdir, "a folder"),
        (savez, "zip archive"),
        (lambda path: saved(path, np.array([{}, []], object)), "pickled Python objects"),
        (lambda path: saved(path, 5), "a scalar has no rows"),
        (rewritten(lambda data: b""), "not an .npy file"),
        (rewritten(lambda data: data[:-1]), "truncated"),
        (rewritten(lambda data: data[:50]), "header is damaged"),
        (rewritten(lambda data: data.replace(b"(20,", b"(-2,")), "header is damaged"),
        (rewritten(lambda data: data.replace(b"NUMPY\1", b"NUMPY\7")), "no version 7"),
    ],
)
def test_what_is_not_an_array_is_refused_by_name(tmp_path, write, message):
    write(tmp_path / "a.npy")
    with pytest.raises(DataError, match=f"a.npy: .*{message}"):
        arrays.Rows(tmp_path / "a.npy")


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_header_gives_only_clear_errors(tmp_path):
    choices, path = random.Random(0), saved(tmp_path / "a.npy", np.ones((20, 3)))
    whole = path.read_bytes()
    for _ in range(100):
        data = bytearray(whole)
        data[choices.randrange(6, 75)] = choices.choice(b"\0\1\xff(){}',:09LUOV \n")
        path.write_bytes(data)
        os.utime(path, (0, 0))  # a file that was written just now is waited for
        try:
            list(arrays.Rows(path))
        except DataError as error:
            assert "a.npy" in str(error)


def test_a_second_array_in_the_file_gets_a_warning(tmp_path):
    rewritten(lambda data: data * 2)(tmp_path / "a.npy")
    with pytest.warns(BatchwellWarning, match="only its first array"):
        assert len(arrays.Rows(tmp_path / "a.npy")) == 20


@pytest.mark.parametrize("files", [1, 2])
@pytest.mark.parametrize("layout", "CF")
def test_a_file_that_shrinks_while_it_is_mapped_gives_an_error_and_no_sigbus(tmp_path, files, layout):
    paths = [saved(tmp_path / f"{number}.npy", np.ones((999, 64), order=layout)) for number in range(files)]
    rows, indices = arrays.Rows(paths), range(0, 999 * files, 37)
    assert batch_of(rows, indices).all()
    os.truncate(paths[-1], 4096)
    with pytest.raises(DataError, match=f"{files - 1}.npy: .*truncated"):
        batch_of(rows, indices)


@pytest.mark.parametrize(
    ("descr", "shape"),
    [
        ("S0", (2,)),
        ("(2,)i2", (2,)),
        ((), (2,)),
        ("i2", (2, True)),
        ("i2", (2**70, 0)),
        ("i2", (2, 0, 2**62)),
    ],
)
def test_a_header_that_no_array_has_is_refused(tmp_path, descr, shape):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
        file.write(bytes(8))
    with pytest.raises(DataError, match=r"a\.npy: its header is damaged"):
        arrays.Rows(tmp_path / "a.npy")
