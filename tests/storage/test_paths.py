import os

import pytest

from batchwell import DataError
from batchwell.storage.paths import expand_paths


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "deep/er").mkdir(parents=True)
    for name in ("b.h5", "a10.h5", "a9.h5", "a[9].h5", "deep/er/c.h5"):
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        ("b.h5", ["b.h5"]),
        (b"b.h5", ["b.h5"]),
        (["b.h5", "a[0-9]*.h5", "b.h5"], ["b.h5", "a10.h5", "a9.h5", "b.h5"]),
        ("**/c.h5", ["deep/er/c.h5"]),
        ("a[9].h5", ["a[9].h5"]),  # a file with this very name is no pattern
    ],
)
def test_paths_become_absolute_in_the_order_given(folder, paths, names):
    assert expand_paths(paths) == [str(folder / name) for name in names]


def test_a_pattern_without_matches_is_named(folder):
    with pytest.raises(DataError, match=r"z\*\.h5: no file matches"):
        expand_paths(["b.h5", "z*.h5"])


def test_dots_after_a_link_lead_where_the_system_takes_them(folder):
    os.symlink("deep/er", "link")
    (path,) = expand_paths("link/../er/c.h5")
    assert os.path.samefile(path, "deep/er/c.h5")
