import json

import h5py
import numpy as np
import pytest
from PIL import Image

import batchwell
from batchwell.cli.main import main
from testdata import events as recordings
from testdata import hdf5 as files

DATA = files.numbers((64, 32, 32))


def facts_of(path, capsys):
    assert main(["inspect", str(path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def loaded(facts):
    return eval(facts["code"].partition(" = ")[2], {"batchwell": batchwell})


def test_each_dataset_is_described_and_the_code_loads_it(tmp_path, capsys):
    with h5py.File(path := tmp_path / "it's.h5", "w") as file:
        file.create_dataset("x", data=DATA, chunks=(32, 8, 8), compression="gzip", shuffle=True)
        file["name"], file["rate"], file["lost"] = ["a"] * 64, 3.0, h5py.SoftLink("/gone")
    facts = facts_of(path, capsys)
    name, rate, x = facts["datasets"]
    assert [x[key] for key in ("shape", "dtype", "chunks", "filters", "read_path", "read_waste")] == [
        [64, 32, 32],
        "float32",
        [32, 8, 8],
        ["shuffle", "gzip"],
        "direct",
        32,
    ]
    assert (name["dtype"], name["read_path"], loaded(rate)) == ("text", "h5py", 3.0)
    assert "broken link" in facts["problems"][0]
    sample = loaded(facts)[5]
    assert np.array_equal(sample[0], DATA[5]) and sample[1] == "a"


@pytest.mark.parametrize("given", [["."], ["*.h5"], ["0.h5", "1.h5"]])
def test_the_code_for_several_files_reads_the_rows_of_all(tmp_path, capsys, given):
    for number, rows in enumerate([DATA[:40], DATA[40:]]):
        files.write(tmp_path / f"{number}.h5", {"x": rows}, chunks=(16, 8, 8), compression="gzip")
    assert main(["inspect", *(str(tmp_path / name) for name in given), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert np.array_equal(list(loaded(facts)), DATA)
    assert (facts["files"], facts["cache_needed"]) == (2, DATA.nbytes)


def test_of_a_folder_with_splits_the_code_reads_the_training_files(tmp_path, capsys):
    for name, rows in {"train0": DATA[:9], "train1": DATA[9:20], "test0": DATA[20:]}.items():
        files.write(tmp_path / f"points_{name}.h5", {"x": rows})
        (tmp_path / f"points_{name}.json").write_text("[]")
    (tmp_path / "classes.txt").write_text("chair")
    assert np.array_equal(list(loaded(facts_of(tmp_path, capsys))), DATA[:20])


def test_a_folder_of_other_files_is_not_taken_for_one_of_pictures(tmp_path, capsys):
    (tmp_path / "a.wav").write_bytes(b"RIFF")
    assert main(["inspect", str(tmp_path)]) == 2
    assert "such as a.wav" in capsys.readouterr().err


def test_code_that_reads_only_the_first_of_several_files_says_so(tmp_path, capsys):
    for name in "ab":
        files.write(tmp_path / f"{name}.h5", {f"clip{number}": DATA[number] for number in range(20)})
    facts = facts_of(tmp_path, capsys)
    assert len(loaded(facts)) == 20
    assert "first of 2 files. The code reads only that one" in facts["notes"][0]


def test_the_text_offers_a_copy_when_the_cache_is_too_small(tmp_path, capsys):
    path = files.write(tmp_path / "a.h5", {"x\x1b[2J": DATA}, chunks=(32, 8, 8), compression="gzip")
    before = batchwell.hdf5.cache_size()
    batchwell.hdf5.set_cache_size("100K")
    try:
        main(["inspect", str(path)])
    finally:
        batchwell.hdf5.set_cache_size(before)
    text = capsys.readouterr().out
    assert "64x32x32  float32  32x8x8  gzip     32x    direct" in text
    assert f"batchwell rechunk {path} DST" in text and "\x1b" not in text


def test_the_code_suits_the_kind_of_file(tmp_path, capsys):
    keyed = files.write(
        tmp_path / "k.h5", {f"clips/{n}/{part}": DATA[0, :n] for n in range(20) for part in "ab"}
    )
    assert list(loaded(facts_of(keyed, capsys))["7"]) == ["a", "b"]
    recording = recordings.write_recording(tmp_path / "e.h5", recordings.random_events(99, 120_000, 4, 4))
    assert len(loaded(facts_of(recording, capsys))) == 2
    with open(
        matlab := files.write(tmp_path / "m.bin", {"X": DATA.T}, {"userblock_size": 512}), "r+b"
    ) as file:
        file.write(b"MATLAB 7.3 MAT-file")
    assert len(loaded(facts_of(matlab, capsys))) == 64


def test_an_image_folder(tmp_path, capsys):
    (tmp_path / "cat").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "cat/a.png")
    assert len(loaded(facts_of(tmp_path, capsys))) == 1


@pytest.mark.parametrize("path", files.third_party_files(), ids=lambda path: path.name)
def test_real_files_list_the_datasets_that_h5py_finds(path, capsys):
    try:
        theirs = h5py.File(path)
    except OSError:
        assert main(["inspect", str(path)]) == 2
        return
    with theirs:
        listed = {theirs[each["name"]] for each in facts_of(path, capsys)["datasets"]}
        assert listed >= {theirs[name] for name in files.datasets_in(theirs)}


@pytest.mark.parametrize("name", ["missing.h5", "noise.h5", "noise.bin"])
def test_what_is_not_data_is_one_clear_line(tmp_path, capsys, name):
    for noise in ("noise.h5", "noise.bin"):
        (tmp_path / noise).write_bytes(bytes(range(256)))
    assert main(["inspect", str(tmp_path / name)]) == 2
    assert capsys.readouterr().err.startswith(f"batchwell inspect: {tmp_path / name}: no")
