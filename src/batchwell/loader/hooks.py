"""Lets the layers above learn of new loaders, without this layer importing them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

listeners: list[Callable[[Any], None]] = []


def loader_made(loader: Any) -> None:
    """Tell every listener."""
    for listener in listeners:
        listener(loader)
