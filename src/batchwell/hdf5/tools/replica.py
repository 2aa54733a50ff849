"""Rebuilding a file's groups, links, attributes and references in another file."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from batchwell.base.errors import DataError
from batchwell.hdf5.index.survey import DEEPEST, Survey, joined
from batchwell.hdf5.library import H5File, H5Id, H5Object, blaming, decoded, encoded, h5py
from batchwell.storage.file_version import FileVersion


class Replica:
    """`properties_for(dataset, name)` gives the creation properties of a new dataset, or None to copy it."""

    def __init__(
        self, version: FileVersion, old: H5File, properties_for: Callable[[H5Object, str], H5Id | None]
    ) -> None:
        self._path, self._old, self._properties_for = version.path, old, properties_for
        self._survey = Survey(version, old)
        self._names: dict[int, str] = {}  # from each object's address to the first name that leads to it
        self.datasets: list[str] = []
        self.with_references: set[str] = set()

    @staticmethod
    def create(path: str, old: H5File) -> H5File:
        """A new, empty file that can hold all that `old` does."""
        return h5py.File(
            path,
            "x",
            libver=("v108", "latest"),  # the oldest format that holds attributes of any size
            locking=False,  # nobody else knows the draft's name
            userblock_size=old.userblock_size,
            track_order=_tracks_order(old["/"]),
        )

    def build(self, new: H5File) -> None:
        """Make every object and attribute. Datasets with new properties are left for `write` to fill."""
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

    def compare_attributes(self, new: H5File) -> None:
        """Raise unless the copy has the same attributes."""
        for name in self._names.values():
            old, copy = self._old[encoded(name)].attrs, new[encoded(name)].attrs
            if set(old) != set(copy) or not all(self._same_attribute(old, copy, each, new) for each in old):
                raise DataError(f"{self._path}: {name}: the copy's attributes differ, and it was discarded")

    def same(self, first: Any, second: Any, new: H5File) -> bool:
        """Whether values of the old file and of the new one agree: bit for bit, so that NaN equals NaN."""
        if isinstance(first, h5py.Reference):
            if not first or not second:
                return not first and not second
            return bool(new[self._name_of(first)] == new[second])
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

    def write(self, dataset: H5Object, key: Any, values: Any, new: H5File) -> None:
        """`dataset[key] = values`, where `key` is slices or `...`, and references come from the old file."""
        if isinstance(values, h5py.Empty):
            return
        # Through the low-level call: h5py's own assignment reshapes rows of variable length.
        values = np.require(self._translated(values, new), requirements="C")
        source, target = h5py.h5s.ALL, dataset.id.get_space()
        if key is not ...:
            counts = tuple(part.stop - part.start for part in key)
            target.select_hyperslab(tuple(part.start for part in key), counts)
            source = h5py.h5s.create_simple(counts)
        dataset.id.write(source, target, values, h5py.h5t.py_create(dataset.dtype))

    def _same_attribute(self, old: Any, copy: Any, name: str, new: H5File) -> bool:
        if old.get_id(name).shape is None:  # h5py.Empty
            return True
        old_values, _ = _attribute_values(old.get_id(name))
        new_values, _ = _attribute_values(copy.get_id(name))
        return self.same(old_values, new_values, new)

    def _translated(self, values: Any, new: H5File) -> Any:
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
        if values.dtype.names:
            for member in values.dtype.names:
                result[member] = self._translated(values[member], new)
        else:
            for place in np.ndindex(values.shape):
                result[place] = self._translated(values[place], new)
        return result

    def _name_of(self, reference: Any) -> bytes:
        if (name := self._names.get(_address(h5py.h5r.dereference(reference, self._old.id)))) is None:
            raise DataError(f"{self._path}: a reference points at an object that no group holds")
        return encoded(name)

    def _copy_members(self, old: H5Object, new: H5Object, group: str, depth: int) -> None:
        if depth >= DEEPEST:
            raise DataError(f"{self._path}: {group}: groups nest more than {DEEPEST} deep")
        for member in self._survey.members(old.id, group):
            name = joined(group, decoded(member))
            with blaming(self._path, name):
                link = old.get(member, getlink=True)
                if not isinstance(link, h5py.HardLink):
                    new[member] = self._moved(link, new.file.filename)
                    continue
                item = old[member]
                first_name = self._names.setdefault(_address(item.id), name)
                if first_name != name:
                    new[member] = new.file[encoded(first_name)]
                elif isinstance(item, h5py.Group):
                    copy = new.create_group(member, track_order=_tracks_order(item))
                    self._copy_members(item, copy, name, depth + 1)
                else:
                    self._copy_leaf(item, new, member, name)

    def _copy_leaf(self, item: H5Object, new: H5Object, member: bytes, name: str) -> None:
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
        new_folder = os.path.dirname(new_path) or "."
        if not isinstance(link, h5py.ExternalLink) or os.path.samefile(folder, new_folder):
            return link
        return h5py.ExternalLink(os.path.join(folder, link.filename), link.path)


def _attribute_values(attribute: H5Id) -> tuple[Any, H5Id]:
    """The values, and their type in memory: the stored one wherever that holds no pointers."""
    if attribute.dtype.hasobject:
        kind = h5py.h5t.py_create(attribute.dtype)
        values = np.zeros(attribute.shape, attribute.dtype)
    else:
        kind = attribute.get_type().copy()
        values = np.zeros(attribute.shape, f"V{kind.get_size()}")
    attribute.read(values, kind)
    return values, kind


def _as_bytes(values: Any) -> Any:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def _address(item: H5Id) -> int:
    return hash(item)  # h5py hashes an object by its file and its address there


def _tracks_order(group: H5Object) -> bool:
    return bool(group.id.get_create_plist().get_link_creation_order())
