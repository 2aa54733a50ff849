"""Looking through an open file: its objects in order, and the reader that suits each dataset."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

from batchwell.base.errors import DataError
from batchwell.hdf5.library import H5PY_ERRORS, blaming, decoded, encoded, find, h5py
from batchwell.hdf5.reading.chunked_reader import ChunkedReader
from batchwell.hdf5.reading.layout import BEING_WRITTEN, ChunkTable, Layout, describe, list_chunks
from batchwell.hdf5.reading.reader import ContiguousReader, Place, Reader
from batchwell.storage.file_version import FileVersion, absolute, opened

DEEPEST = 100  # groups within groups


def reader_for(
    place: Place, layout: Layout, table: ChunkTable | Callable[[], ChunkTable | None] | None
) -> Reader:
    encoding = layout.encoding
    if encoding.storage == "chunked" and encoding.obstacle != BEING_WRITTEN:
        return ChunkedReader(place, layout, table)
    return Reader(place, layout) if encoding.obstacle else ContiguousReader(place, layout)


def open_reader(version: FileVersion, name: str) -> Reader:
    """A reader that lists the dataset's chunks only when that pays."""
    file = opened(version)
    dataset = file.find(name)
    if not isinstance(dataset, h5py.Dataset):
        raise DataError(f"{version.path}: {name} is not a dataset")
    place, layout = Survey(version, file.h5()).describe(dataset.id, name)

    def list_now() -> ChunkTable | None:
        file = opened(version)
        return Survey(version, file.h5()).table(file.find(name).id, place, layout)

    return reader_for(place, layout, list_now)


class Survey:
    """Works on h5py's low-level ids, which are several times cheaper to open than its objects."""

    def __init__(self, version: FileVersion, h5: Any) -> None:
        self.version = version
        self.h5 = h5
        self._homes = {h5py.h5f.get_name(h5.id): (version, *_file_facts(h5.id))}

    def describe(self, dataset: Any, name: str) -> tuple[Place, Layout]:
        with blaming(self.version.path, name):
            home, _, being_written = self._facts_of(dataset)
            return Place(self.version, name, home), describe(dataset, home.size, being_written)

    def home_of(self, item: Any) -> FileVersion:
        """The file that holds an object: another one behind an external link."""
        return self._facts_of(item)[0]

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

    def table(self, dataset: Any, place: Place, layout: Layout) -> ChunkTable | None:
        if layout.encoding.storage != "chunked" or layout.encoding.obstacle:
            return None
        with blaming(self.version.path, place.name):
            return list_chunks(dataset, layout, place.home.size, self._facts_of(dataset)[1])

    def require(self, name: str, kind: type) -> Any:
        """The id of the dataset or group that a user named. The error lists what the file does hold."""
        noun = "dataset" if kind is h5py.h5d.DatasetID else "group"
        try:
            if isinstance(found := find(self.h5, name, self.version.path).id, kind):
                return found
            problem = f"{name!r} is not a {noun}"
        except KeyError:
            problem = f"there is no {noun} {name!r}"
        everything = itertools.islice(self.everything(), 2000)
        names = [each[1:] or "/" for each, item in everything if isinstance(item, kind)]
        listing = ", ".join(names[:30]) + ", ..." * (len(names) > 30)
        raise DataError(f"{self.version.path}: {problem}. Its {noun}s are: {listing or 'none'}")

    def members(self, group: Any, name: str) -> list[bytes]:
        """The names in a group, in the order of h5py's `keys()`."""
        names: list[bytes] = []
        with blaming(self.version.path, name):
            tracked = group.get_create_plist().get_link_creation_order() & h5py.h5p.CRT_ORDER_TRACKED
            group.links.iterate(
                names.append, idx_type=h5py.h5.INDEX_CRT_ORDER if tracked else h5py.h5.INDEX_NAME
            )
        return names

    def open(self, group: Any, member: bytes, name: str) -> Any:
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

    def everything(self) -> Iterator[tuple[str, Any]]:
        """As `walk` over the whole file, but entering each group once however many links lead to it."""
        with blaming(self.version.path, "/"):
            return self.walk(self.h5["/"].id, "/", (), set())

    def walk(
        self, item: Any, name: str, above: tuple[Any, ...] = (), entered: set[int] | None = None
    ) -> Iterator[tuple[str, Any]]:
        """(name, id or DataError) for `item` and all below it. A link back to an ancestor is left out."""
        is_group = isinstance(item, h5py.h5g.GroupID)
        try:
            if is_group:
                with blaming(self.version.path, name):
                    if item in above or (entered is not None and hash(item) in entered):
                        return
                    if entered is not None:
                        entered.add(hash(item))
            if is_group and len(above) >= DEEPEST:
                raise DataError(f"{self.version.path}: {name}: groups nest more than {DEEPEST} deep")
            members = self.members(item, name) if is_group else []
        except DataError as error:
            item, members = DataError(*error.args), []
        yield name, item
        for member in members:
            inner = joined(name, decoded(member))
            yield from self.walk(self.open(item, member, inner), inner, (*above, item), entered)

    def _facts_of(self, item: Any) -> tuple[FileVersion, int, bool]:
        path = h5py.h5f.get_name(item)
        if path not in self._homes:
            version = FileVersion.of(absolute(os.fsdecode(path)), **self.version.options)
            self._homes[path] = (version, *_file_facts(h5py.h5i.get_file_id(item)))
        return self._homes[path]


def joined(group: str, member: str) -> str:
    """The absolute name of `member`, without empty parts or dots."""
    parts = (member if member.startswith("/") else f"{group}/{member}").split("/")
    return "/" + "/".join(part for part in parts if part not in ("", "."))


def _file_facts(file: Any) -> tuple[int, bool]:
    """The size of the user block, and whether HDF5 may know more than the disk does."""
    return file.get_create_plist().get_userblock(), file.get_intent() != h5py.h5f.ACC_RDONLY
