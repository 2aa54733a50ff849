"""The paths that a source is given: one, a glob pattern, or a list of those."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable

from batchwell.base.errors import DataError

AnyPath = str | os.PathLike[str]


def expand_paths(paths: AnyPath | Iterable[AnyPath]) -> list[str]:
    """The absolute path of each file, in the order given. A pattern's matches are sorted as text."""
    if isinstance(paths, str | bytes | os.PathLike):
        paths = [paths]
    return [absolute(match) for path in paths for match in _matches(path)]


def absolute(path: AnyPath) -> str:
    """Unlike `os.path.abspath`, this leaves `link/..` to mean what it means to the system."""
    path = os.fsdecode(path)
    if os.path.isabs(path):
        return path
    return os.path.join(os.getcwd(), path)


def _matches(path: AnyPath) -> list[str]:
    path = os.path.expanduser(os.fsdecode(path))
    is_pattern = glob.escape(path) != path and not os.path.lexists(path)
    if not is_pattern:
        return [path]
    matches = sorted(glob.glob(path, recursive=True))
    if not matches:
        raise DataError(f"{path}: no file matches this pattern")
    return matches
