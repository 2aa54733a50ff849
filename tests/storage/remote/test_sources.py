"""Each source gives from a URL what h5py, py-lmdb or Pillow give from the file."""

import json
import pickle

import h5py
import numpy as np
import pytest
from PIL import Image

import batchwell
from batchwell import DataError, DataLoader
from batchwell.cli.main import main
from batchwell.storage.url import Url
from testdata.events import BLOSC_ZSTD, lens_map, random_events, write_recording, write_rectify_map
from testdata.images import write_files
from testdata.lmdb import write_lmdb
from tests.support import assert_same

VALUES = np.random.default_rng(0).integers(0, 99, (60, 30, 40), np.int32)
LAYOUTS = {
    "plain": {},
    "rows": {"chunks": (1, 30, 40), "compression": "gzip"},
    "tiles": {"chunks": (16, 8, 16), "compression": "gzip"},
    "raw tiles": {"chunks": (16, 8, 16)},
    "only for h5py": {"chunks": (4, 30, 40), "scaleoffset": 0},
}
RECORDS = {b"%d" % number: bytes([number % 251]) * (number * 37 % 9000) for number in range(400)}


@pytest.fixture
def h5_url(server, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        for name, options in LAYOUTS.items():
            file.create_dataset(name, data=VALUES, **options)
        file["text"] = [f"row {number}" for number in range(60)]
        for number in range(5):
            file[f"keyed/{number}/x"] = VALUES[number]
            file[f"keyed/{number}"].attrs["label"] = number
    return f"{server.url}/a.h5"


def pixels(path):
    return np.asarray(Image.open(path))


def command(capsys, *words):
    status = main([*map(str, words), "--json"])
    printed = capsys.readouterr()
    return status, json.loads(printed.out) if printed.out else printed.err


@pytest.mark.parametrize("workers", [0, 2])
def test_rows_of_every_layout(h5_url, workers):
    rows = batchwell.hdf5.Rows([h5_url, h5_url], [*LAYOUTS, "text"])
    loader = DataLoader(batchwell.Indexed(rows), 16, shuffle=True, seed=0, num_workers=workers)
    for (*columns, texts), indices in loader:
        assert_same([column.numpy() for column in columns], [VALUES[indices % 60]] * len(LAYOUTS))
        assert list(texts) == [f"row {index % 60}" for index in indices]
    along_last = batchwell.hdf5.Rows(h5_url, list(LAYOUTS), axis=-1)
    assert_same(pickle.loads(pickle.dumps(along_last))[7], (VALUES[..., 7],) * len(LAYOUTS))


def test_keyed_and_file(h5_url):
    keyed = batchwell.hdf5.Keyed(h5_url, "keyed")
    assert_same(next(iter(DataLoader(keyed, 5)))["x"].numpy(), VALUES[:5])
    assert keyed.attrs("3") == {"label": 3}
    with batchwell.hdf5.File(h5_url) as file:
        assert sorted(file) == sorted([*LAYOUTS, "text", "keyed"])
        for name in LAYOUTS:
            assert_same(file[name][[9, 2], 3:20:2], VALUES[[9, 2], 3:20:2])


def test_metadata_is_read_once_and_not_by_workers(server, h5_url):
    batchwell.hdf5.Rows(h5_url, "plain")
    server.forget()
    rows = batchwell.hdf5.Rows(h5_url, "plain")
    assert server.bytes_sent == 1
    list(DataLoader(rows, 10, num_workers=2))
    assert server.bytes_sent == 1 + VALUES.nbytes


def test_a_range_longer_than_one_request(server, tmp_path):
    values = np.arange(2_500_000, dtype=np.int32)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = values
    assert_same(batchwell.hdf5.File(f"{server.url}/a.h5")["x"][5:], values[5:])


def test_values_in_other_files_are_refused(server, tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["x"] = [1, 2]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = [8, 9]  # what HDF5 would give for the link
        file["linked"] = h5py.ExternalLink("other.h5", "x")
        file["linked group"] = h5py.ExternalLink("other.h5", "/")
        layout = h5py.VirtualLayout((2,), int)
        layout[:] = h5py.VirtualSource("other.h5", "x", (2,))
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("external", data=[1, 2], external=tmp_path / "raw")
    url = f"{server.url}/a.h5"
    for name in ("linked", "linked group/x", "virtual", "external"):
        with pytest.raises(DataError, match="cannot be followed from a URL"):
            batchwell.hdf5.Rows(url, name)
        with pytest.raises(DataError, match="cannot be followed from a URL"):
            batchwell.hdf5.File(url)[name]


def test_what_is_no_hdf5_file_is_named(server, tmp_path):
    for name, content in [("empty", b""), ("text", b"hello" * 999)]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(DataError, match=f"{server.url}/{name}: not an HDF5 file"):
            batchwell.hdf5.Rows(f"{server.url}/{name}", "x")


@pytest.mark.parametrize(("indexed", "options"), [(True, {"chunks": (999,), **BLOSC_ZSTD}), (False, {})])
def test_event_windows(server, tmp_path, indexed, options):
    events, table = random_events(20_000, 100_000, 24, 32), lens_map(24, 32)
    write_recording(tmp_path / "events.h5", events, indexed=indexed, **options)
    write_rectify_map(tmp_path / "map.h5", table)
    windows = batchwell.events.Windows(f"{server.url}/events.h5", 9500, rectify_map=f"{server.url}/map.h5")
    for number, (window,) in enumerate(DataLoader(windows, collate_fn=list, num_workers=1)):
        chosen = events["t"] // 9500 == number
        assert_same(window["p"], events["p"][chosen])
        assert_same(window["x"], table[events["y"][chosen], events["x"][chosen], 0])
    assert number == 9


def test_lmdb_as_a_folder_or_file_and_by_keys(server, tmp_path):
    write_lmdb(tmp_path / "db", RECORDS)
    for name in ("db", "db/", "db/data.mdb"):
        records = batchwell.lmdb.Records(f"{server.url}/{name}")
        assert records[399] == records.read("399") == RECORDS[b"399"]
    assert [value for batch in DataLoader(records, 64, num_workers=1) for value in batch] == [
        *RECORDS.values()
    ]
    (tmp_path / "keys.txt").write_text("300 1\n7 0\n999 1\n")
    listed = batchwell.lmdb.Records(f"{server.url}/db", keys=f"{server.url}/keys.txt")
    assert [listed[0], listed[1]] == [(RECORDS[b"300"], 1), (RECORDS[b"7"], 0)]
    with pytest.raises(DataError, match="'999': there is no such record"):
        listed[2]
    with pytest.raises(DataError, match="nothing: no such object"):
        batchwell.lmdb.Records(f"{server.url}/nothing")


def test_names_in_a_list_stay_text_in_a_url(server, tmp_path):
    names = ["plain.jpg", "a b/#1?.jpg", "100%25 é&+.jpg", "./x/../plain.jpg"]
    write_files(tmp_path / "set", names)
    (tmp_path / "set/list.txt").write_text("".join(f"{name}\t{label}\n" for label, name in enumerate(names)))
    images = batchwell.images.List(f"{server.url}/set/list.txt?key=1")
    assert_same(list(images), [(pixels(tmp_path / "set" / name), label) for label, name in enumerate(names)])
    assert {request.query for request in server.requests} == {"key=1"}


def test_a_url_is_requested_as_it_is_spelled(server, tmp_path):
    (tmp_path / "a+b;c=(1) é").touch()
    for target in ["/a%2Bb%3Bc%3D%281%29%20%C3%A9", "/a+b;c=(1)%20%C3%A9", "/%61+b;c=(1)%20%c3%a9?x=%2b"]:
        batchwell.storage.read(server.url + target)
        assert server.requests[-1].target == target
    batchwell.storage.read(Url(server.url).child("a+b;c=(1) é"))
    assert server.requests[-1].target == "/a%2Bb%3Bc=(1)%20%C3%A9"


def test_only_a_signature_leaves_the_text_of_a_url_the_same():
    for signed in ["X-Amz-Date={0}&X-Amz-Signature={0}", "sv=1&se={0}&skt={0}&sig={0}"]:
        assert len({str(Url("http://h/a?" + signed.format(day))) for day in (1, 2)}) == 1
        assert len({str(Url(f"http://h/a?id={number}&{signed}")) for number in (1, 2)}) == 2
    for name in ("policy", "st", "sig", "signature", "expires", "x-amz-meta"):
        assert str(Url(f"http://h/get?{name}=a")) != str(Url(f"http://h/get?{name}=b"))


def test_a_list_may_mix_urls_and_paths(server, tmp_path):
    write_files(tmp_path, ["a b.jpg", "c.jpg"])
    (tmp_path / "list.csv").write_text(f"url,label\n{server.url}/a%20b.jpg?v=1,cat\nc.jpg,dog\n")
    images = batchwell.images.List(tmp_path / "list.csv")
    assert_same(list(images), [(pixels(tmp_path / "a b.jpg"), 0), (pixels(tmp_path / "c.jpg"), 1)])
    assert_same(batchwell.images.decode(f"{server.url}/c.jpg"), pixels(tmp_path / "c.jpg"))
    with pytest.raises(DataError, match="HTTP cannot list a folder"):
        batchwell.images.Folder(server.url)


def test_links_beside_the_names_of_local_files_are_not_followed(server, tmp_path):
    write_files(tmp_path, ["a.jpg"])
    (tmp_path / "list.csv").write_text(f"origin,file,label\n{server.url}/a.jpg,a.jpg,3\n")
    images = batchwell.images.List(tmp_path / "list.csv", columns=["file", "label"])
    assert_same(list(images), [(pixels(tmp_path / "a.jpg"), 3)])
    assert not server.requests and not images.is_remote


def test_inspect_and_verify_say_of_a_url_what_they_say_of_the_file(server, h5_url, tmp_path, capsys):
    write_lmdb(tmp_path / "db", RECORDS)
    write_files(tmp_path, ["a.jpg", "b.jpg"])
    (tmp_path / "list.txt").write_text("a.jpg 0\nb.jpg 1\nmissing.jpg 1\n")
    for name in ("a.h5", "db", "list.txt"):
        for verb in ("inspect", "verify"):
            local_status, local = command(capsys, verb, tmp_path / name)
            status, remote = command(capsys, verb, f"{server.url}/{name}")
            local = json.loads(json.dumps(local).replace(str(tmp_path), server.url))
            for facts in (local, remote):
                facts.pop("samples_per_second", None)
                facts["bad"] = len(facts.get("bad", ()))
                facts["damaged"] = [each["name"] for each in facts.get("damaged", ())]
            assert (status, remote) == (local_status, local)
    server.mischief = lambda request: 403
    status, message = command(capsys, "verify", h5_url)
    assert status == 2 and "access was refused" in message


def test_inspect_reads_with_a_signature_that_it_does_not_show(server, tmp_path, capsys):
    with h5py.File(tmp_path / "signed.h5", "w") as file:
        file["x"] = np.zeros((40, 3))
    server.mischief = lambda request: None if "SECRET" in request.query else 403
    assert main(["inspect", f"{server.url}/signed.h5?sv=1&sig=SECRET"]) == 0
    text = capsys.readouterr().out
    assert f"dataset = batchwell.hdf5.Rows('{server.url}/signed.h5', 'x')" in text
    assert "Put them back" in text
    assert "SECRET" not in text
