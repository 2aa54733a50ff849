"""What the first release pickled loads, and works."""

import importlib
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import batchwell
from batchwell import DataError, hdf5, images
from batchwell.old_names import MOVED
from batchwell.storage import file_version
from tests.formats.make_pickles import FIXTURE, PIXELS, VALUES, from_text

STORED = json.loads(FIXTURE.read_text())
ROWS = VALUES.tolist()
ANT, BEE = (pixels.tolist() for pixels in PIXELS)

# For each pickle: what is done with it, and what that gives.
USES = {
    "SharedList": (list, ["a", [1, 2]]),
    "SharedDict": (dict, {"a": 1, (2, "b"): [3]}),
    "Indexed": (lambda indexed: indexed[1], ["y", 1]),
    "Rows of one field": (lambda rows: list(batchwell.DataLoader(rows, 6, num_workers=1)), [ROWS]),
    "Rows of a tuple": (lambda rows: (len(rows), rows[7]), [12, [ROWS[1], "b"]]),
    "Rows of a dict": (lambda rows: list(batchwell.DataLoader(rows, 6)), [{"x": ROWS}]),
    "Keyed": (lambda store: (store["two"], list(batchwell.DataLoader(store, 2))), [ROWS[1], [ROWS[:2]]]),
    "Keys": (list, ["one", "two"]),
    "File": (lambda file: file["plain"][2], ROWS[2]),
    "Group": (lambda group: group["one"][...], ROWS[0]),
    "Dataset": (lambda dataset: dataset[[4, 1]], [ROWS[4], ROWS[1]]),
    "attrs": (dict, {"unit": "mm"}),
    "views": (lambda views: [view[0] for view in views], ["a", ROWS[0], 2.5]),
    "Recording": (lambda recording: recording.between(500, 1999)["x"], [1, 2]),
    "Windows": (lambda windows: windows[0], [[[0, -1, 0, 0], [1, 0, 0, 0]]]),
    "Records": (lambda records: (list(records), records.read("1")), [[b"zero", b"one"], b"one"]),
    "Records of a list": (list, [[b"ONE", 5], [b"ZERO", 7]]),
    "Folder": (lambda folder: (list(folder), folder.classes), [[[ANT, 0], [BEE, 1]], ["ant", "bee"]]),
    "samples": (lambda samples: samples[1], ["/proc/self/cwd/photos/bee/0.png", 1]),
    "List": (lambda listed: listed[1], [PIXELS[1][2:6, 2:6].tolist(), 7]),
    "Compose": (
        lambda steps: (steps(PIXELS[0]) * 255).round(),
        PIXELS[0][:, ::-1].transpose(2, 0, 1).tolist(),
    ),
    "Stats": (
        lambda stats: (stats.as_dict()["samples"], stats.pictures, "1 batches" in str(stats)),
        [2, [0, 0, 0], True],
    ),
    "BatchInfo": (lambda info: (info.epoch, info.indices), [0, [0, 1]]),
    "errors": (
        lambda errors: (str(errors[0]), errors[1].index, isinstance(errors[2], FileNotFoundError)),
        ["cut", 3, True],
    ),
    "functions": (list, [batchwell.rng, images.decode, hdf5.read_waste, hdf5.cache_size]),
    "handles in a report": (lambda handles: (handles[0][1], handles[1].locked()), [ROWS[1], False]),
}


def load(name):
    return pickle.loads(from_text(STORED["pickles"][name]))


def plain(value):
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return value


@pytest.fixture
def copied_files(tmp_path, monkeypatch):
    """The files that the pickles were made from, with their times."""
    monkeypatch.chdir(tmp_path)
    for name, file in STORED["files"].items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(from_text(file["content"]))
        os.utime(name, ns=(file["modified_ns"], file["modified_ns"]))


@pytest.fixture
def original_files(copied_files, monkeypatch):
    """With their inodes too, which no test can choose."""
    inodes = {os.stat(name).st_ino: file["inode"] for name, file in STORED["files"].items()}
    stamp_fields = file_version._stamp_fields
    monkeypatch.setattr(
        file_version, "_stamp_fields", lambda status: (inodes[status.st_ino], *stamp_fields(status)[1:])
    )


@pytest.mark.parametrize("name", STORED["pickles"])
def test_a_pickle_of_the_first_release_works(original_files, name):
    use, expected = USES[name]
    assert plain(use(load(name))) == expected
    if name != "handles in a report":  # which pickle itself refuses
        assert plain(use(pickle.loads(pickle.dumps(load(name))))) == expected


@pytest.mark.parametrize("name", ["Rows of one field", "Keyed", "Dataset", "Windows", "Records"])
def test_such_a_pickle_loads_without_its_file_and_raises_when_it_is_read(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    source = load(name)
    with pytest.raises(DataError, match=r"is gone|No such file"):
        source[0]


def test_such_a_pickle_has_no_fingerprint_and_treats_another_time_as_it_did(original_files):
    for name in ("a.h5", "db"):
        os.utime(name, (1, 1))
    with pytest.raises(DataError, match="has changed"):
        load("Rows of one field")[0]
    assert list(load("Records")) == [b"zero", b"one"]


@pytest.mark.parametrize("module", MOVED)
def test_every_row_leads_to_a_class_or_function(module):
    old = importlib.import_module(f"batchwell.{module}")
    assert all(callable(getattr(old, name)) for name in MOVED[module])
