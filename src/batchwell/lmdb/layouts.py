"""Which records of an LMDB are samples, and in what order, under the common conversion scripts."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.base.errors import DataError, warn
from batchwell.lmdb.tree import Entries, Integers, Tree, gathered
from batchwell.memory.flat_arrays import FlatArray, StringTable

_METADATA = (b"__keys__", b"__len__", b"num-samples")
_METADATA_BESIDE_NUMBERS = (b"length", b"len", b"keys", b"num_samples", b"size")
_FEW = 16  # unknown keys beside numbered records
_HEXADECIMAL = re.compile(rb"[0-9a-fA-F]+")
_LONGEST_NUMBER = 18  # digits; all such numbers fit an int64
_KEYS_AT_ONCE = 1 << 18

# The layouts, in the words of `Records.layout`.
_IMAGES_AND_LABELS = "image-N and label-N"
_NUMBERS = "numbers, in numeric order"
_NAMES = "names, in key order"
AS_GIVEN = "as given"

MISSING = -1

Mask = npt.NDArray[np.bool_]


@dataclass(frozen=True, slots=True)
class Index:
    """Each sample's key, and where its value lies in the file."""

    keys: StringTable
    offsets: FlatArray
    sizes: FlatArray
    layout: str


def index_samples(tree: Tree) -> Index:
    """The records of `tree` that are samples, in their order."""
    path = tree.file.path
    if not tree.count:
        raise DataError(f"{path} holds no records")
    entries = Entries.joined(list(tree.scan()))
    keys = _Keys(entries.keys, entries.key_sizes)
    if entries.is_subtree.any():
        databases = np.flatnonzero(entries.is_subtree)[:10]
        names = [keys[row].removesuffix(b"\0").decode(errors="replace") for row in databases]
        raise DataError(f"{path} holds named databases: {names}. Choose one with database=.")
    rows, layout = _sample_rows(keys, path)
    if not len(rows):
        raise DataError(f"{path} holds only metadata, and no samples")
    _check_count(tree, len(rows), layout)
    offsets = FlatArray([entries.offsets[rows]], np.int64)
    sizes = FlatArray([entries.sizes[rows]], np.uint32)
    return Index(keys.table(rows), offsets, sizes, layout)


def index_keys(tree: Tree, keys: StringTable) -> Index:
    """The records with these keys, found in one scan. One that does not exist has the offset `MISSING`."""
    places = {keys[sample]: (MISSING, 0) for sample in range(len(keys))}
    for entries in tree.scan():
        stored = _Keys(entries.keys, entries.key_sizes)
        for row in np.flatnonzero(~entries.is_subtree).tolist():
            if (key := stored[row]) in places:
                places[key] = entries.offsets.item(row), entries.sizes.item(row)
    offsets, sizes = (
        np.array([places[keys[sample]] for sample in range(len(keys))], np.int64).reshape(-1, 2).T
    )
    return Index(keys, FlatArray([offsets], np.int64), FlatArray([sizes], np.uint32), AS_GIVEN)


def _sample_rows(keys: _Keys, path: str) -> tuple[Integers, str]:
    """The positions of the samples among `keys`, and the layout."""
    if keys.among((b"num-samples",)).any():
        images = np.flatnonzero(keys.starting(b"image-"))
        if len(images):
            return images, _IMAGES_AND_LABELS

    is_metadata = keys.among(_METADATA)
    numbers = keys.numbers()
    numbered = np.flatnonzero(numbers >= 0)
    numbered = numbered[np.argsort(numbers[numbered], kind="stable")]
    is_known = (numbers >= 0) | is_metadata | keys.among(_METADATA_BESIDE_NUMBERS)
    others = np.flatnonzero(~is_known)
    if len(numbered) and not len(others):
        return numbered, _NUMBERS
    if _is_unbroken(numbers[numbered]) and _are_strays(others, numbered, keys):
        names = ", ".join(repr(keys[row]).removeprefix("b") for row in others)
        warn(
            f"{path}: its {len(numbered):,} numbered records are the samples, and these keys are left out: "
            f"{names}. To choose the samples yourself, pass keys=."
        )
        return numbered, _NUMBERS
    is_length = keys.among((b"length",))
    if is_length.any() and (keys.starting_with_a_digit() | is_metadata | is_length).all():  # "256-00000"
        is_metadata |= is_length
    return np.flatnonzero(~is_metadata), _NAMES


def _is_unbroken(sorted_numbers: Integers) -> bool:
    return bool((np.diff(sorted_numbers) == 1).all())


def _are_strays(others: Integers, numbered: Integers, keys: _Keys) -> bool:
    """Whether the `others` are too few and too unlike the numbered keys to be samples."""
    if len(others) > _FEW or len(others) >= len(numbered):
        return False
    # Counting in hexadecimal also gives an unbroken run of decimal numbers, with "a" to "f" beside it.
    as_short_as_numbers = others[keys.sizes[others] <= keys.sizes[numbered].max()]
    return not any(_HEXADECIMAL.fullmatch(keys[row]) for row in as_short_as_numbers)


def _check_count(tree: Tree, count: int, layout: str) -> None:
    """Warn if the database states another number of samples."""
    count_keys = [b"num-samples", b"__len__"]
    if layout != _NAMES:  # among names, this one is a sample like any other
        count_keys.append(b"length")
    for key in count_keys:
        stated = _number_under(tree, key)
        if stated not in (None, count):
            warn(
                f"{tree.file.path}: its {key.decode()} is {stated:,}, but {count:,} records look like "
                "samples, and all of those are used. To choose others, pass keys=."
            )


def _number_under(tree: Tree, key: bytes) -> int | None:
    """The value of `key`, if it is decimal digits. A pickled number is not read."""
    place = tree.find(key)
    if place is None:
        return None
    offset, size = place
    if size > _LONGEST_NUMBER:
        return None
    value = tree.file.read(offset, size)
    if not value.isdigit():
        return None
    return int(value)


class _Keys:
    """Questions about millions of keys at once. A row is a key's position among them."""

    def __init__(self, joined: npt.NDArray[np.uint8], sizes: Integers) -> None:
        self.joined = joined
        self.sizes = sizes
        self.starts = sizes.cumsum() - sizes

    def __getitem__(self, row: int | np.integer[Any]) -> bytes:
        start = self.starts[row]
        return self.joined[start : start + self.sizes[row]].tobytes()

    def table(self, rows: Integers) -> StringTable:
        """The keys in `rows`. Gathering takes eight bytes for each of theirs, so it goes in parts."""
        blocks = []
        for part in np.split(rows, range(_KEYS_AT_ONCE, len(rows), _KEYS_AT_ONCE)):
            sizes = self.sizes[part]
            blocks.append((gathered(self.joined, self.starts[part], sizes), sizes))
        return StringTable(blocks)

    def starting(self, prefix: bytes) -> Mask:
        """Which keys start with `prefix`."""
        return self._starting(prefix, candidates=self.sizes >= len(prefix))

    def starting_with_a_digit(self) -> Mask:
        """Which keys start with 0 to 9."""
        mask = np.zeros(len(self.sizes), bool)
        for digit in range(10):
            mask |= self.starting(b"%d" % digit)
        return mask

    def among(self, names: tuple[bytes, ...]) -> Mask:
        """Which keys are one of `names`."""
        mask = np.zeros(len(self.sizes), bool)
        for name in names:
            mask |= self._starting(name, candidates=self.sizes == len(name))
        return mask

    def numbers(self) -> Integers:
        """Each key as a decimal number, or -1."""
        numbers = np.where((self.sizes > 0) & (self.sizes <= _LONGEST_NUMBER), 0, -1)
        rows = np.flatnonzero(numbers == 0)
        for position in range(_LONGEST_NUMBER):
            rows = rows[self.sizes[rows] > position]
            # Bytes below "0" wrap around, so all that are no digit come out as 10 or more.
            digits = self.joined[self.starts[rows] + position] - np.uint8(ord("0"))
            numbers[rows] = np.where(digits < 10, numbers[rows] * 10 + digits, -1)
            rows = rows[digits < 10]
        return numbers

    def _starting(self, prefix: bytes, candidates: Mask) -> Mask:
        rows = np.flatnonzero(candidates)
        for position, byte in enumerate(prefix):
            rows = rows[self.joined[self.starts[rows] + position] == byte]
        mask = np.zeros(len(self.sizes), bool)
        mask[rows] = True
        return mask
