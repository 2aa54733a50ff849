"""Whatever the file, we return what h5py returns."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwell import DataError, hdf5
from testdata import hdf5 as files
from tests.hdf5.same import assert_same, batch_of

REAL_FILES = pytest.mark.parametrize("path", files.third_party_files(), ids=lambda path: path.name)
FILTERS = {**files.CODECS, **files.ONLY_THROUGH_H5PY}
TYPES = [
    "u1",
    "i1",
    "<i2",
    ">u2",
    ">i4",
    "<u8",
    "<f2",
    "<f4",
    ">f8",
    "<c8",
    "?",
    "S3",
    [("a", "u1"), ("b", ">f4")],
]


def open_or_expect_refusal(path):
    try:
        return h5py.File(path)
    except OSError:
        with pytest.raises(DataError, match=path.name):
            hdf5.File(path)
        pytest.skip("h5py cannot open it either")


def readable(file):
    """(name, dataset, values or None if h5py cannot read them)."""
    for name in files.datasets_in(file):
        try:
            yield name, file[name], file[name][()]
        except (OSError, TypeError):
            yield name, file[name], None


def as_text(value):
    if isinstance(value, np.ndarray):
        return [as_text(item) for item in value]
    return value.decode("utf-8", "surrogateescape")


@REAL_FILES
def test_file_reads_every_dataset_and_attribute_of_real_files(path):
    with open_or_expect_refusal(path) as theirs, hdf5.File(path) as ours:
        assert list(ours) == list(theirs)
        assert list(ours.attrs) == list(theirs.attrs)
        for name, dataset, values in readable(theirs):
            if values is None:
                with pytest.raises(DataError, match=path.name):
                    ours[name][()]
                continue
            assert (ours[name].shape, ours[name].dtype) == (dataset.shape, dataset.dtype)
            assert_same(ours[name][()], values)
            assert_same(ours[name][...], dataset[...])
            assert_same(dict(ours[name].attrs), dict(dataset.attrs))
            for key in (0, -1, np.s_[1::2], np.s_[..., -1]) if dataset.shape and dataset.size else ():
                assert_same(ours[name][key], dataset[key])


@REAL_FILES
def test_rows_reads_every_dataset_of_real_files_that_has_rows(path):
    with open_or_expect_refusal(path) as theirs:
        for name, dataset, values in readable(theirs):
            if values is None or not dataset.shape:
                continue
            rows = hdf5.Rows(path, name)
            assert len(rows) == len(values)
            indices = np.random.default_rng(0).permutation(len(rows))[:20].tolist()
            is_text = h5py.check_string_dtype(dataset.dtype) is not None
            expected = [as_text(values[index]) if is_text else values[index] for index in indices]
            assert_same([rows[index] for index in indices], expected, types=False)
            assert_same(rows.__getitems__(indices), expected, types=False)
            if indices and values.dtype.kind in "biufc":
                assert_same(batch_of(rows, indices).numpy(), values[indices], types=False)


@st.composite
def datasets(draw):
    shape = tuple(draw(st.lists(st.integers(1, 12), min_size=1, max_size=4)))
    values = files.numbers(shape, draw(st.sampled_from(TYPES)), draw(st.integers(0, 9)))
    options = {}
    if draw(st.integers(0, 5)):
        options = {
            "chunks": tuple(draw(st.sampled_from([1, extent]) | st.integers(1, extent)) for extent in shape),
            "maxshape": tuple(draw(st.sampled_from([extent, extent, None])) for extent in shape),
            **FILTERS[draw(st.sampled_from(sorted(FILTERS)))],
        }
    file_options = {
        "libver": draw(st.sampled_from(["earliest", "v108", "v110", "latest"])),
        "userblock_size": draw(st.sampled_from([0, 0, 512])),
    }
    file_options["libver"] = (file_options["libver"], "latest")
    written = draw(st.sampled_from([None, None, None, 0, shape[0] // 2]))
    return values, options, file_options, written


@st.composite
def keys(draw, shape):
    parts = [draw(st.just(slice(None)) | st.integers(-n, n - 1) | st.slices(n)) for n in shape]
    parts = [slice(p.start, p.stop, abs(p.step or 1)) if isinstance(p, slice) else p for p in parts]
    if draw(st.booleans()):
        axis = draw(st.integers(0, len(shape) - 1))
        parts[axis] = draw(st.lists(st.integers(-shape[axis], shape[axis] - 1), max_size=12))
    return tuple(parts[: draw(st.integers(0, len(shape)))])


def select(values, key):
    """Axis by axis, as h5py does. NumPy would move a list's axis when an integer stands apart from it."""
    for axis, part in reversed(list(enumerate(key))):
        values = values[(slice(None),) * axis + (part,)]
    return values


@settings(max_examples=150)
@given(made=datasets(), data=st.data())
def test_any_selection_of_any_dataset(tmp_path_factory, made, data):
    values, options, file_options, written = made
    path = tmp_path_factory.mktemp("any") / "a.h5"
    with h5py.File(path, "w", **file_options) as file:
        fill = {"fillvalue": 7} if values.dtype.kind in "iuf" else {}
        dataset = file.create_dataset("data", values.shape, values.dtype, **fill, **options)
        if written != 0:
            dataset[:written] = values[:written]
    with h5py.File(path) as file:
        expected = file["data"][...]
    with hdf5.File(path) as file:
        for key in data.draw(st.lists(keys(values.shape), min_size=4, max_size=4)):
            assert_same(file["data"][key], select(expected, key))
    if expected.dtype.kind in "biufc":
        axis = data.draw(st.integers(-values.ndim, values.ndim - 1))
        indices = data.draw(st.lists(st.integers(0, values.shape[axis] - 1), min_size=1, max_size=12))
        rows, wanted = hdf5.Rows(path, "data", axis=axis), np.moveaxis(expected, axis, 0)
        for _ in range(2):  # the second time from the cache
            assert_same(batch_of(rows, indices).numpy(), wanted[indices], types=False)
            assert_same(rows[indices[0]], wanted[indices[0]], types=False)


@pytest.mark.parametrize("codec", sorted(set(files.CODECS) - {"blosc-snappy"}))
@pytest.mark.parametrize("shape", [(300_001,), (3, 301, 403)])
def test_large_chunks_are_decoded_without_h5py(tmp_path, monkeypatch, codec, shape):
    values = files.numbers((2 * shape[0], *shape[1:]), "u2")
    options = files.CODECS["lz4" if codec == "lz4-blocks" else codec]
    path = files.write(tmp_path / "a.h5", {"data": values}, chunks=shape, **options)
    monkeypatch.delattr(h5py.Dataset, "__getitem__")
    assert_same(hdf5.File(path)["data"][...], values)


@pytest.mark.parametrize("codec", ["lzf", "lzf+shuffle", "blosc-lz4", "blosc2", "lz4", "zstd"])
def test_chunks_that_do_not_compress_or_are_all_zero(tmp_path, codec):
    values = np.random.default_rng(0).integers(0, 2**16, (6, 50, 40), "u2")
    values[2:4] = 0
    path = files.write(tmp_path / "a.h5", {"data": values}, chunks=(1, 50, 40), **files.CODECS[codec])
    assert_same(batch_of(hdf5.Rows(path, "data"), range(6)).numpy(), values)


def test_one_unlimited_axis_that_is_not_the_first(tmp_path):
    values = files.numbers((4, 6))
    options = {"chunks": (2, 2), "maxshape": (4, None), "compression": "gzip"}
    path = files.write(tmp_path / "a.h5", {"data": values}, {"libver": "latest"}, **options)
    assert_same(batch_of(hdf5.Rows(path, "data"), range(4)).numpy(), values)


def test_edge_chunks_that_were_stored_unfiltered(tmp_path):
    values = files.numbers((7, 10), "i4")
    if not files.write_with_raw_edge_chunks(tmp_path / "a.h5", values, (4, 4)):
        pytest.skip("HDF5's C library is out of reach")
    assert_same(batch_of(hdf5.Rows(tmp_path / "a.h5", "data"), range(7)).numpy(), values)


def test_a_12_bit_integer_is_converted(tmp_path):
    kind = h5py.h5t.STD_I16LE.copy()
    kind.set_precision(12)
    kind.set_offset(2)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        h5py.Dataset(h5py.h5d.create(file.id, b"data", kind, h5py.h5s.create_simple((3,))))[...] = [-1, 0, 5]
    assert batch_of(hdf5.Rows(tmp_path / "a.h5", "data"), range(3)).tolist() == [-1, 0, 5]


def test_storage_that_only_hdf5_understands(tmp_path, monkeypatch):
    values = files.numbers((20, 6), "i4")
    monkeypatch.chdir(tmp_path)
    with h5py.File("a.h5", "w", userblock_size=512) as file:
        file.create_dataset("scaled", data=values, scaleoffset=0, chunks=(10, 3))
        file.create_dataset("outside", data=values, external=[("raw.bin", 0, values.nbytes)])
        file.create_dataset("unwritten", (20, 6), "i4", fillvalue=9)
        never = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        never.set_chunk((5, 6))
        never.set_fill_value(np.array(9))
        never.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        h5py.h5d.create(file.id, b"never filled", h5py.h5t.STD_I32LE, h5py.h5s.create_simple((20, 6)), never)
        file.create_dataset("arrays", (20,), np.dtype(("i4", (6,))), chunks=(10,))[...] = values
    with h5py.File("a.h5") as file:
        expected = {name: dataset[...][[7, 19, 7]] for name, dataset in file.items()}
    for name, wanted in expected.items():
        assert_same(batch_of(hdf5.Rows("a.h5", name), [7, 19, 7]).numpy(), wanted)
        assert_same(hdf5.File("a.h5")[name][[7, 19, 7]], wanted)


@pytest.mark.parametrize("options", [{}, {"chunks": (2, 3), "compression": "gzip"}])
def test_offsets_behind_an_external_link_belong_to_the_other_file(tmp_path, options):
    values = files.numbers((8, 3))
    files.write(tmp_path / "far.h5", {"data": values}, {"userblock_size": 1024}, **options)
    with h5py.File(files.write(tmp_path / "near.h5", {"decoy": values + 1}, **options), "a") as file:
        file["data"] = h5py.ExternalLink("far.h5", "data")
    assert_same(batch_of(hdf5.Rows(tmp_path / "near.h5", "data"), range(8)).numpy(), values)
    assert_same(hdf5.File(tmp_path / "near.h5")["data"][...], values)


def test_read_waste_is_bytes_decoded_for_each_byte_of_a_row(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        assert hdf5.read_waste(file.create_dataset("plain", (100, 6), "f4")) == 1
        assert hdf5.read_waste(file.create_dataset("scalar", (), "f4")) == 1
        tiled = file.create_dataset("tiled", (100, 6), "f4", chunks=(25, 4), compression="gzip")
        assert hdf5.read_waste(tiled) == pytest.approx(2 * 25 * 4 / 6)
        assert hdf5.read_waste(tiled, axis=1) == 4
