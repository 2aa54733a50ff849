"""Which records of an LMDB are samples, and in what order, under the common conversion scripts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from batchwell.base.errors import DataError, warn
from batchwell.lmdb.tree import Entries, Integers, Tree, gathered
from batchwell.memory.flat_arrays import FlatArray, StringTable

_COUNT_KEYS = (b"num-samples", b"__len__", b"length")
_METADATA = (b"__keys__", b"__len__", b"num-samples")
_METADATA_BESIDE_NUMBERS = (b"length", b"len", b"keys", b"num_samples", b"size")
_LONGEST_NUMBER = 18
_KEYS_AT_ONCE = 1 << 18

Mask = npt.NDArray[np.bool_]


@dataclass(frozen=True, slots=True)
class Index:
    keys: StringTable
    offsets: FlatArray
    sizes: FlatArray
    layout: str


def index_samples(tree: Tree) -> Index:
    blocks = list(tree.scan())
    if not blocks:
        raise DataError(f"{tree.file.path} holds no records")
    entries = Entries(
        *(np.concatenate([getattr(block, name) for block in blocks]) for name in Entries.__slots__)
    )
    del blocks
    keys = _Keys(entries.keys, entries.key_sizes)
    if entries.is_subtree.any():
        names = [keys.text(row) for row in np.flatnonzero(entries.is_subtree)[:10]]
        raise DataError(f"{tree.file.path} holds named databases: {names}. Choose one with database=.")
    rows, layout = _sample_rows(keys)
    if not len(rows):
        raise DataError(f"{tree.file.path} holds only metadata, and no samples")
    _check_count(tree, len(rows), layout)
    parts = np.split(rows, range(_KEYS_AT_ONCE, len(rows), _KEYS_AT_ONCE))
    table = StringTable(
        [(gathered(keys.joined, keys.starts[part], keys.sizes[part]), keys.sizes[part]) for part in parts]
    )
    return Index(
        table,
        FlatArray([entries.offsets[rows]], np.int64),
        FlatArray([entries.sizes[rows]], np.uint32),
        layout,
    )


def _sample_rows(keys: _Keys) -> tuple[Integers, str]:
    if keys.among((b"num-samples",)).any() and (images := keys.starting(b"image-")).any():
        return np.flatnonzero(images), "image-N and label-N"
    is_sample = ~keys.among(_METADATA)
    numbers = keys.numbers()
    is_number = numbers >= 0
    if is_number.any() and (is_number | ~is_sample | keys.among(_METADATA_BESIDE_NUMBERS)).all():
        rows = np.flatnonzero(is_number)
        return rows[np.argsort(numbers[rows], kind="stable")], "numbers, in numeric order"
    return np.flatnonzero(is_sample), "names, in key order"


def _check_count(tree: Tree, count: int, layout: str) -> None:
    for key in _COUNT_KEYS[: 2 if layout.startswith("names") else 3]:
        place = tree.find(key)
        stated = tree.file.read(*place) if place and place[1] <= _LONGEST_NUMBER else b""
        if stated.isdigit() and int(stated) != count:
            warn(
                f"{tree.file.path}: its {key.decode()} is {int(stated):,}, but {count:,} records look like "
                "samples, and all of those are used. To choose others, pass keys=."
            )


class _Keys:
    """Questions about millions of keys at once."""

    def __init__(self, joined: npt.NDArray[np.uint8], sizes: Integers) -> None:
        self.joined = joined
        self.sizes = sizes
        self.starts = sizes.cumsum() - sizes

    def text(self, row: int) -> str:
        return self.joined[self.starts[row] :][: self.sizes[row]].tobytes().decode(errors="replace")

    def starting(self, prefix: bytes, candidates: Mask | None = None) -> Mask:
        rows = np.flatnonzero(self.sizes >= len(prefix) if candidates is None else candidates)
        for position, byte in enumerate(prefix):
            rows = rows[self.joined[self.starts[rows] + position] == byte]
        mask = np.zeros(len(self.sizes), bool)
        mask[rows] = True
        return mask

    def among(self, names: tuple[bytes, ...]) -> Mask:
        return np.logical_or.reduce([self.starting(name, self.sizes == len(name)) for name in names])  # type: ignore[no-any-return]

    def numbers(self) -> Integers:
        """Each key as a decimal number, or -1."""
        numbers = np.where((self.sizes > 0) & (self.sizes <= _LONGEST_NUMBER), 0, -1)
        rows = np.flatnonzero(numbers == 0)
        for position in range(_LONGEST_NUMBER):
            rows = rows[self.sizes[rows] > position]
            digits = self.joined[self.starts[rows] + position] - np.uint8(ord("0"))
            numbers[rows] = np.where(digits < 10, numbers[rows] * 10 + digits, -1)
            rows = rows[digits < 10]
        return numbers
