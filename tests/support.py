"""Datasets, comparisons and process tools that the loader's tests share."""

import ctypes
import dataclasses
import os
import random
import signal
import socket
import subprocess
import sys
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import psutil
import torch

import batchwell

ROOT = Path(__file__).parent.parent


def assert_same(ours, theirs, place="batch"):
    assert type(ours) is type(theirs), f"{place}: {type(ours)} is not {type(theirs)}"
    if isinstance(ours, torch.Tensor):
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{place}: {text}"
        )
    elif isinstance(ours, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, place, strict=True)
    elif isinstance(ours, Mapping):
        assert list(ours) == list(theirs), place
        for key in ours:
            assert_same(ours[key], theirs[key], f"{place}[{key!r}]")
    elif isinstance(ours, list | tuple):
        assert len(ours) == len(theirs), f"{place}: {len(ours)} items, not {len(theirs)}"
        for number, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{place}[{number}]")
    elif dataclasses.is_dataclass(ours):
        for field in dataclasses.fields(ours):
            assert_same(getattr(ours, field.name), getattr(theirs, field.name), f"{place}.{field.name}")
    else:
        assert ours == theirs, place


def count_ours(caught):
    """A collection of other tests' garbage can add a ResourceWarning at any time."""
    return sum(each.category is batchwell.BatchwellWarning for each in caught)


def first_time(folder, name="once"):
    """True for exactly one caller, whichever process it is in."""
    try:
        os.close(os.open(Path(folder, str(name)), os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def misbehave(how):
    {
        "segfault": lambda: ctypes.string_at(0),
        "abort": os.abort,
        "exit": lambda: os._exit(3),
        "sys.exit": lambda: sys.exit(4),
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
        "sleep": lambda: time.sleep(600),
        "hold the GIL": lambda: [ctypes.PyDLL(None).pause() for _ in range(99)],
        "raise": lambda: int("bad sample"),
    }[how]()


class Noise(torch.utils.data.Dataset):
    """Each sample is its index and a draw from every generator. `bad` ones misbehave, always or `once`."""

    def __init__(self, length, bad=(), how="segfault", once=None):
        self.length, self.bad, self.how, self.once = length, bad, how, once

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        draws = [random.random(), np.random.rand(), torch.rand(()).item(), batchwell.rng().random()]
        if index in self.bad and (self.once is None or first_time(self.once, index)):
            misbehave(self.how)
        return index, torch.tensor(draws, dtype=torch.float64)

    def sample_name(self, index):
        return f"noise/{index}.bin"


class BatchedNoise(Noise):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Counter(torch.utils.data.IterableDataset):
    """Each worker counts through its share, with a random draw per sample. It can be resumed."""

    def __init__(self, length, bad=(), once=None):
        self.length, self.bad, self.once, self.position = length, bad, once, 0

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        share = range(self.length)[info.id :: info.num_workers] if info else range(self.length)
        while self.position < len(share):
            value = share[self.position]
            if value in self.bad and (self.once is None or first_time(self.once, value)):
                misbehave("kill")
            self.position += 1
            yield value, batchwell.rng().random(), random.random() if info else 0.0
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def indices_of(batches):
    return [index for batch in batches for index in batch[0].tolist()]


ASK_FOR_FORK = "import multiprocessing; multiprocessing.set_start_method('fork', force=True)"


def write_script(folder, code, name="script.py"):
    path = Path(folder, name)
    # From Python 3.14 on, fork must be asked for. The first line is empty, so the others keep their numbers.
    prelude = ASK_FOR_FORK if sys.version_info >= (3, 14) and code.startswith("\n") else ""
    path.write_text(prelude + textwrap.dedent(code))
    return path


def environment(**extra):
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(paths),
        **{name: str(value) for name, value in extra.items()},
    }


ORDINARY_PATH = environment()["PYTHONPATH"]
"""For tests of an interpreter's start or exit: it lacks `startup`, which is added once the tests begin."""


def run_python(*arguments, check=True, prefix=(), cwd=None, input=None, **variables):
    command = [*prefix, sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        env=environment(**variables),
        timeout=400,
        cwd=cwd,
        input=input,
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def torchrun(script, *arguments, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    return run_python(*launch, script, *arguments, GLOO_SOCKET_IFNAME="lo", **options)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def descendants():
    """This process's, less the helpers that multiprocessing keeps for good."""

    def is_helper(process):
        words = " ".join(process.cmdline())
        return "resource_tracker" in words or ("forkserver" in words and process.ppid() == os.getpid())

    found = set()
    for process in psutil.Process().children(recursive=True):
        try:
            found |= set() if is_helper(process) else {process.pid}
        except psutil.NoSuchProcess:
            continue
    return found


def slot_mappings(pid="self"):
    return Path(f"/proc/{pid}/maps").read_text().count("batchwell-slot")
