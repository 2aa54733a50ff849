"""Optional libraries are loaded only on use, and a missing one says how to install it."""

import re

import pytest

from batchwell.libraries.extras import require
from tests.support import run_python


def test_importing_batchwell_loads_no_optional_library():
    optional = {"h5py", "hdf5plugin", "lmdb", "PIL", "cv2", "numba", "accelerate", "sklearn", "cloudpickle"}
    code = "import sys, torch; before = set(sys.modules); import batchwell; print(*set(sys.modules) - before)"
    assert not optional & set(run_python("-c", code).stdout.split())


def test_a_missing_library_names_its_extra():
    advice = 'needs absent_library. Install it with: pip install "batchwell[images]"'
    with pytest.raises(ModuleNotFoundError, match=re.escape(advice)):
        require("absent_library.part", "images")


def test_a_library_that_lacks_something_else_is_not_called_missing(tmp_path, monkeypatch):
    (tmp_path / "broken_library.py").write_text("import absent_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match=r"^No module named 'absent_dependency'$"):
        require("broken_library", "images")
