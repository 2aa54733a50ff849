"""`batchwell run` puts this folder on PYTHONPATH, so that the script's own child ranks get our loader too."""

import importlib
import os
import runpy
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _take_over() -> None:
    package = sys.modules.get("batchwell")
    if package is None or hasattr(package, "DataLoader"):  # otherwise batchwell is what is importing torch
        importlib.import_module("batchwell.cli.takeover").take_over()


def _install() -> None:
    path = os.path.join(_HERE, "..", "..", "libraries", "after_import.py")
    after_import = runpy.run_path(path)["after_import"]
    after_import("torch", _take_over)
    after_import("batchwell", _take_over)
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)  # the installation's own, which this one hides
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = ours


if __name__ == "sitecustomize":
    _install()
