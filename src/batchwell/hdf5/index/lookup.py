"""What a name or a reference leads to. It is remembered, so that opening a file again needs no h5py."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from batchwell.base.errors import DataError
from batchwell.hdf5.index.survey import Survey, open_reader
from batchwell.hdf5.library import H5Id, blaming, decoded, h5py
from batchwell.hdf5.reading.handles import handle_of
from batchwell.hdf5.reading.layout import BEING_WRITTEN
from batchwell.hdf5.reading.reader import Reader
from batchwell.storage.file_version import FileVersion
from batchwell.storage.recent import Recent


@dataclass(frozen=True, slots=True)
class Found:
    """What a name leads to."""

    home: FileVersion
    """The file that holds the object: another one behind an external link."""
    is_group: bool
    reader: Reader | None
    """Of a dataset."""
    is_lasting: bool
    """Whether it holds for as long as the two files do not change."""


def look_up(version: FileVersion, name: str) -> Found:
    """Raises KeyError if there is no such name, and DataError if it leads nowhere."""
    key = version, name, version.may_grow
    found = _known.get(key, lambda: _look(version, name))
    if not found.is_lasting:
        _known.drop(key)
        return found
    if found.home is version or found.home == version:
        return found
    if found.home.is_untouched():
        return found
    # The link may lead to a newer file by now.
    _known.drop(key)
    version.release()
    return _look(version, name)


def name_of(version: FileVersion, reference: Any) -> str:
    """A name of the object that a reference into this file points at."""
    if not reference:
        raise ValueError(f"{version.path}: a null reference points at nothing")
    try:
        with blaming(version.path, "a reference"):
            h5 = handle_of(version).h5()
            target = h5py.h5r.dereference(reference, h5.id)
            # HDF5 would search the whole file for each name, and a MATLAB cell array has a reference a cell.
            names = _names.get(version, lambda: _names_by_address(h5["/"].id))
            name = names.get(_address(target)) or h5py.h5i.get_name(target)
    finally:
        version.check("a reference")
    if not name:
        raise DataError(f"{version.path}: a reference points at an object that no group holds")
    return decoded(name)


def _look(version: FileVersion, name: str) -> Found:
    try:
        handle = handle_of(version)
        handle.forget(name)  # it may have been opened when a link led elsewhere
        item = handle.find(name)
        survey = Survey(version, handle.h5())
        if not isinstance(item, h5py.Dataset):
            with blaming(version.path, name):
                home = survey.home_of(item.id)
            return Found(home, isinstance(item, h5py.Group), None, survey.is_settled(name, home))
        reader = open_reader(version, name)
        home, encoding = reader.location.home, reader.layout.encoding
        may_grow = encoding.obstacle == BEING_WRITTEN or encoding.storage == "virtual"
        return Found(home, False, reader, not may_grow and survey.is_settled(name, home))
    finally:
        version.check(name)


def _names_by_address(root: H5Id) -> dict[int, bytes]:
    names = {_address(root): b"/"}

    def note(name: bytes, link: Any) -> None:
        if link.type == h5py.h5l.TYPE_HARD:
            names.setdefault(link.u, b"/" + name)

    root.links.visit(note, info=True)
    return names


def _address(item: H5Id) -> int:
    low, high = h5py.h5g.get_objinfo(item).objno  # `high` is 0 where a C long has 64 bits
    return int(low + (high << 32))


_known: Recent[Found] = Recent(4096)
_names: Recent[dict[int, bytes]] = Recent(16)
