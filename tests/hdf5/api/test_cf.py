"""`Rows(decode_cf=True)` gives netCDF4's values, with NaN for what that masks."""

import pickle
import random

import numpy as np
import pytest
import torch

from batchwell import BatchwellWarning, DataError, DataLoader, hdf5
from testdata import third_party

netCDF4 = pytest.importorskip("netCDF4")


def write_netcdf(path, stored, unwritten=0, attributes=(), **options):
    """The variable "x" holds `stored` as it is, after some rows that are never written."""
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", None if unwritten else len(stored))
        file.createDimension("place", stored.shape[1])
        endian = {">": "big"}.get(stored.dtype.byteorder, "native")
        variable = file.createVariable("x", stored.dtype, ("time", "place"), endian=endian, **options)
        variable.set_auto_maskandscale(False)
        variable.setncatts(dict(attributes))
        variable[unwritten : unwritten + len(stored)] = stored
    return path


def as_netcdf4_reads(path, name="x"):
    with netCDF4.Dataset(path) as file:
        values = file[name][:]
    if values.dtype.kind != "f":
        values = values.astype(np.result_type(values.dtype, np.float32))
    return values.filled(np.nan).astype(values.dtype.name)


def whole(source):
    return next(iter(DataLoader(source, len(source)))).numpy()


@pytest.mark.parametrize("seed", range(60))
def test_any_attributes_give_what_netcdf4_gives(tmp_path, seed):
    choices = random.Random(seed)
    dtype = np.dtype(choices.choice(["i1", "u1", "i2", ">i2", "u2", "i4", "i8", "f4", ">f4", "f8"]))
    number, factor = dtype.type, lambda value: choices.choice([np.float32, np.float64])(value)
    stored = np.random.default_rng(seed).integers(-20, 20, (12, 9)).astype(dtype)
    possible = {
        "scale_factor": factor(0.37),
        "add_offset": factor(273.15),
        "missing_value": choices.choice([number(3), np.array([3, 4], number), np.float64(5)]),
        "valid_range": np.array([2, 15], number),
        "valid_min": number(1),
        "valid_max": number(17),
        "_Unsigned": choices.choice(["true", "false"]),
    }
    attributes = {name: value for name, value in possible.items() if choices.random() < 0.4}
    fills = [None, number(7), number(np.nan if dtype.kind == "f" else 9)]
    fill = choices.choice(fills[1:] if set(attributes) <= {"_Unsigned"} and dtype.kind != "f" else fills)
    options = {"fill_value": fill, "zlib": choices.random() < 0.5}
    path = write_netcdf(tmp_path / "a.nc", stored, choices.choice([0, 3]), attributes, **options)
    source, expected = hdf5.Rows(path, "x", decode_cf=True), as_netcdf4_reads(path)
    np.testing.assert_array_equal(whole(source), expected, strict=True)
    np.testing.assert_array_equal(source[4], expected[4], strict=True)


def test_each_file_has_its_own_scale_also_in_windows_concatenations_and_the_saved_index(tmp_path):
    stored = np.arange(-3, 9, dtype="i2").reshape(6, 2)
    paths = [
        write_netcdf(tmp_path / f"{scale}.nc", stored, 0, {"scale_factor": scale}, fill_value=scale_fill)
        for scale, scale_fill in ((0.5, -1), (0.1, 2))
    ]
    expected = np.concatenate(list(map(as_netcdf4_reads, paths)))
    np.testing.assert_array_equal(whole(hdf5.Rows(paths, "x")), np.concatenate([stored, stored]))
    for _ in range(2):
        windows = pickle.loads(pickle.dumps(hdf5.Rows(paths, "x", window=4, stride=4, decode_cf=True)))
        np.testing.assert_array_equal(whole(windows), expected.reshape(3, 4, 2), strict=True)
    parts = [hdf5.Rows(path, "x", dtype="f4", decode_cf=True) for path in paths]
    parts.insert(0, hdf5.Rows(paths[0], "x", dtype="f4"))
    expected = np.concatenate([stored, expected]).astype("f4")
    np.testing.assert_array_equal(whole(torch.utils.data.ConcatDataset(parts)), expected, strict=True)


def test_integers_that_nothing_scales_or_masks_stay_integers(tmp_path):
    stored = np.array([[1, -2]], "i2")
    for name, attributes, dtype in (("a.nc", {}, "i2"), ("b.nc", {"_Unsigned": "true"}, "u2")):
        source = hdf5.Rows(write_netcdf(tmp_path / name, stored, 0, attributes), "x", decode_cf=True)
        np.testing.assert_array_equal(source[0], stored[0].view(dtype), strict=True)


def test_what_cannot_be_decoded_is_named(tmp_path):
    def source(name, attributes, field="x", **options):
        path = write_netcdf(tmp_path / name, np.array([[1, 2]], "i2"), 0, attributes)
        return hdf5.Rows(path, field, decode_cf=True, **options)

    with pytest.raises(DataError, match=r"a.nc: /x: its scale_factor is not one number"):
        source("a.nc", {"scale_factor": "0.1"})
    with pytest.raises(DataError, match=r"b.nc: /x: .*NaN.*int32"):
        source("b.nc", {"scale_factor": 0.1}, dtype="i4")
    with pytest.raises(DataError, match=r"c.nc: /time: this is only a dimension"):
        source("c.nc", {}, "time")
    with netCDF4.Dataset(tmp_path / "c.nc", "a") as file:
        file.createVariable("place", "f4", ("time",))
    with pytest.raises(DataError, match="stored as _nc4_non_coord_place"):
        hdf5.Rows(tmp_path / "c.nc", "place", decode_cf=True)
    with pytest.warns(BatchwellWarning, match=r"d.nc: /x: its missing_value is not used"):
        assert source("d.nc", {"missing_value": 1.5})[0].tolist() == [1, 2]


@pytest.mark.parametrize("options", [{"decode_cf": True}, {"window": 2}])
@pytest.mark.parametrize("longest", ["time", "x", "group/x"])
def test_a_variable_that_is_shorter_than_its_dimension_is_refused(tmp_path, options, longest):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", None)
        for name in dict.fromkeys(["short", "x", longest]):
            file.createVariable(name, "f4", ("time",))[: 5 if name == longest else 3] = 1
        assert len(file["short"]) == 5
    with pytest.raises(DataError, match=r"a.nc: /short: only 3 of the 5 steps of its dimension /time"):
        hdf5.Rows(tmp_path / "a.nc", "short", **options)
    assert hdf5.Rows(tmp_path / "a.nc", longest, **options)[-1].all()


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"])
def test_classic_netcdf_is_refused_by_name(tmp_path, kind):
    netCDF4.Dataset(tmp_path / "a.nc", "w", format=kind).close()
    with pytest.raises(DataError, match=r"a.nc: .*classic netCDF.*nccopy"):
        hdf5.Rows(tmp_path / "a.nc", "x")


@pytest.mark.filterwarnings("ignore")
def test_public_files_give_what_netcdf4_gives():
    if (folder := third_party("netcdf")) is None:
        pytest.skip("needs netCDF files in BATCHWELL_TEST_DATA")
    compared = 0
    for path in folder.glob("*.nc"):
        with netCDF4.Dataset(path) as file:
            if file.disk_format != "HDF5":
                continue
            names = [name for name, each in file.variables.items() if each.ndim and each.size]
            names = [name for name in names if np.dtype(file[name].dtype).kind in "iuf"]
        for name in names:
            np.testing.assert_array_equal(
                whole(hdf5.Rows(path, name, decode_cf=True)), as_netcdf4_reads(path, name)
            )
            compared += 1
    assert compared
