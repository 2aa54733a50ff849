"""What a Parquet file says of itself at its end: its columns, and where its row groups lie."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from batchwell.base.errors import DataError
from batchwell.parquet.library import Metadata, blaming, pa, pq
from batchwell.parquet.values import outline_of
from batchwell.storage.file_version import FileVersion
from batchwell.storage.signatures import explanation_of

A_PARQUET_FILE = "a Parquet file"
MAGIC = b"PAR1"

_ENCRYPTED = b"PARE"
_TRAILER = 8  # bytes: the footer's length, and the magic
_USUAL_FOOTER = 64 << 10  # read with the trailer, to spare a second request
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT96": 12}  # all others take 8 bytes, or a bound of 8
_COLUMNS_SHOWN = 30


@dataclass(frozen=True, slots=True)
class Footer:
    """All that `Rows` needs to know of one file, for its chosen columns."""

    start: int
    """The footer's own offset."""
    outline: dict[str, str]
    """What the columns and their parts hold, in words."""
    classes: list[list[str]]
    """The names of the labels, for each column that is a `ClassLabel` of Hugging Face."""
    rows: list[int]
    """Of each row group."""
    decoded_sizes: list[int]
    """Of each row group. Text that repeats is counted once, since the footer tells no more."""
    ranges: list[list[tuple[int, int]]]
    """For each row group, the (offset, length) of each chunk of the columns."""

    @classmethod
    def of(cls, file: FileVersion, names: Sequence[str]) -> Footer:
        """Raises DataError if the file lacks one of these columns."""
        start, metadata = _read_footer(file)
        with blaming(file, "the footer"):
            schema = metadata.schema.to_arrow_schema()
            _require_columns(file, schema.names, names)
            leaves = _leaves_of(metadata, names)
            groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
            chunks = [[group.column(leaf) for leaf in leaves] for group in groups]
        if any(chunk.file_path for own in chunks for chunk in own):
            raise DataError(f"{file.path}: it only lists other Parquet files. Give those instead.")
        return cls(
            start,
            dict(part for name in names for part in outline_of(schema.field(name).type, name).items()),
            [classes for name in names if (classes := _classes_of(schema, name))],
            [group.num_rows for group in groups],
            [sum(map(_decoded_size, own)) for own in chunks],
            [list(map(_range_of, own)) for own in chunks],
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> Footer:
        """The inverse of `as_bytes`."""
        return cls(**json.loads(data))

    def as_bytes(self) -> bytes:
        """For the cache of indexes."""
        return json.dumps(asdict(self)).encode()


def column_names(file: FileVersion) -> list[str]:
    """Those of all its columns."""
    _, metadata = _read_footer(file)
    with blaming(file, "the footer"):
        return list(metadata.schema.to_arrow_schema().names)


def _read_footer(file: FileVersion) -> tuple[int, Metadata]:
    """Its offset, and pyarrow's `FileMetaData`."""
    tail_start = max(file.size - _USUAL_FOOTER, 0)
    tail = bytes(file.read_ranges([tail_start], [file.size - tail_start])[0])
    start = file.size - _TRAILER - int.from_bytes(tail[-_TRAILER : -len(MAGIC)], "little")
    if not tail.endswith(MAGIC) or start < len(MAGIC):
        raise DataError(f"{file.path}: {_why_no_footer(file, tail)}")
    if start < tail_start:
        return start, metadata_at(file, start)
    return start, _parsed(file, tail[start - tail_start :])


def metadata_at(file: FileVersion, start: int) -> Metadata:
    """pyarrow's `FileMetaData`, from a footer whose offset is known."""
    return _parsed(file, bytes(file.read_ranges([start], [file.size - start])[0]))


def _parsed(file: FileVersion, footer: bytes) -> Metadata:
    with blaming(file, "the footer"):
        return pq.read_metadata(pa.BufferReader(MAGIC + footer))


def _why_no_footer(file: FileVersion, tail: bytes) -> str:
    if tail.endswith(_ENCRYPTED):
        return "it is encrypted, which batchwell cannot read"
    start = bytes(file.read_ranges([0], [64])[0])
    if start.startswith(MAGIC):
        return f"the file is cut short or damaged: it ends at byte {file.size:,}, with no footer"
    return f"not {A_PARQUET_FILE}: {explanation_of(start) or 'it does not start as one does'}"


def _require_columns(file: FileVersion, present: list[str], names: Sequence[str]) -> None:
    for name in names:
        if name not in present:
            shown = ", ".join(present[:_COLUMNS_SHOWN]) + ", ..." * (len(present) > _COLUMNS_SHOWN)
            raise DataError(f"{file.path}: there is no column {name!r}. The columns are: {shown}")
        if present.count(name) > 1:
            raise DataError(f"{file.path}: several columns are called {name!r}")


def _leaves_of(metadata: Metadata, names: Sequence[str]) -> list[int]:
    """Parquet stores each innermost part of a column by itself, under a path such as "image.bytes"."""
    prefixes = tuple(f"{name}." for name in names)
    paths = (metadata.schema.column(leaf).path for leaf in range(metadata.num_columns))
    return [leaf for leaf, path in enumerate(paths) if f"{path}.".startswith(prefixes)]


def _range_of(chunk: Any) -> tuple[int, int]:
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return start, chunk.total_compressed_size


def _decoded_size(chunk: Any) -> int:
    fixed: int = chunk.num_values * _WIDTHS.get(chunk.physical_type, 8)
    if chunk.physical_type.endswith("BYTE_ARRAY"):
        return fixed + int(chunk.total_uncompressed_size)
    return fixed


def _classes_of(schema: Any, name: str) -> list[str] | None:
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][name]
        return list(feature["names"]) if feature["_type"] == "ClassLabel" else None
    except (TypeError, KeyError, ValueError):  # another program wrote the file
        return None
