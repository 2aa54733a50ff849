"""One rule in every source that indexes a file: a changed file is an error, and the same file is not."""

import os
import pickle
import shutil

import h5py
import numpy as np
import pytest

import batchwell
from batchwell import BatchwellWarning, DataError, events, hdf5
from batchwell.lmdb import Records
from batchwell.storage import file_version
from batchwell.storage.fingerprint import LARGEST_READ_WHOLE
from testdata.events import write_recording
from testdata.hdf5 import write
from testdata.lmdb import write_lmdb

SAMPLES = 16


def write_rows(path, values):
    write(path, {"data": values})


def write_wasteful(path, values):
    write(path, {"data": values}, chunks=(SAMPLES, 50), fletcher32=True)


def write_keys(path, values):
    write(path, {f"{number:02}": row for number, row in enumerate(values)})


def write_events(path, values):
    x = values.reshape(-1)
    write_recording(path, {"x": x, "y": x, "p": x, "t": np.arange(x.size, dtype="u4")}, indexed=False)


def write_records(path, values):
    write_lmdb(path, {b"%d" % number: row.tobytes() for number, row in enumerate(values)}, subdir=False)


def only_x(window):
    return window["x"]


def as_array(record):
    return np.frombuffer(record, np.uint8).copy()


SOURCES = {
    "Rows": (write_rows, lambda path, width: hdf5.Rows(path, "data")),
    "Rows through the cache": (write_wasteful, lambda path, width: hdf5.Rows(path, "data")),
    "Keyed": (write_keys, lambda path, width: hdf5.Keyed(path)),
    "File": (write_rows, lambda path, width: hdf5.File(path)["data"]),
    "Windows": (write_events, lambda path, width: events.Windows(path, width, transform=only_x)),
    "Records": (write_records, lambda path, width: Records(path, decode=as_array)),
    "Records by key": (write_records, lambda path, width: Records(path, map(str, range(SAMPLES)), as_array)),
}


class Subject:
    """A source that has read its file, and another file of the same size with other values."""

    def __init__(self, folder, kind, width):
        write_file, open_source = SOURCES[kind]
        self.values = np.random.default_rng(0).integers(0, 256, (SAMPLES, width), np.uint8)
        self.path, self.other = folder / "data", folder / "other"
        write_file(self.path, self.values)
        write_file(self.other, ~self.values)
        assert self.path.stat().st_size == self.other.stat().st_size
        self.open = lambda: open_source(self.path, width)
        self.source = self.open()
        self.pickled = pickle.dumps(self.source)
        self.assert_reads(self.source)

    def assert_reads(self, source):
        np.testing.assert_array_equal([source[3], source[SAMPLES - 1]], self.values[[3, -1]])


@pytest.fixture(params=SOURCES)
def kind(request):
    return request.param


@pytest.fixture(params=[100, LARGEST_READ_WHOLE // SAMPLES + 1000], ids=["read whole", "sampled"])
def subject(request, tmp_path, kind):
    return Subject(tmp_path, kind, request.param)


def put_copy(source, path, copy=shutil.copy2):
    """Under a new inode."""
    os.replace(copy(source, f"{path}.new"), path)


@pytest.mark.filterwarnings("error::batchwell.BatchwellWarning")
def test_the_same_bytes_under_another_inode_or_time_are_the_same_file(subject):
    os.link(subject.path, f"{subject.path}.first")  # or a later copy might be given its inode again
    for disturb in (
        lambda: put_copy(subject.path, subject.path),
        lambda: subject.path.chmod(0o400),
    ):
        disturb()
        subject.assert_reads(subject.source)
        subject.assert_reads(pickle.loads(subject.pickled))


@pytest.mark.parametrize("replace", [put_copy, shutil.copy2])
def test_other_bytes_of_the_same_size_and_time_are_an_error_until_the_file_is_back(subject, replace):
    kept = shutil.copy2(subject.path, f"{subject.path}.kept")
    shutil.copystat(subject.path, subject.other)
    replace(subject.other, subject.path)
    sources = subject.source, pickle.loads(subject.pickled)
    for source in sources:
        with pytest.raises(DataError, match=r"data\b.* the file has changed since it was opened"):
            source[3]
    np.testing.assert_array_equal(subject.open()[3], ~subject.values[3])
    replace(kept, subject.path)
    for source in sources:
        subject.assert_reads(source)


@pytest.mark.filterwarnings("error::batchwell.BatchwellWarning")
def test_a_small_file_may_be_touched_but_not_one_byte_of_it_changed(tmp_path, kind):
    subject = Subject(tmp_path, kind, 100)
    os.utime(subject.path, (1, 1))
    subject.assert_reads(subject.source)
    content = bytearray(subject.path.read_bytes())
    content[content.index(subject.values[9, :50].tobytes())] ^= 1
    subject.path.write_bytes(content)
    with pytest.raises(DataError, match="has changed"):
        subject.source[3]


def test_a_large_file_that_is_touched_is_read_on_with_one_warning(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(file_version, "_has_warned", False)
    subject = Subject(tmp_path, kind, LARGEST_READ_WHOLE // SAMPLES + 1000)
    with pytest.warns(BatchwellWarning, match="data was touched, written to or replaced") as caught:
        for seconds in (1, 2):
            os.utime(subject.path, (seconds, seconds))
            subject.assert_reads(subject.source)
    assert len(caught) == 1


def test_a_new_dataset_sees_an_edit_that_the_fingerprint_misses(tmp_path):
    values = np.zeros((4096, 1000), np.uint8)
    path = write(tmp_path / "a.h5", {"data": values}, chunks=(8, 1000))
    before = file_version.FileVersion.of(path)
    assert not hdf5.Rows(path, "data", axis=1)[5].any()  # the index is saved, and the chunks are cached
    with h5py.File(path, "r+") as file:
        file["data"][100, 5] = 7
    assert file_version.FileVersion.of(path).fingerprint == before.fingerprint
    assert hdf5.Rows(path, "data", axis=1)[5][100] == hdf5.File(path)["data"][100, 5] == 7


@pytest.mark.filterwarnings("error::batchwell.BatchwellWarning")
def test_a_replacement_is_compared_with_the_original_that_is_still_open(subject):
    put_copy(subject.path, subject.path, shutil.copyfile)
    subject.assert_reads(subject.source)


def test_a_replacement_that_the_fingerprint_misses_is_never_read_in_silence(tmp_path, monkeypatch):
    monkeypatch.setattr(file_version, "_has_warned", False)
    values = np.zeros((4096, 1000), np.uint8)
    rows = hdf5.Rows(write(tmp_path / "a.h5", {"data": values}), "data")
    assert not rows[100].any()
    pickled, values[100] = pickle.dumps(rows), 7
    os.replace(write(tmp_path / "b.h5", {"data": values}), tmp_path / "a.h5")
    for _ in range(2):
        with pytest.raises(DataError, match="has changed"):
            rows[100]
    with pytest.warns(BatchwellWarning, match="replaced since it was opened"):
        assert pickle.loads(pickled)[100].all()  # the original is no longer there to compare with


def test_workers_read_on_when_the_inode_changes_in_the_middle_of_an_epoch(tmp_path, kind):
    subject = Subject(tmp_path, kind, 100)
    batches = []
    for batch in batchwell.DataLoader(subject.source, 2, num_workers=1):
        batches.append(batch.numpy())
        put_copy(subject.path, subject.path)
    np.testing.assert_array_equal(np.concatenate(batches), subject.values)


def test_a_copy_is_read_and_not_the_original_that_was_moved_aside(tmp_path, kind):
    subject = Subject(tmp_path, kind, 100)
    aside = subject.path.rename(tmp_path / "aside")
    shutil.copyfile(aside, subject.path)
    subject.assert_reads(subject.source)
    shutil.copyfile(subject.other, aside)
    subject.assert_reads(subject.source)


def test_an_edit_of_the_original_is_not_read_through_a_handle_that_is_still_open(tmp_path, kind):
    subject = Subject(tmp_path, kind, 100)
    aside = subject.path.rename(tmp_path / "aside")
    shutil.copyfile(aside, subject.path)
    shutil.copyfile(subject.other, aside)
    with pytest.raises(DataError, match="replaced by a copy"):
        subject.source[3]
    subject.assert_reads(subject.source)


def test_an_edit_of_the_original_is_not_read_through_h5py(tmp_path):
    path = write(tmp_path / "data", {"data": np.zeros(100_000, "i4")}, scaleoffset=0, chunks=(100,))
    rows = hdf5.File(path)["data"]
    assert rows[0] == 0
    aside = shutil.move(path, tmp_path / "aside")
    shutil.copyfile(aside, path)
    os.truncate(aside, 2000)
    with pytest.raises(DataError, match="replaced by a copy"):
        rows[-1]
    assert rows[-1] == 0
