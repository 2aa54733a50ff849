"""Tar shards in WebDataset's layout, read by index."""

from batchwell.tar.samples import Samples

__all__ = ["Samples"]
