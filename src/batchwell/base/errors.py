"""The exceptions and the warning that users catch."""

from __future__ import annotations

import re
import sys
import warnings
from types import FrameType
from typing import Any

_NOT_THE_USERS = ("batchwell.", "torch.utils.data.")
# Control characters, except white space, show that a text holds binary data. Bytes that are not UTF-8 show
# how far it reaches, but are no such sign themselves: a file's name may hold them.
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")
_NOT_TEXT = r"[\x00-\x08\x0e-\x1f\x7f\udc80-\udcff]"
_BINARY = re.compile(f"{_NOT_TEXT}(.*{_NOT_TEXT})?", re.DOTALL)
_PASSWORD = re.compile(r"(?<=://)([^\s/?#]*|[^\s/:]*:(?!\d*/)[^\s@]*)@")
_QUERY = re.compile(r"""(https?://[^\s?'"]*)\?[^\s'"]*[^\s'":,.]""", re.IGNORECASE)


class DataError(OSError):
    """A file that cannot be read as asked. The message names the file, the object in it and the cause."""

    __module__ = "batchwell"

    def __init__(self, *arguments: object) -> None:
        # Data ends up in a message when it is mistaken for a name, as a damaged image is for a path.
        super().__init__(*map(_without_secrets, map(_without_binary, arguments)))


class MissingFile(DataError, FileNotFoundError):
    """No file has this path. Code that was written for other libraries catches it too."""


class StorageUnavailable(DataError):
    """A server is down, refuses access or cannot be used. No sample is at fault, so `on_error` skips none."""

    __module__ = "batchwell"


class AccessRefused(StorageUnavailable):
    """The credentials are missing, wrong or expired. Some servers also answer so for a missing object."""


def is_outage(error: object) -> bool:
    """Whether `error` is a `StorageUnavailable`, or was raised while one was being handled."""
    seen = set()
    while isinstance(error, BaseException) and id(error) not in seen:
        if isinstance(error, StorageUnavailable):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


class WorkerCrashed(RuntimeError):
    """A worker died, and trying again did not help or was not possible.

    `index` is the sample that was running (None outside a sample), `signal` the `signal.Signals` that
    ended the worker (None if it exited), `stack` its Python stack, and `report` the path of a file for
    `batchwell replay`.
    """

    __module__ = "batchwell"

    def __init__(
        self,
        message: str,
        index: Any = None,
        signal: int | None = None,
        stack: str = "",
        report: str | None = None,
    ) -> None:
        super().__init__(message)
        self.index = index
        self.signal = signal
        self.stack = stack
        self.report = report


class WorkerHung(RuntimeError):
    """A worker stayed stuck on every attempt. `index`, `stack` and `report` are as in `WorkerCrashed`."""

    __module__ = "batchwell"

    def __init__(self, message: str, index: Any = None, stack: str = "", report: str | None = None) -> None:
        super().__init__(message)
        self.index = index
        self.stack = stack
        self.report = report


class BatchwellWarning(UserWarning):
    """The category of every warning that batchwell gives."""

    __module__ = "batchwell"


def warn(message: str) -> None:
    """A BatchwellWarning that points at the user's own line."""
    frame = sys._getframe()
    level = 1
    while frame.f_back is not None and not _is_the_users(frame):
        frame = frame.f_back
        level += 1
    warnings.warn(message, BatchwellWarning, stacklevel=level)


def _is_the_users(frame: FrameType) -> bool:
    return not frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS)


def _without_binary(message: object) -> object:
    if not isinstance(message, str) or not _CONTROL.search(message):
        return message
    return _BINARY.sub("<binary data>", message)


def _without_secrets(message: object) -> object:
    """A message may quote a line that holds a signed URL."""
    if not isinstance(message, str) or "://" not in message:
        return message
    return _QUERY.sub(r"\1?...", _PASSWORD.sub("", message))
