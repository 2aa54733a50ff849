"""The labels of a list file: numbers or class names."""

from __future__ import annotations

import array
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal
from unicodedata import normalize

import numpy as np

from batchwell.base.errors import DataError, warn
from batchwell.lists.names import IMAGE_THEN_MORE, bare
from batchwell.lists.text import Row, TextFile, is_undecoded
from batchwell.memory.flat_arrays import FlatArray

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_INTEGER = re.compile(r"[-+]?\d+", re.ASCII)
_GROUPED = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")  # "1.200", which is 1200 in many countries
_MISSING = re.compile(r"nan|[-+]?inf|na|n/a|null|#.*[!?a]|[-?]", re.IGNORECASE)
# Not one number, and no class name either: "0,5", "1 2", "12%", "3 # checked".
_NEARLY_A_NUMBER = re.compile(r"[-+(\[$€£']*\s*\d([\d\s.,;'%)\]$€£-]|[eE][-+]\d)*(#.*)?")
# What is left of several cells, where a line was cut only once: "3 train", "cat<tab>val".
_SEVERAL_CELLS = re.compile(rf"({_NUMBER.pattern})\s.*|.*\t.*", re.ASCII)
_AS_NAMES = "If the labels are class names, list them in classes=."
_LONGEST_NUMBER = 400  # characters
_LIMITS = {"integer": 2**63, "grouped": math.inf, "fraction": math.inf}  # for each form of number
# Cells that need no second look, each followed by a NUL. None of them is too large.
_PLAIN_INTEGERS = re.compile(r"(?:-?\d{1,18}\0)*", re.ASCII)
_PLAIN_NUMBERS = re.compile(r"(?:-?\d{1,18}(?:\.\d{1,40})?(?:[eE][-+]?\d\d?)?\0)*", re.ASCII)
_PLAIN_FLOATS = {"fraction": _PLAIN_NUMBERS, "grouped": re.compile(rf"(?:{_GROUPED.pattern}\0)*", re.ASCII)}

Reaction = Literal["raise", "warn", "ignore"]


def class_numbers(classes: Iterable[str]) -> dict[str, int]:
    """Each name of a user's `classes=` with its position."""
    if isinstance(classes, set | frozenset):
        raise TypeError("classes is a set, whose order differs from process to process: pass sorted(classes)")
    names = list(classes)
    if isinstance(classes, str) or not all(isinstance(name, str) for name in names):
        raise TypeError("classes must be a list of names")
    numbers = {name: number for number, name in enumerate(names)}
    if len(numbers) < len(names):
        raise ValueError("classes names a class twice")
    if isinstance(classes, dict) and classes != numbers:
        raise ValueError("classes are numbered by their position: pass a list of names")
    return numbers


def is_number(cell: str) -> bool:
    """Whether `cell` is one plain number."""
    return _NUMBER.fullmatch(_label_in(cell)) is not None


def is_word(cell: str) -> bool:
    """Whether `cell` could be a class's name or a column's title: no number, whole, spoilt or missing."""
    label = _label_in(cell)
    return bool(label) and not any(form.fullmatch(label) for form in (_NUMBER, _NEARLY_A_NUMBER, _MISSING))


class LabelVectors(FlatArray):
    """The labels of several columns: `values` has a row for each sample."""

    def __init__(self, end_to_end: FlatArray, width: int) -> None:
        self._end_to_end = end_to_end
        self.values = end_to_end.values.reshape(-1, width)

    def __reduce__(self) -> tuple[Any, ...]:
        return LabelVectors, (self._end_to_end, self.values.shape[1])


class NumberLabels:
    """Gathers labels that are numbers: int64 if all are integers, and otherwise float64."""

    class_to_idx = None

    def __init__(self, file: TextFile, on_grouping: Reaction) -> None:
        """`on_grouping` is what to do about a "1.200" among integers, which may mean 1200."""
        self._file = file
        self._on_grouping = on_grouping
        self._values: array.array[Any] = array.array("q")
        self._first_of_form: dict[str, tuple[int, str]] = {}

    def extend(self, cells: list[str], rows: Sequence[Row]) -> None:
        """Add the label cells of `rows`, row after row."""
        text = "\0".join(cells) + "\0"
        forms = self._first_of_form.keys()
        # A form is first noted the slow way, with its line.
        if any(form in forms and plain.fullmatch(text) for form, plain in _PLAIN_FLOATS.items()):
            self._values.fromlist(list(map(float, cells)))
        elif "integer" in forms and _PLAIN_INTEGERS.fullmatch(text):
            self._values.fromlist(list(map(int, cells)))
        else:
            values = [
                self._parsed(_label_in(cell), line_number) for line_number, cell in _placed(cells, rows)
            ]
            has_fractions = bool(forms - {"integer"})
            if has_fractions and self._values.typecode == "q":
                self._values = array.array("d", self._values)
            self._values.extend(values)

    def finish(self) -> FlatArray:
        """All labels."""
        if self._first_of_form.keys() == {"integer", "grouped"}:
            problem = "is ambiguous among integers: is the point a thousands separator?"
            error = _error(self._file, *self._first_of_form["grouped"], problem)
            if self._on_grouping == "raise":
                raise error
            if self._on_grouping == "warn":
                warn(f"{error} It is read as a decimal point.")
        if self._values.typecode == "q":
            return FlatArray([self._values], np.int64)
        return FlatArray([self._values], np.float64)

    def _parsed(self, label: str, line_number: int) -> float:
        if not _NUMBER.fullmatch(label):
            _refuse_a_spoilt_label(self._file, line_number, label)
            raise _error(self._file, line_number, label, f"would mix names and numbers. {_AS_NAMES}")
        form = self._form_of(label)
        if len(label) > _LONGEST_NUMBER or abs(float(label)) >= _LIMITS[form]:
            raise _error(self._file, line_number, label, "is too large")
        self._first_of_form.setdefault(form, (line_number, label))
        if form == "integer":
            return int(label)
        return float(label)

    def _form_of(self, number: str) -> str:
        if _INTEGER.fullmatch(number):
            return "integer"
        if _GROUPED.fullmatch(number):
            return "grouped"
        return "fraction"


class ClassLabels:
    """Gathers labels that name classes, and numbers them as in `classes` or else in sorted order."""

    def __init__(self, file: TextFile, classes: Iterable[str] | None) -> None:
        self._file = file
        self.class_to_idx = None if classes is None else class_numbers(classes)
        # Until all classes are known, each distinct cell has a code: its position in `_firsts`.
        self._codes = array.array("q")
        self._code_of: dict[str, int] = {}
        self._firsts: list[tuple[int, str]] = []

    def extend(self, cells: list[str], rows: Sequence[Row]) -> None:
        """Add the label cells of `rows`, row after row."""
        if not self._code_of.keys() >= set(cells):
            self._note_new_cells(cells, rows)
        self._codes.fromlist([self._code_of[cell] for cell in cells])

    def refuse_accents(self) -> None:
        """For a list whose encoding is in doubt: misread names would sort, and be numbered, differently."""
        for line_number, label in self._firsts:
            if not label.isascii() and self.class_to_idx is None:
                raise _error(self._file, line_number, label, f"may be misread. {self._file.encoding_advice}")

    def refuse_several_cells(self) -> None:
        """For a list cut at spaces, whose label is the rest of the line however many columns that holds."""
        if self.class_to_idx is None and all(_SEVERAL_CELLS.fullmatch(label) for _, label in self._firsts):
            problem = "is ambiguous: it may be several cells. Choose among them with columns=."
            raise _error(self._file, *self._firsts[0], f"{problem} {_AS_NAMES}")

    def finish(self) -> FlatArray:
        """The number of each label's class."""
        if self.class_to_idx is None:
            self._warn_of_twins()
            self.class_to_idx = class_numbers(sorted({label for _, label in self._firsts}))
        numbers = np.array([self.class_to_idx[label] for _, label in self._firsts], np.int64)
        return FlatArray([numbers[np.asarray(self._codes)]], np.int64)

    def _note_new_cells(self, cells: list[str], rows: Sequence[Row]) -> None:
        for line_number, cell in _placed(cells, rows):
            if cell not in self._code_of:
                label = _label_in(cell)
                self._check(label, line_number)
                self._code_of[cell] = len(self._firsts)
                self._firsts.append((line_number, label))

    def _check(self, label: str, line_number: int) -> None:
        if self.class_to_idx is None:
            self._check_is_a_name(label, line_number)
        elif label not in self.class_to_idx:
            problem = "is not in classes=."
            if not label.isascii():
                problem += f" {self._file.encoding_advice}"
            raise _error(self._file, line_number, label, problem)

    def _check_is_a_name(self, label: str, line_number: int) -> None:
        if not _NUMBER.fullmatch(label):
            _refuse_a_spoilt_label(self._file, line_number, label)
            return
        problem = "would mix names and numbers"
        if self._firsts:
            first_line, first = self._firsts[0]
            problem += f", as line {first_line} has {first[:80]!r}"
        raise _error(self._file, line_number, label, f"{problem}. {_AS_NAMES}")

    def _warn_of_twins(self) -> None:
        """Not an error: "a" and "A" are two classes of handwriting."""
        spellings: dict[str, str] = {}
        for line_number, label in self._firsts:
            twin = spellings.setdefault(normalize("NFKC", label).casefold().rstrip("."), label)
            if twin != label:
                error = _error(
                    self._file, line_number, label, f"looks like {twin[:80]!r}, but is another class."
                )
                warn(f"{error} If that is meant, list the classes in classes=.")
                return


def _placed(cells: list[str], rows: Sequence[Row]) -> Iterator[tuple[int, str]]:
    """Each of the `cells`, which come row after row, with the number of its line."""
    for position, cell in enumerate(cells):
        line_number, _, _ = rows[position * len(rows) // len(cells)]
        yield line_number, cell


def _label_in(cell: str) -> str:
    # Word processors and spreadsheets write a no-break space and a true minus sign.
    return bare(cell).replace("\xa0", " ").replace("\u2212", "-")


def _refuse_a_spoilt_label(file: TextFile, line_number: int, label: str) -> None:
    if not label:
        raise file.error(line_number, "it has no label, unlike the rest of the list")
    if is_undecoded(label):
        raise _error(file, line_number, label, f"cannot be decoded. {file.encoding_advice}")
    if IMAGE_THEN_MORE.search(label):
        problem = "is ambiguous: it holds an image's name. Add a missing closing quote, or pass columns=."
        raise _error(file, line_number, label, problem)
    if _MISSING.fullmatch(label):
        raise _error(file, line_number, label, f"looks like a missing value. {_AS_NAMES}")
    if _NEARLY_A_NUMBER.fullmatch(label):
        problem = "is ambiguous: write one number, like 3 or 0.5, or choose cells with columns=."
        raise _error(file, line_number, label, f"{problem} {_AS_NAMES}")


def _error(file: TextFile, line_number: int, label: str, problem: str) -> DataError:
    return file.error(line_number, f"the label {label[:80]!r} {problem}")
