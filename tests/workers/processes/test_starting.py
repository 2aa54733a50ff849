"""A worker that cannot be started is an error at once, and one that is half started is no orphan."""

import contextlib
import errno
import multiprocessing
import os
import resource
import signal
import subprocess
from multiprocessing import util

import psutil
import pytest

from batchwell import DataLoader
from tests.support import Noise, descendants, first_time, indices_of, is_running, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::batchwell.BatchwellWarning")


def refuse_forks(monkeypatch, code, is_refused):
    """Root is exempt from `ulimit -u`, so the refusal is staged."""
    fork = os.fork

    def limited_fork():
        if is_refused():
            raise OSError(code, os.strerror(code))
        return fork()

    monkeypatch.setattr(os, "fork", limited_fork)


@pytest.mark.parametrize("room", [0, 1, 2])
@pytest.mark.parametrize(("code", "limit"), [(errno.EAGAIN, "ulimit -u"), (errno.ENOMEM, "ulimit -v")])
def test_a_refused_fork_raises_the_systems_error(tmp_path, monkeypatch, room, code, limit):
    before = descendants()
    refuse_forks(monkeypatch, code, lambda: not any(first_time(tmp_path, place) for place in range(room)))
    with pytest.raises(OSError, match=f"worker cannot be started: .*{limit}") as caught:
        list(DataLoader(range(64), 4, num_workers=2))
    assert (type(caught.value), caught.value.errno) == (type(OSError(code, "")), code)
    wait_until(lambda: not any(map(is_running, descendants() - before)))


def test_a_refused_replacement_costs_no_sample_and_can_be_tried_again(tmp_path, monkeypatch):
    has_died = (tmp_path / "20").exists
    refuse_forks(monkeypatch, errno.EAGAIN, lambda: has_died() and first_time(tmp_path))
    batches, seen = iter(DataLoader(Noise(40, [20], "kill", tmp_path), 4, num_workers=1, retries=1)), []
    with pytest.raises(BlockingIOError, match="worker cannot be started"):
        seen.extend(batches)
    assert indices_of([*seen, *batches]) == list(range(40))


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_refused_spawn_raises_the_systems_error(monkeypatch, method):
    def refuse(*arguments, **options):
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    def end_as_the_server_does(process):
        raise EOFError

    monkeypatch.setattr(util, "spawnv_passfds", refuse)
    monkeypatch.setattr(subprocess, "Popen", refuse)
    monkeypatch.setattr(multiprocessing.context.ForkServerProcess, "start", end_as_the_server_does)
    with pytest.raises(BlockingIOError, match="ulimit -u"):
        list(DataLoader(range(4), num_workers=1, multiprocessing_context=method))


def load_with_ever_more_descriptors():
    list(DataLoader(range(4), num_workers=1))  # all imports are done
    usual, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for spare in range(100):
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + spare, hard))
        try:
            assert list(DataLoader(range(4), None, num_workers=2)) == [0, 1, 2, 3]
            break
        except OSError as error:
            assert error.errno == errno.EMFILE and "ulimit -n" in str(error)
        resource.setrlimit(resource.RLIMIT_NOFILE, (usual, hard))
    assert 0 < spare < 99


def test_running_out_of_descriptors_at_any_step_is_said():
    trainer = multiprocessing.Process(target=load_with_ever_more_descriptors)
    trainer.start()
    trainer.join(120)
    trainer.kill()
    assert trainer.exitcode == 0


def stop_the_job_as_a_worker_is_forked():
    os.setsid()
    fork, trainer = os.fork, os.getpid()

    def fork_and_stop():
        is_template = os.getpid() != trainer
        pid = fork()
        if is_template and pid:
            os.killpg(0, signal.SIGSTOP)
        elif is_template:
            signal.pause()  # it is stopped before it has done anything
        return pid

    os.fork = fork_and_stop
    list(DataLoader(range(4), num_workers=1))


def test_a_trainer_that_is_killed_while_stopped_leaves_no_half_started_worker():
    job = multiprocessing.Process(target=stop_the_job_as_a_worker_is_forked)
    job.start()
    try:
        trainer = psutil.Process(job.pid)
        wait_until(lambda: trainer.status() == psutil.STATUS_STOPPED)
        children = [child.pid for child in trainer.children(recursive=True)]
        assert len(children) == 2
        job.kill()
        wait_until(lambda: not any(map(is_running, children)))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.join()
