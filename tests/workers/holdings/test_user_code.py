"""Handles that a dataset reaches only through its code: in globals, classes and functools caches."""

import importlib
import sys

import pytest

from batchwell import DataLoader
from batchwell.workers.holdings.offsets import shared_offset

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)

HELPERS = """
import functools, os, threading

FILE, LOCK, FILES = open("a.bin", "rb"), threading.Lock(), {}

def read(file, index):
    file.seek(index)
    return file.read(1)[0]

def read_locked(file, index):
    with LOCK:
        return read(file, index)

def read_by_offset(file, index):
    return os.pread(file.fileno(), 1, index)[0]

def remembered(path):
    return FILES.setdefault(path, open(path, "rb"))

@functools.cache
def cached(path, thread=None):
    return open(path, "rb")

@functools.lru_cache(maxsize=4)
def recent(path, thread=None):
    return open(path, "rb")

class Store:
    files = {}

    @classmethod
    def get(cls, path):
        return cls.files.setdefault(path, open(path, "rb"))

class Reader:
    def at(self, index):
        return read(FILE, index)
"""
DATASET = """
import functools, threading
import shard_helpers
from shard_helpers import *

class Bytes:
    def __init__(self):
        self.FILE, self.size = "a.bin", self._measure()
        {setup}

    def _measure(self):
        return len(FILE.read())

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {sample}

    @functools.lru_cache(maxsize=2)
    def _shard(self, path):
        return open(path, "rb")

    @property
    def _file(self):
        return FILE
"""

REFUSED = {
    "read(FILE, index)": "shard_data.FILE",
    "[read(FILE, index) for _ in 'a'][0]": "shard_data.FILE",
    "read(self._file, index)": "shard_data.FILE",
    "read(shard_helpers.FILE, index)": "shard_helpers.FILE",
    "Reader().at(index)": "shard_helpers.FILE",
    "read(remembered('a.bin'), index)": "shard_helpers.FILES['a.bin']",
    "read(cached('a.bin'), index)": "shard_data.cached(...)",
    "read(recent('a.bin'), index)": "shard_data.recent(...)",
    "read(self._shard('a.bin'), index)": "dataset._shard(...)",
    "read(Store.get('a.bin'), index)": "shard_data.Store.files['a.bin']",
}
ALLOWED = [
    "read(open(self.FILE, 'rb'), index)",
    "read(cached('a.bin', threading.get_ident()), index)",
    "read(recent('a.bin', thread=threading.current_thread()), index)",
    "read_by_offset(cached('a.bin'), index)",
]


@pytest.fixture
def dataset_of(tmp_path, monkeypatch):
    """Makes a dataset of the bytes 0 to 63 in modules of its own, and reads one sample."""

    def make(sample, setup="", folder="project"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "shard_helpers.py").write_text(HELPERS)
        (tmp_path / folder / "shard_data.py").write_text(DATASET.format(sample=sample, setup=setup))
        monkeypatch.syspath_prepend(tmp_path / folder)
        dataset = importlib.import_module("shard_data").Bytes()
        assert dataset[5] == 5
        return dataset

    (tmp_path / "a.bin").write_bytes(bytes(range(64)))
    monkeypatch.chdir(tmp_path)
    yield make
    del sys.modules["shard_data"], sys.modules["shard_helpers"]


@pytest.mark.parametrize("sample", REFUSED)
def test_a_handle_that_only_code_leads_to_is_refused_by_name(dataset_of, sample):
    found = shared_offset(dataset_of(sample))
    assert (found.place, found.lock) == (REFUSED[sample], None)


@pytest.mark.parametrize(
    ("setup", "sample", "place"),
    [
        ("self.reader = Reader()", "self.reader.at(index)", "shard_helpers.FILE"),
        ("self.at = Reader().at", "self.at(index)", "shard_helpers.FILE"),
        ("self.open = functools.cache(open)", "read(self.open('a.bin', 'rb'), index)", "dataset.open(...)"),
    ],
)
def test_the_code_of_what_a_dataset_holds_is_followed_too(dataset_of, setup, sample, place):
    assert shared_offset(dataset_of(sample, setup)).place == place


@pytest.mark.parametrize("sample", ALLOWED)
def test_threads_read_what_they_can_share_whatever_set_the_dataset_up(dataset_of, sample):
    assert list(DataLoader(dataset_of(sample), None, threads=4)) == list(range(64))


def test_a_lock_of_the_same_module_is_named(dataset_of):
    assert shared_offset(dataset_of("read_locked(remembered('a.bin'), index)")).lock == "shard_helpers.LOCK"


def test_the_globals_of_an_installed_library_are_its_own_affair(dataset_of):
    assert shared_offset(dataset_of("read(FILE, index)", folder="site-packages")) is None


@pytest.mark.parametrize("workers", [0, 1])
def test_no_batch_comes_from_threads_that_share_a_cached_handle(dataset_of, workers):
    loader = DataLoader(dataset_of("read(recent('a.bin'), index)"), 8, num_workers=workers, threads=4)
    with pytest.raises(Exception, match=r"shard_data\.recent\(\.\.\.\) is an open BufferedReader"):
        next(iter(loader))
