"""Looking through an open file: its objects in order, and the reader that suits each dataset."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

from batchwell.base.errors import DataError
from batchwell.hdf5.library import H5PY_ERRORS, H5File, H5Id, blaming, decoded, encoded, find, h5py
from batchwell.hdf5.reading.chunk_store import ListChunks
from batchwell.hdf5.reading.chunked_reader import ChunkedReader
from batchwell.hdf5.reading.contiguous_reader import ContiguousReader
from batchwell.hdf5.reading.handles import handle_of, version_of
from batchwell.hdf5.reading.layout import BEING_WRITTEN, ChunkTable, Layout, describe, list_chunks
from batchwell.hdf5.reading.reader import Location, Reader
from batchwell.storage.file_version import FileVersion

DEEPEST = 100  # groups within groups
_MOST_SEARCHED, _MOST_LISTED = 2000, 30  # objects, for an error that says what a file holds
_IN_OTHER_FILES = "lie in other files, which cannot be followed from a URL"


def reader_for(location: Location, layout: Layout, table: ChunkTable | ListChunks | None) -> Reader:
    """The fastest reader that gives h5py's values."""
    encoding = layout.encoding
    if encoding.storage == "chunked" and encoding.obstacle != BEING_WRITTEN:
        return ChunkedReader(location, layout, table)
    if encoding.obstacle:
        return Reader(location, layout)
    return ContiguousReader(location, layout)


def open_reader(version: FileVersion, name: str) -> Reader:
    """A reader that lists the dataset's chunks only when that pays."""
    handle = handle_of(version)
    dataset = handle.find(name)
    if not isinstance(dataset, h5py.Dataset):
        raise DataError(f"{version.path}: {name} is not a dataset")
    location, layout = Survey(version, handle.h5()).describe(dataset.id, name)

    def list_now() -> ChunkTable | None:
        handle = handle_of(version)
        return Survey(version, handle.h5()).table(handle.find(name).id, location, layout)

    return reader_for(location, layout, list_now)


class Survey:
    """Works on h5py's low-level ids, which are several times cheaper to open than its objects."""

    def __init__(self, version: FileVersion, h5: H5File) -> None:
        self.version = version
        self.h5 = h5
        self._homes = {h5py.h5f.get_name(h5.id): _Home.of(version, h5.id)}

    def describe(self, dataset: H5Id, name: str) -> tuple[Location, Layout]:
        """Where a dataset is, and how it is stored."""
        with blaming(self.version.path, name):
            home = self._home(dataset)
            layout = describe(dataset, home.version.size, home.is_being_written)
            if self.version.is_remote and layout.encoding.storage in ("virtual", "external"):
                raise DataError(f"{self.version.path}: {name}: its values {_IN_OTHER_FILES}")
            return Location(self.version, name, home.version), layout

    def home_of(self, item: H5Id) -> FileVersion:
        """The file that holds an object: another one behind an external link."""
        return self._home(item).version

    def is_settled(self, name: str, home: FileVersion) -> bool:
        """Whether this file and `home` alone decide what `name` leads to, with no third file between."""
        if home == self.version:
            return True
        links, folder = self.h5.id.links, os.path.dirname(self.version.path)
        with blaming(self.version.path, name):
            for step in itertools.accumulate(b"/" + part for part in encoded(name).split(b"/")[1:]):
                if (kind := links.get_info(step).type) == h5py.h5l.TYPE_EXTERNAL:
                    return os.path.join(folder, os.fsdecode(links.get_val(step)[0])) == home.path
                if kind != h5py.h5l.TYPE_HARD:
                    break
        return False

    def table(self, dataset: H5Id, location: Location, layout: Layout) -> ChunkTable | None:
        """Where its chunks lie, if they can be read directly."""
        if layout.encoding.storage != "chunked" or layout.encoding.obstacle:
            return None
        with blaming(self.version.path, location.name):
            return list_chunks(dataset, layout, location.home.size, self._home(dataset).user_block)

    def require(self, name: str, kind: type) -> H5Id:
        """The id of the dataset or group that a user named. The error lists what the file does hold."""
        noun = "dataset" if kind is h5py.h5d.DatasetID else "group"
        try:
            if isinstance(found := find(self.h5, name, self.version.path).id, kind):
                return found
            problem = f"{name!r} is not a {noun}"
        except KeyError:
            problem = f"there is no {noun} {name!r}"
        everything = itertools.islice(self.everything(), _MOST_SEARCHED)
        names = [each[1:] or "/" for each, item in everything if isinstance(item, kind)]
        listing = ", ".join(names[:_MOST_LISTED])
        if len(names) > _MOST_LISTED:
            listing += ", ..."
        raise DataError(f"{self.version.path}: {problem}. Its {noun}s are: {listing or 'none'}")

    def members(self, group: H5Id, name: str) -> list[bytes]:
        """The names in a group, in the order of h5py's `keys()`."""
        names: list[bytes] = []
        with blaming(self.version.path, name):
            tracked = group.get_create_plist().get_link_creation_order() & h5py.h5p.CRT_ORDER_TRACKED
            order = h5py.h5.INDEX_CRT_ORDER if tracked else h5py.h5.INDEX_NAME
            group.links.iterate(names.append, idx_type=order)
        return names

    def open(self, group: H5Id, member: bytes, name: str) -> H5Id | DataError:
        """The id of a group's member, or the DataError that says why there is none."""
        try:
            return h5py.h5o.open(group, member)
        except H5PY_ERRORS:
            try:
                return find(self.h5, name, self.version.path).id
            except KeyError:
                return DataError(f"{self.version.path}: {name}: listed in its group, but not found there")
            except DataError as error:
                return DataError(*error.args)  # with no traceback to keep the file open

    def everything(self) -> Iterator[tuple[str, H5Id | DataError]]:
        """As `walk` over the whole file, but entering each group once however many links lead to it."""
        with blaming(self.version.path, "/"):
            return self.walk(self.h5["/"].id, "/", (), set())

    def walk(
        self, item: H5Id, name: str, above: tuple[H5Id, ...] = (), entered: set[int] | None = None
    ) -> Iterator[tuple[str, H5Id | DataError]]:
        """(name, id or DataError) for `item` and all below it. A link back to an ancestor is left out."""
        members = []
        if isinstance(item, h5py.h5g.GroupID):
            try:
                if not self._enters(item, name, above, entered):
                    return
                members = self.members(item, name)
            except DataError as error:
                item = DataError(*error.args)  # with no traceback to keep the file open
        yield name, item
        for member in members:
            inner = joined(name, decoded(member))
            yield from self.walk(self.open(item, member, inner), inner, (*above, item), entered)

    def _enters(self, group: H5Id, name: str, above: tuple[H5Id, ...], entered: set[int] | None) -> bool:
        with blaming(self.version.path, name):
            if group in above:
                return False
            if entered is not None:
                if hash(group) in entered:
                    return False
                entered.add(hash(group))
        if len(above) >= DEEPEST:
            raise DataError(f"{self.version.path}: {name}: groups nest more than {DEEPEST} deep")
        return True

    def _home(self, item: H5Id) -> _Home:
        path = h5py.h5f.get_name(item)
        if path not in self._homes:
            if self.version.is_remote:  # HDF5 would read this same object in the other's place
                raise DataError(f"{self.version.path}: the objects in {decoded(path)} {_IN_OTHER_FILES}")
            version = version_of(os.fsdecode(path), **self.version.options)
            self._homes[path] = _Home.of(version, h5py.h5i.get_file_id(item))
        return self._homes[path]


class _Home(NamedTuple):
    """A file that holds some of the surveyed objects."""

    version: FileVersion
    user_block: int
    is_being_written: bool
    """If so, HDF5 may know more than the disk does."""

    @classmethod
    def of(cls, version: FileVersion, file: H5Id) -> _Home:
        """With what the open `file` tells."""
        return cls(version, file.get_create_plist().get_userblock(), file.get_intent() != h5py.h5f.ACC_RDONLY)


def joined(group: str, member: str) -> str:
    """The absolute name of `member`, without empty parts or dots."""
    if not member.startswith("/"):
        member = f"{group}/{member}"
    return "/" + "/".join(part for part in member.split("/") if part not in ("", "."))
