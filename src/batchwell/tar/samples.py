"""A dataset whose samples are the members of tar shards that share a name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.base.blocks import Blocks
from batchwell.base.errors import DataError
from batchwell.base.source import BatchRequest
from batchwell.memory.flat_arrays import checked_index
from batchwell.storage.field_source import FieldSource, FieldTransforms
from batchwell.storage.fields import Fields
from batchwell.storage.file_indexes import FileIndex, file_indexes
from batchwell.storage.paths import AnyPath, expand_paths, files_named, resolved
from batchwell.storage.read_ahead import Ranges, fetching
from batchwell.storage.url import StorageOptions
from batchwell.tar.index_file import A_SHARD, IndexFile
from batchwell.tar.shard_table import MEMBER, scanned
from batchwell.tar.shards import Member, Shards
from batchwell.tar.values import value_of

KEY, URL = "__key__", "__url__"
"""Two fields that are no members, named as in WebDataset."""

_ENDINGS_SHOWN = 12
_MOST_ENDINGS = 1000  # without `fields`


class Samples(FieldSource):
    """Members that share their name up to the first dot of the file name are one sample, as in WebDataset.

    `paths` is a path or URL, a glob pattern, braces as in "train-{000..127}.tar", or a list of those.
    `fields` are endings, and give the sample its form: "jpg" a value, ["jpg;png", "cls"] a tuple,
    {"x": "jpg"} a dict. Without them, a sample is a dict of its "__key__" and all its members. `.cls` gives
    an int, `.txt` text, `.json` and `.npy` their values, and all else bytes. `transform` is one for the
    sample, or a dict with one for some fields. `index` is a file that `batchwell index` wrote.
    """

    def __init__(
        self,
        paths: AnyPath | Iterable[AnyPath],
        fields: str | Sequence[str] | Mapping[Any, str] | None = None,
        transform: FieldTransforms = None,
        index: AnyPath | None = None,
        *,
        storage_options: StorageOptions | None = None,
    ) -> None:
        self.paths = expand_paths(paths, storage_options)
        if not self.paths:
            raise DataError("Samples was given an empty list of shards")
        chosen = None if fields is None else Fields.of(fields)  # a mistake shows before the long wait
        if index is None:
            self._shards = Shards(indexed_shards(self.paths))
        else:
            self._shards = Shards(IndexFile(resolved(index, storage_options)).shards_at(self.paths))
        if not len(self):
            raise DataError(
                f"{files_named(self.paths)}: there are no samples, that is no files with an ending"
            )
        self._takes_all = chosen is None
        self._fields = chosen or self._all_fields()
        self._alternatives = [self._endings_for(name) for name in self._fields.names]
        self._is_remote = any(file.is_remote for file in self._shards.files)
        self._set_transform(transform)

    def __len__(self) -> int:
        return self._shards.starts[-1]

    def __repr__(self) -> str:
        return f"<batchwell.tar.Samples of {len(self):,} samples in {files_named(self.paths)}>"

    @property
    def endings(self) -> dict[str, int]:
        """Every ending in the shards, and how many samples have it."""
        return self._shards.counts_by_ending()

    def key(self, index: int) -> str:
        """What the names of a sample's members have in common."""
        return self._shards.key(checked_index(index, len(self)))

    def sample_name(self, index: int) -> str:
        """The shard and the key."""
        index = checked_index(index, len(self))
        return f"{self.paths[self._shards.shard_of(index)]}, key {self._shards.key(index)}"

    def stored_blocks(self) -> Blocks:
        """Runs of a shard."""
        counts = np.diff(self._shards.starts)
        sizes = np.array([file.size for file in self._shards.files])
        return Blocks(counts, 1, np.maximum(sizes // np.maximum(counts, 1), 1))

    def expect(self, indices: npt.NDArray[np.int64]) -> list[Ranges]:
        """The members that are the samples' fields."""
        return self._shards.ranges(_present(map(self._members_of, indices.tolist())))

    @property
    def is_remote(self) -> bool:
        """Whether any shard lies behind a URL."""
        return self._is_remote

    def _columns_of(self, indices: npt.NDArray[np.int64]) -> list[Sequence[Any]]:
        samples = indices.tolist()
        rows = list(map(self._members_of, samples))
        members = _present(rows)
        with fetching(*(self._shards.ranges(members) if self._is_remote else ())):
            contents = self._shards.read(members)
        return [
            [
                self._value(name, sample, row[field], contents)
                for sample, row in zip(samples, rows, strict=True)
            ]
            for field, name in enumerate(self._fields.names)
        ]

    def _stored_samples(self, indices: Sequence[int]) -> list[Any]:
        samples = super()._stored_samples(indices)
        if not self._takes_all:
            return samples
        return [{name: value for name, value in each.items() if value is not _ABSENT} for each in samples]

    def _batch_of(self, request: BatchRequest, columns: Sequence[Sequence[Any]]) -> Any:
        if any(value is _ABSENT for column in columns for value in column):
            return None  # the samples differ in their keys, and collation decides what comes of that
        return super()._batch_of(request, columns)

    def _members_of(self, sample: int) -> list[Member | None]:
        """The member of each field: the first of its alternatives that the sample has."""
        members = self._shards.members_of(sample)
        return [next(filter(None, map(members.get, endings)), None) for endings in self._alternatives]

    def _value(self, name: str, sample: int, member: Member | None, contents: dict[Member, bytes]) -> Any:
        if member is not None:
            try:
                return value_of(self._shards.endings[member.ending], contents[member])
            except ValueError as error:
                raise DataError(f"{self._shards.name_of(member)}: {error}") from None
        if name == KEY:
            return self._shards.key(sample)
        if name == URL:
            return str(self.paths[self._shards.shard_of(sample)])
        if self._takes_all:
            return _ABSENT
        present = _listed(list(self._shards.members_of(sample)))
        raise DataError(f"{self.sample_name(sample)}: the sample has no {name}, only {present}")

    def _all_fields(self) -> Fields:
        endings = self._shards.endings
        if len(endings) > _MOST_ENDINGS:
            raise DataError(
                f"{files_named(self.paths)}: the members have {len(endings):,} different endings, such as "
                f"{_listed(endings)}. An ending starts at the first dot of a file's name. Rename the files, "
                "or choose some endings with fields=."
            )
        return Fields.of({name: name for name in [KEY, *endings]})

    def _endings_for(self, name: str) -> list[str]:
        if self._takes_all and name != KEY:
            return [name]
        endings = endings_of(name)
        if endings and set(endings).isdisjoint(self._shards.endings):
            raise DataError(
                f"{files_named(self.paths)}: no sample has the field {name!r}. The endings, each from the "
                f"first dot of a file's name, are {_listed(self._shards.endings)}"
            )
        return endings


def endings_of(field: str) -> list[str]:
    """Its alternatives. There are none for the two fields that are no members."""
    if field in (KEY, URL):
        return []
    return [ending.strip().removeprefix(".").lower() for ending in field.split(";")]


def indexed_shards(paths: Sequence[str]) -> list[FileIndex]:
    """The table of each shard, from this machine's cache or from its headers."""
    return file_indexes(paths, A_SHARD, MEMBER.descr, scanned)


_ABSENT = object()
"""Without `fields`, the value of an ending that only other samples have."""


def _present(rows: Iterable[list[Member | None]]) -> list[Member]:
    return [member for row in rows for member in row if member is not None]


def _listed(endings: list[str]) -> str:
    if len(endings) > _ENDINGS_SHOWN:
        endings = [*endings[:_ENDINGS_SHOWN], "..."]
    return ", ".join(endings)
