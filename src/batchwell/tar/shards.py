"""The tables of all shards as one, held once for all workers, and the reading of members."""

from __future__ import annotations

import bisect
import itertools
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from batchwell.base.errors import DataError
from batchwell.memory.flat_arrays import FlatArray, StringTable
from batchwell.storage.file_indexes import FileIndex
from batchwell.storage.read_ahead import Ranges
from batchwell.tar.headers import FILE, SPARSE, shown
from batchwell.tar.index_file import REMEDY
from batchwell.tar.shard_table import MEMBER, ShardTable
from batchwell.tar.values import LARGEST_MEMBER, filled_in


class Member(NamedTuple):
    """A row of `MEMBER`, and the sample that it belongs to."""

    offset: int
    header_size: int
    checksum: int
    size: int
    kind: int
    ending: int
    sample: int

    @property
    def length(self) -> int:
        """Of its header and its data."""
        return self.header_size + self.size


class Shards:
    """Samples are numbered through all shards. `endings` lists those of all members, as they first appear."""

    def __init__(self, shards: Sequence[FileIndex]) -> None:
        tables = [ShardTable.from_bytes(table) for _, table in shards]
        self.files = [file for file, _ in shards]
        self.starts = [0, *itertools.accumulate(len(table.member_counts) for table in tables)]
        """The first sample of each shard, and then the number of all."""
        self.endings = list(dict.fromkeys(ending for table in tables for ending in table.endings))
        self._keys = StringTable([(table.keys, table.key_lengths) for table in tables])
        self._bounds = FlatArray([[0], *(table.member_counts for table in tables)], np.int64)
        np.cumsum(self._bounds.values, out=self._bounds.values)
        self._members = FlatArray([table.members for table in tables], MEMBER)
        self._renumber_endings(tables)

    def key(self, sample: int) -> str:
        """What the names of its members have in common."""
        return shown(self._keys[sample])

    def shard_of(self, sample: int) -> int:
        """Its place in `files`."""
        return bisect.bisect_right(self.starts, sample) - 1

    def members_of(self, sample: int) -> dict[str, Member]:
        """By their endings."""
        start, stop = self._bounds.values[sample : sample + 2].tolist()
        members = (Member._make((*row, sample)) for row in self._members.values[start:stop].tolist())
        return {self.endings[member.ending]: member for member in members}

    def name_of(self, member: Member) -> str:
        """The shard, and the member within it."""
        path = self.files[self.shard_of(member.sample)].path
        return f"{path}: {self.key(member.sample)}.{self.endings[member.ending]}"

    def counts_by_ending(self) -> dict[str, int]:
        """How many samples have each ending."""
        counts = np.bincount(self._members.values["ending"], minlength=len(self.endings))
        return dict(zip(self.endings, counts.tolist(), strict=True))

    def ranges(self, members: Iterable[Member]) -> list[Ranges]:
        """What `read` will read."""
        return [
            Ranges(
                self.files[shard],
                np.array([member.offset for member in own]),
                np.array([member.length for member in own]),
            )
            for shard, own in self._by_shard(members).items()
        ]

    def read(self, members: Iterable[Member]) -> dict[Member, bytes]:
        """The content of each. Its header is read with it, to prove that the table fits the shard."""
        contents: dict[Member, bytes] = {}
        for shard, own in self._by_shard(members).items():
            file = self.files[shard]
            for member in own:
                self._require_readable(member)
            try:
                entries = file.read_ranges([each.offset for each in own], [each.length for each in own])
            except DataError:
                raise
            except OSError as error:
                raise DataError(f"{self.name_of(own[0])}: cannot be read: {error.strerror}") from None
            finally:
                file.check(f"sample {self.key(own[0].sample)}")
            contents.update(zip(own, map(self._content, own, entries), strict=True))
        return contents

    def _by_shard(self, members: Iterable[Member]) -> dict[int, list[Member]]:
        by_shard: dict[int, list[Member]] = {}
        for member in members:
            by_shard.setdefault(self.shard_of(member.sample), []).append(member)
        return by_shard

    def _require_readable(self, member: Member) -> None:
        if member.kind not in (FILE, SPARSE):
            raise DataError(
                f"{self.name_of(member)}: it is a link to a file that is not in the shard. Pack the files "
                "themselves, with `tar --dereference`."
            )
        if member.size > LARGEST_MEMBER:
            raise DataError(f"{self.name_of(member)}: it is over the limit of {LARGEST_MEMBER:,} bytes")

    def _content(self, member: Member, entry: bytes | memoryview) -> bytes:
        if len(entry) != member.length or zlib.crc32(entry[: member.header_size]) != member.checksum:
            raise DataError(
                f"{self.name_of(member)}: its header is not the one that was indexed, so the shard has "
                f"changed or is damaged. If you gave index=: {REMEDY}"
            )
        if member.kind == FILE:
            return bytes(entry[member.header_size :])
        try:
            return filled_in(bytes(entry))
        except ValueError as error:
            raise DataError(f"{self.name_of(member)}: {error}") from None

    def _renumber_endings(self, tables: list[ShardTable]) -> None:
        numbers = {ending: number for number, ending in enumerate(self.endings)}
        endings, start = self._members.values["ending"], 0
        for table in tables:
            new_numbers = np.array([numbers[ending] for ending in table.endings], np.uint32)
            endings[start : start + len(table.members)] = new_numbers[table.members["ending"]]
            start += len(table.members)
