"""How the lines of a list file divide into a name and a label, judged from its first lines."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from batchwell.base.errors import DataError
from batchwell.lists.labels import NUMBER

IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2"),
)
_EXTENSION = "(?:" + "|".join(map(re.escape, IMAGE_EXTENSIONS)) + ")"
ENDS_AS_IMAGE = re.compile(_EXTENSION + r"\Z", re.IGNORECASE)
IMAGE_THEN_MORE = re.compile(_EXTENSION + r"[\s,;|\"']", re.IGNORECASE)
_IMAGE_THEN_LABEL = re.compile(rf"(.*?{_EXTENSION})\s+(.*)", re.IGNORECASE)
_QUOTED_THEN_LABEL = re.compile(r"""(["'])(.*?)\1(?:\s+(.*))?""")
_WORDS = re.compile(r'"[^"]*"|\S+')
_NAME_HEADER = re.compile(r"(image|img|file|rel(ative)?)?s?(path|file|filename|name|id)?s?|keys?|fname")
_LABEL_HEADER = re.compile(r"(label|class|target|category|y)(e?s)?(id|idx|index|name)?")
_COUNTER_HEADER = re.compile(r"(unnamed\d*|index|idx|id|row|no)?")
_UNTITLED = re.compile(r"(unnamed\d*)?")
_PANDAS_HEADER = re.compile(r"([,;\t])0(\1[1-9])*")  # an index, and columns without names
LOOKS_LIKE_A_PATH = re.compile(r"\w\.[a-z]\w{1,4}\b|\w[/\\]\w", re.IGNORECASE)
# Besides the separators that stand for themselves: none, spaces before or after the name, and all spaces.
WHOLE_LINE, SPACES, ALL_SPACES = "", " ", "  "
_MAX_NAME_COLUMN = 256  # looking further along a line would cost a look-up for each field
_SEPARATORS = ("\t", ",", ";", "|", SPACES, WHOLE_LINE)

Exists = Callable[[str], bool]


@dataclass(frozen=True, slots=True)
class Layout:
    separator: str
    width: int
    name_column: int
    label_column: int | None
    first_line: int
    has_extensions: bool
    header: str | None = None


def split(line: str, separator: str, name_column: int = 0) -> list[str]:
    """The fields of a line, unquoted and without empty ones at the end."""
    if separator == WHOLE_LINE:
        fields = [line]
    elif separator == SPACES:
        fields = _split_at_spaces(line.strip()) if name_column == 0 else line.split(None, 1)
    elif separator == ALL_SPACES:
        fields = _WORDS.findall(line)
    elif '"' in line:
        try:
            fields = next(
                csv.reader([line.rstrip(" ")], delimiter=separator, skipinitialspace=True, strict=True)
            )
        except csv.Error:  # a quote that is never closed, or text after one that is
            fields = [line]
    else:
        fields = line.split(separator)
    fields = [_unquoted(field.strip()) for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def name_with_separators(line: str, separator: str, exists: Exists) -> list[str] | None:
    """[name, label] where the name holds the separator and nobody quoted it."""
    name, _, label = line.rpartition(separator)
    return [name.strip(), label.strip()] if exists(name.strip()) else None


def find_layout(
    path: str, head: Sequence[tuple[int, str]], exists: Exists, columns: Sequence[str | int] | None
) -> Layout:
    """The layout of the first numbered line in `head` that names an image, or anything that exists."""
    for position, (number, line) in enumerate(head):
        readings = list(_readings(line, exists))
        if not readings or _PANDAS_HEADER.fullmatch(line):
            continue
        separator, fields, name_column = _likeliest(readings, exists, f"{path}, line {number}")
        has_extensions = ENDS_AS_IMAGE.search(fields[name_column]) is not None
        number, header = _start(head[: position + 1], separator, has_extensions)
        if separator == SPACES and columns is not None:
            separator, fields = ALL_SPACES, split(line, ALL_SPACES)
        titles = split(header, separator) if header else []
        width = max(len(fields), len(titles) if separator not in (SPACES, WHOLE_LINE) else 0)
        try:
            if columns is None:
                if len(titles) == width == len(fields):
                    name_column = _name_column(titles, fields, name_column, exists)
                label_column = _label_column(titles, fields, width, name_column)
            else:
                name_column, label_column = _chosen(columns, titles, width)
        except LookupError as error:
            raise DataError(f"{path}, line {number}: {error.args[0]}") from None
        if name_column < len(fields):
            has_extensions = ENDS_AS_IMAGE.search(fields[name_column]) is not None
        return Layout(separator, width, name_column, label_column, number, has_extensions, header)
    if not head:
        raise DataError(f"{path}: the list is empty")
    raise DataError(
        f"{path}, line {head[0][0]}: {head[0][1][:200]!r} names no image and nothing that exists, and "
        'neither do the lines after it. Expected lines of "path" or "path label".'
    )


def _readings(line: str, exists: Exists) -> Iterator[tuple[str, list[str], int]]:
    """Each (separator, fields, column of the name) under which the line names something."""
    for separator in _SEPARATORS:
        if separator not in line:
            continue
        fields = split(line, separator)
        candidates = [(fields, column) for column in range(min(len(fields), _MAX_NAME_COLUMN))]
        if separator == SPACES:
            candidates = candidates[:1] if len(fields) == 2 else []
            if (pair := _IMAGE_THEN_LABEL.fullmatch(line.strip())) and len(fields) == 1 and exists(pair[1]):
                candidates.append((list(pair.groups()), 0))
            label_first = split(line, SPACES, 1)
            if len(label_first) == 2 and NUMBER.fullmatch(label_first[0]):
                candidates.append((label_first, 1))
        elif len(fields) > 2 and (rejoined := name_with_separators(line, separator, exists)):
            candidates = [(rejoined, 0)]
        for fields, column in candidates:
            if fields[column] and (ENDS_AS_IMAGE.search(fields[column]) or exists(fields[column])):
                yield separator, fields, column


def _likeliest(
    readings: list[tuple[str, list[str], int]], exists: Exists, place: str
) -> tuple[str, list[str], int]:
    existing = [reading for reading in readings if exists(reading[1][reading[2]])]
    whole = [fields[0] for separator, fields, _ in existing if separator == WHOLE_LINE]
    parts = [fields[0] for _, fields, column in existing if not column and fields[0] not in whole]
    if whole and parts:
        raise DataError(f"{place} is ambiguous: both {whole[0]!r} and {parts[0]!r} exist. Quote the name.")
    return min(existing or readings, key=lambda reading: reading[2])


def _start(lines: Sequence[tuple[int, str]], separator: str, has_extensions: bool) -> tuple[int, str | None]:
    """The number of the first sample's line, and the header. `lines` end with the first one recognised."""
    is_data = [*(_may_be_data(text, separator, has_extensions) for _, text in lines[:-1]), True]
    if not has_extensions and False in is_data:  # any words could be a key, but not above a header
        first = len(is_data) - is_data[::-1].index(False)
    else:
        first = is_data.index(True)
    return lines[first][0], lines[first - 1][1] if first else None


def _may_be_data(line: str, separator: str, has_extensions: bool) -> bool:
    """Whether a line above the first recognised sample could be a sample too, and not a title or header."""
    fields = split(line, separator)
    if not fields or fields in (["0"], ["0", "1"]) or _PANDAS_HEADER.fullmatch(line):
        return False
    if not has_extensions:
        words = [word for word in map(_plain, fields) if len(word) > 1]  # a lone "y" may be a class
        return not any(_NAME_HEADER.fullmatch(word) or _LABEL_HEADER.fullmatch(word) for word in words)
    if len(fields) > 1:
        return NUMBER.fullmatch(fields[-1]) is not None and (
            separator != SPACES or len(line.split()) == 2 or LOOKS_LIKE_A_PATH.search(fields[0]) is not None
        )
    return " " not in line.strip() and LOOKS_LIKE_A_PATH.search(line) is not None


def _name_column(titles: list[str], fields: list[str], likeliest: int, exists: Exists) -> int:
    """Where keys are numbers, a row's number and its label are keys too. Only the header tells them apart."""
    words = [_plain(title) for title in titles[:_MAX_NAME_COLUMN]]
    possible = [
        column
        for column, word in enumerate(words)
        if not _LABEL_HEADER.fullmatch(word) and not _UNTITLED.fullmatch(word)
    ]
    numbered = [column for column in possible if fields[column].isdigit() and fields[likeliest].isdigit()]
    found = [column for column in possible if column in (likeliest, *numbered) or exists(fields[column])]
    if not found and not ENDS_AS_IMAGE.search(fields[likeliest]):
        found = possible  # the first sample is missing
    named = [column for column in found if _NAME_HEADER.fullmatch(words[column])]
    if len(fields) > 2:  # beside a name and a label, "id" may be the row's number
        named = [column for column in named if words[column] != "id"]
    chosen = named or found
    if len(chosen) > 1 and len(fields) > 2:
        raise LookupError(
            f"the columns {titles[chosen[0]]!r} and {titles[chosen[1]]!r} are ambiguous: either may name the "
            "sample. Say which hold the path and the label with columns=."
        )
    return chosen[0] if len(chosen) == 1 else likeliest


def _label_column(titles: list[str], fields: list[str], width: int, name_column: int) -> int | None:
    others = [column for column in range(width) if column != name_column]
    if len(titles) == width:
        if (
            len(named := [column for column in others if _LABEL_HEADER.fullmatch(_plain(titles[column]))])
            == 1
        ):
            return named[0]
        if name_column and _COUNTER_HEADER.fullmatch(_plain(titles[0])):
            others.remove(0)
    others = [column for column in others if column >= len(fields) or fields[column]]
    if any(ENDS_AS_IMAGE.search(field) for column, field in enumerate(fields) if column in others):
        raise LookupError("two images on one line are ambiguous. Choose one with columns=(0,) or (1,).")
    if len(others) > 1:
        raise LookupError(
            f"{width} columns are ambiguous. Say which hold the path and the label, by header name or "
            f"position: columns=({name_column}, {others[-1]})."
        )
    return others[0] if others else None


def _chosen(columns: Sequence[str | int], titles: list[str], width: int) -> tuple[int, int | None]:
    if isinstance(columns, str) or len(columns) not in (1, 2):
        raise ValueError(f"columns must be (path,) or (path, label), not {columns!r}")
    positions = []
    for column in columns:
        if column not in (titles if isinstance(column, str) else range(width)):
            raise LookupError(f"there is no column {column!r} among {titles or list(range(width))}")
        positions.append(titles.index(column) if isinstance(column, str) else column)
    return positions[0], positions[1] if positions[1:] else None


def _split_at_spaces(line: str) -> list[str]:
    if quoted := _QUOTED_THEN_LABEL.fullmatch(line):
        return [quoted[2], quoted[3] or ""]
    if ENDS_AS_IMAGE.search(line):
        return [line]
    fields = line.rsplit(None, 1)
    if fields and not ENDS_AS_IMAGE.search(fields[0]) and (worded := _IMAGE_THEN_LABEL.fullmatch(line)):
        return [worded[1], worded[2]]
    return fields


def _unquoted(field: str) -> str:
    return field[1:-1] if len(field) > 1 and field[0] == field[-1] and field[0] in "\"'" else field


def _plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())
