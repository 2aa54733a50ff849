"""The kinds of data that `inspect` and `verify` take: telling them apart without h5py, and opening them."""

from __future__ import annotations

import argparse
import codecs
import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import batchwell
from batchwell import DataError
from batchwell.cli.data.places import Place
from batchwell.lists.options import Column, ListOptions
from batchwell.lmdb import Records
from batchwell.lmdb.data_file import is_lmdb

if TYPE_CHECKING:
    from batchwell.images import Folder, List

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HDF5_ENDINGS = (".h5", ".hdf5", ".hdf", ".he5", ".mat", ".nc")
_LMDB_ENDINGS = (".mdb", ".lmdb")
_LIST_ENDINGS = (".txt", ".csv", ".tsv", ".lst", ".list")
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG\r\n", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")
_LOOKED_AT = 64


class Kind(enum.Enum):
    """Each value is the name that the user reads."""

    HDF5 = "hdf5"
    LMDB = "LMDB"
    FOLDER = "image folder"
    LIST = "image list"


_LIST_OPTIONS = ("root", "columns", "encoding", "delimiter", "header")
_OPTION_APPLIES_TO = {"database": Kind.LMDB} | dict.fromkeys(_LIST_OPTIONS, Kind.LIST)


@dataclass(frozen=True, slots=True)
class Data:
    """What the command line points at."""

    kind: Kind
    path: Place
    options: dict[str, Any] = field(default_factory=dict)
    """Further arguments of its source."""

    def open(self) -> Records | Folder | List:
        """Its source. HDF5 has none, because one file may hold many sets of samples."""
        for name in self.options:
            if _OPTION_APPLIES_TO[name] is not self.kind:
                raise DataError(f"{self.path}: --{name} does not apply to an {self.kind.value}")
        if self.kind is Kind.LMDB:
            return Records(self.path, database=self.options.get("database"))
        source: Folder | List
        if self.kind is Kind.FOLDER:
            source = batchwell.images.Folder(self.path)
        else:
            source = batchwell.images.List(self.path, **self.options)
        return source


def add_source_options(parser: argparse.ArgumentParser) -> None:
    """The options that `chosen_data` reads, beside `path`."""
    parser.add_argument("--root", help="a list: where its relative paths start (default: its folder)")
    parser.add_argument(
        "--columns", type=_columns, help="a list: the path's and the labels' titles or positions, as in 0,2"
    )
    parser.add_argument("--encoding", type=_encoding, help="a list: its encoding, such as shift_jis")
    parser.add_argument("--delimiter", type=_delimiter, help=r"a list: the character between cells, or \t")
    parser.add_argument("--header", action=argparse.BooleanOptionalAction, help="a list: whether it has one")
    parser.add_argument("--database", help="an LMDB: the named database to read")


def chosen_data(arguments: argparse.Namespace) -> Data:
    """The data at `arguments.path`. Its kind is a guess, which opening it confirms."""
    try:
        kind = _kind_of(arguments.path)
    except DataError:
        raise
    except OSError as error:
        raise DataError(f"{error.filename or arguments.path}: {error.strerror}") from None
    options = {name: getattr(arguments, name) for name in _OPTION_APPLIES_TO}
    return Data(kind, arguments.path, {name: value for name, value in options.items() if value is not None})


def hdf5_files(path: Place) -> list[str]:
    """The files that a path of HDF5 data stands for: itself, or those in the folder."""
    if not path.is_dir():
        return [str(path)]
    named_so = (entry for entry in _visible_entries(path) if entry.suffix.lower() in _HDF5_ENDINGS)
    return [str(entry) for entry in named_so if entry.is_file()]


def spread(length: int) -> list[int]:
    """Some indices at even distances, from the first to the last."""
    count = min(length, _LOOKED_AT)
    return [step * (length - 1) // max(count - 1, 1) for step in range(count)]


def holds_images(records: Records) -> bool:
    """Whether at least a quarter of the records look like images, so that the others are damaged ones."""
    votes = [_looks_like_image(records[index]) for index in spread(len(records))]
    return 4 * sum(votes) >= len(votes)


def _columns(text: str) -> tuple[Column, ...]:
    return tuple(int(column) if column.isdecimal() else column for column in text.split(","))


def _encoding(name: str) -> str:
    try:
        codecs.lookup(name)
    except LookupError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return name


def _delimiter(text: str) -> str:
    delimiter = text.replace(r"\t", "\t")  # a tab is hard to type in a shell
    try:
        ListOptions(delimiter=delimiter)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return delimiter


def _kind_of(path: Place) -> Kind:
    if not path.exists():
        raise DataError(f"{path}: no such file or folder")
    if path.is_dir():
        if (path / "data.mdb").exists():
            return Kind.LMDB
        if 2 * len(hdf5_files(path)) > len(_visible_entries(path)):
            return Kind.HDF5
        return Kind.FOLDER
    if path.is_file():
        ending = path.suffix.lower()
        if ending in _HDF5_ENDINGS or _has_hdf5_signature(path):
            return Kind.HDF5
        if ending in _LMDB_ENDINGS or is_lmdb(str(path)):
            return Kind.LMDB
        if ending in _LIST_ENDINGS or _starts_as_text(path):
            return Kind.LIST
    raise DataError(f"{path}: not an HDF5 file, an LMDB database, a folder of images or a list of images")


def _visible_entries(folder: Place) -> list[Place]:
    entries: list[Place] = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    return sorted(entries, key=str)


def _has_hdf5_signature(path: Place) -> bool:
    with path.open("rb") as file:
        for offset in (0, *(512 << doublings for doublings in range(24))):  # after any user block
            file.seek(offset)
            if file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE:
                return True
    return False


def _starts_as_text(path: Place) -> bool:
    with path.open("rb") as file:
        start = file.read(4096)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return True
    return bool(start) and b"\0" not in start


def _looks_like_image(value: bytes) -> bool:
    is_webp = value[:4] == b"RIFF" and value[8:12] == b"WEBP"
    is_bmp = value[:6] == b"BM" + len(value).to_bytes(4, "little")
    return value.startswith(_IMAGE_STARTS) or is_webp or is_bmp
