import multiprocessing
import os
import signal
import time

import pytest

from batchwell.storage import file_indexes as module
from batchwell.storage.file_indexes import file_indexes

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture
def paths(tmp_path):
    for number in range(40):
        (tmp_path / f"{number}.bin").write_bytes(b"%d" % number)
    return [str(tmp_path / f"{number}.bin") for number in range(40)]


def content_of(file):
    return file.read_ranges([0], [9])[0]


def indexes(paths, build=content_of):
    return [index for _, index in file_indexes(paths, "a file", None, build)]


def test_ranks_share_the_work_and_each_gets_all_of_it(paths, tmp_path):
    def build(file):
        with open(tmp_path / "log", "a") as log:
            log.write(f"{file.path}\n")
        time.sleep(0.02)
        return content_of(file)

    def rank():
        assert indexes(paths, build) == [b"%d" % number for number in range(40)]

    ranks = [multiprocessing.Process(target=rank) for _ in range(3)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    assert [each.exitcode for each in ranks] == [0, 0, 0]
    assert sorted((tmp_path / "log").read_text().splitlines()) == sorted(paths)


def test_only_a_file_that_has_changed_is_indexed_again(paths):
    indexes(paths)
    with open(paths[1], "ab") as file:
        file.write(b"!")
    assert indexes([paths[2], paths[1], paths[2]], lambda file: b"again") == [b"2", b"again", b"2"]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rank_that_dies_or_stops_at_its_work_holds_up_no_other(paths, fate, monkeypatch):
    monkeypatch.setattr(module, "_PATIENCE", 0.1)
    rank = multiprocessing.Process(target=indexes, args=(paths[:1], lambda file: os.kill(os.getpid(), fate)))
    rank.start()
    try:
        os.waitid(os.P_PID, rank.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        assert indexes(paths[:2]) == [b"0", b"1"]
    finally:
        rank.kill()
        rank.join()


def test_it_needs_no_cache_folder(paths, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE", paths[0])
    assert indexes(paths[:2]) == [b"0", b"1"]
