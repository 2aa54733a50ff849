"""The rows of a list file: its lines cut into cells, without blank lines and comments."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from batchwell.lists.names import IMAGE_ENDING, Store, bare, is_image
from batchwell.lists.text import Line, Row, TextFile

_BLANK = re.compile(r'[\s,;|"]*')
_COMMENT = re.compile(r'[\s"]*#(?!N/A|[A-Z/0]+[!?])')  # not a spreadsheet's error, such as #REF!
_MAY_HOLD_A_SKIPPED_LINE = re.compile(r'\n[\s,;|"]*[\n#]')
_LINES_AT_ONCE = 128  # few, so that they are gone before the garbage collector looks at them
_END_OF_A_CELL = re.compile(r"[\s,;|]|$")
_SINGLE_QUOTED_THEN_LABEL = re.compile(r"('[^']*')(?:\s+(.*))?")
_IMAGE_THEN_LABEL = re.compile(rf"(.*?{IMAGE_ENDING})\s+(.*)")


@dataclass(frozen=True, slots=True)
class Dialect:
    """A way to cut lines into cells."""

    delimiter: str
    split: Callable[[str], list[str]] | None = None
    """Takes the place of `csv` for "path label" lines, where a space may also be part of the path."""

    def cut(self, lines: Iterable[str], strict: bool = True) -> Iterator[list[str]]:
        """The cells of each row. Only the lines of the rows that are asked for are taken."""
        if self.split is not None:
            return map(self.split, lines)
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=strict)


def trial_rows(lines: Iterable[Line], dialect: Dialect, store: Store) -> Iterator[Row]:
    """The rows under a dialect that may be the wrong one. A line that is not valid CSV is one cell."""
    lines = iter(lines)
    for number, line in _without_skipped(lines, store):
        try:
            cells = _cells(line, lines, dialect)
        except csv.Error:
            cells = [line]
        yield number, line, cells


def row_blocks(file: TextFile, lines: Iterator[Line], dialect: Dialect, store: Store) -> Iterator[list[Row]]:
    """All rows, a few at a time. A line that is not valid CSV is an error."""
    while block := list(itertools.islice(lines, _LINES_AT_ONCE)):
        rows = _a_row_for_each_line(block, dialect)
        if rows is None:
            rows = list(_checked_rows(file, iter(block), lines, dialect, store))
        yield rows


def _a_row_for_each_line(block: list[Line], dialect: Dialect) -> list[Row] | None:
    """The quick way. None if a line may be a comment, blank, part of a longer row, or faulty."""
    numbers = [number for number, _ in block]
    lines = [line.strip(" ") for _, line in block]
    if _MAY_HOLD_A_SKIPPED_LINE.search("\n".join(["", *lines, ""])):
        return None
    try:
        table = list(dialect.cut(lines))
    except csv.Error:
        return None
    if len(table) < len(lines):
        return None
    return list(zip(numbers, lines, table, strict=True))


def _checked_rows(
    file: TextFile, block: Iterator[Line], below: Iterator[Line], dialect: Dialect, store: Store
) -> Iterator[Row]:
    """The rows that start in `block`. The last may take lines from `below`."""
    for number, line in _without_skipped(block, store):
        try:
            cells = _cells(line, itertools.chain(block, below), dialect)
        except csv.Error as error:
            raise file.error(number, f"{line[:200]!r} is not valid CSV: {error}") from None
        if name := _swallowed_name(cells, dialect, store):
            raise file.error(
                number,
                f"{line[:200]!r} is ambiguous: it opens a quote that takes in the row of {name[:200]!r}. "
                "Close the quote on its line, or remove it.",
            )
        yield number, line, cells


def _swallowed_name(cells: list[str], dialect: Dialect, store: Store) -> str | None:
    """A name on a line within a cell that is a whole row. Two stray quotes hide the rows between."""
    if dialect.delimiter != "\t":  # only between tabs is free text usually written without quoting
        return None
    for cell in cells:
        for inner_line in cell.split("\n")[1:]:
            inner_cells = inner_line.split(dialect.delimiter)
            if len(inner_cells) != len(cells):
                continue
            for name in inner_cells:
                if not name.isdigit() and name in store:
                    return name
    return None


def _cells(line: str, following: Iterator[Line], dialect: Dialect) -> list[str]:
    """The cells of the row that starts with `line`. It takes `following` lines while a quote is open."""
    if line.count('"') % 2 == 0:  # none is open, so text after a closing quote can hide no row
        return next(dialect.cut([line], strict=False))
    further = ("\n" + text.rstrip(" ") for _, text in following)
    return next(dialect.cut(itertools.chain([line], further)))


def _without_skipped(lines: Iterator[Line], store: Store) -> Iterator[Line]:
    for number, line in lines:
        if not _is_skipped(line, store):
            yield number, line.strip(" ")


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
    if line[0] in "\"'" and (cells := _quoted_name_then_label(line)):
        return cells
    words = line.split()
    if len(words) <= 2:
        return words
    if not words[-1].isdigit() and is_image(words[-1]):
        return [line]
    if not is_image(words[-2]) and (worded := _IMAGE_THEN_LABEL.fullmatch(line)):
        return [worded[1], worded[2]]
    return line.rsplit(None, 1)


def _quoted_name_then_label(line: str) -> list[str] | None:
    """None where the first character is an apostrophe that is part of the name."""
    if line.startswith('"'):
        name, *label = _words(line)
        if line.endswith('"'):
            return [name, *label]
        return [name, " ".join(label)]
    if quoted := _SINGLE_QUOTED_THEN_LABEL.fullmatch(line):
        return [quoted[1], quoted[2] or ""]
    return None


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
