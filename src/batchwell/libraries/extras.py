"""Importing an optional library, with the line that installs it when it is missing."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, which comes with `pip install "batchwell[extra]"`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(
            f'This part of batchwell needs {error.name}. Install it with: pip install "batchwell[{extra}]"',
            name=error.name,
        ) from None
