"""Where batchwell keeps its own files: reports and disposable indexes. Never beside the data."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path


def cache_folder(purpose: str) -> Path:
    """The folder for one kind of file, created private to the user. Raises OSError if it cannot be."""
    if chosen := os.environ.get("BATCHWELL_CACHE"):
        root = Path(chosen)
    else:
        base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        if base.startswith("~"):
            raise OSError("this user has no home folder; set BATCHWELL_CACHE")
        root = Path(base, "batchwell")
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    (root / purpose).mkdir(mode=0o700, exist_ok=True)
    return root / purpose


def write_private(path: Path, content: bytes) -> None:
    """Write a file that only its user can read, and that appears whole or not at all."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise
