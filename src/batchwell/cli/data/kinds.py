"""Telling HDF5 from the other data that `inspect` and `verify` take, without importing h5py."""

from __future__ import annotations

import argparse
from pathlib import Path

from batchwell import DataError
from batchwell.cli.data import image_sources

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".mat", ".nc")


def add_source_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--root", help="a list: where its relative paths start (default: its folder)")
    parser.add_argument("--database", help="an LMDB: the named database to read")


def hdf5_files(path: Path) -> list[str]:
    """The HDF5 files that `path` stands for; an empty list if `image_sources` reads it."""
    try:
        return _hdf5_files(path)
    except DataError:
        raise
    except OSError as error:
        raise DataError(f"{error.filename or path}: {error.strerror}") from None


def _hdf5_files(path: Path) -> list[str]:
    if not path.exists():
        raise DataError(f"{path}: no such file or folder")
    if path.is_file() and (path.suffix.lower() in _SUFFIXES or _has_signature(path)):
        return [str(path)]
    if path.is_dir() and not (path / "data.mdb").exists():
        entries = [entry for entry in sorted(path.iterdir()) if not entry.name.startswith(".")]
        found = [str(entry) for entry in entries if entry.suffix.lower() in _SUFFIXES and entry.is_file()]
        if 2 * len(found) > len(entries):
            return found
    if not image_sources.recognise(path):
        raise DataError(f"{path}: not an HDF5 file, an LMDB database, a folder of images or a list of images")
    return []


def _has_signature(path: Path) -> bool:
    with path.open("rb") as file:
        for offset in (0, *(512 << doublings for doublings in range(24))):  # after any user block
            file.seek(offset)
            if file.read(len(_SIGNATURE)) == _SIGNATURE:
                return True
    return False
