"""Bytes from files and URLs. All sources that read files share its paths, versions, read-ahead and caches."""

from batchwell.storage.contents import read
from batchwell.storage.settings import configure

__all__ = ["configure", "read"]
