"""The label column of a list file: integers, floats or class names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any
from unicodedata import normalize

import numpy as np
import numpy.typing as npt

from batchwell.base.errors import DataError, warn
from batchwell.lists.text import is_undecoded
from batchwell.memory.flat_arrays import FlatArray

NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_INTEGER = re.compile(r"[-+]?\d+", re.ASCII)
_GROUPED = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_MISSING = re.compile(r"(nan|[-+]?inf|na|n/a|null|#.*[!?a]|[-?])?", re.IGNORECASE)
# Not one number, and no class name either: "0,5", "1 2", "12%", "3 # checked".
_NEARLY_A_NUMBER = re.compile(r"[-+(\[$€£']*\s*\d[\d\s.,;'%)\]$€£-]*(#.*)?")


def class_numbers(classes: Iterable[str]) -> dict[str, int]:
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


class LabelColumn:
    """Gathers labels block by block. Only distinct labels are looked at, so a line costs one look-up."""

    def __init__(self, path: str, classes: Iterable[str] | None, points_may_group: bool) -> None:
        """`points_may_group` is for lists from where "1.200" can mean 1200."""
        self._path = path
        self._points_may_group = points_may_group
        self._classes = None if classes is None else class_numbers(classes)
        self._codes: dict[str, int] = {}
        self._first_lines: list[int] = []
        self._blocks: list[npt.NDArray[np.int64]] = []

    def add(self, labels: Sequence[str], lines: Sequence[int]) -> None:
        if fresh := set(labels).difference(self._codes):
            for label, line in zip(labels, lines, strict=True):
                if label in fresh and label not in self._codes:
                    self._codes[label] = len(self._codes)
                    self._first_lines.append(line)
        self._blocks.append(np.fromiter(map(self._codes.__getitem__, labels), np.int64, len(labels)))

    def finish(self) -> tuple[FlatArray, dict[str, int] | None]:
        """Every line's label, and the numbers of the classes if the labels are names."""
        classes = self._classes
        if classes is None:
            self._refuse_doubtful_labels()
            if not NUMBER.fullmatch(next(iter(self._codes))):
                classes = class_numbers(sorted(self._codes))
                self._warn_of_twins()
        values: npt.NDArray[Any]
        if classes is not None:
            for label in self._codes:
                if label not in classes:
                    raise self._error(label, "is not in classes=")
            values = np.array([classes[label] for label in self._codes], np.int64)
        elif all(map(_INTEGER.fullmatch, self._codes)):
            values = np.array(list(map(int, self._codes)), np.int64)
        else:
            values = np.array(list(map(float, self._codes)))
        return FlatArray([values[block] for block in self._blocks], values.dtype), classes

    def _refuse_doubtful_labels(self) -> None:
        first = next(iter(self._codes))
        as_names = "If the labels are class names, list them in classes=."
        grouped = [label for label in self._codes if not _INTEGER.fullmatch(label)]
        if (
            self._points_may_group
            and 0 < len(grouped) < len(self._codes)
            and all(map(_GROUPED.fullmatch, grouped))
        ):
            raise self._error(grouped[0], "is ambiguous among integers: is the point a thousands separator?")
        for label in self._codes:
            is_number = NUMBER.fullmatch(label) is not None
            if is_undecoded(label):
                raise self._error(label, "is not UTF-8. Name the list's encoding with encoding=.")
            if _MISSING.fullmatch(label):
                raise self._error(label, f"looks like a missing value. {as_names}")
            if not is_number and _NEARLY_A_NUMBER.fullmatch(label):
                raise self._error(label, f"is ambiguous: write one plain number, like 3 or 0.5. {as_names}")
            if is_number != (NUMBER.fullmatch(first) is not None):
                raise self._error(
                    label, f"and {first!r} on line {self._first_lines[0]} mix names and numbers. {as_names}"
                )
            limit = 2**63 if _INTEGER.fullmatch(label) else np.inf
            if is_number and (len(label) > 400 or abs(float(label)) >= limit):
                raise self._error(label, "is too large")

    def _warn_of_twins(self) -> None:
        """Not an error: "a" and "A" are two classes of handwriting."""
        spellings: dict[str, str] = {}
        for label in self._codes:
            twin = spellings.setdefault(normalize("NFKC", label).casefold().rstrip("."), label)
            if twin != label:
                error = self._error(label, f"looks like {twin[:80]!r}, but is another class.")
                warn(f"{error} If that is meant, list the classes in classes=.")
                return

    def _error(self, label: str, problem: str) -> DataError:
        line = self._first_lines[self._codes[label]]
        return DataError(f"{self._path}, line {line}: the label {label[:80]!r} {problem}")
