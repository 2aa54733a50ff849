"""The text of a list file, whatever its encoding and line ends."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Callable, Iterator

from batchwell.base.errors import DataError

MAX_LINE = 1 << 16  # characters
_BLOCK = 1 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Tried in turn on a line that is not UTF-8, until it names something that exists.
_LEGACY = ("cp1252", "mac_roman", "cp850", "cp1250", "cp1251", "gb18030", "cp932", "cp949", "big5")
_UNDECODED = re.compile("[\udc80-\udcff]")
_BINARY = re.compile("[\x00-\x08\x0e-\x19]")


def text_blocks(path: str, encoding: str | None) -> Iterator[tuple[int, str]]:
    """(number of its first line, text) for blocks of whole lines, each line ending in a plain newline.

    Without an `encoding` or a byte order mark, bytes that are not UTF-8 are kept as surrogates.
    """
    try:
        if not os.path.isfile(path):
            raise DataError(f"{path}: no such list file")
        with open(path, "rb") as raw:
            encoding = encoding or _wide_encoding(raw.read(4096))
        errors = "strict" if encoding else "surrogateescape"
        number = 1
        with open(path, encoding=encoding or "utf-8", errors=errors) as file:
            while block := file.read(_BLOCK):
                rest = file.readline(MAX_LINE)
                if len(rest) == MAX_LINE or "\0" in block or _BINARY.search(block, 0, 4096):
                    raise DataError(f"{path}: not a text file with one sample per line")
                # Marks also turn up within files that were joined; Ctrl-Z ends those from DOS.
                block = (block + rest).replace("\ufeff", "").removesuffix("\x1a")
                yield number, block if block.endswith("\n") else block + "\n"
                number += block.count("\n")
    except UnicodeError as error:
        raise DataError(
            f"{path}: not valid {encoding} ({error}). Name its encoding with encoding=."
        ) from None
    except DataError:
        raise
    except OSError as error:
        raise DataError(f"{path}: cannot be read: {error.strerror}") from None


def is_undecoded(text: str) -> bool:
    return not text.isascii() and _UNDECODED.search(text) is not None


def legacy_reading(text: str, fits: Callable[[str], bool]) -> str | None:
    """The first spelling of `text`, which was not UTF-8, that `fits`. The bytes as they are come first."""
    raw = text.encode("utf-8", "surrogateescape")
    spellings = (text, *(raw.decode(encoding, "replace") for encoding in _LEGACY))
    return next(filter(fits, spellings), None)


def _wide_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 4 and min(even, odd) <= len(start) // 64:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
