"""The records of an LMDB, read without locks by any number of processes."""

from batchwell.lmdb.records import Records

__all__ = ["Records"]
