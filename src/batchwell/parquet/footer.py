"""What a Parquet file says of itself at its end: its columns, and where its row groups lie."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from batchwell.base.errors import DataError
from batchwell.parquet.library import Metadata, blaming, pa, pq, require_sound_chunks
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


class Footer(NamedTuple):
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
    ranges: list[int]
    """An offset and a length for each chunk of the columns, row group after row group. All have as many."""

    @classmethod
    def of(cls, file: FileVersion, names: Sequence[str]) -> Footer:
        """Raises DataError if the file lacks one of these columns."""
        start, metadata = _read_footer(file)
        with blaming(file, "the footer"):
            schema = metadata.schema.to_arrow_schema()
            _require_columns(file, schema.names, names)
            require_sound_chunks(file, metadata, names)
            leaves = _leaves_of(metadata, names)
            rows, decoded_sizes = [], []
            ranges: list[int] = []
            for group in map(metadata.row_group, range(metadata.num_row_groups)):
                chunks = list(map(group.column, leaves))
                if any(chunk.file_path for chunk in chunks):
                    raise DataError(f"{file.path}: it only lists other Parquet files. Give those instead.")
                rows.append(group.num_rows)
                decoded_sizes.append(sum(map(_decoded_size, chunks)))
                for chunk in chunks:
                    ranges += _range_of(chunk, file)
            _require_row_count(rows, metadata.num_rows)
        outline = dict(part for name in names for part in outline_of(schema.field(name).type, name).items())
        classes = [labels for name in names if (labels := _classes_of(schema, name))]
        return cls(start, outline, classes, rows, decoded_sizes, ranges)

    @classmethod
    def from_bytes(cls, data: bytes) -> Footer:
        """The inverse of `as_bytes`."""
        return cls(*json.loads(data))

    def as_bytes(self) -> bytes:
        """For the cache of indexes."""
        return json.dumps(self).encode()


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


def _require_row_count(rows: list[int], stated: int) -> None:
    """Some writers leave the count for the whole file at 0."""
    if min(rows, default=0) < 0 or stated not in (0, sum(rows)):
        raise ValueError(f"it counts {stated:,} rows, but {sum(rows):,} in its row groups")


def _range_of(chunk: Any, file: FileVersion) -> tuple[int, int]:
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    length = chunk.total_compressed_size
    if not 0 <= start <= start + length <= file.size:
        raise ValueError(f"a part of the column {chunk.path_in_schema} lies outside the file")
    return start, length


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
