"""A list file read into flat arrays of names and labels."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from batchwell.base.errors import DataError
from batchwell.lists.labels import ClassLabels, LabelVectors, NumberLabels
from batchwell.lists.layout import Layout, find_layout
from batchwell.lists.names import Names, Store
from batchwell.lists.options import ListOptions
from batchwell.lists.rows import NAME_THEN_LABEL, filled, name_then_label, row_blocks, unquoted_name_and_label
from batchwell.lists.text import Line, Row, TextFile
from batchwell.memory.flat_arrays import FlatArray, StringTable

_HEAD = 10_000  # lines from which the layout is judged, blank ones and comments included


@dataclass(frozen=True, slots=True)
class Listing:
    """The samples of a list."""

    names: StringTable
    labels: FlatArray | None = None
    class_to_idx: dict[str, int] | None = None

    @property
    def classes(self) -> list[str] | None:
        """The names of the classes in the order of their numbers, where labels are names."""
        if self.class_to_idx is None:
            return None
        return list(self.class_to_idx)


def read_list(path: str, store: Store, options: ListOptions, content: bytes | None = None) -> Listing:
    """The samples that the file at `path` lists, as names of things in `store`."""
    file = TextFile(path, options.encoding, content)
    lines = file.lines()
    head = list(itertools.islice(lines, _HEAD))
    layout = find_layout(file, head, store, options)
    names = Names(file, store, layout.names_are_images)
    labels = _labels_for(file, layout, options)

    for block in _sample_blocks(file, itertools.chain(head, lines), layout, store):
        table = [cells for _, _, cells in block]
        if set(map(len, table)) != {layout.width}:
            table = [_fitted(file, row, layout, store) for row in block]
        names.extend([cells[layout.name_column] for cells in table], block)
        labels.extend([cells[column] for cells in table for column in layout.label_columns], block)

    if isinstance(labels, ClassLabels) and file.is_guess and not names.confirm_the_encoding:
        labels.refuse_accents()
    if isinstance(labels, ClassLabels) and layout.dialect is NAME_THEN_LABEL:
        labels.refuse_several_cells()
    if not layout.label_columns:
        return Listing(names.finish())
    name_table = names.finish()
    values = labels.finish()
    if options.labels_are_vectors:
        values = LabelVectors(values, len(layout.label_columns))
    return Listing(name_table, values, labels.class_to_idx)


def _sample_blocks(
    file: TextFile, lines: Iterator[Line], layout: Layout, store: Store
) -> Iterator[list[Row]]:
    """The rows below the header, a few at a time."""
    header = layout.header
    below_header = itertools.islice(lines, header.last_line, None)
    for block in row_blocks(file, below_header, layout.dialect, store):
        if header.repeated_as is not None:
            block = [row for row in block if row[1] != header.repeated_as]
        yield block


def _labels_for(file: TextFile, layout: Layout, options: ListOptions) -> ClassLabels | NumberLabels:
    if options.classes is not None:
        if not layout.label_columns:
            raise DataError(f"{file.path}: classes= was given, but the list has no labels")
        return ClassLabels(file, options.classes)
    # The words of several columns are seldom of one kind, so only classes= may number them.
    if layout.labels_are_words and len(layout.label_columns) == 1:
        return ClassLabels(file, None)
    if layout.dialect.delimiter == ";":  # as spreadsheets write where the decimal mark is a comma
        return NumberLabels(file, on_grouping="raise")
    if len(layout.label_columns) == 1:
        return NumberLabels(file, on_grouping="warn")
    return NumberLabels(file, on_grouping="ignore")  # the integers are likely another column's


def _fitted(file: TextFile, row: Row, layout: Layout, store: Store) -> list[str]:
    """The row's cells, as many as the layout has."""
    number, line, cells = row
    if len(cells) == layout.width:
        return cells
    cells = filled(cells)
    delimiter = layout.dialect.delimiter
    if layout.width == 2 and layout.name_column == 0:
        if len(cells) == 1 and delimiter == "\t":  # an editor turned the tab into spaces
            cells = name_then_label(line)
        elif len(cells) > 2:
            cells = unquoted_name_and_label(line, delimiter, store) or cells
    if len(cells) > layout.width:
        raise file.error(
            number,
            f"{line[:200]!r} is ambiguous: it has {len(cells)} cells, and line {layout.anchor_line} has "
            f"{layout.width}. Quote a name that holds the delimiter, or pass delimiter=.",
        )
    return cells + [""] * (layout.width - len(cells))
