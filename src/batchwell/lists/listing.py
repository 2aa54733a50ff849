"""Reads a list of names, with or without labels, as people save such files."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from unicodedata import normalize

from batchwell.base.errors import DataError
from batchwell.lists.labels import LabelColumn
from batchwell.lists.layout import (
    ENDS_AS_IMAGE,
    IMAGE_THEN_MORE,
    LOOKS_LIKE_A_PATH,
    SPACES,
    WHOLE_LINE,
    Exists,
    Layout,
    find_layout,
    name_with_separators,
    split,
)
from batchwell.lists.text import MAX_LINE, is_undecoded, legacy_reading, text_blocks
from batchwell.memory.flat_arrays import FlatArray, StringTable, packed

_HEAD = 100  # lines in which the first sample must be recognised
_BLANK = re.compile(r"[\s,;|\"]*")
_COMMENT = re.compile(r'[ \t"]*#(?!N/A|[A-Z/0]+[!?])')  # not a spreadsheet's error, such as #REF!
_SEPARATOR = re.compile(r"[\s,;|]")
_WORD = r"[^\s,;|\"'#\\\udc80-\udcff]{1,4096}"


@dataclass(frozen=True, slots=True)
class Listing:
    names: StringTable
    labels: FlatArray | None
    class_to_idx: dict[str, int] | None


def read_list(
    path: str,
    exists: Exists,
    to_bytes: Callable[[str], bytes],
    *,
    classes: Iterable[str] | None = None,
    columns: Sequence[str | int] | None = None,
    encoding: str | None = None,
) -> Listing:
    """`exists(name)` settles what the text leaves open; it is asked about few lines of an ordinary list."""
    blocks = text_blocks(path, encoding)
    first = next(blocks, (1, ""))
    head = list(itertools.islice(_content_lines(path, *first, exists), _HEAD))
    layout = find_layout(path, head, lambda name: _spelling(name, exists) is not None, columns)
    if classes is not None and layout.label_column is None:
        raise DataError(f"{path}: classes= was given, but the list has no labels")
    skipped = layout.first_line - first[0]
    first = layout.first_line, first[1].split("\n", skipped)[skipped]
    names, labels = [], LabelColumn(path, classes, points_may_group=layout.separator == ";")
    for number, text in itertools.chain([first], blocks):
        lines, block_names, block_labels = _plain_block(number, text, layout, exists) or _any_block(
            path, number, text, layout, exists
        )
        names.append(packed(map(to_bytes, block_names)))
        if layout.label_column is not None:
            labels.add(block_labels, lines)
    if not any(len(lengths) for _, lengths in names):
        raise DataError(f"{path}: the list is empty")
    return Listing(StringTable(names), *((None, None) if layout.label_column is None else labels.finish()))


_Block = tuple[Sequence[int], Sequence[str], Sequence[str]]


def _plain_block(number: int, text: str, layout: Layout, exists: Exists) -> _Block | None:
    """The quick way, for lines of bare words that can be read in one way only."""
    patterns = [_WORD] * layout.width
    patterns[layout.name_column] += r"\.\w+" if layout.has_extensions else ""
    line = re.escape(layout.separator).join(patterns)
    count = text.count("\n")
    has_header = layout.header is not None and f"\n{layout.header}\n" in f"\n{text}"
    if has_header or len(re.findall(f"^{line}()$", text, re.MULTILINE)) < count:
        return None
    words = (text.replace(layout.separator, "\n") if layout.separator else text).split("\n")[:-1]
    names = words[layout.name_column :: layout.width]
    if not text.isascii() and not all(
        map(exists, itertools.islice(itertools.filterfalse(str.isascii, names), 20))
    ):
        return None  # accents may be spelled another way on disk
    labels = [] if layout.label_column is None else words[layout.label_column :: layout.width]
    return range(number, number + count), names, labels


def _any_block(path: str, number: int, text: str, layout: Layout, exists: Exists) -> _Block:
    lines, names, labels = [], [], []
    for line_number, line in _content_lines(path, number, text, exists):
        if line == layout.header:  # repeated where files were joined
            continue
        try:
            fields = _fields(line, layout, exists)
            names.append(_name(fields[layout.name_column], line, layout, exists))
        except ValueError as error:
            raise DataError(f"{path}, line {line_number}: {line[:200]!r} {error}") from None
        lines.append(line_number)
        if layout.label_column is not None:
            labels.append(fields[layout.label_column].replace("\xa0", " ").replace("\u2212", "-"))
    return lines, names, labels


def _content_lines(path: str, first: int, text: str, exists: Exists) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.split("\n"), first):
        if len(line) > MAX_LINE:
            raise DataError(f"{path}, line {number}: longer than {MAX_LINE:,} characters")
        if _BLANK.fullmatch(line):
            continue
        if _COMMENT.match(line):  # a comment, unless it starts with the name of something
            ends = [match.start() for match in _SEPARATOR.finditer(line + " ")]
            if not any(exists(line[:end].strip(' \t"')) for end in ends[:20]):
                continue
        yield number, line


def _fields(line: str, layout: Layout, exists: Exists) -> list[str]:
    fields = split(line, layout.separator, layout.name_column)
    if layout.width == 2 and layout.name_column == 0 and len(fields) != 2:
        if len(fields) == 1 and layout.separator == "\t":  # an editor turned the tab into spaces
            fields = split(line, SPACES)
        elif len(fields) > 2:
            fields = name_with_separators(line, layout.separator, exists) or fields
    if len(fields) > layout.width:
        raise ValueError(
            f"is ambiguous: it has {len(fields)} fields, and line {layout.first_line} has {layout.width}. "
            "Quote a name that holds the separator."
        )
    fields += [""] * (layout.width - len(fields))
    if layout.label_column is not None and not fields[layout.label_column]:
        raise ValueError("has no label, unlike the rest of the list")
    return fields


def _name(name: str, line: str, layout: Layout, exists: Exists) -> str:
    if not name:
        raise ValueError("has no name")
    if "\\" in name or not name.isascii():
        spelling = _spelling(name, exists)
        if spelling is None and is_undecoded(name):
            raise ValueError("is not UTF-8, and names nothing that exists. Name its encoding with encoding=.")
        name = spelling or name
    if not _SEPARATOR.search(name) and layout.has_extensions == bool(ENDS_AS_IMAGE.search(name)):
        return name
    if layout.has_extensions and ENDS_AS_IMAGE.search(name) and not IMAGE_THEN_MORE.search(name):
        return name
    whole = line.strip()
    if layout.separator != WHOLE_LINE and name != whole and exists(whole):
        raise ValueError("is ambiguous: all of it is a name that exists, and then it has no label")
    is_odd_one_out = layout.has_extensions and not LOOKS_LIKE_A_PATH.search(name)  # such as a row of totals
    if (is_odd_one_out or _SEPARATOR.search(name)) and not exists(name):
        raise ValueError(
            f"is ambiguous: read like line {layout.first_line}, it names {name[:200]!r}, which does not exist"
        )
    return name


def _spelling(name: str, exists: Exists) -> str | None:
    """The way to write `name` under which it exists: lists travel between operating systems."""

    def variants(text: str) -> Iterator[str]:
        for slashed in dict.fromkeys((text, text.replace("\\", "/"))):
            yield from dict.fromkeys((slashed, normalize("NFC", slashed), normalize("NFD", slashed)))

    if is_undecoded(name):
        name = legacy_reading(name, lambda text: any(map(exists, variants(text)))) or name
    return next(filter(exists, variants(name)), None)
