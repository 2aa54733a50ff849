"""The progress bar that is shown while files are indexed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def with_progress(
    items: Iterable[Item], description: str, unit: str, total: int | None = None
) -> Iterable[Item]:
    """`items`, with a bar that appears after a second, and only on a terminal."""
    return tqdm(items, description, total, unit=unit, delay=1, leave=False, disable=None)  # type: ignore[no-any-return]
