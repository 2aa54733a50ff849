"""The names in a list file, and the files or keys that they stand for."""

from __future__ import annotations

import array
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from unicodedata import normalize

import numpy as np

from batchwell.lists.text import Row, TextFile, is_undecoded
from batchwell.memory.flat_arrays import StringTable

IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2"),
)
IMAGE_ENDING = r"\.(?i:" + "|".join(ending.removeprefix(".") for ending in IMAGE_EXTENSIONS) + ")"
_LIKE_A_PATH = re.compile(r"\w\.[a-z]\w{1,4}\b|\w[/\\]\w", re.IGNORECASE)
_DELIMITER = re.compile(r"[\s,;|]")
IMAGE_THEN_MORE = re.compile(IMAGE_ENDING + r"[\s,;|\"']")
_AFTER_AN_IMAGE = re.compile(IMAGE_ENDING + r"([\s,;|\"'\0])")
_DELIMITER_OR_QUOTE = re.compile(r"[\s,;|\"']")
_ONE_WORD_WITH_ENDING = re.compile(r"[^\s,;|]+\.[A-Za-z]\w+")
# Once this many accented names were found as written, the rest are taken so without a look-up each.
_ENOUGH_FOUND = 1000


@dataclass(frozen=True, slots=True)
class Store:
    """What a list's names refer to: the files under a folder, or the keys of a database."""

    encode: Callable[[str], bytes]
    """A name as the source keeps it."""
    holds: Callable[[str], bool]
    """Whether a name exists, exactly as it is spelled."""

    def spelling(self, name: str) -> str | None:
        """The way to write `name` under which it exists. Systems differ in slashes and in accents."""
        slashed = name.replace("\\", "/")
        spellings = [name, slashed]
        spellings += [normalize(form, text) for text in (name, slashed) for form in ("NFC", "NFD")]
        for spelling in dict.fromkeys(spellings):
            if spelling and self.holds(spelling):
                return spelling
        return None

    def __contains__(self, name: str) -> bool:
        return self.spelling(name) is not None


class Names:
    """Gathers the name of each row. Only unusual names are looked up, as a look-up may cross a network."""

    def __init__(self, file: TextFile, store: Store, are_images: bool) -> None:
        self._file = file
        self._store = store
        self._are_images = are_images
        self._bytes = bytearray()
        self._lengths = array.array("q")
        self._first_missing_accented: tuple[int, str] | None = None
        self._found_as_written = 0
        self._found_respelled = 0

    @property
    def confirm_the_encoding(self) -> bool:
        """Whether a name beyond ASCII exists, which it would not if the list were decoded wrongly."""
        return self._found_as_written + self._found_respelled > 0

    def extend(self, names: list[str], rows: Sequence[Row]) -> None:
        """Add the name that was cut from each of `rows`."""
        if not names:
            return
        names = list(map(str.strip, names))
        if not self._are_plain(names):
            names = [self._examined(name, row) for name, row in zip(names, rows, strict=True)]
        # One call for all is quicker, and no text holds a NUL.
        encoded = self._store.encode("\0".join(names)).split(b"\0")
        self._bytes += b"".join(encoded)
        self._lengths.fromlist(list(map(len, encoded)))

    def finish(self) -> StringTable:
        """All names, encoded as the store has them."""
        if self._first_missing_accented and self._file.is_legacy and not self.confirm_the_encoding:
            raise self._wrong_encoding(*self._first_missing_accented)
        table = StringTable([(np.frombuffer(self._bytes, np.uint8), np.frombuffer(self._lengths, np.int64))])
        del self._bytes, self._lengths
        return table

    def _are_plain(self, names: list[str]) -> bool:
        """Whether `_examined` would pass all `names` as they are. Asking of many at once is quicker."""
        text = "\0".join(names) + "\0"
        if "\\" in text:
            return False
        if not text.isascii() and not self._is_trusted("".join(names)):
            return False
        if self._are_images:
            return _AFTER_AN_IMAGE.findall(text) == ["\0"] * len(names)
        return all(names) and not _DELIMITER_OR_QUOTE.search(text)

    def _examined(self, cell: str, row: Row) -> str:
        line_number, line, _ = row
        name = bare(cell)
        self._check_cut(name, line_number, line)
        return self._as_stored(name, line_number)

    def _check_cut(self, name: str, line_number: int, line: str) -> None:
        """Refuse what may be no name at all: part of one, one with its label, or a row of totals."""
        if not name:
            raise self._file.error(line_number, f"{line[:200]!r} has no name")
        if is_image(name) and not IMAGE_THEN_MORE.search(name):
            return
        if _ONE_WORD_WITH_ENDING.fullmatch(name):
            return
        if not self._are_images and not _DELIMITER.search(name):
            return
        is_path = _LIKE_A_PATH.search(name) and not _DELIMITER.search(name)
        if name != bare(line) and line in self._store:
            problem = "all of it is a name that exists, and then it has no label"
        elif not is_path and name not in self._store:
            problem = f"read like the other lines, it names {name[:200]!r}, which does not exist"
        else:
            return
        advice = "Quote the name, or pass delimiter=."
        if not line.isascii():
            advice += f" {self._file.encoding_advice}"
        raise self._file.error(line_number, f"{line[:200]!r} is ambiguous: {problem}. {advice}")

    def _as_stored(self, name: str, line_number: int) -> str:
        if name.isascii():
            if "\\" in name:
                return self._store.spelling(name) or name
            return name
        if self._is_trusted(name):
            return name
        spelling = self._store.spelling(name)
        if spelling == name:
            self._found_as_written += 1
        elif spelling is not None:
            self._found_respelled += 1
        elif self._file.is_guess or is_undecoded(name):
            raise self._wrong_encoding(line_number, name)
        elif self._first_missing_accented is None:
            self._first_missing_accented = line_number, name
        return spelling or name

    def _is_trusted(self, name: str) -> bool:
        if self._found_respelled or self._found_as_written < _ENOUGH_FOUND:
            return False
        return name.isprintable() and "\\" not in name

    def _wrong_encoding(self, line_number: int, name: str) -> Exception:
        return self._file.error(line_number, f"{name[:200]!r} does not exist. {self._file.encoding_advice}")


def is_image(name: str) -> bool:
    """Whether `name` ends as the name of an image does."""
    return name.lower().endswith(IMAGE_EXTENSIONS)


def bare(cell: str) -> str:
    """`cell` without the spaces and quotes around it."""
    cell = cell.strip()
    if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "\"'":
        return cell[1:-1]
    return cell
