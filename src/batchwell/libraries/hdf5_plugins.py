"""Makes the installed HDF5 compression plugins available to an h5py that has been imported."""

from __future__ import annotations

import importlib
import os
import sys
import warnings

from batchwell.base.errors import BatchwellWarning

# HDF5 reports a missing filter as "can't open directory (NAME)", so the name carries the advice.
_ADVICE_AS_FOLDER = b"this compression filter needs a plugin: pip install hdf5plugin"


def register_plugins() -> None:
    """Import hdf5plugin. Without it, HDF5's error for a missing filter is made to say what to install."""
    try:
        importlib.import_module("hdf5plugin")
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "hdf5plugin"
        if not is_absent:
            warnings.warn(f"hdf5plugin is installed but does not load: {error!r}", BatchwellWarning, 2)
        _put_advice_in_missing_folders()


def _put_advice_in_missing_folders() -> None:
    folders = getattr(sys.modules["h5py"], "h5pl", None)
    if folders is None or "HDF5_PLUGIN_PATH" in os.environ:
        return
    for number in range(folders.size()):
        if not os.path.isdir(folders.get(number)):
            folders.replace(_ADVICE_AS_FOLDER, number)
