"""The state that a user's sampler or dataset keeps itself, behind `state_dict` and `load_state_dict`."""

from __future__ import annotations

import inspect
import pickle
from typing import Any, NamedTuple

import torch

from batchwell.memory.containers import pickle_compactly
from batchwell.order.fingerprint import fingerprint_of


class OwnState(NamedTuple):
    """Of a sampler or a stream. The states are pickled, so that nothing can change them later."""

    holder: bytes | None = None
    iterator: bytes | None = None
    generators: tuple[str, ...] = ()
    """Of the random generators among its attributes."""

    def matches(self, other: OwnState) -> bool:
        return is_same(self.holder, other.holder) and is_same(self.iterator, other.iterator)


class CopyState(NamedTuple):
    """Of one worker's copy of a map-style dataset."""

    state: bytes | None = None
    batches_since: tuple[tuple[Any, ...], ...] = ()
    """The key, positions and indices of those that it has read since `state` was taken."""


def is_stateful(holder: Any) -> bool:
    """Whether it has both methods, in the form that torchdata calls."""
    if not all(callable(getattr(holder, name, None)) for name in ("state_dict", "load_state_dict")):
        return False
    if isinstance(holder, torch.nn.Module) and type(holder).state_dict is torch.nn.Module.state_dict:
        return False  # those are weights
    try:
        inspect.signature(holder.state_dict).bind()
    except TypeError:  # it wants figures from a loader of its own kind
        return False
    return True


def ask(holder: Any) -> bytes:
    """Its `state_dict()`, pickled."""
    return pickle_compactly(holder.state_dict())


def ask_if_ready(holder: Any) -> bytes | None:
    """Before its first item, when an object may have no state yet. A real fault shows at a later `ask`."""
    try:
        return ask(holder) if is_stateful(holder) else None
    except Exception:
        return None


def notice_of_failure(holder: Any, error: Exception) -> str:
    """A warning and not an error, since a program that never resumes has no need of the state."""
    return (
        f"Saving {type(holder).__name__}.state_dict() failed with {error!r}. The loader's state leaves it "
        "out, so a resume or a new worker goes on without it."
    )


def give(holder: Any, state: bytes | None) -> None:
    """Load what `ask` gave. None loads nothing."""
    if state is not None and is_stateful(holder):
        holder.load_state_dict(pickle.loads(state))  # our own pickle, made by `ask`


def is_same(one: bytes | None, other: bytes | None) -> bool:
    """Equal values need not have equal pickles."""
    if one is None or other is None or one == other:
        return one == other
    return fingerprint_of(pickle.loads(one)) == fingerprint_of(pickle.loads(other))
