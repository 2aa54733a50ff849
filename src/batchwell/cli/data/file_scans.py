"""What `verify` reads of tar shards, Parquet files, arrays and tokens. Each sample is a list of damage."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

import batchwell
from batchwell import DataError, StorageUnavailable
from batchwell.arrays.npy import header_of
from batchwell.base.source import Source
from batchwell.base.wrappers import Numbers
from batchwell.cli.data.array_facts import token_options
from batchwell.cli.data.field_choice import (
    are_pictures,
    columns_of,
    is_picture_ending,
    picture_size,
    usual_fields,
)
from batchwell.cli.data.kinds import LOOKED_AT, Data, Kind
from batchwell.storage.file_indexes import side_by_side
from batchwell.storage.file_version import FileVersion, versions_of
from batchwell.storage.paths import resolved
from batchwell.storage.progress_bar import with_progress
from batchwell.tar.index_file import IndexFile
from batchwell.tar.samples import endings_of, indexed_shards

Damage = tuple[str, str]
"""What is damaged, and the error."""

_PICTURES_AT_ONCE, _ROWS_AT_ONCE = 256, 1 << 16
_BYTES_AT_ONCE = 16 << 20


class Scan(NamedTuple):
    """The damage that opening the files has shown, and the pieces of the others that are still to be read."""

    damage: list[Damage]
    pieces: Source | None
    checked: int
    unit: str
    sizes: Mapping[str, int] = MappingProxyType({})
    """By their names, the pieces that fail as a whole, and how many of `checked` then go unread."""


def scan_of(data: Data) -> Scan:
    """A file that cannot be opened is damage, and does not keep the others from being read."""
    errors = side_by_side(functools.partial(_error_of, _opener_for(data)), data.files)
    by_file = list(zip(with_progress(errors, "opening", "file", len(data.files)), data.files, strict=True))
    damage = [(path, error) for error, path in by_file if error]
    sound = [path for error, path in by_file if not error]
    if data.kind in (Kind.NPY, Kind.TOKENS):
        return Scan(damage, _Bytes(sound), len(sound), "files")
    if not sound:
        return Scan(damage, None, 0, "samples")
    if data.kind is Kind.TAR:
        members = _Members(sound, data.options)
        return Scan(damage, members, len(members), "samples")
    runs = _RowRuns(sound, data.options)
    return Scan(damage, runs, len(runs.source), "samples", runs.sizes_by_name())


def _opener_for(data: Data) -> Callable[[str], object]:
    """What opens one of the files."""
    if data.kind is Kind.TOKENS:
        return functools.partial(batchwell.arrays.Tokens, length=1, **token_options(data))
    if data.kind is Kind.NPY:
        return lambda path: header_of(FileVersion.of(path))
    if data.kind is Kind.PARQUET:
        return columns_of
    if "index" in data.options:
        index = IndexFile(resolved(data.options["index"]))
        return lambda path: index.shards_at([path])
    return lambda path: indexed_shards([path])


def _error_of(work: Callable[..., object], *arguments: object) -> str | None:
    try:
        work(*arguments)
    except StorageUnavailable:
        raise
    except DataError as error:
        return str(error)
    return None


class ReadAndDrop(Source):
    """Reads each sample of another source. A bad one raises, so the list of its damage is always empty."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> list[Damage]:
        self.source[index]
        return []

    def sample_name(self, index: int) -> str | None:
        """That of the other source."""
        return self.source.sample_name(index)

    def expect(self, indices: Numbers) -> Iterable[Any]:
        """What the other source will read."""
        return self.source.expect(indices)

    @property
    def is_remote(self) -> bool:
        """Whether the other source is."""
        return self.source.is_remote


class _Members(ReadAndDrop):
    """All members of each sample. Pictures are decoded, and the usual fields must be there."""

    def __init__(self, paths: list[str], options: dict[str, Any]) -> None:
        samples = batchwell.tar.Samples(paths, index=options.get("index"))
        super().__init__(samples)
        self._required: list[str] = options.get("fields") or usual_fields(samples)

    def __getitem__(self, index: int) -> list[Damage]:
        sample = self.source[index]
        errors = [
            _error_of(picture_size, value, ending)
            for ending, value in sample.items()
            if is_picture_ending(ending)
        ]
        for name in self._required:
            if (endings := endings_of(name)) and sample.keys().isdisjoint(endings):
                errors.append(f"the sample has no {name}")
        return [(str(self.sample_name(index)), error) for error in errors if error]


class _RowRuns(Source):
    """Each piece is a run of rows within one row group. Pictures are decoded."""

    def __init__(self, paths: list[str], options: dict[str, Any]) -> None:
        self._names: list[str] = options.get("fields") or columns_of(paths[0])
        self.source = batchwell.parquet.Rows(paths, self._names)
        self._pictures = self._picture_columns()
        step = _PICTURES_AT_ONCE if self._pictures else _ROWS_AT_ONCE
        counts = np.asarray(self.source.stored_blocks().samples).tolist()
        self._runs: list[range] = []
        for end, count in zip(np.cumsum(counts).tolist(), counts, strict=True):
            self._runs += [range(start, min(start + step, end)) for start in range(end - count, end, step)]

    def __len__(self) -> int:
        return len(self._runs)

    def __getitem__(self, index: int) -> list[Damage]:
        return self._damage_in(self._runs[index])

    def sample_name(self, index: int) -> str:
        return self._name_of(self._runs[index])

    def sizes_by_name(self) -> dict[str, int]:
        return {self._name_of(run): len(run) for run in self._runs}

    def _name_of(self, run: range) -> str:
        return f"{self.source.sample_name(run.start)} and those after it"

    def _damage_in(self, run: range) -> list[Damage]:
        try:
            rows = self.source.__getitems__(run)
        except batchwell.parquet.rows.BadValue as bad_value:
            if len(run) == 1:
                return [(self.source.sample_name(run.start), str(bad_value))]
            return self._damage_in(run[: len(run) // 2]) + self._damage_in(run[len(run) // 2 :])
        except StorageUnavailable:
            raise
        except DataError as damage:
            return [(self._name_of(run), str(damage))]
        return [
            (self.source.sample_name(index), error)
            for index, row in zip(run, rows, strict=True)
            for column in self._pictures
            if row[column] is not None
            and (error := _error_of(picture_size, row[column], self._names[column]))
        ]

    def _picture_columns(self) -> list[int]:
        """Judged by the first rows of the first row group that can be read."""
        counts = np.asarray(self.source.stored_blocks().samples)
        for start, count in zip(np.cumsum(counts) - counts, counts, strict=True):
            with contextlib.suppress(DataError):  # which is listed when its piece is read
                if rows := self.source.__getitems__(range(start, start + min(count, LOOKED_AT))):
                    return [
                        place for place, values in enumerate(zip(*rows, strict=True)) if are_pictures(values)
                    ]
        return []


class _Bytes(Source):
    """Arrays have no checksums and no encoding, so all that can be tried is to read them."""

    def __init__(self, paths: list[str]) -> None:
        files = versions_of(paths)
        self._pieces = [(file, start) for file in files for start in range(0, file.size, _BYTES_AT_ONCE)]

    def __len__(self) -> int:
        return len(self._pieces)

    def __getitem__(self, index: int) -> list[Damage]:
        file, start = self._pieces[index]
        file.read_ranges([start], [_BYTES_AT_ONCE])
        file.check(f"byte {start:,}")
        return []

    def sample_name(self, index: int) -> str:
        file, start = self._pieces[index]
        return f"{file.path}, from byte {start:,}"
