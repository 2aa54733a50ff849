"""The rows of Parquet files, read by index."""

from batchwell.parquet.rows import Rows
from batchwell.storage.block_cache import cache_size, set_cache_size

__all__ = ["Rows", "cache_size", "set_cache_size"]
