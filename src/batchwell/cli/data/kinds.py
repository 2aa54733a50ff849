"""The kinds of data that `inspect` and `verify` take: telling them apart without h5py, and opening them."""

from __future__ import annotations

import argparse
import codecs
import enum
import glob
import itertools
import statistics
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

import batchwell
from batchwell import DataError
from batchwell.cli.data.places import Place, place
from batchwell.lists.names import is_image
from batchwell.lists.options import Column, ListOptions
from batchwell.lmdb import Records
from batchwell.lmdb.data_file import is_lmdb
from batchwell.storage.paths import absolute, expand_paths, files_named
from batchwell.tar.headers import BLOCK, is_header

if TYPE_CHECKING:
    from batchwell.images import Folder, List

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HDF5_ENDINGS = (".h5", ".hdf5", ".hdf", ".he5", ".mat", ".nc")
_LMDB_ENDINGS = (".mdb", ".lmdb")
_LIST_ENDINGS = (".txt", ".csv", ".tsv", ".lst", ".list")
_CLASSIC_NETCDF_STARTS = (b"CDF\1", b"CDF\2", b"CDF\5")  # opening one as HDF5 tells what it is
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG\r\n", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")
LOOKED_AT = 64


class Kind(enum.Enum):
    """Each value is the name that the user reads."""

    HDF5 = "hdf5"
    LMDB = "LMDB"
    FOLDER = "image folder"
    LIST = "image list"
    TAR = "tar"
    PARQUET = "Parquet"
    NPY = "npy"
    TOKENS = "tokens"


_LIST_OPTIONS = ("root", "columns", "encoding", "delimiter", "header")
_OPTION_APPLIES_TO = {
    **dict.fromkeys(_LIST_OPTIONS, (Kind.LIST,)),
    "database": (Kind.LMDB,),
    "fields": (Kind.TAR, Kind.PARQUET),
    "index": (Kind.TAR,),
    "dtype": (Kind.TOKENS,),
    "offset": (Kind.TOKENS,),
}
# Where a folder has files of several of these kinds, the first counts.
_KIND_OF_FILES = {".tar": Kind.TAR, ".parquet": Kind.PARQUET, ".npy": Kind.NPY, ".bin": Kind.TOKENS}
_FOLDERS_LOOKED_AT = 16
_ENDINGS = {
    Kind.TAR: (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst"),
    Kind.PARQUET: (".parquet", ".parq", ".pq"),
    Kind.NPY: (".npy", ".npz"),
}


@dataclass(frozen=True, slots=True)
class Data:
    """What the command line points at."""

    kind: Kind
    path: Place
    options: dict[str, Any] = field(default_factory=dict)
    """Further arguments of its source."""
    files: list[str] = field(default_factory=list)
    """Of a kind that may come in many."""
    paths: str | list[str] = ""
    """What stands for those files in code."""

    @property
    def name(self) -> str:
        """What the user gave, in few words."""
        if isinstance(self.paths, list):
            return files_named(self.paths)
        return str(self.path)

    def open(self) -> Records | Folder | List:
        """The source of an LMDB, a folder or a list. Other kinds may hold many sets of samples."""
        if self.kind is Kind.LMDB:
            return Records(self.path, database=self.options.get("database"))
        source: Folder | List
        if self.kind is Kind.FOLDER:
            source = batchwell.images.Folder(self.path)
        else:
            source = batchwell.images.List(self.path, **self.options)
        return source


def add_source_options(parser: argparse.ArgumentParser) -> None:
    """The arguments that `chosen_data` reads."""
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="HDF5, tar, Parquet, .npy or .bin files, an LMDB, image folder or image list; a URL or pattern",
    )
    parser.add_argument("--root", help="a list: where its relative paths start (default: its folder)")
    parser.add_argument(
        "--columns", type=_columns, help="a list: the path's and the labels' titles or positions, as in 0,2"
    )
    parser.add_argument("--encoding", type=_encoding, help="a list: its encoding, such as shift_jis")
    parser.add_argument("--delimiter", type=_delimiter, help=r"a list: the character between cells, or \t")
    parser.add_argument("--header", action=argparse.BooleanOptionalAction, help="a list: whether it has one")
    parser.add_argument("--database", help="an LMDB: the named database to read")
    parser.add_argument("--fields", type=_names, help="tar, Parquet: the endings or columns, as in jpg,cls")
    parser.add_argument("--index", help="tar: a file that `batchwell index` wrote")
    parser.add_argument("--dtype", type=_integer_type, help="raw tokens: their type, such as uint16")
    parser.add_argument("--offset", type=_offset, help="raw tokens: the bytes before the first")


def chosen_data(arguments: argparse.Namespace) -> Data:
    """The data at `arguments.paths`. Its kind is a guess, which opening it confirms."""
    given = {name: getattr(arguments, name) for name in _OPTION_APPLIES_TO}
    options = {name: value for name, value in given.items() if value is not None}
    try:
        data = _data_at(list(map(place, arguments.paths)), options)
    except DataError:
        raise
    except OSError as error:
        raise DataError(f"{error.filename or place(arguments.paths[0])}: {error.strerror}") from None
    for name in options:
        if data.kind not in _OPTION_APPLIES_TO[name]:
            raise DataError(f"{data.path}: --{name} does not apply to this kind of data: {data.kind.value}")
    return data


def spread(length: int) -> list[int]:
    """Some indices at even distances, from the first to the last."""
    count = min(length, LOOKED_AT)
    return [step * (length - 1) // max(count - 1, 1) for step in range(count)]


def holds_images(records: Records) -> bool:
    """Whether at least a quarter of the records look like images, so that the others are damaged ones."""
    votes = [looks_like_image(records[index]) for index in spread(len(records))]
    return 4 * sum(votes) >= len(votes)


def looks_like_image(value: bytes) -> bool:
    """By its first bytes."""
    is_webp = value[:4] == b"RIFF" and value[8:12] == b"WEBP"
    is_bmp = value[:6] == b"BM" + len(value).to_bytes(4, "little")
    return value.startswith(_IMAGE_STARTS) or is_webp or is_bmp


def _columns(text: str) -> tuple[Column, ...]:
    return tuple(int(column) if column.isdecimal() else column for column in text.split(","))


def _names(text: str) -> list[str]:
    return text.split(",")


def _integer_type(name: str) -> str:
    try:
        is_integer = np.dtype(name).kind in "iu"
    except TypeError:
        is_integer = False
    if not is_integer:
        raise argparse.ArgumentTypeError(f"{name!r} is not a type of integers, such as uint16")
    return name


def _offset(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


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


def _data_at(places: list[Place], options: dict[str, Any]) -> Data:
    first, texts = places[0], [str(each) for each in places]
    files = expand_paths(texts)
    is_pattern = files != [absolute(texts[0])]
    if not is_pattern and first.is_dir():
        return _data_in(first, options)
    kind = _kind_of(place(files[0]) if is_pattern else first, is_raw="dtype" in options)
    if is_pattern and kind in (Kind.LMDB, Kind.LIST):
        raise DataError(f"{files[0]}: this kind of data is taken one at a time: {kind.value}")
    if kind is Kind.HDF5 and not is_pattern:
        files = texts
    return Data(kind, first, options, files, texts if len(texts) > 1 else texts[0])


def _data_in(folder: Place, options: dict[str, Any]) -> Data:
    if (folder / "data.mdb").exists():
        return Data(Kind.LMDB, folder, options)
    entries = _visible_entries(folder)
    hdf5_files = [each for each in entries if each.suffix.lower() in _HDF5_ENDINGS and each.is_file()]
    if 2 * len(hdf5_files) > len(entries):
        return _hdf5_data(folder, hdf5_files, options)
    if found := _files_below(folder):
        kind, pattern = found
        paths = f"{glob.escape(str(folder))}/{pattern}"
        return Data(kind, folder, options, expand_paths(paths), paths)
    if not entries or any(is_image(each.name) or each.is_dir() for each in entries):
        return Data(Kind.FOLDER, folder, options)
    if hdf5_files:  # among more files that only describe them
        return _hdf5_data(folder, hdf5_files, options)
    raise DataError(
        f"{folder}: no images, and no HDF5, tar, Parquet, .npy or .bin files. If files such as "
        f"{entries[0].name} are of those kinds, give a pattern. Otherwise they need a Dataset of your own."
    )


def _hdf5_data(folder: Place, files: list[Place], options: dict[str, Any]) -> Data:
    ending = statistics.mode(each.suffix for each in files)
    paths = f"{glob.escape(str(folder))}/*{ending}"
    return Data(Kind.HDF5, folder, options, list(map(str, files)), paths)


def _files_below(folder: Place) -> tuple[Kind, str] | None:
    """The kind of the files in or below a folder, and their pattern. None if it is a tree of pictures."""
    endings: set[str] = set()
    pattern, waiting = "*", [folder]
    for current in itertools.islice(waiting, _FOLDERS_LOOKED_AT):  # which grows meanwhile
        entries = _visible_entries(current)
        if current != folder and any(is_image(entry.name) for entry in entries):
            return None
        found = {entry.suffix for entry in entries} & _KIND_OF_FILES.keys()
        if found and current != folder and not endings:
            pattern = "**/*"
        endings |= found
        # In a bucket each question is a request, so names that plainly belong to files are not asked about.
        others = (each for each in entries if each.suffix not in (*_KIND_OF_FILES, ".json"))
        waiting += [each for each in itertools.islice(others, _FOLDERS_LOOKED_AT) if each.is_dir()]
    return next(
        ((kind, pattern + ending) for ending, kind in _KIND_OF_FILES.items() if ending in endings), None
    )


def _kind_of(path: Place, is_raw: bool) -> Kind:
    """Of a file: by its content where that tells, and otherwise by its name."""
    if not path.exists():
        raise DataError(f"{path}: no such file or folder")
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(4096)
        if kind := _kind_by_start(start):
            return kind
        if is_raw:
            return Kind.TOKENS
        ending = path.suffix.lower()
        if ending in _HDF5_ENDINGS or _has_hdf5_signature(path):
            return Kind.HDF5
        if ending in _LMDB_ENDINGS or is_lmdb(str(path)):
            return Kind.LMDB
        for kind, endings in _ENDINGS.items():
            if path.name.lower().endswith(endings):
                return kind
        if ending == ".bin" and _may_be_tokens(start):
            return Kind.TOKENS
        if ending in _LIST_ENDINGS or _is_text(start):
            return Kind.LIST
    raise DataError(
        f"{path}: not an HDF5 file, an LMDB database, a tar, Parquet or .npy file, a folder of images or a "
        "list of images. For raw tokens, give --dtype."
    )


def _kind_by_start(start: bytes) -> Kind | None:
    if is_header(start[:BLOCK]):
        return Kind.TAR
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return Kind.NPY
    if start.startswith(b"PAR1") and not _is_text(start):
        return Kind.PARQUET
    if start.startswith(_CLASSIC_NETCDF_STARTS):
        return Kind.HDF5
    return None


def _may_be_tokens(start: bytes) -> bool:
    """Not if they are few, or noise: few vocabularies reach the largest numbers of 16 bits."""
    values = np.frombuffer(start, "<u2", len(start) // 2)
    return len(values) > 1000 and bool(np.mean(values >= 64_000) < 0.01)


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


def _is_text(start: bytes) -> bool:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return True
    return bool(start) and b"\0" not in start
