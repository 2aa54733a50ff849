"""Which datasets a copy lays out anew. The command's own tests check the copy."""

import h5py
import pytest

from batchwell import DataError
from batchwell.hdf5.tools.rechunk import rechunk
from testdata import hdf5 as files
from tests.hdf5.same import assert_same

VALUES = files.numbers((8, 300))


@pytest.fixture
def source(tmp_path):
    files.write(tmp_path / "far.h5", {"data": VALUES})
    with h5py.File(tmp_path / "src.h5", "w") as file:
        file["hard"] = file.create_dataset("data", data=VALUES, chunks=(8, 10), compression="gzip")
        file["soft"], file["far"], file["pi"] = (
            h5py.SoftLink("/data"),
            h5py.ExternalLink("far.h5", "data"),
            3.14,
        )
    return str(tmp_path / "src.h5")


@pytest.mark.parametrize("name", ["data", "hard", "/soft"])
def test_a_dataset_can_be_chosen_by_any_of_its_names(source, tmp_path, name):
    rechunk(source, str(tmp_path / "dst.h5"), only=[name])
    with h5py.File(tmp_path / "dst.h5") as new:
        assert new[name].chunks == (1, 300)
        assert_same(new[name][...], VALUES)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("dst.h5", {"only": ["dta"]}, "there is no dataset 'dta'. Its datasets are: data"),
        ("dst.h5", {"only": ["pi"]}, r"pi: its shape \(\) has no axis 0"),
        ("dst.h5", {"only": ["far"]}, "far is a link into .*far.h5; rechunk that file"),
        ("dst.h5", {"axis": 2}, "no dataset has an axis 2"),
        ("none/dst.h5", {}, "there is no folder .*none"),
    ],
)
def test_a_request_that_cannot_be_met_writes_nothing(source, tmp_path, target, options, message):
    with pytest.raises(DataError, match=message):
        rechunk(source, str(tmp_path / target), **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["far.h5", "src.h5"]
