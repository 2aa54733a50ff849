import os

import pytest

from batchwell.storage.file_version import FileVersion
from batchwell.storage.index_cache import SavedIndex


@pytest.fixture
def data(tmp_path, monkeypatch):
    """A file whose index is saved."""
    monkeypatch.setenv("BATCHWELL_CACHE", str(tmp_path / "cache"))
    (path := tmp_path / "data").write_bytes(b"data")
    SavedIndex("test", ["rows", 1]).save(b"index", [FileVersion.of(path)])
    return path


def test_an_index_is_found_by_its_request_alone(data):
    assert SavedIndex("test", ["rows", 1]).load() == b"index"
    assert SavedIndex("test", ["rows", 2]).load() is None
    assert SavedIndex("other", ["rows", 1]).load() is None


@pytest.mark.parametrize("disturb", [os.unlink, lambda path: os.utime(path, (1, 1))])
def test_an_index_is_not_used_once_its_file_was_touched(data, disturb):
    disturb(data)
    assert SavedIndex("test", ["rows", 1]).load() is None


def test_damage_to_any_byte_is_noticed(data, tmp_path):
    (saved,) = (tmp_path / "cache/test").iterdir()
    content = saved.read_bytes()
    for at in range(len(content)):
        for damaged in (content[:at], content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]):
            saved.write_bytes(damaged)
            assert SavedIndex("test", ["rows", 1]).load() is None


def test_an_index_under_the_name_of_another_is_not_used(data, tmp_path):
    (first,) = (tmp_path / "cache/test").iterdir()
    SavedIndex("test", ["rows", 2]).save(b"another", [FileVersion.of(data)])
    (second,) = set(first.parent.iterdir()) - {first}
    second.replace(first)
    assert SavedIndex("test", ["rows", 1]).load() is None
