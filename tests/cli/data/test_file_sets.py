"""`inspect` and `verify` on tar shards, Parquet files, arrays and tokens."""

import gzip
import json
import os
import warnings

import h5py
import numpy as np
import pytest
import torch

from batchwell import BatchwellWarning
from batchwell.cli.main import main
from testdata.images import encoded, photo, write_folder
from testdata.shards import image_column, labelled_members, write_parquet, write_tar
from tests.parquet.test_rows import cache_of  # noqa: F401

PICTURES = [encoded(photo(24, 32, seed)) for seed in range(6)]


@pytest.fixture
def command(capsys):
    def run(*words, status=0):
        """The facts, after seeing that the text can be printed too."""
        assert main([*map(str, words), "--json"]) == status
        printed = capsys.readouterr()
        if status == 2:
            return printed.err
        if words[0] == "inspect":
            assert main(list(map(str, words))) == 0
            assert json.loads(printed.out)["code"] in capsys.readouterr().out
        return json.loads(printed.out)

    return run


def batches_of(facts):
    names = {}
    exec(facts["script"], names)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", BatchwellWarning)
        return list(names["loader"])


def damaged(verdict):
    return [os.path.basename(each["name"]) for each in verdict["damaged"]]


@pytest.mark.parametrize("paths", [[""], ["*.tar"], ["{0..1}.tar"], ["0.tar", "1.tar"]])
def test_shards_are_described_and_their_code_runs(tmp_path, command, paths):
    write_tar(tmp_path / "0.tar", labelled_members(PICTURES, range(6)))
    write_tar(tmp_path / "1.tar", {"a.png": encoded(photo(24, 32), "PNG"), "a.cls": b"6", "a.txt": b"rare"})
    (tmp_path / "README.md").touch()
    facts = command("inspect", *(tmp_path / path for path in paths))
    assert (facts["kind"], facts["files"], facts["samples"]) == ("tar", 2, 7)
    assert facts["endings"] == {"cls": 7, "jpg": 6, "png": 1, "txt": 1}
    assert [each["holds"] for each in facts["fields"]] == ["pictures, median 32 x 24", "integer"]
    ((pictures, labels),) = batches_of(facts)
    assert (pictures.shape, sorted(labels.tolist())) == ((7, 24, 32, 3), list(range(7)))


def test_every_kind_of_damage_in_shards_is_listed(tmp_path, command):
    members = dict(labelled_members(PICTURES, range(6)))
    whole = write_tar(tmp_path / "0.tar", members)
    assert command("verify", whole, "--fields=.JPG,__url__", "--workers=1")["ok"]
    (tmp_path / "1.tar").write_bytes(whole.read_bytes()[:3000])
    (tmp_path / "2.tar").write_bytes(gzip.compress(whole.read_bytes()))
    del members["0000001.cls"]
    bad = write_tar(tmp_path / "3.tar", members | {"0000002.jpg": PICTURES[2][:-40], "0000003.cls": b"x"})
    verdict = command("verify", tmp_path / "{0..4}.tar", "--workers=1", status=1)
    assert damaged(verdict) == ["1.tar", "2.tar", "4.tar", *(f"3.tar, key 000000{key}" for key in (1, 2, 3))]
    assert verdict["checked"] == 12
    facts = command("inspect", bad)
    assert len(facts["bad"]) == len(batches_of(facts)[0][0]) == 3


def test_parquet_is_described_and_its_code_leaves_out_what_does_not_stack(tmp_path, command):
    columns = {"image": image_column(PICTURES), "label": range(6), "boxes": [[1.0] * n for n in range(6)]}
    facts = command("inspect", write_parquet(tmp_path / "data", columns, 2))
    assert (facts["kind"], facts["samples"], facts["row_groups"]) == ("Parquet", 6, 3)
    assert facts["notes"] == ["Left out, since default collation does not take them: boxes."]
    assert batches_of(facts)[0][0].shape == (6, 24, 32, 3)
    facts = command("inspect", tmp_path / "data", "--fields=boxes,label")
    assert sorted(len(boxes) for boxes, _ in batches_of(facts)[0]) == list(range(6))


def test_parquet_that_does_not_fit_the_cache_gets_blocks(tmp_path, command, cache_of):  # noqa: F811
    cache_of("64K")
    facts = command("inspect", write_parquet(tmp_path / "a.parquet", {"x": range(10_000)}, 500))
    assert 'shuffle="blocks", shuffle_window=32_768' in facts["script"]


def test_every_kind_of_damage_in_parquet_is_listed(tmp_path, command):
    pictures = [PICTURES[0], PICTURES[1][:-40], None, *PICTURES[3:]]
    path = write_parquet(
        tmp_path / "0.parquet", {"image": image_column(pictures)}, 2, write_page_checksum=True
    )
    content = bytearray(path.read_bytes())
    content[content.index(PICTURES[5][-30:-10])] ^= 1
    path.write_bytes(content)
    write_parquet(tmp_path / "1.parquet", {"image": image_column(PICTURES)})
    (tmp_path / "2.parquet").write_bytes(content[:-1])
    verdict = command("verify", tmp_path, "--workers=1", status=1)
    rows = ["0.parquet, row 1", "0.parquet, row 2", "0.parquet, row 4 and those after it"]
    assert (damaged(verdict), verdict["checked"]) == (["2.parquet", *rows], 10)


def test_arrays_are_described_and_a_cut_one_is_listed(tmp_path, command):
    values = np.arange(60, dtype=">f4").reshape(10, 2, 3)
    for name in ("0.npy", "1.npy"):
        np.save(tmp_path / name, values)
    facts = command("inspect", tmp_path)
    assert (facts["kind"], facts["samples"], facts["row_shape"]) == ("npy", 20, [2, 3])
    assert batches_of(facts)[0].sum() == 2 * values.sum()
    os.truncate(tmp_path / "1.npy", 200)
    assert damaged(command("verify", tmp_path, "--workers=1", status=1)) == ["1.npy"]


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64"])
def test_the_type_of_raw_tokens_is_guessed(tmp_path, command, dtype):
    tokens = np.random.default_rng(0).integers(0, 50_257, 1500).astype(dtype)
    tokens.tofile(tmp_path / "train.bin")
    facts = command("inspect", tmp_path / "train.bin")
    assert (facts["kind"], facts["dtype"], facts["tokens"]) == ("tokens", dtype, 1500)
    assert batches_of(facts)[0].tolist() == [tokens[:1025].tolist()]
    verdict = command("verify", tmp_path / "train.bin", "--dtype", dtype, "--offset=1", status=1)
    assert "not a whole number" in verdict["damaged"][0]["error"]


def test_llm_cs_header_is_passed_over(tmp_path, command):
    header, tokens = np.int32([20240520, 1, 1025] + [0] * 253), np.arange(1025, dtype="u2")
    (tmp_path / "a.bin").write_bytes(header.tobytes() + tokens.tobytes())
    assert batches_of(command("inspect", tmp_path))[0].tolist() == [tokens.tolist()]


def test_a_repository_of_hugging_face_gives_its_training_split(tmp_path, command):
    (tmp_path / "data").mkdir()
    (tmp_path / "README.md").touch()
    for split, values in {"train": [1, 1], "test": [2]}.items():
        write_parquet(tmp_path / f"data/{split}-00000-of-00001.parquet", {"x": values})
    facts = command("inspect", tmp_path)
    assert facts["notes"] == ["The files are of several splits: test, train. This is train."]
    assert batches_of(facts)[0][0].tolist() == [1, 1]


def test_arrays_of_one_length_are_the_fields_of_one_dataset(tmp_path, command):
    np.save(tmp_path / "x.npy", np.zeros((4, 2)))
    np.save(tmp_path / "y.npy", np.arange(4))
    (batch,) = batches_of(command("inspect", tmp_path))
    assert (batch["x"].shape, sorted(batch["y"].tolist())) == ((4, 2), [0, 1, 2, 3])


def test_packed_values_are_mentioned_and_unpacked(tmp_path, command):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file["t2m"] = np.full((3, 2), 4, np.int16)
        file["t2m"].attrs.update(scale_factor=0.5, add_offset=270.0)
    facts = command("inspect", tmp_path / "a.nc")
    assert facts["datasets"][0]["packed"]
    assert "Packed with a scale or an offset: t2m" in facts["notes"][0]
    assert torch.all(batches_of(facts)[0] == 272)


def test_what_does_not_apply_is_refused(tmp_path, command):
    (tmp_path / "old").write_bytes(b"CDF\x01" + bytes(40))
    assert "classic netCDF" in command("inspect", tmp_path / "old", status=2)
    shard = write_tar(write_folder(tmp_path / "tree") / "backup.tar", {"a.txt": b""})
    assert "--dtype does not apply" in command("inspect", shard, "--dtype=uint16", status=2)
    assert command("inspect", tmp_path / "tree")["kind"] == "image folder"
    assert "credentials" in command("verify", "s3://key:secret@bucket/a.tar", status=2)
