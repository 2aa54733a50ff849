"""The epoch that a stream keeps for its `set_epoch`, and whether it is the user who sets it.

The user's call shows only in its effect. So a stream in which no epoch can be found is left to the user.
"""

from __future__ import annotations

import inspect
import numbers
import re
import weakref
from typing import Any

import torch

_EPOCH_NAME = re.compile(r"_*(cur_|current_|shared_)?epoch(_(count|id|idx|index|num|number))?")
_MOST_LAYERS = 4

_left_by_us: dict[int, list[int]] = {}
"""By the id of a stream, which several loaders may share: its epochs as we last saw them."""


def watch(stream: Any) -> None:
    """Note a stream's epoch, to tell later whether the user sets it."""
    if id(stream) in _left_by_us:
        return
    epochs = epochs_in(stream)
    if epochs and max(epochs) <= 0:  # otherwise the user has set it already
        _left_by_us[id(stream)] = epochs
        weakref.finalize(stream, _left_by_us.pop, id(stream))


def is_ours_to_set(stream: Any) -> bool:
    """Whether nobody else has changed its epoch since we last did."""
    watch(stream)
    return _left_by_us.get(id(stream)) == epochs_in(stream)


def set_by_us(stream: Any, epoch: int) -> None:
    """Call its `set_epoch`, and remember that it was we who did."""
    stream.set_epoch(epoch)
    _left_by_us[id(stream)] = epochs_in(stream)


def epochs_in(stream: Any, layers: int = _MOST_LAYERS) -> list[int]:
    """Its own, and those of the streams that it wraps. A stream without `set_epoch` has none."""
    if not layers or not _has_set_epoch(stream):
        return []
    names = filter(_EPOCH_NAME.fullmatch, dir(stream))
    values = [_unshared(inspect.getattr_static(stream, name, None)) for name in names]
    epochs = [int(value) for value in values if isinstance(value, numbers.Integral)]
    for inner in _held_by(stream):
        epochs += epochs_in(inner, layers - 1)
    return epochs


def _has_set_epoch(stream: Any) -> bool:
    return callable(inspect.getattr_static(stream, "set_epoch", None))


def _held_by(stream: Any) -> list[Any]:
    held: list[Any] = []
    for value in getattr(stream, "__dict__", {}).values():
        is_list_of_streams = type(value) in (list, tuple) and value and _has_set_epoch(value[0])
        held += value if is_list_of_streams else [value]
    return held


def _unshared(value: Any) -> Any:
    """Streams share their epoch with workers in a tensor or a `multiprocessing.Value`."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return int(value.item())
    return getattr(value, "value", value)
