import json

import h5py
import numpy as np
import pytest

from tests.support import run_python, write_script

DATASETS = """
    import ctypes, multiprocessing, os, queue, socket, time, h5py, numpy as np, torch, batchwell

    class Healthy(torch.utils.data.Dataset):
        def __init__(self):
            self.rng = np.random.default_rng(0)  # used only here
            self.values = self.rng.random((64, 4))
        def __len__(self): return 64
        def __getitem__(self, index): return self.values[index] + np.random.rand(), index

    class Faulty(Healthy):
        kept = []
        def __getitem__(self, index):
            self.kept.append(np.ones(20_000)); time.sleep(0.001)
            return np.float32("nan" if index == 9 else self.rng.random())

    class Awkward(Healthy):
        def __init__(self):
            self.lock, self.source = multiprocessing.get_context("spawn").Lock(), (n for n in range(9))
        def __getitem__(self, index):
            with h5py.File(os.path.join(os.path.dirname(__file__), "rows.h5")) as file:
                return file["x"][index]

    class Ragged(Healthy):
        def __getitem__(self, index): return np.zeros(index)

    class Crashing(Healthy):
        def __getitem__(self, index): return index if index != 9 else ctypes.string_at(0)

    class Hanging(Healthy):
        def __getitem__(self, index): return index if index != 9 else time.sleep(999)

    def loader():
        return torch.utils.data.DataLoader(Awkward(), 2, num_workers=2)

    def dying():
        os.abort()
"""


def check(folder, name, *options):
    target = f"{write_script(folder, DATASETS)}:{name}"
    return run_python("-m", "batchwell", "check", target, "--timeout=2", *options, check=False)


def findings(folder, name):
    done = check(folder, name, "--json")
    found = json.loads(done.stdout)["findings"]
    assert all(finding["fix"] for finding in found)
    return done.returncode, {finding["check"]: finding["message"] for finding in found}


def test_a_healthy_dataset_has_no_findings(tmp_path):
    done = check(tmp_path, "Healthy", "--seconds=0.2")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "No findings.")
    assert done.stdout.split()[:4] == ["workers", "batchwell", "torch", "batches/s"]


def test_faults_are_named(tmp_path):
    status, found = findings(tmp_path, "Faulty")
    assert (status, set(found)) == (1, {"nan", "generators", "workers", "memory"})
    assert "sample 9" in found["nan"]
    assert "dataset.rng" in found["generators"]


def test_advice_alone_passes(tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file.create_dataset("x", data=np.ones((64, 4000)), chunks=(64, 500), compression="gzip")
    status, found = findings(tmp_path, "loader")
    assert (status, set(found)) == (0, {"locks", "spawn", "hdf5"})
    assert "dataset.source" in found["spawn"]


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("Ragged", "collate", "equal size"),
        ("Crashing", "samples", "sample 9 killed its worker"),
        ("Hanging", "samples", "sample 9 hung"),
        ("dying", "factory", "SIGABRT"),
    ],
)
def test_a_dataset_that_cannot_be_read_is_survived(tmp_path, name, kind, words):
    status, found = findings(tmp_path, name)
    assert (status, list(found)) == (1, [kind])
    assert words in found[kind]
