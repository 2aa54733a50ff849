"""What the commands' PATH may be: a local path, or a URL that answers the same few questions."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from batchwell.base.errors import MissingFile
from batchwell.storage.contents import is_file
from batchwell.storage.courier.messages import Listing
from batchwell.storage.file_version import FileVersion
from batchwell.storage.folders import folders_under
from batchwell.storage.url import Url, as_url


class UrlPath:
    """As much of `pathlib.Path` as `inspect` and `verify` use. Its `str` is a `Url`."""

    def __init__(self, url: Url) -> None:
        self._url = url
        self.name = posixpath.basename(url.rstrip("/"))
        if url.is_web:
            self.name = self.name.partition("#")[0]
        self.suffix = posixpath.splitext(self.name)[1]

    def __str__(self) -> str:
        return self._url

    def __fspath__(self) -> str:
        return self._url

    def __truediv__(self, name: str) -> UrlPath:
        return UrlPath(self._url.child(name))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UrlPath) and self._url == other._url

    def __hash__(self) -> int:
        return hash(self._url)

    def resolve(self) -> UrlPath:
        """There are no links."""
        return self

    def exists(self) -> bool:
        """Raises if access is refused, since that is what the user needs to hear."""
        if self.is_dir():
            return True
        try:
            FileVersion.of(self._url)
        except MissingFile:
            return False
        return True

    def is_file(self) -> bool:
        """Whether an object has this name."""
        return is_file(self._url)

    def is_dir(self) -> bool:
        """Whether any object lies below it."""
        return any(self._listing)

    def iterdir(self) -> Iterator[UrlPath]:
        """Its folders and objects."""
        return (self / name for name in self._listing.folders + self._listing.files)

    def open(self, mode: str) -> BinaryIO:
        """For reading bytes."""
        return FileVersion.of(self._url).stream()

    @functools.cached_property
    def _listing(self) -> Listing:
        if not self._url.is_web:
            return folders_under(self._url).listing("")
        # HTTP lists nothing, and an LMDB is the one kind of folder that needs no listing.
        return Listing([], [name for name in ["data.mdb"] if (self / name).is_file()])


Place = Path | UrlPath


def place(text: str) -> Place:
    """The type of the commands' PATH."""
    url = as_url(text)
    if url is None:
        return Path(text)
    return UrlPath(url)
