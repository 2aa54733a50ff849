"""Rebuilding a file's groups, links, attributes and references in another file."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from batchwell.base.errors import DataError
from batchwell.hdf5.index.survey import DEEPEST, Survey, joined
from batchwell.hdf5.library import blaming, decoded, encoded, h5py
from batchwell.storage.file_version import FileVersion


class Replica:
    """`properties_for(dataset, name)` gives the creation properties of a new dataset, or None to copy it."""

    def __init__(self, version: FileVersion, old: Any, properties_for: Callable[[Any, str], Any]) -> None:
        self._path, self._old, self._properties_for = version.path, old, properties_for
        self._survey = Survey(version, old)
        self._names: dict[int, str] = {}  # from each object's address to the first name that leads to it
        self.datasets: list[str] = []
        self.with_references: set[str] = set()

    @staticmethod
    def create(path: str, old: Any) -> Any:
        return h5py.File(
            path,
            "x",
            libver=("v108", "latest"),  # the oldest format that holds attributes of any size
            locking=False,  # nobody else knows the draft's name
            userblock_size=old.userblock_size,
            track_order=_tracks_order(old["/"]),
        )

    def build(self, new: Any) -> None:
        self._names[_address(self._old["/"].id)] = "/"
        self._copy_members(self._old["/"], new["/"], "/", 0)
        for name in self._names.values():  # last, when everything that a reference may point at exists
            with blaming(self._path, f"the attributes of {name}"):
                old = self._old[encoded(name)]
                for attribute in old.attrs:
                    stored = old.attrs.get_id(attribute)
                    copy = h5py.h5a.create(
                        new[encoded(name)].id, stored.name, stored.get_type().copy(), stored.get_space()
                    )
                    if stored.shape is not None:
                        values, kind = _attribute_values(stored)
                        copy.write(self._translated(values, new), kind)

    def compare_attributes(self, new: Any) -> None:
        for name in self._names.values():
            old, copy = self._old[encoded(name)].attrs, new[encoded(name)].attrs
            filled = (each for each in old if old.get_id(each).shape is not None)
            pairs = ([_attribute_values(both.get_id(each))[0] for both in (old, copy)] for each in filled)
            if set(old) != set(copy) or not all(self.same(first, second, new) for first, second in pairs):
                raise DataError(f"{self._path}: {name}: the copy's attributes differ, and it was discarded")

    def same(self, first: Any, second: Any, new: Any) -> bool:
        """Whether values of the old file and of the new one agree: bit for bit, so that NaN equals NaN."""
        if isinstance(first, h5py.Reference):
            return new[self._name_of(first)] == new[second] if first and second else not first and not second
        if not isinstance(first, np.ndarray):
            return bool(first == second)
        if first.shape != second.shape:
            return False
        if first.dtype.names:  # the padding between members does not count
            return all(self.same(first[name], second[name], new) for name in first.dtype.names)
        if first.dtype.hasobject:
            return all(self.same(one, other, new) for one, other in zip(first.flat, second.flat, strict=True))
        if first.dtype.char in "gG":  # long doubles have padding too
            return np.array_equal(first, second, equal_nan=True)
        return np.array_equal(_as_bytes(first), _as_bytes(second))

    def copy_user_block(self, path: str) -> None:
        """MATLAB knows its files by this."""
        with open(self._path, "rb") as old, open(path, "r+b") as new:
            new.write(old.read(self._old.userblock_size))

    def write(self, dataset: Any, key: Any, values: Any, new: Any) -> None:
        if isinstance(values, h5py.Empty):
            return
        # Through the low-level call: h5py's own assignment reshapes rows of variable length.
        target, values = dataset.id.get_space(), np.require(self._translated(values, new), requirements="C")
        source = h5py.h5s.ALL
        if key is not ...:
            counts = tuple(part.stop - part.start for part in key)
            target.select_hyperslab(tuple(part.start for part in key), counts)
            source = h5py.h5s.create_simple(counts)
        dataset.id.write(source, target, values, h5py.h5t.py_create(dataset.dtype))

    def _translated(self, values: Any, new: Any) -> Any:
        """`values`, with each reference pointing at the copy of its object."""
        if isinstance(values, h5py.Reference):
            if not values:
                return values
            if isinstance(values, h5py.RegionReference):
                space = h5py.h5r.get_region(values, self._old.id)
                return h5py.h5r.create(new.id, self._name_of(values), h5py.h5r.DATASET_REGION, space)
            return h5py.h5r.create(new.id, self._name_of(values), h5py.h5r.OBJECT)
        if not isinstance(values, np.ndarray) or not values.dtype.hasobject:
            return values
        result = values.copy()
        for member in values.dtype.names or ():
            result[member] = self._translated(values[member], new)
        for place in () if values.dtype.names else np.ndindex(values.shape):
            result[place] = self._translated(values[place], new)
        return result

    def _name_of(self, reference: Any) -> bytes:
        if (name := self._names.get(_address(h5py.h5r.dereference(reference, self._old.id)))) is None:
            raise DataError(f"{self._path}: a reference points at an object that no group holds")
        return encoded(name)

    def _copy_members(self, old: Any, new: Any, group: str, depth: int) -> None:
        if depth >= DEEPEST:
            raise DataError(f"{self._path}: {group}: groups nest more than {DEEPEST} deep")
        for member in self._survey.members(old.id, group):
            name = joined(group, decoded(member))
            with blaming(self._path, name):
                link = old.get(member, getlink=True)
                if not isinstance(link, h5py.HardLink):
                    new[member] = self._moved(link, new.file.filename)
                elif (first := self._names.setdefault(_address(old[member].id), name)) != name:
                    new[member] = new.file[encoded(first)]
                elif isinstance(item := old[member], h5py.Group):
                    self._copy_members(
                        item, new.create_group(member, track_order=_tracks_order(item)), name, depth + 1
                    )
                else:
                    self._copy_leaf(item, new, member, name)

    def _copy_leaf(self, item: Any, new: Any, member: bytes, name: str) -> None:
        properties = None
        if isinstance(item, h5py.Dataset):
            self.datasets.append(name)
            if item.id.get_type().detect_class(h5py.h5t.REFERENCE):
                self.with_references.add(name)
            properties = self._properties_for(item, name)
        if properties is None:
            new.copy(item, new, member, without_attrs=True)
        else:
            space = h5py.h5s.create_simple(item.shape) if item.shape else item.id.get_space()
            h5py.h5d.create(new.id, member, item.id.get_type().copy(), space, properties)

    def _moved(self, link: Any, new_path: str) -> Any:
        """A relative external link must lead to the same file from the copy's folder."""
        folder = os.path.dirname(self._path)
        if isinstance(link, h5py.ExternalLink) and not os.path.samefile(
            folder, os.path.dirname(new_path) or "."
        ):
            return h5py.ExternalLink(os.path.join(folder, link.filename), link.path)
        return link


def _attribute_values(attribute: Any) -> tuple[Any, Any]:
    """The values, and their type in memory: the stored one wherever that holds no pointers."""
    dtype, stored = attribute.dtype, attribute.get_type().copy()
    kind = h5py.h5t.py_create(dtype) if dtype.hasobject else stored
    values = np.zeros(attribute.shape, dtype if dtype.hasobject else f"V{stored.get_size()}")
    attribute.read(values, kind)
    return values, kind


def _as_bytes(values: Any) -> Any:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def _address(item: Any) -> int:
    return hash(item)  # h5py hashes an object by its file and its address there


def _tracks_order(group: Any) -> bool:
    return bool(group.id.get_create_plist().get_link_creation_order())
