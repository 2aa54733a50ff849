"""What `state_dict` does not tell of a stream from Hugging Face's `datasets`."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset

_MODULE = "datasets.iterable_dataset"
_MOST_SOURCES = 10_000  # a longer list holds file names or samples


def is_bare(stream: object) -> bool:
    """Whether its state is the library's own. Each pass of such a stream begins afresh."""
    library = sys.modules.get(_MODULE)
    if library is None:
        return False
    return getattr(type(stream), "state_dict", None) is library.IterableDataset.state_dict


def has_shuffle_buffer(stream: object) -> bool:
    """Its state leaves that out, and a rarely chosen source may show the loss only much later."""
    return any(type(part).__name__ == "BufferShuffledExamplesIterable" for part in _parts_of(stream))


def prepare_unloading(stream: object) -> Callable[[], None]:
    """A function that takes back all later calls of `load_state_dict`, in `stream` and in those within it.

    Loading the earlier state would not do: it describes all shards, and a worker would take it for its own.
    """
    before = [(part, part._starting_state_dict) for part in _parts_of(stream) if is_bare(part)]
    return functools.partial(_put_back, before)


def _put_back(states: list[tuple[Any, Any]]) -> None:
    for stream, state in states:
        stream._starting_state_dict = state


def _parts_of(stream: object) -> list[Any]:
    """The stream, the streams that it holds, and the library's steps within them."""
    if _MODULE not in sys.modules:
        return []
    parts, waiting = {}, [stream]
    while waiting:
        part = waiting.pop()
        if id(part) in parts:
            continue
        parts[id(part)] = part
        for value in vars(part).values():
            waiting += filter(_is_part, _candidates_in(value))
    return list(parts.values())


def _candidates_in(value: object) -> list[Any]:
    if isinstance(value, dict):
        value = list(itertools.islice(value.values(), _MOST_SOURCES))
    if isinstance(value, list | tuple):
        return list(value[:_MOST_SOURCES])
    return [value]


def _is_part(value: object) -> bool:
    return isinstance(value, IterableDataset) or (
        type(value).__module__ == _MODULE and hasattr(value, "__dict__")
    )
