"""A loader's place as a small dict of strings and numbers, and back. A stored format."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any

from batchwell.base.generators import GeneratorStates
from batchwell.loader.progress import Draws, Place
from batchwell.memory.containers import pickle_compactly
from batchwell.order.budget import Limits
from batchwell.order.coverage import Coverage
from batchwell.workers.task import Bookmark

FORMAT, VERSION = "batchwell-loader", 1
_LARGEST = 1 << 63


def encode(place: Place, identity: dict[str, Any]) -> dict[str, Any]:
    limits = place.packed_for
    return {
        "format": FORMAT,
        "version": VERSION,
        "identity": identity,
        "epoch": place.epoch,
        "step": place.step,
        "done": [list(span) for span in place.done.spans],
        "sampler_batches": place.sampler_batches,
        "checksum": place.checksum,
        "sampler_epoch": place.sampler_epoch,
        "base_seed": place.draws.base_seed,
        "snapshots": dict(place.draws.snapshots),
        "packed_for": None if limits is None else [list(limits.budgets), limits.most_samples],
        **({"least_batches": limits.least_batches} if limits and limits.least_batches else {}),
        "streams": [_encode_bookmark(bookmark) for bookmark in place.bookmarks],
        "turn": place.turn,
    }


def decode(state: Any, identity: dict[str, Any]) -> Place:
    """Raises ValueError with the reason if `state` does not belong to a loader with this identity."""
    check_format(state, FORMAT, VERSION)
    try:
        theirs = dict(state["identity"])
        place = _decode_place(state)
    except (
        KeyError,
        TypeError,
        ValueError,
        IndexError,
        OverflowError,
        RuntimeError,
        AttributeError,
    ) as error:
        raise ValueError(f"the state is damaged ({type(error).__name__}: {error})") from None
    for name, ours in identity.items():
        if theirs.get(name) != ours:
            raise ValueError(f"the state has {name} {theirs.get(name)!r}, but this loader has {ours!r}")
    return place


def check_format(state: Any, name: str, newest: int) -> None:
    if not isinstance(state, Mapping) or state.get("format") != name:
        raise ValueError(f"this is not the state of a {name.replace('-', ' ')}")
    version = state.get("version")
    if type(version) is not int or not 1 <= version <= newest:
        raise ValueError(f"the state has format version {version!r}; a newer batchwell is needed to read it")


def whole_number(value: Any, optional: bool = False) -> Any:
    if not (optional and value is None) and not (type(value) is int and 0 <= value < _LARGEST):
        raise ValueError(f"{value!r} is not a whole number")
    return value


def _decode_place(state: Mapping[str, Any]) -> Place:
    packed_for = None
    if state["packed_for"] is not None:
        budgets, most_samples = state["packed_for"]
        least_batches = whole_number(state.get("least_batches", 0))
        packed_for = Limits(
            tuple(map(float, budgets)), whole_number(most_samples, optional=True), least_batches
        )
        if not all(0 < budget < float("inf") for budget in packed_for.budgets):
            raise ValueError(f"{budgets!r} are not budgets")
    snapshots = dict(state["snapshots"])
    if not set(snapshots) <= {"iter", "next"}:
        raise ValueError(f"unknown snapshots {list(snapshots)}")
    return Place(
        epoch=whole_number(state["epoch"]),
        step=whole_number(state["step"]),
        done=Coverage().plus((whole_number(start), whole_number(stop)) for start, stop in state["done"]),
        sampler_batches=whole_number(state["sampler_batches"]),
        checksum=whole_number(state["checksum"], optional=True),
        sampler_epoch=whole_number(state["sampler_epoch"], optional=True),
        draws=Draws(whole_number(state["base_seed"], optional=True), snapshots),
        packed_for=packed_for,
        bookmarks=[_decode_bookmark(stream) for stream in state["streams"]],
        turn=whole_number(state["turn"]),
        is_loaded=True,
    )


def _encode_bookmark(bookmark: Bookmark) -> dict[str, Any]:
    stream: dict[str, Any] = {"samples": bookmark.samples, "ended": bookmark.ended}
    if bookmark.dataset_state is not None:
        stream["dataset"] = pickle.loads(bookmark.dataset_state)  # our own pickle, of the dataset's state
    if bookmark.generators is not None:
        stream["generators"] = bookmark.generators.to_plain()
    return stream


def _decode_bookmark(stream: Mapping[str, Any]) -> Bookmark:
    return Bookmark(
        whole_number(stream["samples"]),
        bool(stream["ended"]),
        pickle_compactly(stream["dataset"]) if "dataset" in stream else None,
        GeneratorStates.from_plain(stream["generators"]) if "generators" in stream else None,
    )
