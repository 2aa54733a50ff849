"""Files that need a compression plugin open with plain h5py, once batchwell is imported."""

import h5py
import hdf5plugin
import numpy as np
import pytest

from tests.support import run_python

ROWS = np.random.default_rng(0).integers(0, 9, (4, 3000), np.uint8)


@pytest.fixture
def print_sum(tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file.create_dataset("blosc", data=ROWS, chunks=(1, 3000), **hdf5plugin.Blosc("zstd"))
    return f"print(h5py.File({str(tmp_path / 'rows.h5')!r})['blosc'][...].sum())"


@pytest.mark.parametrize("imports", ["batchwell, h5py", "h5py, batchwell"])
def test_compression_plugins_are_there_whichever_is_imported_first(print_sum, imports):
    assert int(run_python("-c", f"import {imports}; {print_sum}").stdout) == ROWS.sum()


def test_a_missing_plugin_package_is_named(print_sum, monkeypatch):
    monkeypatch.delenv("HDF5_PLUGIN_PATH", raising=False)  # importing netCDF4 sets it
    code = f"import sys; sys.modules['hdf5plugin'] = None; import batchwell, h5py; {print_sum}"
    done = run_python("-c", code, check=False)
    assert "pip install hdf5plugin" in done.stderr.splitlines()[-1]
