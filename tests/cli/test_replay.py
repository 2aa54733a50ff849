import json
import random
import re
import shutil
import signal
import stat
from pathlib import Path

import pytest

from batchwell import DataError, DataLoader, WorkerCrashed
from batchwell.workers.failures.report import MOST_REPORTS, read_report
from tests.loader.test_resume import FORMATS, damage
from tests.support import Noise, run_python, write_script

SCRIPT = """
    import ctypes, random, sys, numpy as np, torch, batchwell

    class Unlucky:
        def __init__(self, crash=False, ballast=0):
            self.crash, self.ballast = crash, np.zeros(ballast)
        def __len__(self): return 40
        def __getitem__(self, index):
            draws = random.random(), np.random.rand(), torch.rand(()).item(), batchwell.rng().random()
            if index == 13 and self.crash:
                ctypes.string_at(0)
            if index == 13:
                raise ValueError(f"drew {draws}")
            return index

    if __name__ == "__main__":
        list(batchwell.DataLoader(Unlucky(sys.argv[1] == "crash", int(sys.argv[2])), 8, True, num_workers=2))
"""


def fail(tmp_path, *arguments):
    stderr = run_python(write_script(tmp_path, SCRIPT), *arguments, check=False).stderr
    return stderr, re.search(r"batchwell replay (\S+)", stderr)[1]


def replay(*arguments, **options):
    return run_python("-m", "batchwell", "replay", *arguments, check=False, **options)


def test_a_replay_makes_the_same_draws_and_can_be_debugged(tmp_path):
    stderr, report = fail(tmp_path, "raise", 0)
    again = replay(report, "--pdb", input="p index * 1000\nquit\n")
    assert again.returncode == 1
    assert re.search(r"ValueError: drew \(0.*", stderr)[0] in again.stderr
    assert "13000" in again.stdout
    assert f'File "{tmp_path}/script.py", line 13, in __getitem__\n    raise ValueError(' in again.stderr
    assert stat.S_IMODE(Path(report).stat().st_mode) == 0o600
    shared = shutil.copyfile(report, tmp_path / "shared.json")
    shared.chmod(0o644)
    assert "--trust" in replay(shared).stderr


def test_a_crash_is_replayed_and_the_debugger_stops_before_it(tmp_path):
    _, report = fail(tmp_path, "crash", 0)
    again = replay(report, "--pdb", input="p index * 1000\ncontinue\n")
    assert (again.returncode, "13000" in again.stdout) == (-signal.SIGSEGV, True)


def test_a_large_dataset_is_left_out_and_can_be_given(tmp_path):
    stderr, report = fail(tmp_path, "raise", 10**6)
    assert f"batchwell replay {report} --dataset FILE.py:factory" in stderr
    assert Path(report).stat().st_size < 20_000
    assert "--dataset FILE.py:factory" in replay(report).stderr
    assert (
        re.search(r"drew \(0.*", stderr)[0]
        in replay(report, "--dataset", f"{tmp_path}/script.py:Unlucky").stderr
    )


def test_a_report_of_format_1_still_replays(tmp_path):
    report = FORMATS / "report-v1.json"
    again = replay(report, "--dataset", f"{write_script(tmp_path, SCRIPT)}:Unlucky")
    assert json.loads(report.read_text())["failure"]["cause"] in again.stderr


def test_reports_are_bounded_in_number(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE", str(tmp_path))
    for _ in range(MOST_REPORTS + 5):
        with pytest.raises(ValueError, match="bad sample") as caught:
            list(DataLoader(Noise(1, [0], "raise")))
    assert len(list(tmp_path.glob("reports/*"))) == MOST_REPORTS
    assert read_report(caught.value.report)["sample"] == {"index": 0, "name": "noise/0.bin"}


def test_an_unwritable_cache_does_not_hide_the_error(monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE", "/dev/null/cache")
    with pytest.raises(WorkerCrashed, match="sample 0") as caught:
        list(DataLoader(Noise(1, [0]), num_workers=1, retries=0))
    assert caught.value.report is None


def read_damaged_reports(folder, choices, rounds):
    text, path, refused = (FORMATS / "report-v1.json").read_text(), folder / "report.json", 0
    for _ in range(rounds):
        broken = json.dumps(damage(json.loads(text), choices), default=str)
        path.write_text(choices.choice([broken, broken, text[: choices.randrange(len(text))], "[" * 100_000]))
        try:
            read_report(path)
        except DataError as error:
            assert str(path) in str(error)
            refused += 1
    return refused


def test_a_damaged_report_gives_only_clear_errors(tmp_path):
    assert read_damaged_reports(tmp_path, random.Random(0), 300) > 150


@pytest.mark.parametrize("change", [{"base_seed": 2**70}, {"num_workers": -1}, {"sample_timeout": "x"}])
def test_a_report_with_settings_that_no_loader_has_is_refused(tmp_path, change):
    report = json.loads((FORMATS / "report-v1.json").read_text())
    report["loader"] |= change
    (tmp_path / "report").write_text(json.dumps(report))
    with pytest.raises(DataError, match="report's 'loader' is damaged"):
        read_report(str(tmp_path / "report"))
