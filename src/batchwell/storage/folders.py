"""Listing the folders of a tree, on disk or in a bucket."""

from __future__ import annotations

import os
from typing import Protocol

from batchwell.base.errors import DataError
from batchwell.storage.courier.messages import Listing
from batchwell.storage.url import Url


class Folders(Protocol):
    """The folders below one root, by their relative paths."""

    def expect(self, folders: list[str]) -> None:
        """These will be listed soon."""

    def listing(self, folder: str) -> Listing:
        """What lies directly in it, in no order. Links are followed."""


def folders_under(root: str) -> Folders:
    """For a local path or a `Url`."""
    if not isinstance(root, Url):
        return _LocalFolders(root)
    from batchwell.storage.remote.buckets import BucketFolders

    return BucketFolders(root)


class _LocalFolders:
    def __init__(self, root: str) -> None:
        self._root = root

    def expect(self, folders: list[str]) -> None:
        pass

    def listing(self, folder: str) -> Listing:
        listing = Listing([], [])
        try:
            with os.scandir(os.path.join(self._root, folder)) as entries:
                for entry in entries:
                    names = listing.folders if entry.is_dir() else listing.files
                    names.append(entry.name)
        except OSError as error:
            raise DataError(f"{error.filename}: cannot be listed: {error.strerror}") from None
        return listing
