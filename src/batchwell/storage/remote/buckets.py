"""The folders of a bucket: listing them, and matching a glob pattern."""

from __future__ import annotations

import fnmatch
import glob

from batchwell.base.errors import DataError
from batchwell.storage.courier.messages import ListFolder, Listing
from batchwell.storage.remote import connection
from batchwell.storage.remote.answers import answer_to, ask_of_each
from batchwell.storage.remote.connection import Delivery
from batchwell.storage.remote.objects import exists
from batchwell.storage.url import Url


class BucketFolders:
    """Lists the folders below `root`, by their relative paths. One that does not exist is empty."""

    def __init__(self, root: Url) -> None:
        if root.is_web:
            raise DataError(f"{root}: HTTP cannot list a folder. Name the files in a list.")
        self._root = root
        self._asked: dict[str, Delivery] = {}

    def expect(self, folders: list[str]) -> None:
        """Begin to list these, all at once."""
        urls = {folder: self._root.child(folder) for folder in folders if folder not in self._asked}
        new = {folder: Delivery(ListFolder(url.address, url.options)) for folder, url in urls.items()}
        connection.send(list(new.values()), is_urgent=False)
        self._asked |= new

    def listing(self, folder: str) -> Listing:
        """What lies directly in it."""
        self.expect([folder])
        listing: Listing = answer_to(self._root.child(folder), self._asked.pop(folder))[0]
        return listing


def matches(pattern: Url) -> list[Url]:
    """The objects that it stands for, sorted, as `glob` would find files. A plain URL stands for itself."""
    is_pattern = "*" in pattern if pattern.is_web else glob.has_magic(pattern)
    if not is_pattern or exists(pattern):
        return [pattern]
    if pattern.is_web:
        raise DataError(f"{pattern}: HTTP cannot list files. Give a list of URLs, or braces: a-{{0..9}}.tar")
    scheme, _, rest = pattern.partition("://")
    bucket, *steps, last_step = rest.split("/")
    if last_step == "**":
        steps, last_step = [*steps, "**"], "*"
    folders = [Url(f"{scheme}://{bucket}", pattern.options)]
    for step in steps:
        folders = _folders_matching(folders, step)
    found = {
        folder.child(name)
        for folder, listing in zip(folders, ask_of_each(ListFolder, folders), strict=True)
        for name in _names_matching(listing.files, last_step)
    }
    return sorted(found)


def _folders_matching(parents: list[Url], step: str) -> list[Url]:
    if not glob.has_magic(step):
        return [parent.child(step) for parent in parents]
    if step == "**":
        found, level = [], parents
        while level:
            found += level
            level = _folders_matching(level, "*")
        return found
    pairs = zip(parents, ask_of_each(ListFolder, parents), strict=True)
    return [
        parent.child(name) for parent, listing in pairs for name in _names_matching(listing.folders, step)
    ]


def _names_matching(names: list[str], step: str) -> list[str]:
    """A hidden name matches only a step that starts with a dot."""
    visible = (name for name in names if step.startswith(".") or not name.startswith("."))
    return [name for name in visible if fnmatch.fnmatchcase(name, step)]
