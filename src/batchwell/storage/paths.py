"""The paths that a source is given: one, a pattern, or a list of those. Each may be a URL."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Sequence

from batchwell.base.errors import DataError
from batchwell.storage.braces import expand_braces
from batchwell.storage.url import StorageOptions, Url, as_url, is_url

AnyPath = str | os.PathLike[str]


def expand_paths(
    paths: AnyPath | Iterable[AnyPath], storage_options: StorageOptions | None = None
) -> list[str]:
    """The absolute path or `Url` of each file, in the order given.

    Braces are expanded in their own order, and the matches of a glob pattern are sorted as text.
    """
    if isinstance(paths, str | bytes | os.PathLike):
        paths = [paths]
    patterns = (pattern for path in paths for pattern in _without_braces(path))
    return [absolute(match) for pattern in patterns for match in _matches(pattern, storage_options)]


def files_named(paths: Sequence[str]) -> str:
    """For a message about all these files."""
    if len(paths) == 1:
        return paths[0]
    return f"{paths[0]} and {len(paths) - 1:,} more"


def absolute(path: AnyPath, storage_options: StorageOptions | None = None) -> str:
    """Unlike `os.path.abspath`, this leaves `link/..` to mean what it means to the system."""
    path = os.fsdecode(path)
    if os.path.isabs(path):
        return path
    return as_url(path, storage_options) or os.path.join(os.getcwd(), path)


def resolved(path: AnyPath, storage_options: StorageOptions | None = None) -> str:
    """A `Url`, or the absolute path with `~` and `..` written out."""
    return as_url(path, storage_options) or os.path.abspath(os.path.expanduser(path))


def folder_of(path: str) -> str:
    """As `os.path.dirname`, also for a `Url`."""
    if isinstance(path, Url):
        return path.parent()
    return os.path.dirname(path)


def _without_braces(path: AnyPath) -> Sequence[str]:
    """Local files that really have braces in their paths come first."""
    text = os.fsdecode(path)
    if isinstance(text, Url):
        return [Url(address, text.options) for address in expand_braces(text.address)]
    if "{" not in text:
        return [text]
    if not is_url(text) and any(map(os.path.lexists, _local_matches(os.path.expanduser(text)))):
        return [text]
    return expand_braces(text)


def _matches(path: AnyPath, storage_options: StorageOptions | None) -> list[str]:
    matches: list[str]
    if url := as_url(path, storage_options):
        from batchwell.storage.remote import buckets

        path, matches = url, [*buckets.matches(url)]
    else:
        path = os.path.expanduser(os.fsdecode(path))
        matches = _local_matches(path)
    if not matches:
        raise DataError(f"{path}: no file matches this pattern")
    return matches


def _local_matches(path: str) -> list[str]:
    is_pattern = glob.escape(path) != path and not os.path.lexists(path)
    if not is_pattern:
        return [path]
    return sorted(glob.glob(path, recursive=True))
