"""Which rows and columns of a list file hold the samples. What the text leaves open is an error."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from batchwell.lists.anchor import Anchor, find_anchor
from batchwell.lists.header import LABEL_TITLE, NAME_TITLE, Header, find_header, plain
from batchwell.lists.labels import is_word
from batchwell.lists.names import Store, is_image
from batchwell.lists.options import Column, ListOptions
from batchwell.lists.rows import NAME_THEN_LABEL, Dialect
from batchwell.lists.text import Line, TextFile

_ROW_NUMBER_TITLE = re.compile(r"(unnamed\d*|index|idx|id|row|no)?")
_PADDED_NUMBER = re.compile(r"0\d+")
_NO_TITLE = re.compile(r"(unnamed\d*)?")


@dataclass(frozen=True, slots=True)
class Layout:
    """How the rows below the header are read."""

    dialect: Dialect
    header: Header
    anchor_line: int
    width: int
    name_column: int
    label_columns: list[int]
    names_are_images: bool
    labels_are_words: bool


class _Unclear(Exception):
    """The columns cannot be chosen; the message says why."""


def find_layout(file: TextFile, head: Sequence[Line], store: Store, options: ListOptions) -> Layout:
    """The layout of a list, from its first lines."""
    anchor = find_anchor(file, head, store, options)
    header = find_header(file, head, anchor, store, options)
    if header.last_line >= anchor.line_number:  # header=True, and the header looked like a sample
        anchor = find_anchor(file, head[header.last_line :], store, options)
    titles = list(header.titles)
    cells = anchor.cells + [""] * (len(titles) - len(anchor.cells))
    try:
        if options.columns is None:
            _refuse_hidden_columns(titles, anchor)
            name_column = _name_column(titles, cells, anchor, store)
            label_columns = _label_columns(titles, cells, name_column)
        else:
            name_column, *label_columns = _positions(options.chosen_columns, titles, len(cells))
    except _Unclear as error:
        raise file.error(anchor.line_number, str(error)) from None
    return Layout(
        anchor.dialect,
        header,
        anchor.line_number,
        len(cells),
        name_column,
        label_columns,
        names_are_images=is_image(cells[name_column]),
        labels_are_words=any(is_word(cells[column]) for column in label_columns),
    )


def _refuse_hidden_columns(titles: list[str], anchor: Anchor) -> None:
    """Between spaces "cat train" is one label, unless the header has a title for each of its words."""
    if anchor.dialect is not NAME_THEN_LABEL:
        return
    label_titles = " ".join(titles).split()[1:]
    label_words = " ".join(anchor.cells[1:]).split()
    is_one_title = LABEL_TITLE.fullmatch(plain("".join(label_titles)))  # "class name"
    if len(label_titles) == len(label_words) > 1 and not is_one_title:
        raise _Unclear(
            f"{anchor.cells[1][:80]!r} is ambiguous: it may be one label, or the columns {label_titles}. "
            "Say which hold the path and the label with columns=."
        )


def _positions(columns: list[Column], titles: list[str], width: int) -> list[int]:
    """Where the columns are that the user chose."""
    positions = []
    for column in columns:
        if not isinstance(column, str):
            if column not in range(width):
                raise _Unclear(f"there is no column {column} among its {width}. See also delimiter=.")
            positions.append(column)
        elif column not in titles:
            raise _Unclear(f"there is no column {column!r} in the header {titles}. See also header=.")
        elif titles.count(column) > 1:
            raise _Unclear(f"the header has {column!r} twice. Give columns= by position.")
        elif len(titles) < width and not isinstance(columns[0], str):
            # The column without a title may be the first, which would shift all others.
            raise _Unclear(
                f"{len(titles)} titles for {width} cells are ambiguous. Give columns= by position."
            )
        else:
            positions.append(titles.index(column))
    return positions


def _name_column(titles: list[str], cells: list[str], anchor: Anchor, store: Store) -> int:
    """Where keys are numbers, a row's number and its label are keys too. Only the header tells them apart."""
    candidates = [column for column, cell in enumerate(cells) if _may_be_the_name(cell, anchor, store)]
    if len(titles) == len(cells):
        candidates = _narrowed_by_titles(candidates, titles)
    first = candidates[0]
    if len(candidates) == 1:
        return first
    if len(titles) == len(cells) > 2:
        rivals = f"{titles[first]!r} and {titles[candidates[1]]!r}"
    elif first != anchor.name_column and anchor.name.isdigit():
        rivals = f"{first}, where names are missing, and {anchor.name_column}"
    else:
        return first
    raise _Unclear(
        f"the columns {rivals} are ambiguous: either may name the sample. "
        "Say which hold the path and the label with columns=."
    )


def _narrowed_by_titles(candidates: list[int], titles: list[str]) -> list[int]:
    words = [plain(title) for title in titles]
    allowed = [
        column
        for column in candidates
        if not LABEL_TITLE.fullmatch(words[column]) and not _NO_TITLE.fullmatch(words[column])
    ]
    titled_as_name = [column for column in allowed if NAME_TITLE.fullmatch(words[column])]
    if len(titles) > 2:  # beside a name and a label, "id" may be the row's number
        titled_as_name = [column for column in titled_as_name if words[column] != "id"]
    return titled_as_name or allowed or candidates


def _may_be_the_name(cell: str, anchor: Anchor, store: Store) -> bool:
    if is_image(anchor.name):
        return is_image(cell)
    if _PADDED_NUMBER.fullmatch(anchor.name):
        return cell.isdigit() and (len(cell) == len(anchor.name) or cell in store)
    if anchor.name.isdigit():
        return cell.isdigit()  # also one that is missing: the anchor may have been found by its label
    return not cell.isdigit() and cell in store


def _label_columns(titles: list[str], cells: list[str], name_column: int) -> list[int]:
    """The one column that is evidently the label's, or none."""
    others = [column for column in range(len(cells)) if column != name_column]
    if len(titles) == len(cells):
        titled_as_label = [column for column in others if LABEL_TITLE.fullmatch(plain(titles[column]))]
        if len(titled_as_label) == 1:
            return titled_as_label
        if 0 in others and _ROW_NUMBER_TITLE.fullmatch(plain(titles[0])):
            others.remove(0)
    titled = {column for column, title in enumerate(titles) if title}
    others = [column for column in others if cells[column] or column in titled]
    if any(is_image(cells[column]) for column in others):
        raise _Unclear("two images on one line are ambiguous. Choose one with columns=(0,) or (1,).")
    if len(others) > 1:
        raise _Unclear(
            f"{len(cells)} columns are ambiguous. Say which hold the path and the label or labels, by title "
            f"or position: columns=({name_column}, {others[-1]})."
        )
    return others
