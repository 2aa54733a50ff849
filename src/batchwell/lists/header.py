"""The header of a list file: telling it, and titles above it, from samples whose files are missing.

A sample taken for a header could take its class with it and shift every label, so doubt is an error.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from batchwell.lists.anchor import PANDAS_INDEX_HEADER, Anchor
from batchwell.lists.labels import is_number, is_word
from batchwell.lists.names import Store, is_image
from batchwell.lists.options import ListOptions
from batchwell.lists.rows import filled, trial_rows
from batchwell.lists.text import Line, Row, TextFile

# Titles are matched as `plain` spells them.
NAME_TITLE = re.compile(r"(?=..)(image|img|file|rel(ative)?)?s?(path|file|filename|name|id)?s?|keys?|fname")
LABEL_TITLE = re.compile(r"(label|class|target|category|y)(e?s)?(id|idx|index|name)?")
_DEFAULT_TITLE = re.compile(r"((unnamed|column|col)\d*)?")
_LIKE_A_FILE = re.compile(r".*\.[A-Za-z]\w{1,4}( .*)?|\S*\w[/\\]\w\S*")
_DIGITS = re.compile(r"\d+")


@dataclass(frozen=True, slots=True)
class Header:
    """The last row above the samples. The defaults stand for a list that has none."""

    last_line: int = 0
    titles: Sequence[str] = ()
    repeated_as: str | None = None
    """The line to leave out below, where lists were joined. None if a sample could read the same."""


def find_header(
    file: TextFile, head: Sequence[Line], anchor: Anchor, store: Store, options: ListOptions
) -> Header:
    """The header that `options` promise or else that the rows above `anchor` show."""
    if options.header is False:
        return Header()
    lines_above = head[: anchor.line_number - 1]
    rows_above = list(trial_rows(lines_above, anchor.dialect, store))
    doubtful = list(itertools.takewhile(lambda row: not _is_a_sample(row, anchor, store), rows_above))
    if not options.header:
        row = _last_heading(file, doubtful, anchor, options)
    elif doubtful:
        as_wide_as_a_sample = (row for row in doubtful if len(filled(row[2])) >= len(anchor.cells))
        row = next(as_wide_as_a_sample, doubtful[-1])
    else:
        first_row = next(trial_rows(head, anchor.dialect, store))
        row = _commented_header(head[: first_row[0] - 1], anchor, store) or first_row
    if row is None:
        return Header()
    number, line, cells = row
    last_line = number + sum(cell.count("\n") for cell in cells)  # a quoted title may have several
    titles = filled(cells)
    if _name_in(titles, anchor) in store:
        return Header(last_line, titles)
    return Header(last_line, titles, repeated_as=line)


def plain(title: str) -> str:
    """`title` in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", title.lower())


def _is_a_sample(row: Row, anchor: Anchor, store: Store) -> bool:
    """Whether a row above the anchor names an image, or a number that exists."""
    _, line, cells = row
    cells = filled(cells)
    if _is_from_pandas(line, cells):
        return False
    return any(map(is_image, cells)) or _name_in(cells, anchor) in store


def _commented_header(skipped: Sequence[Line], anchor: Anchor, store: Store) -> Row | None:
    """The last of the `skipped` lines, if it reads like "# path,label" or "#,path,label"."""
    uncommented = [(number, line.lstrip("# ")) for number, line in skipped[-1:]]
    for row in trial_rows(uncommented, anchor.dialect, store):
        if len(filled(row[2])) == len(anchor.cells):
            return row
    return None


def _last_heading(file: TextFile, doubtful: list[Row], anchor: Anchor, options: ListOptions) -> Row | None:
    """The last row that is a header or a title. Those below it are samples that are missing."""
    unclear = None
    for row in reversed(doubtful):
        _, line, cells = row
        cells = filled(cells)
        if _is_from_pandas(line, cells) or _has_known_titles(cells, anchor, options):
            if unclear is None or len(cells) == len(anchor.cells):
                return row  # a list has one header, which settles the rows below it
            break
        is_heading = _is_heading(cells, anchor)
        if is_heading and unclear is None:
            return row
        if is_heading is None:
            unclear = unclear or row
    if unclear is None:
        return None
    number, line, _ = unclear
    raise file.error(
        number,
        f"{line[:200]!r} is ambiguous: it may be a header, or a sample that is missing. "
        "Say which with header=True or header=False.",
    )


def _is_from_pandas(line: str, cells: list[str]) -> bool:
    """pandas heads columns that have no names with their positions."""
    return cells in (["0"], ["0", "1"]) or PANDAS_INDEX_HEADER.fullmatch(line) is not None


def _has_known_titles(cells: list[str], anchor: Anchor, options: ListOptions) -> bool:
    if NAME_TITLE.fullmatch(plain(_name_in(cells, anchor))):
        return True
    return any(cell in options.chosen_columns for cell in cells)


def _is_heading(cells: list[str], anchor: Anchor) -> bool | None:
    """Whether a row that names nothing is a header or a title. None if the signs are absent or disagree."""
    name = _name_in(cells, anchor)
    is_like_a_file = _LIKE_A_FILE.fullmatch(name) is not None
    lacks_an_ending = is_image(anchor.name) and not is_like_a_file
    if lacks_an_ending and anchor.dialect.delimiter == " " and " " in name:
        return True  # a title, whose last word may be a year
    if lacks_an_ending and len(cells) == 1 and cells[0].isdigit():
        return True  # the count of the samples
    if is_image(anchor.name) and "." not in name and "label" in cells:
        return True  # such as "path/to/image label"

    above_numbers = [cell for cell, below in zip(cells, anchor.cells, strict=False) if is_number(below)]
    signs_of_a_sample = [
        is_like_a_file,
        any(map(is_number, above_numbers)),
        _is_numbered_like(name.partition(" ")[0], anchor.name),
    ]
    signs_of_a_heading = [
        len(cells) < len(anchor.cells),
        _DEFAULT_TITLE.fullmatch(plain(name)),
        any(map(is_word, above_numbers)),
        any(len(cell) > 1 and LABEL_TITLE.fullmatch(plain(cell)) for cell in cells),  # "y" may be a class
        lacks_an_ending,
    ]
    if any(signs_of_a_heading) == any(signs_of_a_sample):
        return None
    return any(signs_of_a_heading)


def _is_numbered_like(name: str, sample: str) -> bool:
    """Whether the two differ only in their numbers, and perhaps in the sample's folder and ending."""
    forms = (sample, PurePath(sample).stem)
    return any(_DIGITS.sub("0", name) == _DIGITS.sub("0", form) for form in forms)


def _name_in(cells: list[str], anchor: Anchor) -> str:
    """The cell above the anchor's name."""
    if anchor.name_column < len(cells):
        return cells[anchor.name_column]
    return ""
