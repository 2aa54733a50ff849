"""The exceptions and the warning that users catch."""

from __future__ import annotations

import sys
import warnings
from typing import Any

_NOT_THE_USERS = ("batchwell.", "torch.utils.data.")


class DataError(OSError):
    """A file that cannot be read as asked. The message names the file, the object in it and the cause."""

    __module__ = "batchwell"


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
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, BatchwellWarning, stacklevel=level)
