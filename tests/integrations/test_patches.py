"""Each wrapper finds its function in the installed framework, whichever is imported first."""

import importlib.util

import pytest

from batchwell.integrations.patches import PATCHES
from tests.support import run_python

CHECK = """
import functools, importlib
modules = {modules!r}
if {is_batchwell_first}:
    import batchwell
for module in modules:
    importlib.import_module(module)
from batchwell.integrations.patches import PATCHES
for module in modules:
    for path, wrapper in PATCHES[module].items():
        function = functools.reduce(getattr, path.split("."), importlib.import_module(module))
        assert wrapper in [cell.cell_contents for cell in function.__closure__], (module, path)
"""


@pytest.mark.parametrize("is_batchwell_first", [True, False])
def test_every_patch_is_in_place(is_batchwell_first):
    modules = [name for name in PATCHES if importlib.util.find_spec(name.partition(".")[0])]
    run_python("-c", CHECK.format(modules=modules, is_batchwell_first=is_batchwell_first))


def test_importing_batchwell_imports_no_framework():
    names = sorted(set(PATCHES) | {name.partition(".")[0] for name in PATCHES} - {"torch"})
    run_python("-c", f"import batchwell, sys; assert not set({names}) & set(sys.modules)")
