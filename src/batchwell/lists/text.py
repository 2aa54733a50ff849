"""The lines of a list file as text."""

from __future__ import annotations

import codecs
import io
import itertools
import os
from collections.abc import Iterator
from typing import BinaryIO

from batchwell.base.errors import DataError

MAX_LINE = 1 << 16  # characters
_BLOCK = 1 << 20  # characters
_EXAMINED = 1 << 27  # bytes from which the encoding is detected
_USUAL_LEGACY = "cp1252"
_DETECTED = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(_USUAL_LEGACY, "mac-roman", "cp850", "cp1250", "cp1251", "cp932", "cp949", "gb18030"),
)
# Names of files are little text, so chardet often ranks another encoding just above a true Windows-1252.
_CLEAR_LEAD = 0.02  # in its confidence

Line = tuple[int, str]
"""A line's number, counted from 1, and its text without the line end."""
Row = tuple[int, str, list[str]]
"""The number of a row's first line, that line, and the row's cells."""


class TextFile:
    """A list file and its encoding, given or detected. One that is not on disk comes with its `content`."""

    def __init__(self, path: str, encoding: str | None, content: bytes | None = None) -> None:
        if content is None and not os.path.isfile(path):
            raise DataError(f"{path}: no such list file")
        self.path = path
        self._content = content
        self.encoding = codecs.lookup(encoding or self._detected_encoding()).name
        self.is_legacy = not self.encoding.startswith(("utf", "ascii"))
        # Nearly any bytes are valid in a legacy encoding, so detecting one proves little.
        self.is_guess = self.is_legacy and not encoding

    def lines(self) -> Iterator[Line]:
        """Every line. Bytes that the encoding does not allow are kept as surrogates."""
        return enumerate(itertools.chain.from_iterable(self._blocks()), 1)

    def error(self, line_number: int, problem: str) -> DataError:
        """The error to raise for a problem on one line."""
        return DataError(f"{self.path}, line {line_number}: {problem}")

    @property
    def encoding_advice(self) -> str:
        """What to add to a message that the wrong encoding may have caused."""
        return (
            f"The list was read as {self.encoding}; if it is in another encoding, name that with encoding=."
        )

    def _open(self) -> BinaryIO:
        if self._content is None:
            return open(self.path, "rb")
        return io.BytesIO(self._content)

    def _detected_encoding(self) -> str:
        import chardet

        try:
            with self._open() as file:
                data = file.read(_EXAMINED)
        except OSError as error:
            raise self._unreadable(error) from None
        ranking = chardet.detect_all(
            data, ignore_threshold=True, max_bytes=_EXAMINED, include_encodings=_DETECTED, compat_names=False
        )
        confidence = {result["encoding"]: result["confidence"] for result in ranking}
        best = ranking[0]["encoding"]
        if best is None:
            raise DataError(f"{self.path}: not a text file. If it is one, name its encoding with encoding=.")
        if _USUAL_LEGACY in confidence and confidence[best] < confidence[_USUAL_LEGACY] + _CLEAR_LEAD:
            return _USUAL_LEGACY
        return best

    def _blocks(self) -> Iterator[list[str]]:
        lines_before = 0
        for text in self._texts():
            # Byte order marks turn up within files that were joined, and Ctrl-Z ends those from DOS.
            text = text.replace("\ufeff", "").removesuffix("\x1a")
            if "\0" in text:
                raise DataError(f"{self.path}: not a text file. {self.encoding_advice}")
            lines = text.removesuffix("\n").split("\n")
            longest = max(lines, key=len)
            if len(longest) > MAX_LINE:
                raise self.error(
                    lines_before + lines.index(longest) + 1, f"longer than {MAX_LINE:,} characters"
                )
            lines_before += len(lines)
            yield lines

    def _texts(self) -> Iterator[str]:
        """The text in pieces that end where a line does."""
        try:
            with io.TextIOWrapper(self._open(), self.encoding, "surrogateescape") as file:
                while text := file.read(_BLOCK):
                    yield text + file.readline(MAX_LINE + 1)
        except UnicodeError as error:
            raise DataError(f"{self.path}: {error}. {self.encoding_advice}") from None
        except OSError as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: OSError) -> DataError:
        return DataError(f"{self.path}: cannot be read: {error.strerror}")


def is_undecoded(text: str) -> bool:
    """Whether `text` holds bytes that its encoding does not allow."""
    return any("\udc80" <= character <= "\udcff" for character in text)
