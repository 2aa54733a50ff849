"""A file that is damaged or changes gives right data or a DataError: never other values, never a crash."""

import contextlib
import os
import pickle
import struct
import zlib

import h5py
import numpy as np
import pytest

from batchwell import DataError, hdf5
from batchwell.hdf5.reading import filters
from testdata import hdf5 as files
from tests.hdf5.same import assert_same, batch_of

DATA = files.numbers((64, 600))
LAYOUTS = {
    "contiguous": {},
    "chunked": {"chunks": (1, 600)},
    "gzip": {"chunks": (1, 600), "compression": "gzip"},
    "cached": {"chunks": (32, 100), "compression": "gzip"},
    "h5py": {"chunks": (1, 600), **files.ONLY_THROUGH_H5PY["bzip2"]},
}
OPENERS = [lambda path: hdf5.Rows(path, "data"), hdf5.Keyed, hdf5.File]


@pytest.mark.parametrize("opener", OPENERS)
def test_a_file_that_cannot_be_opened_is_named_with_the_cause(tmp_path, opener):
    whole = files.write(tmp_path / "whole.h5", {"data": DATA}).read_bytes()
    (tmp_path / "cut.h5").write_bytes(whole[:-100])
    (tmp_path / "text.h5").write_text("hello")
    (tmp_path / "empty.h5").touch()
    os.mkfifo(tmp_path / "pipe.h5")
    causes = {"missing": "no such file", "cut": "the file is truncated"}
    for name in ("missing", "cut", "text", "empty", "pipe"):
        with pytest.raises(DataError, match=f"{name}.h5: {causes.get(name, 'not an HDF5 file')}"):
            opener(tmp_path / f"{name}.h5")


def replace(path, options):
    os.replace(files.write(path.with_name("new.h5"), {"data": DATA + 1}, **options), path)


def overwrite(path, options):
    path.write_bytes(files.write(path.with_name("new.h5"), {"data": DATA + 1}, **options).read_bytes())


def grow(path, options):
    with path.open("ab") as file:
        file.write(bytes(100))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "change",
    [replace, overwrite, grow, lambda path, _: os.truncate(path, 3000), lambda path, _: path.unlink()],
)
def test_a_file_that_changes_under_the_reader_is_refused(tmp_path, layout, change):
    path = files.write(tmp_path / "a.h5", {"data": DATA}, **LAYOUTS[layout])
    rows, store, dataset = hdf5.Rows(path, "data"), hdf5.Keyed(path), hdf5.File(path)["data"]
    reads = [
        lambda: batch_of(rows, range(63, 0, -5)),
        lambda: rows[63],
        lambda: store[0],
        lambda: dataset[63],
    ]
    for read in reads:
        read()
    change(path, LAYOUTS[layout])
    for read in reads:
        with pytest.raises(DataError, match=r"a\.h5: /data: the file (has changed|is gone)"):
            read()
    if change in (replace, overwrite):
        assert_same(hdf5.Rows(path, "data")[63], DATA[63] + 1)
        assert_same(hdf5.File(path)["data"][63], DATA[63] + 1)


@pytest.mark.parametrize("change", [replace, lambda path, _: path.unlink()])
def test_a_pickle_opens_nothing_and_reads_only_the_file_that_it_was_made_from(tmp_path, change):
    path = files.write(tmp_path / "a.h5", {"data": DATA})
    file = hdf5.File(path)
    stored = pickle.dumps((file, file["/"], file["data"]))
    assert_same(pickle.loads(stored)[2][5], DATA[5])
    change(path, {})
    file, group, dataset = pickle.loads(stored)
    for read in (lambda: file["data"][5], lambda: group["data"][5], lambda: dataset[5]):
        with pytest.raises(DataError, match=r"a\.h5: /data: the file (has changed|is gone)"):
            read()


def test_one_of_many_files_that_changes_is_refused(tmp_path):
    paths = [files.write(tmp_path / f"{number}.h5", {"data": DATA}) for number in range(3)]
    rows = hdf5.Rows(paths, "data")
    batch_of(rows, range(0, 192, 9))
    overwrite(paths[1], {})
    with pytest.raises(DataError, match=r"1\.h5: .*has changed"):
        batch_of(rows, range(0, 192, 9))


@pytest.mark.parametrize("codec", ["gzip", "fletcher32", "gzip+shuffle+fletcher32"])
@pytest.mark.parametrize("rows_per_chunk", [1, 16])
def test_a_corrupt_chunk_is_named_and_the_others_still_read(tmp_path, codec, rows_per_chunk):
    path = files.write(tmp_path / "a.h5", {"data": DATA}, chunks=(rows_per_chunk, 600), **files.CODECS[codec])
    files.damage_chunk(path, "data", 16 // rows_per_chunk)
    rows = hdf5.Rows(path, "data")
    for read in (lambda: rows[16], lambda: batch_of(rows, [0, 16]), lambda: hdf5.File(path)["data"][16]):
        with pytest.raises(DataError, match=r"a.h5: /data: the chunk at \(16, 0\) is corrupt"):
            read()
    assert_same(rows[15], DATA[15])


def stored_chunk(folder, values, codec):
    path = files.write(folder / "donor.h5", {"data": values}, chunks=values.shape, **files.CODECS[codec])
    with h5py.File(path) as file:
        properties = file["data"].id.get_create_plist()
        listed = [properties.get_filter(each) for each in range(properties.get_nfilters())]
        return file["data"].id.read_direct_chunk((0, 0))[1], [
            filters.Filter(each[0], each[2]) for each in listed
        ]


@pytest.mark.parametrize("codec", ["gzip", "gzip+shuffle", "lzf", "blosc-lz4", "blosc2", "zstd", "lz4"])
@pytest.mark.parametrize(("rows", "chunks"), [(1, (2, 600)), (400, (2, 600)), (1, (1, 1200)), (3, (1, 1200))])
def test_a_chunk_that_inflates_to_another_size_is_refused(tmp_path, codec, rows, chunks):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("data", chunks, "f4", chunks=chunks, **files.CODECS[codec])
        dataset.id.write_direct_chunk((0, 0), stored_chunk(tmp_path, np.ones((rows, 600), "f4"), codec)[0])
    with pytest.raises(DataError, match=r"corrupt.*declared 4800"):
        hdf5.Rows(tmp_path / "a.h5", "data")[0]


def test_a_gzip_bomb_is_not_inflated(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("data", (10**9,), "u1", chunks=(50_000,), compression="gzip")
        dataset.id.write_direct_chunk((0,), zlib.compress(bytes(20 << 20), 1))
    with pytest.raises(DataError, match="inflates past the declared 50000 bytes"):
        hdf5.File(tmp_path / "a.h5")["data"][3]


@pytest.mark.parametrize("codec", sorted(set(files.CODECS) - {"none", "shuffle"}))
def test_decoders_survive_mangled_chunks(tmp_path, codec):
    stored, pipeline = stored_chunk(tmp_path, DATA[:4], codec)
    decode, random = filters.decoder(pipeline, DATA[:4].nbytes, 4), np.random.default_rng(0)
    for _ in range(int(os.environ.get("BATCHWELL_FUZZ_ROUNDS", 300))):
        mangled = bytearray(stored[: random.integers(len(stored))] if random.random() < 0.2 else stored)
        for place in random.integers(random.choice([16, 256, len(stored)]), size=random.integers(1, 4)):
            mangled[place : place + 1] = struct.pack("B", random.choice([0, 255, random.integers(256)]))
        with contextlib.suppress(filters.CorruptChunk, filters.LeaveToHDF5):
            plain = bytes(decode(bytes(mangled), 0))
            assert len(plain) == DATA[:4].nbytes
            assert (
                "fletcher32" not in codec
                or np.count_nonzero(np.frombuffer(plain, "f4") != DATA[:4].ravel()) <= 3
            )


@pytest.mark.parametrize(
    ("code", "advice"), [(32020, r"\(vbz\).*vbz-h5py-plugin"), (40000, "no known package")]
)
def test_a_filter_that_nobody_has_is_named(tmp_path, code, advice):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset(
            "data", (8,), "u1", chunks=(8,), compression=code, allow_unknown_filter=True
        )
        dataset.id.write_direct_chunk((0,), b"12345")
    for read in (lambda: hdf5.Rows(tmp_path / "a.h5", "data")[0], lambda: hdf5.Keyed(tmp_path / "a.h5")[0]):
        with pytest.raises(DataError, match=f"a.h5: /data: needs HDF5 filter {code}.*{advice}"):
            read()


@pytest.mark.parametrize("link", [h5py.SoftLink("/gone"), h5py.ExternalLink("gone.h5", "data")])
def test_a_broken_link_is_named(tmp_path, link):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["data"], file["fine"] = link, [1]
    store, file = hdf5.Keyed(path), hdf5.File(path)
    for read in (lambda: hdf5.Rows(path, "data"), lambda: store["data"], lambda: file.get("data")):
        with pytest.raises(DataError, match=r"a.h5: /?data: broken link to /?gone"):
            read()
    assert store["fine"] == [1]


def test_a_replaced_file_behind_a_link_is_noticed(tmp_path):
    far = files.write(tmp_path / "far.h5", {"data": DATA})
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["data"] = h5py.ExternalLink("far.h5", "data")
    rows, dataset = hdf5.Rows(path, "data"), hdf5.File(path)["data"]
    replace(far, {})
    for reader in (rows, dataset):
        with pytest.raises(DataError, match=r"far.h5: /data: the file has changed"):
            reader[0]
    assert_same(hdf5.Rows(path, "data")[0], DATA[0] + 1)
    assert_same(hdf5.File(path)["data"][0], DATA[0] + 1)


def write_link(path, target):
    with h5py.File(draft := path.with_name("draft.h5"), "w") as file:
        file["data"] = h5py.ExternalLink(target, "data")
    return draft.replace(path)


def test_a_link_that_leads_to_a_link_is_followed_anew(tmp_path):
    path = write_link(tmp_path / "a.h5", "latest.h5")
    for number in range(2):
        files.write(tmp_path / f"{number}.h5", {"data": DATA + number})
        write_link(tmp_path / "latest.h5", f"{number}.h5")
        assert_same(hdf5.Rows(path, "data")[0], DATA[0] + number)
        assert_same(hdf5.Keyed(path)[0], DATA + number)
        assert_same(hdf5.File(path)["data"][0], DATA[0] + number)


def test_the_index_of_plain_links_is_kept(tmp_path, monkeypatch):
    files.write(tmp_path / "far.h5", {"data": DATA})
    hdf5.Rows(path := write_link(tmp_path / "a.h5", "far.h5"), "data")
    monkeypatch.delattr(h5py, "File")
    assert_same(hdf5.Rows(path, "data")[3], DATA[3])


def test_a_virtual_source_behind_a_link_is_watched_too(tmp_path):
    far = files.write(tmp_path / "far.h5", {"data": DATA})
    path = files.write_virtual(tmp_path / "a.h5", [write_link(tmp_path / "link.h5", "far.h5")], DATA.shape)
    rows = hdf5.Rows(path, "data")
    assert_same(rows[3], DATA[3])
    far.unlink()
    for reader in (rows, hdf5.Rows(path, "data")):
        with pytest.raises(DataError, match=r"of this virtual dataset cannot be read: .*far\.h5"):
            reader[3]


@pytest.mark.parametrize("after_a_read", [False, True])
@pytest.mark.parametrize(
    "spoil",
    [
        os.unlink,
        lambda path: os.truncate(path, 1000),
        lambda path: os.replace(files.write(path.with_name("new.h5"), {"renamed": DATA}), path),
        lambda path: os.replace(files.write(path.with_name("new.h5"), {"data": DATA[:3]}), path),
    ],
)
def test_a_virtual_dataset_never_gives_fill_values_for_a_lost_source(tmp_path, spoil, after_a_read):
    sources = [files.write(tmp_path / f"{number}.h5", {"data": DATA + number}) for number in range(2)]
    path = files.write_virtual(tmp_path / "a.h5", [source.name for source in sources], DATA.shape)
    outer = files.write_virtual(tmp_path / "outer.h5", [path], (128, 600))
    readers = [hdf5.Rows(path, "data"), hdf5.File(path)["data"], hdf5.Rows(outer, "data")]
    for reader in readers if after_a_read else ():
        assert_same(reader[70], DATA[6] + 1)
    spoil(sources[1])
    for reader in readers:
        with pytest.raises(DataError, match=r"the source 1.h5:data of this virtual dataset cannot be read"):
            reader[70]
    assert_same(readers[0][6], DATA[6])


def write_endless(path, source):
    """A virtual dataset that is as long as its sources: one that grows, or a `%b` series of 3 rows each."""
    endless = h5py.h5s.UNLIMITED
    whole, mapped = (h5py.h5s.create_simple((0, 600), (endless, 600)) for _ in range(2))
    mapped.select_hyperslab((0, 0), (endless, 1), (3, 1), (3, 600))
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    taken = h5py.h5s.create_simple((3, 600)) if b"%b" in source else mapped
    properties.set_virtual(mapped, source, b"data", taken)
    with h5py.File(path, "w") as file:
        h5py.h5d.create(file.id, b"data", h5py.h5t.IEEE_F32LE, whole, properties)
    return path


@pytest.mark.parametrize("after_a_read", [False, True])
@pytest.mark.parametrize(
    "spoil",
    [os.unlink, lambda path: os.replace(files.write(path.with_name("n.h5"), {"data": DATA[:1]}), path)],
)
def test_a_lost_file_of_a_numbered_series_never_gives_fill_values(tmp_path, spoil, after_a_read):
    for number in range(11):
        files.write(tmp_path / f"{number}%.h5", {"data": DATA[3 * number : 3 * number + 3]})
    path = write_endless(tmp_path / "a.h5", b"%b%%.h5")
    rows, dataset = hdf5.Rows(path, "data"), hdf5.File(path)["data"]
    if after_a_read:
        assert_same(dataset[:], DATA[:33])
        assert_same(batch_of(rows, [4, 0]).numpy(), DATA[[4, 0]])
    spoil(tmp_path / "1%.h5")
    for read in (lambda: rows[4], lambda: batch_of(rows, [0, 5]), lambda: dataset[2:4]):
        with pytest.raises(DataError, match=r"the source 1%.h5:data of this virtual dataset cannot be read"):
            read()


def test_a_virtual_dataset_follows_the_length_of_its_source(tmp_path):
    path = write_endless(tmp_path / "a.h5", b"0.h5")
    for length in (3, 9):
        files.write(tmp_path / "0.h5", {"data": DATA[:length]})
        rows = hdf5.Rows(path, "data")
        assert len(rows) == length
    files.write(tmp_path / "0.h5", {"data": DATA[:3]})
    with pytest.raises(DataError, match=r"a.h5: /data: this virtual dataset has shrunk from \(9, 600\)"):
        batch_of(rows, [0, 8])


def test_a_virtual_dataset_of_many_sources(tmp_path):
    sources = [files.write(tmp_path / f"{n}.h5", {"data": DATA[n : n + 1]}) for n in range(40)]
    rows = hdf5.Rows(files.write_virtual(tmp_path / "a.h5", sources, (1, 600)), "data")
    assert_same(batch_of(rows, [39, 0, 17]).numpy(), DATA[[39, 0, 17]])


def test_a_virtual_source_that_the_user_holds_open_without_locks_is_not_read_as_fill(tmp_path):
    source = files.write(tmp_path / "0.h5", {"data": DATA})
    rows = hdf5.Rows(files.write_virtual(tmp_path / "a.h5", [source], DATA.shape), "data")
    with h5py.File(source, locking=False), pytest.raises(DataError, match=r"0\.h5:data .* cannot be read"):
        rows[3]
    assert_same(rows[3], DATA[3])
