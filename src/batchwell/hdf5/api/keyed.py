"""A dataset with one HDF5 object for each sample."""

from __future__ import annotations

import bisect
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
import torch

from batchwell.base.blocks import Blocks
from batchwell.base.errors import DataError
from batchwell.base.source import BatchRequest, Source
from batchwell.hdf5.api.values import NUMBERS, as_sample, checked_cast, collates_as_tensor, sample_type
from batchwell.hdf5.index.catalog import Catalog, CatalogBuilder, cached_catalog
from batchwell.hdf5.index.survey import Survey, joined
from batchwell.hdf5.library import H5Id, blaming, decoded, encoded, h5py
from batchwell.hdf5.reading.contiguous_reader import ContiguousReader
from batchwell.hdf5.reading.handles import handle_of, open_version, version_of
from batchwell.hdf5.reading.reader import Reader
from batchwell.memory.flat_arrays import checked_index
from batchwell.storage.block_cache import Numbers
from batchwell.storage.by_field import Transform, by_field
from batchwell.storage.paths import AnyPath, absolute
from batchwell.storage.progress_bar import with_progress
from batchwell.storage.read_ahead import Ranges
from batchwell.storage.url import StorageOptions

_KEYS_SHOWN = 5


class Keyed(Source):
    """The members of one group, in h5py's order: a dataset gives an array, and a group a dict.

    `store[3]` and `store["key"]` both give a sample. `dtype` casts all numbers. `path` may be a URL, which
    `storage_options` give access to. `transform` may be a dict, with one for some members of a group.
    """

    def __init__(
        self,
        path: AnyPath,
        group: str = "/",
        dtype: Any = None,
        transform: Transform | None = None,
        *,
        storage_options: StorageOptions | None = None,
    ) -> None:
        self.path = absolute(path, storage_options)
        self.group = joined("/", group)
        self.transform = by_field(transform)
        self._cast = checked_cast(dtype)
        self._catalog = cached_catalog(
            ["keyed", self.path, self.group],
            [self.path],
            lambda builder: _index(builder, self.path, self.group),
        )
        self._keys = Keys(self._catalog)

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __getitem__(self, key: int | str) -> Any:
        parts = self._parts(self._index_of(key))
        return self._transformed(_nested([(name, self._read(reader)) for name, reader in parts]))

    def __repr__(self) -> str:
        return f"<Keyed: {len(self)} keys of {self.group} in {self.path}>"

    def keys(self) -> Keys:
        """A read-only sequence: `keys()[i]` names `store[i]`."""
        return self._keys

    def attrs(self, key: int | str) -> dict[str, Any]:
        """The attributes of a sample's dataset or group."""
        version = self._catalog.files[0]
        name = joined(self.group, self._keys[self._index_of(key)])
        try:
            with blaming(self.path, name):
                return dict(handle_of(version).find(name).attrs)
        finally:
            version.check(name)

    def sample_name(self, index: int) -> str:
        """The file and the key."""
        return f"{self.path}, key {self._keys[index]}"

    def stored_blocks(self) -> Blocks:
        """Runs of the file. A sample lies where its first dataset does."""
        firsts = self._catalog.arrays["firsts"]
        bytes_before = np.concatenate([[0], np.cumsum(self._catalog.sizes())])
        offsets = np.append(self._catalog.first_bytes(), 0)  # the last group may hold no dataset
        return Blocks.of_records(np.diff(bytes_before[firsts]), offsets[firsts[:-1]])

    def read_batch(self, request: BatchRequest) -> Any | None:
        """The collated batch, where all its samples are numbers of one form."""
        if self.transform is not None or not len(request.indices):
            return None
        catalog, indices = self._catalog, request.indices
        forms = catalog.arrays["forms"][indices]
        if (forms != forms[0]).any():
            return None
        parts = self._parts(indices[0])
        if not all(self._fills_tensors(reader) for _, reader in parts):
            return None
        batch = []
        for place, (name, reader) in enumerate(parts):
            out = request.empty((len(indices), *reader.shape), sample_type(reader.dtype, self._cast))
            numbers = catalog.arrays["firsts"][indices] + place
            if isinstance(reader, ContiguousReader):
                reader.read_alike(catalog.offsets(numbers), out)
            else:
                everything = tuple(map(range, reader.shape))
                for row, _ in request.samples():
                    catalog.reader(int(numbers[row])).read(everything, out[row, ...])
            batch.append((name, torch.from_numpy(out)))
        return _nested(batch)

    def expect(self, indices: Numbers) -> Iterator[Ranges]:
        """All of each sample's datasets."""
        for index in indices.tolist():
            for _, reader in self._parts(index):
                yield from reader.expect(tuple(map(range, reader.shape)))

    @property
    def is_remote(self) -> bool:
        """Whether the file lies behind a URL."""
        return self._catalog.is_remote

    def _fills_tensors(self, reader: Reader) -> bool:
        is_plain_numbers = reader.layout.encoding.dtype is not None
        return is_plain_numbers and collates_as_tensor(sample_type(reader.dtype, self._cast))

    def _index_of(self, key: int | str) -> int:
        if not isinstance(key, str | bytes):
            return checked_index(key, len(self))
        if (index := self._keys.find(key)) is None:
            raise KeyError(f"{self.path} has no key {key!r} in {self.group}")
        return index

    def _parts(self, index: int) -> list[tuple[str, Reader]]:
        """The datasets of a sample, each with its name below the key: "" where the key is the dataset."""
        first, end = self._catalog.arrays["firsts"][index : index + 2].tolist()
        readers = [self._catalog.reader(number) for number in range(first, end)]
        depth = self.group.rstrip("/").count("/") + 2  # slashes before the name: the group's, and two more
        return [("".join(reader.location.name.split("/", depth)[depth:]), reader) for reader in readers]

    def _read(self, reader: Reader) -> Any:
        dtype = sample_type(reader.dtype, self._cast)
        if not reader.shape and reader.layout.encoding.dtype is None:  # text, a record, or h5py.Empty
            value = reader.through_h5py(())
            if dtype.kind in NUMBERS and not isinstance(value, h5py.Empty):
                return value.astype(dtype)
            return as_sample(value, dtype, self._cast)
        out = np.empty(reader.shape + reader.dtype.shape, dtype)
        reader.read(tuple(map(range, reader.shape)), out)
        return as_sample(out if out.ndim else out[()], dtype, self._cast)


class Keys(Sequence[str]):
    """The keys of a `Keyed`. They lie in its shared index, so that no worker needs a copy."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def __len__(self) -> int:
        return len(self._catalog.arrays["keys"])

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return decoded(self._encoded(index))

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str | bytes) and self.find(key) is not None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Keys | list | tuple) and list(self) == list(other)

    def __repr__(self) -> str:
        shown = self[:_KEYS_SHOWN]
        if len(self) > _KEYS_SHOWN:
            shown.append("...")
        return f"<{len(self)} keys: {', '.join(shown)}>"

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        """As for a list, but by bisection."""
        found = self.find(value)
        if found is None or found not in range(len(self))[start:stop]:
            raise ValueError(f"{value!r} is not a key")
        return found

    def find(self, key: str | bytes) -> int | None:
        """The index of a key, or None."""
        wanted = encoded(key) if isinstance(key, str) else key
        order = self._catalog.arrays["order"]
        at = bisect.bisect_left(order, wanted, key=self._encoded)
        if at == len(order) or self._encoded(order[at]) != wanted:
            return None
        return int(order[at])

    def _encoded(self, index: int) -> bytes:
        return self._catalog.text(self._catalog.arrays["keys"][index])


def _nested(parts: list[tuple[str, Any]]) -> Any:
    """A sample or a batch from (name below the key, value) pairs."""
    if len(parts) == 1 and not parts[0][0]:
        return parts[0][1]
    sample: dict[str, Any] = {}
    for name, value in parts:
        *groups, last = name.split("/")
        level = sample
        for group in groups:
            level = level.setdefault(group, {})
        level[last] = value
    return sample


def _index(builder: CatalogBuilder, path: str, group_name: str) -> None:
    """Adds four arrays to the datasets. For each sample, they hold:

    `keys`: the number of its key's text. `firsts`: the number of its first dataset. `forms`: a number that
    is equal for samples that can be stacked and read alike. `order` lists the samples by rising key.
    """
    version = version_of(path)
    builder.add_file(version)
    version.release()
    keys, firsts, forms = [], array("q", [0]), array("q")
    form_numbers: dict[tuple[object, ...], int] = {}
    with open_version(version) as h5:
        survey = Survey(version, h5)
        group = survey.require(group_name, h5py.h5g.GroupID)
        for key in with_progress(survey.members(group, group_name), "indexing", "key"):
            key_name = joined(group_name, decoded(key))
            member = survey.open(group, key, key_name)
            if isinstance(member, h5py.h5t.TypeID):
                continue
            form = _add_sample(builder, survey, member, key_name, group)
            keys.append(key)
            forms.append(form_numbers.setdefault(form, len(form_numbers)))
            firsts.append(len(builder))
    builder.arrays["keys"] = array("q", map(builder.add_text, keys))
    builder.arrays["order"] = array("q", sorted(range(len(keys)), key=keys.__getitem__))
    builder.arrays.update(firsts=firsts, forms=forms)


def _add_sample(
    builder: CatalogBuilder, survey: Survey, member: H5Id, key_name: str, group: H5Id
) -> tuple[object, ...]:
    """Add the datasets of one sample, and give its form."""
    form: list[object] = []
    for name, item in survey.walk(member, key_name, (group,)):
        try:
            if isinstance(item, DataError):
                raise item
            if isinstance(item, h5py.h5d.DatasetID):
                location, layout = builder.add(survey, item, name)
                form.append((name.removeprefix(key_name), layout.shape, layout.encoding, location.home))
        except DataError:
            builder.add_unreadable(survey.version, name)  # one bad sample must not hide the others
            form.append(name)
    return tuple(form)
