import json
import os
import signal

import h5py
import pytest
from PIL import Image

from batchwell.cli.main import main
from batchwell.hdf5.tools.scan import Scan
from testdata import hdf5 as files

DATA = files.numbers((64, 600))


def verify(path, capsys):
    status = main(["verify", str(path), "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["ok"] == (status == 0) and status in (0, 1)
    return {each["name"]: each["error"] for each in result["damaged"]}


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=DATA, chunks=(4, 300), compression="gzip")
        file.create_dataset("sparse", (10**12,), "u1", chunks=(1000,))
        file["plain"], file["text"], file["one"] = DATA, ["a", "b"], 1
    return tmp_path / "a.h5"


def test_a_sound_file_passes(path, capsys):
    assert main(["verify", str(path)]) == 0
    assert capsys.readouterr().out == f"{path}: no damage; datasets read: 4\n"


def test_every_kind_of_damage_is_listed(path, capsys):
    files.write_virtual(path.with_name("v.h5"), ["gone.h5"], (2, 2))
    with h5py.File(path, "a") as file:
        file["lost"], file["virtual"] = h5py.SoftLink("/gone"), h5py.ExternalLink("v.h5", "data")
    for number in (3, 31):
        files.damage_chunk(path, "x", number)
    damage = verify(path, capsys)
    assert list(damage) == ["/lost", "/virtual[0:2, 0:2]", "/x[4:8, 300:600]", "/x[60:64, 300:600]"]
    assert "corrupt" in damage["/x[4:8, 300:600]"]


def test_a_truncated_file_in_a_folder_of_shards(path, capsys):
    (cut := path.with_name("b.h5")).write_bytes(path.read_bytes()[:-10])
    damage = verify(path.parent, capsys)
    assert list(damage) == [str(cut)] and "truncated" in damage[str(cut)]


def test_a_read_that_kills_its_process_is_listed(path, capsys, monkeypatch):
    read = Scan.__getitem__
    monkeypatch.setattr(
        Scan, "__getitem__", lambda self, n: os.kill(os.getpid(), signal.SIGKILL) if n == 1 else read(self, n)
    )
    assert list(verify(path, capsys)) == [f"{path}: /plain, piece 0"]


def test_a_bad_image_in_a_folder(tmp_path, capsys):
    (tmp_path / "cat").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "cat/a.png")
    assert not verify(tmp_path, capsys)
    (tmp_path / "cat/b.jpg").write_bytes(b"not a picture")
    (name,) = verify(tmp_path, capsys)
    assert name.endswith("cat/b.jpg")
