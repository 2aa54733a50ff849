import importlib
import sys
from importlib.machinery import SourceFileLoader

from batchwell.libraries.after_import import after_import


def test_actions_run_once_the_module_has_run_and_leave_it_its_own_loader(tmp_path, monkeypatch):
    (tmp_path / "awaited.py").write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path[:])
    seen = []

    def note():
        seen.append(sys.modules["awaited"].value)

    after_import("awaited", note)
    after_import("awaited", note)
    assert not seen and "awaited" not in sys.modules
    module = importlib.import_module("awaited")
    assert seen == [7, 7] and type(module.__loader__) is SourceFileLoader
    after_import("awaited", note)
    assert seen == [7, 7, 7]
    del sys.modules["awaited"]


def test_an_action_that_is_asked_for_within_the_import_waits_for_its_end(tmp_path, monkeypatch):
    (tmp_path / "asks_halfway.py").write_text(
        "import sys\n"
        "from batchwell.libraries.after_import import after_import\n"
        "seen = []\n"
        "for _ in range(2):\n"
        "    after_import(__name__, lambda: seen.append(sys.modules[__name__].last))\n"
        "last = 7\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert __import__("asks_halfway").seen == [7, 7]
