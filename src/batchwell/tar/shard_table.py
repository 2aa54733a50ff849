"""Which members of one shard make which sample, and where they lie. Its bytes are part of a stored format."""

from __future__ import annotations

import itertools
import posixpath
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.base.errors import DataError
from batchwell.storage.file_version import FileVersion
from batchwell.tar.headers import FILE, HARD_LINK, SOFT_LINK, SPARSE, Header, Headers, shown

MEMBER = np.dtype(
    [
        ("offset", "<i8"),
        ("header_size", "<u4"),
        ("checksum", "<u4"),
        ("size", "<i8"),
        ("kind", "u1"),
        ("ending", "<u4"),
    ]
)
"""As in `Header`, with the number of its ending. A link that is left as one leads out of the shard."""

# The offset of the end marker, and how many samples, members, bytes of keys and bytes of endings follow.
_COUNTS = struct.Struct("<5q")
_COUNT = np.dtype("<u4")
_METADATA = re.compile(rb"__[^/]*__($|/)")  # WebDataset keeps such names for itself
_MOST_LINKS = 40  # in a row, as on Linux

Sample = tuple[bytes, dict[bytes, Header]]
"""A key, and its members by their endings."""


@dataclass(frozen=True, slots=True)
class ShardTable:
    """The samples of a shard, in the order of their first members."""

    end: int
    """The offset of the archive's end marker."""
    member_counts: npt.NDArray[np.uint32]
    key_lengths: npt.NDArray[np.uint32]
    members: npt.NDArray[Any]
    keys: npt.NDArray[np.uint8]
    endings: list[str]

    @classmethod
    def from_bytes(cls, data: bytes | memoryview) -> ShardTable:
        """Views of what `scanned` gave."""
        end, samples, members, key_bytes, ending_bytes = _COUNTS.unpack_from(data)
        forms: list[tuple[npt.DTypeLike, int]] = [
            (_COUNT, samples),
            (_COUNT, samples),
            (MEMBER, members),
            ("u1", key_bytes),
            ("u1", ending_bytes),
        ]
        arrays, at = [], _COUNTS.size
        for dtype, count in forms:
            arrays.append(np.frombuffer(data, dtype, count, at))
            at += arrays[-1].nbytes
        member_counts, key_lengths, members, keys, endings = arrays
        return cls(end, member_counts, key_lengths, members, keys, shown(endings.tobytes()).split("/")[:-1])

    def check(self, shard_size: int) -> None:
        """For a table from another machine. Raises ValueError unless it fits itself and the shard."""
        counts = len(self.members), len(self.keys)
        if (self.member_counts.sum(), self.key_lengths.sum()) != counts:
            raise ValueError("its counts do not add up")
        if (self.members["ending"] >= len(self.endings)).any():
            raise ValueError("an ending is missing")
        # As floats, whose sums cannot wrap around.
        spans = np.array([self.members[part] for part in ("offset", "header_size", "size")], np.float64)
        if not 0 <= self.end < shard_size or (spans < 0).any() or (spans.sum(0) > self.end).any():
            raise ValueError("a member lies outside the shard")


def scanned(file: FileVersion) -> bytes:
    """Read all headers of a shard, and give its table as bytes."""
    headers = Headers(file)
    samples = _grouped(_with_links_followed(list(headers)), file.path)
    distinct = dict.fromkeys(ending for _, by_ending in samples for ending in by_ending)
    numbers = {ending: number for number, ending in enumerate(distinct)}
    members = [
        (each.offset, each.header_size, each.checksum, each.size, each.kind, numbers[ending])
        for _, by_ending in samples
        for ending, each in by_ending.items()
    ]
    keys = b"".join(key for key, _ in samples)
    endings = b"".join(ending + b"/" for ending in numbers)
    return b"".join(
        [
            _COUNTS.pack(headers.end, len(samples), len(members), len(keys), len(endings)),
            np.array([len(by_ending) for _, by_ending in samples], _COUNT).tobytes(),
            np.array([len(key) for key, _ in samples], _COUNT).tobytes(),
            np.array(members, MEMBER).tobytes(),
            keys,
            endings,
        ]
    )


def _grouped(members: list[Header], path: str) -> list[Sample]:
    """A sample's members need not be neighbours, since tar packs a folder in any order.

    But where a member's name comes again, so does its sample, as in WebDataset.
    """
    samples: list[Sample] = []
    latest: dict[bytes, dict[bytes, Header]] = {}
    for key, neighbours in itertools.groupby(_named(members), key=lambda named: named[0]):
        run: dict[bytes, Header] = {}
        for _, ending, member in neighbours:
            if run.setdefault(ending, member) is not member:
                raise DataError(
                    f"{path}: the sample {shown(key)} has two members that end in .{shown(ending)}"
                )
        if key in latest and latest[key].keys().isdisjoint(run):
            latest[key].update(run)
        else:
            latest[key] = run
            samples.append((key, run))
    return samples


def _named(members: list[Header]) -> Iterator[tuple[bytes, bytes, Header]]:
    """(key, ending, member). Not for files with no ending, or hidden ones such as macOS's `._name`."""
    for member in members:
        name = member.name
        stem_start = name.rfind(b"/") + 1
        dot = name.find(b".", stem_start)
        if dot > stem_start and not _METADATA.match(name):
            yield name[:dot], name[dot + 1 :].lower(), member


def _with_links_followed(headers: list[Header]) -> list[Header]:
    """The files, and each link as the file that it leads to."""
    if not any(header.kind in (HARD_LINK, SOFT_LINK) for header in headers):
        return [header for header in headers if header.kind in (FILE, SPARSE)]
    by_path: dict[bytes, Header] = {}
    entries = []
    for header in headers:
        path = _plain(header.name)
        if header.kind == HARD_LINK:  # it leads to what had that name until now
            target = _plain(header.link)
            if target == path and path in by_path:
                continue  # tar was given one file twice
            header = by_path.get(target, header)._replace(name=header.name)
        by_path[path] = header
        entries.append(header)
    followed = (_followed(header, by_path) for header in entries)
    return [header for header in followed if header.kind in (FILE, SPARSE, HARD_LINK, SOFT_LINK)]


def _followed(header: Header, by_path: dict[bytes, Header]) -> Header:
    """What a soft link leads to, under the link's name. It stays a link if that is not in the shard."""
    target = header
    for _ in range(_MOST_LINKS):
        if target.kind != SOFT_LINK:
            return target._replace(name=header.name)
        path = posixpath.normpath(posixpath.join(posixpath.dirname(_plain(target.name)), target.link))
        target = by_path.get(path, header)
    return header


def _plain(name: bytes) -> bytes:
    return posixpath.normpath(name).lstrip(b"/")
