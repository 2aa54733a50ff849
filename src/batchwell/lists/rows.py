"""The rows of a list file: its lines cut into cells, without blank lines and comments."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from batchwell.lists.names import IMAGE_ENDING, Store, bare, is_image
from batchwell.lists.text import Line, Row, TextFile

_BLANK = re.compile(r'[\s,;|"]*')
_COMMENT = re.compile(r'[\s"]*#(?!N/A|[A-Z/0]+[!?])')  # not a spreadsheet's error, such as #REF!
_STARTS_OF_SKIPPED_LINES = ' \t\xa0,;|"#'  # a quick test, before the patterns above
_END_OF_A_CELL = re.compile(r"[\s,;|]|$")
_SINGLE_QUOTED_THEN_LABEL = re.compile(r"('[^']*')\s+(.*)")
_IMAGE_THEN_LABEL = re.compile(rf"(.*?{IMAGE_ENDING})\s+(.*)")


@dataclass(frozen=True, slots=True)
class Dialect:
    """A way to cut lines into cells."""

    delimiter: str
    split: Callable[[str], list[str]] | None = None
    """Takes the place of `csv` for "path label" lines, where a space may also be part of the path."""


def rows(
    file: TextFile, lines: Iterable[Line], dialect: Dialect, store: Store, strict: bool
) -> Iterator[Row]:
    """The rows in `lines`. A line that is not valid CSV is an error if `strict`, and otherwise one cell."""
    lines = iter(lines)
    pending: list[str] = []

    def lines_for_csv() -> Iterator[str]:
        # `csv` gets the line in hand, and takes further ones only while a quoted cell is open.
        while True:
            if pending:
                yield pending.pop()
            elif following := next(lines, None):
                yield "\n" + following[1].rstrip(" ")
            else:
                return

    reader = csv.reader(lines_for_csv(), delimiter=dialect.delimiter, skipinitialspace=True, strict=True)
    for number, line in lines:
        if line[:1] in _STARTS_OF_SKIPPED_LINES and _is_skipped(line, store):
            continue
        line = line.strip(" ")
        if dialect.split is not None:
            yield number, line, dialect.split(line)
            continue
        pending.append(line)
        lines_read = reader.line_num
        try:
            cells = next(reader)
        except csv.Error as error:
            if strict:
                raise file.error(number, f"{line[:200]!r} is not valid CSV: {error}") from None
            if reader.line_num > lines_read + 1:
                return  # the open quote has swallowed rows
            cells = [line]
        yield number, line, cells


def _is_skipped(line: str, store: Store) -> bool:
    if _BLANK.fullmatch(line):
        return True
    if not _COMMENT.match(line):
        return False
    # A file's name may start with "#" too.
    ends = [match.start() for match in _END_OF_A_CELL.finditer(line)]
    return not any(line[:end].strip(' \t"') in store for end in ends[:20])


def name_then_label(line: str) -> list[str]:
    """The name ends at its closing quote, else at an image's ending, else before the last word."""
    words = line.split()
    if len(words) == 2 and line[0] not in "\"'":
        return words
    line = line.strip()
    if line.startswith('"'):
        name, *label = _words(line)
        if line.endswith('"'):
            return [name, *label]
        return [name, " ".join(label)]
    if quoted := _SINGLE_QUOTED_THEN_LABEL.fullmatch(line):
        return [quoted[1], quoted[2]]
    if is_image(line):
        return [line]
    cells = line.rsplit(None, 1)
    if not is_image(cells[0]) and (worded := _IMAGE_THEN_LABEL.fullmatch(line)):
        return [worded[1], worded[2]]
    return cells


def _label_then_name(line: str) -> list[str]:
    if line.endswith('"'):
        return _words(line)
    return line.split(None, 1)


def _words(line: str) -> list[str]:
    return next(csv.reader([line.strip().replace("\t", " ")], delimiter=" ", skipinitialspace=True))


NAME_THEN_LABEL = Dialect(" ", name_then_label)
LABEL_THEN_NAME = Dialect(" ", _label_then_name)
WORDS = Dialect(" ", _words)


def filled(cells: list[str]) -> list[str]:
    """`cells` bare, and without the empty ones that spreadsheets leave at the end."""
    cells = [bare(cell) for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def unquoted_name_and_label(line: str, delimiter: str, store: Store) -> list[str] | None:
    """The two cells of a line whose name holds the delimiter without quotes, if that name exists."""
    name, _, label = line.rpartition(delimiter)
    if name.strip() in store:
        return [name.strip(), bare(label)]
    return None
