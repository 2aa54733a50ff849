"""`batchwell index`, and `index=`."""

import shutil
import struct
import zlib

import pytest

from batchwell import DataError
from batchwell.cli.main import main
from batchwell.tar import Samples, samples
from testdata.shards import write_tar
from tests.support import ROOT

FORMATS = ROOT / "tests" / "formats"


def members(split, count=3):
    return {f"{number}.txt": f"{split} {number}".encode() for number in range(count)}


@pytest.fixture
def index(tmp_path, monkeypatch):
    """Of train/0.tar and val/0.tar. From then on, no shard can be indexed."""
    for split in ("train", "val"):
        (tmp_path / "data" / split).mkdir(parents=True)
        write_tar(tmp_path / "data" / split / "0.tar", members(split))
    assert main(["index", str(tmp_path / "data/{train,val}/0.tar"), "-o", str(tmp_path / "all.index")]) == 0
    monkeypatch.setattr(samples, "file_indexes", None)
    return tmp_path / "all.index"


def test_it_serves_any_of_its_shards_wherever_they_are_moved(tmp_path, index):
    moved = shutil.move(tmp_path / "data", tmp_path / "moved")
    dataset = Samples([moved / "val/0.tar", moved / "train/0.tar"], "txt", index=index)
    assert list(dataset) == ["val 0", "val 1", "val 2", "train 0", "train 1", "train 2"]


@pytest.mark.parametrize("other", [members("train", 2), members("train", 4), members("train", 40)])
def test_another_shard_of_the_same_name_is_refused(tmp_path, index, other):
    path = write_tar(tmp_path / "data/train/0.tar", other)
    with pytest.raises(DataError, match=r"train/0\.tar: it is not the shard that the index .* was made of"):
        Samples(path, index=index)


def test_a_change_in_the_middle_of_a_shard_is_found_when_it_is_read(tmp_path, index):
    path = write_tar(tmp_path / "data/train/0.tar", members("train") | {"1.txt": b"longer than it was"})
    with pytest.raises(DataError, match=r"1\.txt: its header is not the one that was indexed"):
        Samples(path, index=index)[1]


def test_members_that_differ_only_late_in_a_long_name_are_told_apart(tmp_path):
    pairs = [(f"{'d' * 100}/a.{ending}", b"same size") for ending in ("source", "target")]
    assert main(["index", str(write_tar(tmp_path / "0.tar", pairs)), "-o", str(tmp_path / "index")]) == 0
    with pytest.raises(DataError, match="not the shard that the index"):
        Samples(write_tar(tmp_path / "0.tar", pairs[::-1]), index=tmp_path / "index")


def test_a_shard_that_it_does_not_list_is_refused(tmp_path, index):
    with pytest.raises(DataError, match=r"lists shards such as train/0\.tar, but not this one"):
        Samples(write_tar(tmp_path / "0.tar", members("train")), index=index)


def within_checksum(change):
    return lambda data: data[:12] + zlib.compress(change(zlib.decompress(data[12:])))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-3], "damaged or cut short"),
        (lambda data: data[:60] + bytes([data[60] ^ 1]) + data[61:], "damaged or cut short"),
        (lambda data: data[:8] + struct.pack("<I", 2) + data[12:], "version 2 needs a newer release"),
        (within_checksum(lambda body: body.replace(b'"size"', b'"seize"')), "damaged"),
        (within_checksum(lambda body: b'{"shards": []}\n'), "damaged"),
        (within_checksum(lambda body: body[:-1]), "damaged"),
        (within_checksum(lambda body: body.replace(b"txt/", b"txt.")), "damaged"),
        (within_checksum(lambda body: body.replace(struct.pack("<I", 512), b"\xff" * 4)), "damaged"),
        (lambda data: b"{}", "not an index of tar shards"),
    ],
)
def test_what_is_no_sound_index_is_refused(tmp_path, index, change, message):
    index.write_bytes(change(index.read_bytes()))
    with pytest.raises(DataError, match=rf"all\.index: .*{message}"):
        Samples(tmp_path / "data/val/0.tar", index=index)


def test_the_command_replaces_an_index_but_no_other_file(tmp_path, capsys):
    shard = write_tar(tmp_path / "0.tar", members("train"))
    before = shard.read_bytes()
    for _ in range(2):
        assert main(["index", str(shard), "-o", str(tmp_path / "index")]) == 0
    assert "3 samples" in capsys.readouterr().out
    assert main(["index", str(shard), "-o", str(shard)]) == 2
    assert "is not an index" in capsys.readouterr().err
    assert shard.read_bytes() == before


def test_an_index_of_version_1_is_read():
    dataset = Samples(FORMATS / "tar-index-v1.tar", index=FORMATS / "tar-index-v1.index")
    assert list(dataset) == [
        {"__key__": "a", "cls": 1, "txt": "first"},
        {"__key__": "földer/b", "txt": "second"},
        {"__key__": "link", "txt": "first"},
    ]
