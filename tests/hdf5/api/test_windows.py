"""`Rows(window=, stride=)` gives slices of all files laid end to end."""

import random

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from batchwell import BatchwellWarning, DataError, DataLoader, hdf5
from batchwell.base.source import BatchRequest
from batchwell.hdf5.api import rows as rows_module
from testdata.hdf5 import write


@pytest.mark.parametrize("seed", range(30))
def test_windows_are_slices_that_run_across_files(tmp_path, seed, monkeypatch):
    choices = random.Random(seed)
    monkeypatch.setattr(rows_module, "_LONG_WINDOW", choices.choice([1, 99]))
    window, stride, axis = choices.choice([1, 2, 7]), choices.choice([1, 3, 9]), choices.choice([0, 0, -1])
    counts = [*choices.choices([0, 1, 2, 10], k=choices.choice([0, 4])), 12]
    x = np.arange(sum(counts) * 6, dtype=">i4").reshape(-1, 2, 3)
    y, names = np.arange(len(x)) / 2, [f"step {row}" for row in range(len(x))]
    for number, rows in enumerate(np.split(np.arange(len(x)), np.cumsum(counts)[:-1])):
        options = (
            choices.choice([{}, {"chunks": (1, 2, 1)}, {"compression": "gzip"}]) if len(rows) > 1 else {}
        )
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file.create_dataset("x", data=np.moveaxis(x[rows], 0, axis), **options)
            file["y"], file["name"] = y[rows], np.array(names, "S")[rows]
    source = hdf5.Rows(tmp_path / "*.h5", ["x", "y", "name"], {"x": axis}, window=window, stride=stride)
    spans = [slice(start, start + window) for start in range(0, len(x) - window + 1, stride)]
    expected = [(x[span].astype("i4"), y[span], names[span]) for span in spans]
    np.testing.assert_equal(list(source), expected)
    indices = choices.choices(range(len(spans)), k=9)
    np.testing.assert_equal(source.__getitems__(indices), [expected[index] for index in indices])
    ours = source.read_batch(BatchRequest(np.array(indices)))
    theirs = default_collate([expected[index] for index in indices])
    torch.testing.assert_close(ours[:2], theirs[:2], rtol=0, atol=0)
    assert ours[2] == theirs[2]
    assert sorted(DataLoader(source, shuffle="blocks").sampler) == list(range(len(spans)))


def test_windows_stay_within_the_parts_of_a_concatenation_and_are_named_by_their_first_row(tmp_path):
    paths = [write(tmp_path / f"{start}.h5", {"x": np.arange(start, start + 4)}) for start in (0, 4)]
    apart = torch.utils.data.ConcatDataset([hdf5.Rows(path, "x", window=3) for path in paths])
    assert next(iter(DataLoader(apart, 4))).tolist() == [[0, 1, 2], [1, 2, 3], [4, 5, 6], [5, 6, 7]]
    summed = hdf5.Rows(paths, {"x": "x"}, transform={"x": np.sum}, window=2, stride=3)
    assert next(iter(DataLoader(summed, 4, num_workers=1)))["x"].tolist() == [1, 7, 13]
    assert summed.sample_name(2) == f"{paths[1]}, row 2"


def test_records_are_stacked(tmp_path):
    records = np.array([(row, row / 2) for row in range(5)], [("a", "i2"), ("b", "f4")])
    source = hdf5.Rows(write(tmp_path / "a.h5", {"x": records}), "x", window=3)
    np.testing.assert_array_equal(source[1], records[1:4], strict=True)


def test_what_cannot_make_windows_is_named(tmp_path):
    paths = [write(tmp_path / f"day{day}.h5", {"x": np.ones((2, day))}) for day in (2, 10)]
    for options, message in [
        ({"window": 0}, "window must be"),
        ({"window": 2, "stride": 1.5}, "stride must be"),
        ({"stride": 2}, "stride needs window"),
    ]:
        with pytest.raises(ValueError, match=message):
            hdf5.Rows(paths[0], "x", **options)
    with pytest.raises(DataError, match="window is 3, but all files have 2 rows"):
        hdf5.Rows(paths[0], "x", window=3)
    with (
        pytest.warns(BatchwellWarning, match="day10.h5 comes before .*day2.h5"),
        pytest.raises(DataError, match="A window needs rows of one form"),
    ):
        hdf5.Rows(tmp_path / "day*.h5", "x", window=2, transform=np.sum)
