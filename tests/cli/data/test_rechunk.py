import h5py
import numpy as np
import pytest

from batchwell import hdf5
from batchwell.cli.main import main
from batchwell.hdf5.tools.replica import Replica
from testdata import hdf5 as files
from tests.hdf5.same import assert_same

VALUES = files.numbers((60, 3, 16, 16), "u2")
# h5py itself cannot read all of these.
UNREADABLE = {"test_byteshuffle_compressed_datasets_latest", "globalheaps_test", "var-length-strings-reused"}
REAL_FILES = [path for path in files.third_party_files() if path.stat().st_size < 300_000]


def wasteful(tmp_path, codec="gzip"):
    return files.write(tmp_path / "src.h5", {"data": VALUES}, chunks=(30, 1, 8, 8), **files.CODECS[codec])


@pytest.mark.parametrize("codec", ["none", "gzip+shuffle+fletcher32", "lzf", "blosc-lz4", "blosc2", "zstd"])
def test_the_copy_has_the_same_values_and_filters_and_no_waste(tmp_path, codec):
    source = wasteful(tmp_path, codec)
    before = source.read_bytes(), source.stat().st_mtime_ns
    assert main(["rechunk", str(source), str(tmp_path / "dst.h5")]) == 0
    with h5py.File(source) as old, h5py.File(tmp_path / "dst.h5") as new:
        assert_same(new["data"][...], VALUES)
        assert hdf5.read_waste(new["data"]) == 1
        assert list(new["data"]._filters) == list(old["data"]._filters)
    assert_same(hdf5.File(tmp_path / "dst.h5")["data"][...], VALUES)
    assert (source.read_bytes(), source.stat().st_mtime_ns) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dst.h5", "src.h5"]


def test_axis_compression_and_only(tmp_path):
    source = files.write(tmp_path / "src.h5", {"a": VALUES, "b": VALUES}, chunks=(30, 1, 8, 8))
    main(["rechunk", str(source), str(tmp_path / "dst.h5"), "--axis=-1", "--compression=lzf", "--only=a"])
    with h5py.File(tmp_path / "dst.h5") as new:
        assert (new["a"].chunks, new["a"].compression, new["b"].chunks) == (
            (60, 3, 16, 1),
            "lzf",
            (30, 1, 8, 8),
        )


def test_links_attributes_references_and_the_user_block_survive(tmp_path):
    files.write(tmp_path / "far.h5", {"data": VALUES[:2]})
    with h5py.File(tmp_path / "src.h5", "w", userblock_size=512, track_order=True) as file:
        data = file.create_dataset("z/data", data=VALUES, chunks=(30, 1, 8, 8), scaleoffset=0)
        file["hard"], file["soft"], file["z/loop"] = data, h5py.SoftLink("/z/data"), file["z"]
        file["far"] = h5py.ExternalLink("far.h5", "data")
        file["frame"] = np.arange(60)
        file["frame"].make_scale("frame")
        data.dims[0].attach_scale(file["frame"])
        data.attrs.update({"unit": "µm", "gain": np.float32(2), "nothing": h5py.Empty("f4")})
        file.create_dataset("cells", data=[data.ref, file["z"].ref], dtype=h5py.ref_dtype)
        file.attrs["region"] = data.regionref[2:4]
    with open(tmp_path / "src.h5", "r+b") as file:
        file.write(b"MATLAB 7.3")
    (tmp_path / "out").mkdir()
    target = tmp_path / "out/dst.h5"
    assert main(["rechunk", str(tmp_path / "src.h5"), str(target)]) == 0
    assert target.read_bytes()[:10] == b"MATLAB 7.3"
    with h5py.File(target) as new:
        data = new["z/data"]
        assert list(new["/"]) == ["z", "hard", "soft", "far", "frame", "cells"]
        assert data == new["hard"] == new["soft"] == new["z/loop/data"] == new[new["cells"][0]]
        assert (data.attrs["unit"], data.attrs["gain"], data.dims[0][0].name) == ("µm", 2, "/frame")
        assert_same(data[new.attrs["region"]], VALUES[2:4])
        assert_same(new["far"][...], VALUES[:2])


def test_a_virtual_dataset_becomes_a_real_one(tmp_path):
    files.write(tmp_path / "part.h5", {"data": VALUES})
    files.write_virtual(tmp_path / "src.h5", ["part.h5"], VALUES.shape, "u2")
    main(["rechunk", str(tmp_path / "src.h5"), str(tmp_path / "dst.h5")])
    (tmp_path / "part.h5").unlink()
    with h5py.File(tmp_path / "dst.h5") as new:
        assert_same(new["data"][...], VALUES)


@pytest.mark.parametrize("path", REAL_FILES, ids=lambda path: path.name)
def test_real_files_are_copied_whole(tmp_path, path):
    status = main(["rechunk", str(path), str(tmp_path / "dst.h5"), "--compression=gzip"])
    if path.stem in UNREADABLE and status:
        assert not list(tmp_path.iterdir())
        return
    assert status == 0
    with h5py.File(path) as old, h5py.File(tmp_path / "dst.h5") as new:
        assert sorted(files.datasets_in(new)) == sorted(files.datasets_in(old))
        for name in files.datasets_in(old)[:50]:
            assert_same(new[name][()], old[name][()])


def test_nothing_is_overwritten(tmp_path, capsys):
    source = wasteful(tmp_path)
    before = source.read_bytes()
    assert main(["rechunk", str(source), str(source)]) == 2
    assert "exists already" in capsys.readouterr().err
    assert source.read_bytes() == before


def test_a_damaged_source_leaves_no_copy(tmp_path, capsys):
    files.damage_chunk(source := wasteful(tmp_path), "data", 5)
    assert main(["rechunk", str(source), str(tmp_path / "dst.h5")]) == 2
    assert "src.h5: /data: the chunk at" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_a_copy_that_differs_is_discarded(tmp_path, monkeypatch, capsys):
    write = Replica.write
    monkeypatch.setattr(
        Replica, "write", lambda self, to, key, values, new: write(self, to, key, values ^ 1, new)
    )
    assert main(["rechunk", str(source := wasteful(tmp_path)), str(tmp_path / "dst.h5")]) == 2
    assert "does not read back the same" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]
