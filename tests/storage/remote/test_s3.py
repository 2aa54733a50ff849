"""Against a real S3 server. One test, in parts, since each process that ran a test would start a server."""

import glob
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from torchvision.datasets import ImageFolder

import batchwell
from batchwell import DataError, DataLoader, StorageUnavailable, storage
from batchwell.cli.main import main
from batchwell.storage import meter
from batchwell.storage.paths import expand_paths
from testdata.images import write_files
from testdata.lmdb import write_lmdb
from tests.support import ROOT, assert_same


def test_with_a_real_s3_server(s3, tmp_path, monkeypatch, capsys):
    check_folder(s3, tmp_path / "tree")
    check_patterns(s3, tmp_path / "many")
    check_files(s3, tmp_path / "files")
    check_faults(s3)
    check_credentials_and_commands(s3, tmp_path, monkeypatch, capsys)


def check_folder(s3, root):
    write_files(root, ["cat/2.jpg", "cat/10.jpg", "cat/deep/a b#?%41é*.jpg", "cat-like/1.JPG", "dog/1.jpg"])
    (root / "dog/notes.txt").write_text("no image")
    folder = batchwell.images.Folder(s3.upload(root, "tree") + "/", storage_options=s3.options)
    reference = ImageFolder(root)
    assert folder.classes == reference.classes
    samples = [(image.numpy(), label) for image, label in DataLoader(folder, None, num_workers=2)]
    assert_same(samples, [(np.asarray(image), label) for image, label in reference])


def check_patterns(s3, root):
    names = [
        "a/1.h5",
        "a/b/2.h5",
        "a/.hidden.h5",
        "c/[1].h5",
        "3.h5",
        *(f"long/{n}.txt" for n in range(1100)),
    ]
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: s3.put(f"many/{name}", b""), names))
    for pattern in ("long/*", "**/*.h5", "?/*.h5", "a/**/[12].h5"):  # the first takes two pages
        expected = [
            f"s3://data/many/{name}" for name in sorted(glob.glob(pattern, root_dir=root, recursive=True))
        ]
        assert expand_paths(f"s3://data/many/{pattern}", s3.options) == expected
    assert expand_paths("s3://data/many/c/[1].h5", s3.options) == ["s3://data/many/c/[1].h5"]
    with pytest.raises(DataError, match="no file matches"):
        expand_paths("s3://data/many/*.npy", s3.options)


def check_files(s3, root):
    root.mkdir()
    values = np.arange(2000).reshape(2, 10, 100)
    for number, part in enumerate(values):
        with h5py.File(root / f"{number}.h5", "w") as file:
            file.create_dataset("x", data=part, chunks=(1, 100), compression="gzip")
    write_lmdb(root / "db", {b"a": b"first", b"b": b"second"})
    url = s3.upload(root, "files")
    assert list(batchwell.lmdb.Records(f"{url}/db", storage_options=s3.options)) == [b"first", b"second"]
    storage.configure(cache_size="1M", cache_folder=root / "cache")
    for job in ("one", "another"):
        os.environ["AWS_ROLE_SESSION_NAME"] = os.environ["RDZV_ENDPOINT"] = job
        meter.take()
        assert storage.read(f"{url}/0.h5", storage_options=s3.options) == (root / "0.h5").read_bytes()
    assert meter.take().cache_hits == 1
    storage.configure(cache_size=0)
    rows = batchwell.hdf5.Rows(f"{url}/*.h5", "x", storage_options=s3.options)
    assert_same(next(iter(DataLoader(rows, 20, num_workers=1))).numpy(), values.reshape(20, 100))
    s3.put("files/0.h5", (root / "1.h5").read_bytes())
    with pytest.raises(DataError, match=f"{url}/0.h5: the object has changed"):
        rows[0]


def check_faults(s3):
    with pytest.raises(DataError, match="s3://data/: this is a bucket"):
        storage.read("s3://data/", storage_options=s3.options)
    with pytest.raises(FileNotFoundError, match="s3://data/tre: the bucket holds nothing under"):
        batchwell.images.Folder("s3://data/tre", storage_options=s3.options)
    with pytest.raises(FileNotFoundError, match="s3://data/nothing: no such object"):
        storage.read("s3://data/nothing", storage_options=s3.options)
    with pytest.raises(StorageUnavailable, match="no such bucket"):
        storage.read("s3://nothing/ready", storage_options=s3.options)
    with pytest.raises(StorageUnavailable, match=r"refused \(403 Forbidden, SignatureDoesNotMatch\)$"):
        storage.read("s3://data/ready", storage_options=s3.options | {"secret_access_key": "wrong"})
    with pytest.raises(StorageUnavailable, match="regoin"):
        storage.read("s3://data/ready", storage_options=s3.options | {"regoin": "mars"})


def check_credentials_and_commands(s3, tmp_path, monkeypatch, capsys):
    endpoint, key, secret = s3.options.values()
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", os.environ["AWS_ENDPOINT"])  # options outrank both
    monkeypatch.setenv("AWS_SESSION_TOKEN", "stale")
    as_for_fsspec = {"client_kwargs": {"endpoint_url": endpoint}, "key": key, "secret": secret}
    assert storage.read("s3://data/ready", storage_options=as_for_fsspec) == b"yes"

    (tmp_path / "keys").write_text(f"[work]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3")
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    assert storage.read("s3://data/ready", storage_options={"profile": "work"}) == b"yes"

    monkeypatch.delenv("AWS_SESSION_TOKEN")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    (example,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/storage.md").read_text(), re.DOTALL)
    made = {}
    exec(example, made)
    assert len(made["images"]) == 5 and made["batch"].shape == (8, 100)
    assert main(["inspect", "s3://data/tree", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["code"].startswith(
        "dataset = batchwell.images.Folder('s3://data/tree'"
    )
    for path, checked in [("tree", 5), ("files", 2), ("files/db", 2)]:
        assert main(["verify", f"s3://data/{path}", "--json", "--workers=1"]) == 0
        assert json.loads(capsys.readouterr().out)["checked"] == checked
