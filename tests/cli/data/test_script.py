"""The code that `inspect` prints runs, and its loader gives every sample."""

import json
import os
import textwrap
import warnings

import h5py
import numpy as np
import pytest
import torch

import batchwell
from batchwell.cli.main import main
from testdata import events as recordings
from testdata import hdf5 as files
from testdata.images import encoded, photo, write_files, write_folder
from testdata.lmdb import write_lmdb

DATA = files.numbers((40, 4, 4))


@pytest.fixture
def printed(capsys):
    """Inspects a path, and runs the text after "Load it with:". Gives the names that it defines."""

    def run(path, *options):
        assert main(["inspect", str(path), *options]) == 0
        text, _, script = capsys.readouterr().out.partition("Load it with:\n")
        names = {"text": text}
        exec(textwrap.dedent(script), names)
        return names

    return run


def samples_in(loader):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", batchwell.BatchwellWarning)
        batches = list(loader)
    if loader.collate_fn is list:
        return sum(map(len, batches))
    return sum(len(first_column(batch)) for batch in batches)


def first_column(batch):
    if isinstance(batch, dict):
        return first_column(next(iter(batch.values())))
    if isinstance(batch, list) and not isinstance(batch[0], str | bytes):
        return first_column(batch[0])
    return batch


def ragged(count):
    return np.array([np.arange(2 + (row == 5), dtype="u1") for row in range(count)], h5py.vlen_dtype("u1"))


def keyed(**changes):
    return {f"clips/{number:02}/x": DATA[number] for number in range(20)} | {
        f"clips/{name[1:]}": value for name, value in changes.items()
    }


# The datasets of each file; then the source, the number of samples, and whether they stack.
HDF5_LAYOUTS = {
    "one array": ({"x": DATA}, "Rows", 40, True),
    "one row": ({"x": DATA[:1]}, "Rows", 1, True),
    "splits": ({"train/x": DATA, "train/y": np.arange(40), "validation/x": DATA[:9]}, "Rows", 40, True),
    "text labels": ({"x": DATA, "name": ["a", "bc"] * 20, "code": np.array([b"ab"] * 40)}, "Rows", 40, True),
    "big-endian": ({"x": DATA.astype(">u2"), "flag": np.ones(40, bool)}, "Rows", 40, True),
    "names to quote": ({'it\'s "x"\n\\': DATA}, "Rows", 40, True),
    "records": ({"x": np.zeros(40, [("a", "i2"), ("b", "f8")])}, "Rows", 40, False),
    "long doubles": ({"x": DATA.astype(np.longdouble)}, "Rows", 40, False),
    "ragged in the middle": ({"x": ragged(40), "y": np.arange(40)}, "Rows", 40, False),
    "keyed": (keyed(), "Keyed", 20, True),
    "keyed scalars": ({f"{number}": float(number) for number in range(9)}, "Keyed", 9, True),
    "keyed, one of another shape": (keyed(**{"_07/x": DATA[0, :2]}), "Keyed", 20, False),
    "keyed, one with more fields": (keyed(**{"_07/y": 1}), "Keyed", 20, False),
    "keyed, one with a broken link": (keyed(**{"_07/y": h5py.SoftLink("/gone")}), "Keyed", 19, True),
    "an index of PyTables": (
        {"df/table": DATA, "df/_i_table/index/sorted": np.arange(9999)},
        "Rows",
        40,
        True,
    ),
    "cells of MATLAB": (
        {"x": DATA} | {f"#refs#/{letter}": DATA[0] for letter in "abcdefghi"},
        "Rows",
        40,
        True,
    ),
    "events in seconds": ({f"events/{name}": np.linspace(0, 1, 50) for name in "xypt"}, "Rows", 50, True),
}


@pytest.mark.parametrize("layout", HDF5_LAYOUTS)
def test_hdf5(layout, tmp_path, printed):
    contents, source, samples, stacks = HDF5_LAYOUTS[layout]
    with h5py.File(tmp_path / "a [1].h5", "w") as file:
        file.update(contents)
    loader = printed(tmp_path / "a [1].h5")["loader"]
    assert (type(loader.dataset).__name__, samples_in(loader)) == (source, samples)
    assert (loader.collate_fn is not list) == stacks


def test_the_bytes_of_one_image_are_not_offered_as_rows(tmp_path, printed):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in pictures("cat", "dog"):
            file[name] = np.frombuffer(encoded(photo()), np.uint8)
    assert "loader" not in printed(tmp_path / "a.h5")


def test_a_stack_of_images_from_matlab_is_told_its_axis(tmp_path, printed):
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        file["x"] = DATA
    with open(tmp_path / "a.mat", "r+b") as file:
        file.write(b"MATLAB 7.3")
    assert "--axis 0" in printed(tmp_path / "a.mat")["text"]
    assert samples_in(printed(tmp_path / "a.mat", "--axis", "0")["loader"]) == 40


@pytest.mark.parametrize(
    ("text", "options", "labels"),
    [
        ("Löwe.jpg 7\n".encode("mac_roman"), ["--encoding", "mac_roman"], [7]),
        (b"x.jpg:7\n", ["--delimiter", ":"], [7]),
        ("x.jpg\t7\n".encode("utf-16"), ["--delimiter", r"\t", "--no-header"], [7]),
        (b"x.jpg,1\nx.jpg,7\n", ["--header"], [7]),
        (b"Path,Sex,Age,Edema\nx.jpg,Male,68,1\n", ["--columns", "Path,3,Age"], [[1, 68]]),
    ],
)
def test_a_lists_options_reach_the_code_and_verify(text, options, labels, tmp_path, printed):
    write_files(tmp_path, ["x.jpg", "Löwe.jpg"])
    (tmp_path / "list").write_bytes(text)
    ((_, batch),) = printed(tmp_path / "list", *options)["loader"]
    assert batch.tolist() == labels
    assert main(["verify", str(tmp_path / "list"), *options]) == 0


@pytest.mark.parametrize(("option", "message"), [("--encoding", "unknown"), ("--delimiter", "one character")])
def test_a_bad_option_is_refused_in_words(option, message, capsys):
    with pytest.raises(SystemExit):
        main(["inspect", "list.txt", option, "nonsense"])
    assert message in capsys.readouterr().err


def test_a_keyed_store_with_an_empty_member(tmp_path, printed):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(keyed())
        file.create_group("clips/05b")
    assert samples_in(printed(tmp_path / "a.h5")["loader"]) == 21


@pytest.mark.parametrize(("duration_us", "windows"), [(220_000, 4), (20_000, 2)])
def test_events_batch_as_grids_of_the_sensors_size(duration_us, windows, tmp_path, printed):
    events = recordings.random_events(999, duration_us, 6, 8)
    (batch,) = printed(recordings.write_recording(tmp_path / "e.h5", events, t_offset=10**9))["loader"]
    assert batch.shape == (windows, 15, 6, 8)


def test_the_line_for_events_batches_under_torchs_loader_too(tmp_path, printed):
    events = recordings.random_events(999, 220_000, 6, 8)
    dataset = printed(recordings.write_recording(tmp_path / "e.h5", events))["dataset"]
    assert [batch.shape for batch in torch.utils.data.DataLoader(dataset, 2)] == [(2, 15, 6, 8)] * 2


def test_a_batch_has_a_bounded_size(tmp_path, printed):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("too large", (2, 10**10), "u1", chunks=(1, 10**6))
        file.create_dataset("large", (9, 10**8), "u1", chunks=(1, 10**6))
    names = printed(tmp_path / "a.h5")
    assert "over 256 MiB" in names["text"]
    assert (len(names["dataset"]), names["loader"].batch_size) == (9, 2)


def test_what_cannot_be_read_is_not_offered(tmp_path, printed):
    path = files.write(tmp_path / "a.h5", {"x": DATA}, chunks=(1, 4, 4), compression="gzip")
    files.damage_chunk(path, "x", 0)
    names = printed(path)
    assert "loader" not in names and "corrupt" in names["text"] and list(names["file"]) == ["x"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", files.third_party_files(), ids=lambda path: path.name)
def test_real_hdf5_files(path, capsys):
    if main(["inspect", str(path), "--json"]):
        pytest.skip("HDF5 cannot open it")
    facts, names = json.loads(capsys.readouterr().out), {}
    exec(facts["script"], names)
    if "loader" in names:
        assert sum(1 for _ in zip(range(50), names["loader"], strict=False)) == min(len(names["loader"]), 50)
    else:
        assert isinstance(names["file"], batchwell.hdf5.File)
    for dataset in facts["datasets"][:20]:
        exec(dataset["code"], names)


def pictures(*folders):
    return [f"{folder}/{number}.jpg" for folder in folders for number in range(2)]


# The folders of each tree; then the classes, and the labels of each further dataset.
TREES = {
    "classes": (["cat", "dog"], ["cat", "dog"], {}),
    "classes with subfolders": (["cat/images", "dog/images"], ["cat", "dog"], {}),
    "vehicles": (["bus", "train"], ["bus", "train"], {}),
    "classes that sound like splits": (
        ["ant", "bee", "bullet_train", "cat", "test_tube"],
        ["ant", "bee", "bullet_train", "cat", "test_tube"],
        {},
    ),
    "splits": (["train/cat", "train/dog", "validation/dog"], ["cat", "dog"], {"validation_dataset": [1, 1]}),
    "one split": (["train/cat", "train/dog"], ["cat", "dog"], {}),
    "a split beside unlabelled images": (["train/cat", "train/dog", "extra"], ["cat", "dog"], {}),
    "an unlabelled test set": (["Training/cat", "Training/dog", "Test"], ["cat", "dog"], {}),
    "a split with other classes": (["train/cat", "train/dog", "val/ant"], ["cat", "dog"], {}),
    "unpacked archives": (
        ["all/seg_train/seg_train/cat", "all/seg_train/seg_train/dog", "all/2-test/2-test/cat"],
        ["cat", "dog"],
        {"_2_test_dataset": [0, 0]},
    ),
    "a wrapper": (["images/cat", "images/dog"], ["cat", "dog"], {}),
}


@pytest.mark.parametrize("tree", TREES)
def test_image_trees(tree, tmp_path, printed):
    folders, classes, others = TREES[tree]
    names = printed(write_files(tmp_path, pictures(*folders)))
    assert names["dataset"].classes == classes and samples_in(names["loader"]) == 2 * len(classes)
    assert others == {
        name: torch.cat([labels for _, labels in batchwell.DataLoader(dataset, 2)]).tolist()
        for name, dataset in names.items()
        if name.endswith("_dataset")
    }


@pytest.mark.parametrize("folders", [["train", "validation"], ["train2017", "val2017"], ["test"]])
def test_splits_without_classes_get_no_code(folders, tmp_path, printed):
    names = printed(write_files(tmp_path, pictures(*folders)))
    assert "dataset" not in names and "images.List" in names["text"] and "  classes" not in names["text"]


def test_a_loop_of_links_is_an_error_and_not_a_hang(tmp_path, capsys):
    write_files(tmp_path, pictures("cat", "dog"))
    (tmp_path / "ant").mkdir()
    (tmp_path / "ant/again").symlink_to(tmp_path / "ant")
    assert main(["inspect", str(tmp_path)]) == 2
    assert "links back" in capsys.readouterr().err


@pytest.mark.parametrize("odd_one", [0, 1, 199])
@pytest.mark.parametrize("kind", ["folder", "list", "labelled list", "LMDB"])
def test_images_of_different_sizes_stack_even_if_none_was_looked_at(kind, odd_one, tmp_path, printed):
    contents = [encoded(photo(8, 8))] * 200
    contents[odd_one] = encoded(photo(12, 9), "PNG", "L")
    (tmp_path / "cat").mkdir()
    for number, content in enumerate(contents):
        (tmp_path / f"cat/{number:03}.jpg").write_bytes(content)
    path = tmp_path
    if kind == "LMDB":
        path = write_lmdb(tmp_path / "db", {b"%03d" % number: each for number, each in enumerate(contents)})
    elif kind != "folder":
        path, label = tmp_path / "all.txt", " 0.5" * (kind == "labelled list")
        path.write_text("".join(f"cat/{number:03}.jpg{label}\n" for number in range(200)))
    assert samples_in(printed(path)["loader"]) == 200


def test_bad_images_that_were_seen_are_skipped(tmp_path, printed):
    os.truncate(write_folder(tmp_path) / "bee/1.jpg", 700)
    assert samples_in(printed(tmp_path)["loader"]) == 11


def test_a_list_whose_files_are_elsewhere_gets_code_only_with_its_root(tmp_path, printed):
    root = write_folder(tmp_path / "pictures")
    (tmp_path / "train.txt").write_text("ant/0.jpg 0\nbee/0.jpg 1\n")
    names = printed(tmp_path / "train.txt")
    assert "dataset" not in names and "--root" in names["text"]
    assert samples_in(printed(tmp_path / "train.txt", "--root", str(root))["loader"]) == 2


def test_records_that_are_not_images_come_as_bytes(tmp_path, printed):
    path = write_lmdb(tmp_path / "db", {b"a": b"BMW", b"b": b"some text"}, database=b"train")
    (batch,) = printed(path, "--database=train")["loader"]
    assert sorted(batch) == [b"BMW", b"some text"]
