"""`tar.Samples`. The expected values are those of WebDataset, `tarfile`, or the files that were packed."""

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import shutil
import subprocess
import tarfile
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import default_collate

from batchwell import DataError, DataLoader
from batchwell.storage.file_version import FileVersion
from batchwell.tar import Samples
from batchwell.tar.headers import Headers, shown
from testdata.shards import write_tar
from tests.support import assert_same

LONG = "d" * 90 + "/" + "ü" * 110


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def link(kind, target):
    header = tarfile.TarInfo()
    header.type, header.linkname = kind, target
    return header


@pytest.fixture
def shard(tmp_path):
    return tmp_path / "shard.tar"


def test_shards_of_webdataset_give_what_it_reads(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    with webdataset.ShardWriter(str(tmp_path / "train-%03d.tar"), maxcount=4, verbose=0) as writer:
        for number in range(10):
            values = {
                "cls": number,
                "txt": f"Bild № {number}",
                "json": {"n": [number]},
                "BIN": b"\0" * number,
            }
            writer.write({"__key__": f"v1.0/{number % 3}", "left.npy": np.arange(3.0) * number, **values})
    pattern = str(tmp_path / "train-{000..002}.tar")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)
        expected = list(webdataset.WebDataset(pattern, shardshuffle=False).decode())

    samples = Samples(pattern)
    assert len(samples) == 10
    for ours, theirs in zip(samples, expected, strict=True):
        assert_same(
            ours, {name: theirs[name] for name in ["__key__", "bin", "cls", "json", "left.npy", "txt"]}
        )
    assert Samples(pattern, ["__url__", "__key__"])[9] == (expected[9]["__url__"], expected[9]["__key__"])
    assert_same(next(iter(DataLoader(samples, 10))), default_collate(list(samples)))


@pytest.mark.parametrize(
    "command",
    [
        ["tar", "--format=gnu", "--sparse"],
        ["tar", "--format=pax", "--sparse"],
        ["tar", "--format=pax", "--sparse", "--sparse-version=0.0"],
        ["tar", "--format=oldgnu", "--blocking-factor=512"],
        ["bsdtar"],
        ["bsdtar", "--format=gnutar"],
    ],
    ids=" ".join,
)
def test_a_packed_folder_gives_its_files(tmp_path, shard, command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    root = tmp_path / "files"
    keys = ["a", "b", "with blank/c", LONG]
    (root / "empty.folder").mkdir(parents=True)
    for number, key in enumerate(keys):
        (root / key).parent.mkdir(exist_ok=True)
        (root / f"{key}.jpg").write_bytes(os.urandom(511 + number))
    for number, key in enumerate(reversed(keys)):
        (root / f"{key}.cls").write_text(f"{number}\n")
    for name in ("._a.jpg", ".DS_Store", "LICENSE"):
        (root / name).write_bytes(b"no sample")
    for ending in ("jpg", "cls"):
        os.link(root / f"{LONG}.{ending}", root / f"hard.{ending}")
        os.symlink(f"../{LONG}.{ending}", root / f"with blank/soft.{ending}")
    with open(root / "holes.jpg", "wb") as file:
        for piece in range(30):
            file.seek(piece << 14)
            file.write(b"data")
    (root / "holes.cls").write_text("7")
    subprocess.run([*command, "-cf", shard, "-C", root, "."], check=True)

    expected = {
        f"./{key}": ((root / f"{key}.jpg").read_bytes(), int((root / f"{key}.cls").read_text()))
        for key in [*keys, "hard", "with blank/soft", "holes"]
    }
    samples = Samples(shard, ["jpg", "cls"])
    assert len(samples) == len(expected)
    assert {samples.key(index): sample for index, sample in enumerate(samples)} == expected


NAMES = st.builds(str.__mul__, st.sampled_from("aé "), st.integers(1, 70))
KEYS = st.lists(NAMES, min_size=1, max_size=3).map("/".join)


@settings(max_examples=40)
@given(
    st.dictionaries(KEYS, st.integers(0, 1100).map(os.urandom), min_size=1),
    st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
)
def test_what_python_writes_comes_back(tmp_path_factory, contents, format):
    members = {f"{key}.bin": data for key, data in contents.items()}
    try:
        path = write_tar(tmp_path_factory.mktemp("tar") / "shard.tar", members, format)
    except ValueError:  # too long for ustar
        return
    assert list(Samples(path, ["__key__", "bin"])) == list(contents.items())


def test_the_headers_of_pythons_own_test_archive_are_those_that_tarfile_finds():
    found = list(Path(tarfile.__file__).with_name("test").glob("**/testtar.tar"))
    if not found:
        pytest.skip("this Python came without its tests")
    with tarfile.open(found[0], encoding="utf-8") as archive:
        expected = [member.name for member in archive]
    headers = (header for header in Headers(FileVersion.of(found[0])) if header.kind != ord("g"))
    assert [shown(header.name).rstrip("/") for header in headers] == expected


def test_fields_give_the_sample_its_form(shard):
    write_tar(shard, {"a.JPG": b"1", "a.cls": b"5", "b.png": b"2", "b.cls": b"6", "b.jpeg": b"3"})
    assert list(Samples(shard, "cls")) == [5, 6]
    assert list(Samples(shard, ["jpg;png;jpeg", ".cls"])) == [(b"1", 5), (b"2", 6)]
    assert Samples(shard, {"x": "jpeg;png"}, {"x": len})[-1] == {"x": 1}
    assert Samples(shard, transform={"png": int})[1] == {"__key__": "b", "cls": 6, "png": 2, "jpeg": b"3"}
    assert Samples(shard).endings == {"jpg": 1, "cls": 2, "png": 1, "jpeg": 1}


def test_members_as_editors_save_them(shard):
    mark = b"\xef\xbb\xbf"
    values = {"cls": mark + b" 3\r\n", "txt": mark + b"hi", "json": mark + b"[1]"}
    values["npy"] = npy(np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)))
    write_tar(shard, {f"a.{ending}": data for ending, data in values.items()})
    assert_same(Samples(shard, list(values))[0], (3, "hi", [1], np.arange(6, dtype=np.int16).reshape(2, 3)))


def test_nothing_is_unpickled(shard):
    data = pickle.dumps([1])
    write_tar(shard, {"a.pyd": data, "a.pkl": data, "a.pth": data, "a.npy": npy(np.array([{}]))})
    assert Samples(shard, ["pyd", "pkl", "pth"])[0] == (data, data, data)
    with pytest.raises(DataError, match=r"a\.npy: Object arrays"):
        Samples(shard, "npy")[0]


def test_a_key_that_comes_again_is_another_sample_and_is_never_mixed_with_the_first(shard):
    write_tar(shard, [("a.txt", b"first"), ("b.txt", b"b"), ("a.cls", b"2"), ("a.txt", b"second")])
    assert [sample.get("cls") for sample in Samples(shard)] == [None, None, 2]
    write_tar(shard, [("a.txt", b"first"), ("a.txt", link(tarfile.LNKTYPE, "a.txt"))])
    assert list(Samples(shard, "txt")) == ["first"]
    write_tar(shard, [("a.txt", b"first"), ("a.TXT", b"second")])
    with pytest.raises(DataError, match=r"shard\.tar: the sample a has two members that end in \.txt"):
        Samples(shard)


@pytest.mark.parametrize(
    ("member", "content", "message"),
    [
        ("b.txt", b"", "shard.tar, key b: the sample has no cls;json;npy, only txt"),
        ("b.cls", b"cat", "shard.tar: b.cls: expected a whole number, not b'cat'"),
        ("b.json", b"{", "shard.tar: b.json: Expecting"),
        ("b.json", b"[" * 100_000, "shard.tar: b.json: "),
        ("b.npy", npy(np.zeros(9))[:-1], "shard.tar: b.npy: EOF"),
        ("b.cls", link(tarfile.SYMTYPE, "/etc/hostname"), "b.cls: it is a link to a file that is not in the"),
        ("b.npy", npy(np.zeros(9)).replace(b"}", b" "), "shard.tar: b.npy: "),
        ("b.cls", link(tarfile.SYMTYPE, "b.cls"), "b.cls: it is a link"),
    ],
    ids=range(8),
)
def test_a_bad_sample_is_named_and_can_be_skipped(shard, member, content, message):
    samples = Samples(write_tar(shard, {"a.cls": b"1", member: content, "c.cls": b"3"}), "cls;json;npy")
    with pytest.raises(DataError, match=message):
        samples[1]
    with pytest.warns(UserWarning, match="key b"):
        assert next(iter(DataLoader(samples, 3, on_error="skip", max_errors=None))).tolist() == [1, 3]


def test_a_field_that_no_sample_has_is_refused_at_once(shard):
    write_tar(shard, {"cat.1.jpg": b"", "cat.2.jpg": b""})
    with pytest.raises(DataError, match=r"no sample has the field 'jpg'.*first dot.*are 1\.jpg, 2\.jpg"):
        Samples(shard, "jpg")
    with pytest.raises(DataError, match="there are no samples"):
        Samples(write_tar(shard, {"README": b""}))


def test_a_shard_that_is_cut_anywhere_before_its_end_is_refused(shard):
    whole = write_tar(shard, {"a.bin": b"1" * 600, f"{LONG}.bin": b"2" * 512}).read_bytes()
    end = len(whole.rstrip(b"\0"))
    for size in [*range(512, end + 1, 256), end + 511]:
        shard.write_bytes(whole[:size])
        os.utime(shard, (0, 0))  # or each new file is waited for
        with pytest.raises(DataError, match=rf"shard\.tar: the shard is cut short: it ends at byte {size:,}"):
            Samples(shard)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:1030] + b"X" + data[1031:], "the header at byte 1,024, after a.bin, is damaged"),
        (lambda data: data[:1024] + bytes(512) + data[1536:], "ends at byte 1,024, but .* damaged"),
        (lambda data: data + data, "joined with cat"),
        (lambda data: data[:1024] + bytes(5 << 20), "not completely downloaded"),
        (gzip.compress, "compressed with gzip.*`gunzip FILE`"),
        (bz2.compress, "bunzip2"),
        (lzma.compress, "unxz"),
        (lambda data: b"", "not a tar file: it is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: json.dumps(list(range(999))).encode(), "not a tar file"),
    ],
)
def test_what_is_no_sound_tar_file_is_refused_with_the_cause(shard, change, message):
    shard.write_bytes(change(write_tar(shard, {"a.bin": b"1", "b.bin": b"2"}).read_bytes()))
    with pytest.raises(DataError, match=rf"shard\.tar: .*{message}"):
        Samples(shard)


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_member_of_more_than_8_gib_is_passed_over(shard, format):
    huge = tarfile.TarInfo("a.mp4")
    huge.size = 9 << 30
    rest = write_tar(shard, {"a.cls": b"4"}).read_bytes()
    with open(shard, "wb") as file:
        file.write(huge.tobuf(format))
        file.seek(huge.size, os.SEEK_CUR)  # a hole, which takes no room
        file.write(rest)
    assert Samples(shard, "cls")[0] == 4
    with pytest.raises(DataError, match=r"a\.mp4: it is over the limit"):
        Samples(shard, "mp4")[0]


@pytest.mark.parametrize("shape", [(2,), (2**70,)])
def test_an_array_whose_header_tells_of_other_bytes_is_refused(tmp_path, shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "u1", "fortran_order": False, "shape": shape})
    samples = Samples(write_tar(tmp_path / "a.tar", {"x.npy": header.getvalue() + b"123"}))
    with pytest.raises(DataError, match=r"a\.tar: x\.npy: "):
        samples[0]
