import os
import subprocess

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


@pytest.mark.parametrize(
    "pattern", ["{000..127}.tar", "{train,val}/{8..11}", "{10..08}", "{0..10}", "a{,b}{c}{1..}", "{x,y"]
)
def test_braces_are_read_as_bash_reads_them(pattern):
    echoed = subprocess.run(["bash", "-c", f"echo /data/{pattern}"], capture_output=True, text=True)
    assert expand_paths(f"/data/{pattern}") == echoed.stdout.split()


def test_braces_go_with_globs_and_urls_and_yield_to_a_file_of_that_name(tmp_path):
    for name in ("a1", "b1", "b2", "{c,d}"):
        (tmp_path / name).touch()
    assert expand_paths(tmp_path / "{b,a}*") == [f"{tmp_path}/{name}" for name in ("b1", "b2", "a1")]
    assert expand_paths(tmp_path / "{c,d}") == [f"{tmp_path}/{{c,d}}"]
    urls = expand_paths("https://example.invalid/{0..1}.tar?sig=secret")
    assert [url.address for url in urls] == [f"https://example.invalid/{n}.tar?sig=secret" for n in (0, 1)]


@pytest.mark.parametrize("pattern", ["{0..99999999999}", "{0..9999}{0..9999}"])
def test_braces_that_stand_for_too_many_paths_are_refused(pattern):
    with pytest.raises(DataError, match="more than 1,000,000 paths"):
        expand_paths(pattern)
