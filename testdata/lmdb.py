"""LMDBs, written by the LMDB library."""

import lmdb

FORMATS = (0, 1) if int(lmdb.__version__.partition(".")[0]) >= 3 else (0,)
"""The major versions of LMDB whose files the installed package can write."""


def write_lmdb(path, records, *, subdir=True, major_version=0, database=None, **database_flags):
    """`records` is a dict, or (key, value) pairs."""
    options = {"lib_version": major_version} if len(FORMATS) > 1 else {}
    with lmdb.open(str(path), 1 << 30, subdir=subdir, max_dbs=4, sync=False, **options) as environment:
        target = environment.open_db(database, **database_flags)
        with environment.begin(write=True, db=target) as transaction:
            transaction.cursor().putmulti(records.items() if isinstance(records, dict) else records)
    return path
