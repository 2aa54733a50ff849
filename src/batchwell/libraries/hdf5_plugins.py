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
    try:
        importlib.import_module("hdf5plugin")
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == "hdf5plugin"):
            warnings.warn(f"hdf5plugin is installed but does not load: {error!r}", BatchwellWarning, 2)
        folders = getattr(sys.modules["h5py"], "h5pl", None)
        if folders is not None and "HDF5_PLUGIN_PATH" not in os.environ:
            for number in range(folders.size()):
                if not os.path.isdir(folders.get(number)):
                    folders.replace(_ADVICE_AS_FOLDER, number)
