import json

import h5py
import numpy as np
import pytest

from batchwell.cli.main import main
from tests.support import run_python, write_script

DATASETS = """
    import argparse, ctypes, multiprocessing, os, time, h5py, numpy as np, torch, batchwell, PIL.Image

    argparse.ArgumentParser().parse_args()

    class Healthy(torch.utils.data.Dataset):
        def __init__(self):
            self.rng = np.random.default_rng(0)  # used only here
            self.values = self.rng.random((64, 4))
        def __len__(self): return 64
        def __getitem__(self, index): return self.values[index] + np.random.rand(), index

    class Faulty(Healthy):
        kept = []
        def __len__(self): return 16
        def __getitem__(self, index):
            self.kept.append(np.ones(100_000)); time.sleep(0.001)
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
        manager = multiprocessing.get_context("fork").Manager()  # its server must not outlive the check
        os.abort()

    class Threaded(Healthy):
        def __init__(self):
            torch.set_num_threads(2)
            self.values = torch.rand(8, 100_000).sqrt()
        def __getitem__(self, index):
            return self.values[index % 8].sqrt(), PIL.Image.new("L", (2, 2), 1 // (index != 5)), object()

    class Stateful(torch.utils.data.Sampler):
        rng = np.random.default_rng(0)
        def __iter__(self): return iter([5, *self.rng.permutation(64).tolist()])

    def tolerant():
        options = {"collate_fn": list, "on_error": "skip", "max_errors": None}
        return batchwell.DataLoader(Threaded(), 2, sampler=Stateful(), **options)

    class ReadOnce(torch.utils.data.IterableDataset):
        def __iter__(self): return self.numbers

    class Unsplit(torch.utils.data.IterableDataset):
        def __iter__(self): return iter(range(40))

    def give_numbers(worker):
        torch.utils.data.get_worker_info().dataset.numbers = iter(range(worker, 40, 2))

    def only_in_workers():
        return torch.utils.data.DataLoader(ReadOnce(), 4, num_workers=2, worker_init_fn=give_numbers)

    def mix():
        return batchwell.Mix({"a": batchwell.DataLoader(Healthy(), 4, num_workers=1, seed=0)}, steps=9)

    def nan_batches():
        return ({"x": torch.tensor([step, float("nan") if step == 1 else 0])} for step in range(3))

    def raising_batches():
        yield 1
        raise OSError("the share is gone")

    def crashing_batches():
        yield 1
        ctypes.string_at(0)

    def hanging_batches():
        yield 1
        time.sleep(999)

    def no_batches():
        return iter([])
"""


def check(folder, name, *options):
    target = f"{write_script(folder, DATASETS)}:{name}"
    return run_python("-m", "batchwell", "check", target, "--timeout=2", *options, check=False)


def findings(folder, name, *options):
    done = check(folder, name, "--json", *options)
    found = json.loads(done.stdout)["findings"]
    assert all(finding["fix"] for finding in found)
    return done.returncode, {finding["check"]: finding["message"] for finding in found}


def test_a_healthy_dataset_has_no_findings(tmp_path):
    done = check(tmp_path, "Healthy", "--seconds=0.05")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "No findings.")
    assert done.stdout.split()[:4] == ["workers", "batchwell", "torch", "batches/s"]


@pytest.mark.parametrize(("name", "advice"), [("tolerant", {"warnings"}), ("only_in_workers", set())])
def test_a_loader_that_trains_well_has_no_faults(tmp_path, name, advice):
    status, found = findings(tmp_path, name, "--seconds=0.02")
    assert (status, set(found)) == (0, advice)


def test_a_wrong_argument_is_not_a_finding(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["check", "gone.py:make"]) == 2
    assert "no such Python file" in capsys.readouterr().err


def test_faults_are_named(tmp_path):
    status, found = findings(tmp_path, "Faulty", "--seconds=0.15")
    assert (status, set(found) - {"threads"}) == (1, {"nan", "generators", "workers", "memory"})
    assert "sample 9" in found["nan"]
    assert "dataset.rng" in found["generators"]


@pytest.mark.parametrize("name", ["Reusing", "reusing_loader"])
def test_a_sample_that_depends_on_the_one_before_is_a_fault_with_batches_in_step_too(tmp_path, name):
    code = """
        from torch.utils.data import DataLoader

        class Reusing:
            kept = None

            def __len__(self):
                return 64

            def __getitem__(self, index):
                if self.kept is None:
                    self.kept = index
                    return index
                sample, self.kept = self.kept, None
                return sample

        def reusing_loader():
            return DataLoader(Reusing(), 4)
    """
    target = f"{write_script(tmp_path, code)}:{name}"
    done = run_python("-m", "batchwell", "check", target, "--seconds=0.02", check=False)
    assert done.returncode == 1
    assert "FAULT (workers)" in done.stdout


def test_a_stream_that_every_worker_reads_whole_is_a_fault(tmp_path):
    status, found = findings(tmp_path, "Unsplit", "--seconds=0.02")
    assert (status, set(found)) == (1, {"workers"})


def test_advice_alone_passes(tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file.create_dataset("x", data=np.ones((64, 4000)), chunks=(64, 500), compression="gzip")
    status, found = findings(tmp_path, "loader", "--seconds=0.05")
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


def examine(folder, capfd, name, *options):
    """In this process, which spares the imports."""
    status = main(["check", f"{write_script(folder, DATASETS)}:{name}", "--json", "--seconds=0.02", *options])
    return status, json.loads(capfd.readouterr().out)


def test_any_iterable_of_batches_is_read_and_timed(tmp_path, capfd):
    status, result = examine(tmp_path, capfd, "mix")
    assert (status, result["findings"]) == (0, [])
    assert result["own_rate"] > 0


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("nan_batches", "batch['x'] holds NaN, in batch 1"),
        ("raising_batches", "Batch 1 raised OSError: the share is gone"),
        ("crashing_batches", "crashed with SIGSEGV"),
        ("hanging_batches", "hung for"),
        ("no_batches", "no batches"),
    ],
)
def test_the_faults_of_an_iterable_of_batches_are_named(tmp_path, capfd, name, words):
    status, result = examine(tmp_path, capfd, name, "--timeout=1" if "hang" in name else "--timeout=60")
    assert status == 1
    assert words in result["findings"][0]["message"]
