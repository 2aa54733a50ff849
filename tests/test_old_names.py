"""What the first release pickled loads, and works. After a move, the first tests say what is missing."""

import collections
import importlib
import io
import json
import os
import pickle
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import batchwell
from batchwell import DataError
from batchwell.old_names import MOVED
from tests.formats.make_pickles import FIXTURE, PIXELS, VALUES, from_text, next_pass, public_objects
from tests.support import ROOT, run_python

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
    "Views": (
        lambda views: (views(PIXELS[0])[0].shape, views(PIXELS[0])[1]),
        [[4, 4, 3], PIXELS[0][3:5, 3:5].tolist()],
    ),
    "Batched": (
        lambda steps: (steps(torch.tensor([ANT], dtype=torch.uint8))[0] * 255).round(),
        PIXELS[0][:, ::-1].transpose(2, 0, 1).tolist(),
    ),
    "Stats": (
        lambda stats: (stats.as_dict()["samples"], stats.errors[0].index, "1 batches" in str(stats)),
        [2, 2, True],
    ),
    "BatchInfo": (lambda info: (info.epoch, info.indices), [0, [0, 1]]),
    "errors": (lambda errors: (str(errors[0]), errors[1].index, errors[2].index), ["cut", 3, 4]),
    "a missing file's error": (lambda error: isinstance(error, FileNotFoundError), True),
    "a worker's error": (lambda error: (type(error), "sample 0" in str(error)), [KeyError, True]),
    "classes and functions": (
        lambda public: [name for name, item in public.items() if item is not pkgutil.resolve_name(name)],
        [],
    ),
    "handles in a report": (
        lambda held: (
            held["hdf5"][1],
            held["lmdb"].begin().get(b"1"),
            held["lock"].locked(),
            held["closed"][1].closed,
        ),
        [ROWS[1], b"one", False, True],
    ),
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


def exists(name):
    module, _, attribute = name.partition(":")
    return hasattr(importlib.import_module(module), attribute)


def objects_within(item):
    """Those of batchwell's classes that a pickle of `item` holds, by class."""
    found = collections.defaultdict(list)

    class Noting(pickle.Pickler):
        def reducer_override(self, part):
            if type(part).__module__.startswith("batchwell"):
                found[type(part)].append(part)
            return NotImplemented

    Noting(io.BytesIO()).dump(item)
    return found


@pytest.fixture
def copied_files(tmp_path, monkeypatch):
    """The files that the pickles were made from, with their times, as on another machine."""
    monkeypatch.chdir(tmp_path)
    for name, file in STORED["files"].items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(from_text(file["content"]))
        os.utime(name, ns=(file["modified_ns"], file["modified_ns"]))


def test_every_name_in_the_pickles_is_found():
    missing = [name for name in STORED["names"] if not exists(name)]
    assert not missing, f"old_names.MOVED needs rows for {missing}, or a module that stays must import them"


def test_every_row_is_used_and_leads_to_a_class_or_function():
    for module, names in MOVED.items():
        old = importlib.import_module(f"batchwell.{module}")
        for name, place in names.items():
            assert getattr(old, name) is pkgutil.resolve_name(f"batchwell.{place}")


def test_old_objects_have_every_attribute_of_new_ones(copied_files):
    made_today = public_objects()
    missing = set()
    for name in made_today:
        new_ones = objects_within(made_today[name])
        for kind, old_ones in objects_within(load(name)).items():
            wanted = {attribute for new in new_ones[kind] for attribute in getattr(new, "__dict__", ())}
            missing |= {
                f"{kind.__name__}.{each}" for each in wanted for old in old_ones if not hasattr(old, each)
            }
    assert not missing, f"{sorted(missing)} need a default on the class, or a value from __setstate__"


@pytest.mark.parametrize("name", STORED["pickles"])
def test_a_pickle_of_the_first_release_works(copied_files, name):
    use, expected = USES[name]
    assert plain(use(load(name))) == expected
    if name != "handles in a report":  # which pickle itself refuses
        assert plain(use(pickle.loads(pickle.dumps(load(name))))) == expected


@pytest.mark.parametrize("name", STORED["loaders"])
def test_a_pickled_loader_gives_the_pass_that_the_first_release_gave(name):
    stored = STORED["loaders"][name]
    assert next_pass(pickle.loads(from_text(stored["pickle"]))) == stored["next pass"]


@pytest.mark.parametrize("name", ["Rows of one field", "Keyed", "Dataset", "Windows", "Records"])
def test_such_a_pickle_loads_without_its_file_and_raises_when_it_is_read(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    source = load(name)
    with pytest.raises(DataError, match=r"is gone|No such file"):
        source[0]


def test_such_a_pickle_has_no_fingerprint_and_treats_another_time_as_it_did(copied_files):
    for name in ("a.h5", "db"):
        os.utime(name, (1, 1))
    with pytest.raises(DataError, match="has changed"):
        load("Rows of one field")[0]
    assert list(load("Records")) == [b"zero", b"one"]


def test_every_old_module_imports_and_hides_nothing_public():
    """cloudpickle names modules in a user's function that the function never uses."""
    script = f"""
import importlib, batchwell
packages = [batchwell, batchwell.augment, batchwell.events, batchwell.hdf5, batchwell.images, batchwell.lmdb]
public = lambda: [getattr(package, name) for package in packages for name in package.__all__]
before = public()
for module in {STORED["modules"].split()}:
    importlib.import_module(module)
assert public() == before
"""
    run_python("-c", script)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("batchwell.hdf5.never_there")


def test_no_code_of_ours_imports_an_old_module():
    stale = []
    for path in (
        path for folder in ("src", "benchmarks", "examples") for path in (ROOT / folder).rglob("*.py")
    ):
        for module in re.findall(r"from (batchwell\.[\w.]+) import", path.read_text()):
            place = ROOT / "src" / module.replace(".", "/")
            if not place.with_suffix(".py").exists() and not (place / "__init__.py").exists():
                stale.append(f"{path.relative_to(ROOT)}: {module}")
    assert not stale
