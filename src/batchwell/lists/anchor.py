"""The anchor of a list file: the first row that surely is a sample, from which the layout is judged."""

from __future__ import annotations

import heapq
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from batchwell.base.errors import DataError
from batchwell.lists.labels import is_number
from batchwell.lists.names import Store, is_image
from batchwell.lists.options import ListOptions
from batchwell.lists.rows import (
    LABEL_THEN_NAME,
    NAME_THEN_LABEL,
    WORDS,
    Dialect,
    filled,
    trial_rows,
    unquoted_name_and_label,
)
from batchwell.lists.text import Line, TextFile

_SEARCHED_ROWS = 100
_SEARCHED_COLUMNS = 256  # each costs a look-up
PANDAS_INDEX_HEADER = re.compile(r"([,;|\t])0(\1[1-9])*")  # above an index, and columns without names


@dataclass(frozen=True, slots=True)
class Anchor:
    """A row, cut so that one of its cells is a name."""

    line_number: int
    line: str
    dialect: Dialect
    cells: list[str]
    name_column: int

    @property
    def name(self) -> str:
        """The cell that is a name."""
        return self.cells[self.name_column]


def find_anchor(file: TextFile, head: Sequence[Line], store: Store, options: ListOptions) -> Anchor:
    """The first row with a name that exists or, if there is none, with the name of an image.

    A name that is a number counts for less: where keys are numbers, so are labels and row numbers.
    """
    readings = heapq.merge(
        *(_readings(head, dialect, store) for dialect in _dialects(options)),
        key=lambda reading: reading.line_number,
    )
    existing_numbers: list[Anchor] = []
    missing_images: list[Anchor] = []
    for _, group in itertools.groupby(readings, lambda reading: reading.line_number):
        of_row = sorted(group, key=_unlikeliness)
        existing = [reading for reading in of_row if reading.name in store]
        if existing_words := [reading for reading in existing if not reading.name.isdigit()]:
            return _likeliest(file, existing_words)
        existing_numbers += existing
        missing_images += [reading for reading in of_row if is_image(reading.name)]
    if existing_numbers:
        return _in_first_column_of_keys(existing_numbers)
    if missing_images:
        return missing_images[0]
    raise _nothing_found(file, head, store)


def _dialects(options: ListOptions) -> list[Dialect]:
    """Those to try, the preferred first. The tab's also reads lines that are one cell."""
    with_spaces = [WORDS]
    if options.columns is None:
        with_spaces = [NAME_THEN_LABEL, LABEL_THEN_NAME]
    if options.delimiter is None:
        return [*map(Dialect, "\t,;|"), *with_spaces]
    if options.delimiter == " ":
        return with_spaces
    return [Dialect(options.delimiter)]


def _readings(head: Sequence[Line], dialect: Dialect, store: Store) -> Iterator[Anchor]:
    """Each of the first rows, once for each of its cells that `dialect` allows to be the name."""
    for number, line, cells in itertools.islice(trial_rows(head, dialect, store), _SEARCHED_ROWS):
        cells = filled(cells)
        if not cells or PANDAS_INDEX_HEADER.fullmatch(line):
            continue
        if dialect is LABEL_THEN_NAME:
            if len(cells) == 2 and is_number(cells[0]):
                yield Anchor(number, line, dialect, cells, 1)
        elif dialect is NAME_THEN_LABEL:
            yield Anchor(number, line, dialect, cells, 0)
        elif len(cells) > 2 and (pair := unquoted_name_and_label(line, dialect.delimiter, store)):
            yield Anchor(number, line, dialect, pair, 0)
        else:
            for column in range(min(len(cells), _SEARCHED_COLUMNS)):
                yield Anchor(number, line, dialect, cells, column)


def _unlikeliness(reading: Anchor) -> tuple[bool, int, int]:
    """A row that can be cut is more likely a name and a label than one long name, and names come first."""
    is_uncut = len(reading.cells) == 1 or "\t" in reading.name
    return is_uncut, reading.name_column, -len(reading.name)


def _likeliest(file: TextFile, existing: list[Anchor]) -> Anchor:
    """The likeliest reading of a row, unless both the whole row and its start are names that exist."""
    whole = [reading for reading in existing if reading.name == reading.line]
    if not whole:
        return existing[0]
    for reading in existing:
        if reading.name_column == 0 and reading.name != reading.line:
            raise file.error(
                reading.line_number,
                f"it is ambiguous: both {reading.line!r} and {reading.name!r} exist. "
                "Quote the name, or pass delimiter=.",
            )
    return whole[0]


def _in_first_column_of_keys(existing_numbers: list[Anchor]) -> Anchor:
    """Keys stand before labels, unless few of the numbers there exist."""
    counts = Counter(reading.name_column for reading in existing_numbers)
    enough = max(counts.values()) / 2
    column = min(column for column, count in counts.items() if count >= enough)
    return next(reading for reading in existing_numbers if reading.name_column == column)


def _nothing_found(file: TextFile, head: Sequence[Line], store: Store) -> DataError:
    first_row = next(trial_rows(head, WORDS, store), None)
    if first_row is None:
        return DataError(f"{file.path}: the list is empty")
    number, line, _ = first_row
    return file.error(
        number,
        f"{line[:200]!r} names no image and nothing that exists, and neither do the lines after it. "
        f'Expected lines of "path" or "path label", or delimiter=. {file.encoding_advice}',
    )
