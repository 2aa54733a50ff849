import json
import os

import numpy as np
import pytest

import batchwell
from batchwell.cli.main import main
from testdata.images import encoded, photo, write_folder
from testdata.lmdb import write_lmdb

PICTURES = {b"%d" % number: encoded(photo(48, 64, number)) for number in range(12)}


@pytest.fixture(params=["image folder", "image list", "LMDB", "LMDB file"])
def damaged(request, tmp_path):
    """(kind, path) of twelve images, of which the sixth is cut short."""
    if request.param.startswith("LMDB"):
        records = PICTURES | {b"5": PICTURES[b"5"][:-40]}
        return "LMDB", write_lmdb(tmp_path / "it's", records, subdir=request.param == "LMDB")
    os.truncate(write_folder(tmp_path) / "bee/1.jpg", 700)
    (tmp_path / "all").write_text(
        "".join(f"{path},{path.parent.name}\n" for path in sorted(tmp_path.glob("*/*")))
    )
    return request.param, tmp_path / "all" if request.param == "image list" else tmp_path


def output(capsys, *words, status=0):
    assert main(list(map(str, words))) == status
    return capsys.readouterr().out


def test_the_description_is_true_and_its_code_runs(damaged, capsys):
    kind, path = damaged
    facts = json.loads(output(capsys, "inspect", path, "--json"))
    assert (facts["kind"], facts["samples"], facts["formats"]) == (kind, 12, {"JPEG RGB": 11})
    assert (facts["median_width"], facts["median_height"], len(facts["bad"])) == (64, 48, 1)
    assert facts.get("classes") == (None if kind == "LMDB" else ["ant", "bee", "cat"])
    text = output(capsys, "inspect", path)
    assert all(part in text for part in ("12 samples", "64 x 48", facts["code"]))
    scope = {"batchwell": batchwell}
    exec(facts["code"], scope)
    sample = scope["dataset"][0]
    assert np.shape(sample if kind == "LMDB" else sample[0]) == (48, 64, 3)


def test_verifying_decodes_every_sample_and_names_the_bad_one(damaged, capsys):
    kind, path = damaged
    result = json.loads(output(capsys, "verify", path, "--json", status=1))
    (damage,) = result["damaged"]
    assert result["checked"] == 12 and damage["name"] in damage["error"]
    assert damage["name"].endswith("key '5'" if kind == "LMDB" else "bee/1.jpg")


def test_records_that_are_not_images_are_not_decoded(tmp_path, capsys):
    path = write_lmdb(tmp_path / "db", {b"\x1b[2J": b"BMW", b"\xff": b"text"})
    assert json.loads(output(capsys, "inspect", path, "--json"))["bad"] == []
    assert "\x1b" not in output(capsys, "inspect", path)
    assert "no damage; samples read: 2" in output(capsys, "verify", path)


def test_a_list_may_have_its_root_elsewhere(tmp_path, capsys):
    root, listed = str(write_folder(tmp_path / "pictures")), str(tmp_path / "train.txt")
    (tmp_path / "train.txt").write_text("ant/0.jpg 0\nbee/0.jpg 1\n")
    assert main(["inspect", listed]) == 0 and "--root" in capsys.readouterr().out
    assert main(["inspect", listed, "--root", root]) == 0 and f"root={root!r}" in capsys.readouterr().out
    assert main(["verify", listed, "--root", root]) == 0
    assert main(["verify", root, "--root", root]) == 2


def test_a_truncated_lmdb_is_damage_and_an_unchosen_database_is_not(tmp_path, capsys):
    path = str(write_lmdb(tmp_path / "db", PICTURES, subdir=False, database=b"train"))
    assert [main(["verify", path]), main(["verify", path, "--database=train"])] == [2, 0]
    capsys.readouterr()
    os.truncate(path, 10_000)
    assert main(["verify", path, "--json"]) == 1
    assert "truncated" in json.loads(capsys.readouterr().out)["damaged"][0]["error"]


def test_warnings_become_notes(tmp_path, capsys):
    (write_folder(tmp_path) / ".cache").mkdir()
    assert "Note: " + f"{tmp_path}: skipped hidden folders" in output(capsys, "inspect", tmp_path)


def test_other_files_are_not_recognised(tmp_path, capsys):
    (tmp_path / "a.jpg").write_bytes(PICTURES[b"0"])
    assert main(["inspect", str(tmp_path / "a.jpg")]) == 2
    assert "not an HDF5 file, an LMDB" in capsys.readouterr().err
