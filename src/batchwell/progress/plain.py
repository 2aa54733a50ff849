"""The parts of a place as lists, dicts, strings and numbers, and back. Part of the stored state.

Users' own states are stored as the values that they gave, so that loading a checkpoint unpickles no more
than `torch.load` was allowed to.
"""

from __future__ import annotations

import operator
import pickle
from collections.abc import Mapping
from typing import Any

from batchwell.libraries.generators import GeneratorStates
from batchwell.memory.containers import pickle_compactly
from batchwell.order.bookmark import Bookmark, Seeds, Snapshot, Start
from batchwell.order.own_state import CopyState, OwnState

_LARGEST = 1 << 63
_MOST_PASSES = 1 << 31  # no run makes so many, and a resume may have to begin each of them again


def whole_number(value: Any) -> int:
    """`value`, or a ValueError if it is no int from 0 up."""
    if type(value) is not int or not 0 <= value < _LARGEST:
        raise ValueError(f"{value!r} is not a whole number")
    return value


def optional_number(value: Any) -> int | None:
    """The same, or None."""
    return None if value is None else whole_number(value)


def from_pickle(state: bytes | None) -> dict[str, Any] | None:
    """In a dict, because a user's state may itself be None."""
    return None if state is None else {"dataset": pickle.loads(state)}  # our own pickle


def to_pickle(plain: Mapping[str, Any] | None) -> bytes | None:
    """The inverse of `from_pickle`."""
    return None if plain is None else pickle_compactly(plain["dataset"])


def from_own_state(own: OwnState | None) -> dict[str, Any] | None:
    """As plain values."""
    if own is None:
        return None
    return {
        "holder": from_pickle(own.holder),
        "iterator": from_pickle(own.iterator),
        "generators": list(own.generators),
    }


def to_own_state(plain: Mapping[str, Any] | None) -> OwnState | None:
    """The inverse of `from_own_state`."""
    if plain is None:
        return None
    return OwnState(to_pickle(plain["holder"]), to_pickle(plain["iterator"]), tuple(plain["generators"]))


def from_copy_state(copy: CopyState) -> dict[str, Any]:
    """As plain values."""
    return {"state": from_pickle(copy.state), "since": [list(map(list, each)) for each in copy.batches_since]}


def to_copy_state(plain: Mapping[str, Any]) -> CopyState:
    """The inverse of `from_copy_state`."""
    since = tuple((tuple(key), list(positions), list(indices)) for key, positions, indices in plain["since"])
    return CopyState(to_pickle(plain["state"]), since)


def from_bookmark(bookmark: Bookmark) -> dict[str, Any]:
    """As plain values."""
    return {
        "samples": bookmark.samples,
        "ended": bookmark.ended,
        "fingerprint": bookmark.fingerprint,
        "start": None if bookmark.start is None else _from_start(bookmark.start),
        "snapshots": [_from_snapshot(each) for each in bookmark.snapshots],
        "batch_sizes": [list(each) for each in bookmark.batch_sizes],
        "earlier": None if bookmark.earlier is None else from_bookmark(bookmark.earlier),
    }


def to_bookmark(plain: Mapping[str, Any]) -> Bookmark:
    """The inverse of `from_bookmark`. Raises if it is damaged."""
    sizes = tuple((whole_number(first), whole_number(size)) for first, size in plain["batch_sizes"])
    if not all(size for _, size in sizes):
        raise ValueError("a batch size is 0")
    return Bookmark(
        whole_number(plain["samples"]),
        bool(plain["ended"]),
        optional_number(plain["fingerprint"]),
        None if plain["start"] is None else _to_start(plain["start"]),
        tuple(map(_to_snapshot, plain["snapshots"])),
        sizes,
        None if plain["earlier"] is None else to_bookmark(plain["earlier"]),
    )


def bookmark_of_version_1(stream: Mapping[str, Any]) -> dict[str, Any]:
    """What `from_bookmark` would have made of it."""
    snapshots = []
    if "dataset" in stream:
        own: dict[str, Any] = {"holder": {"dataset": stream["dataset"]}, "iterator": None, "generators": []}
        generators = stream.get("generators")
        snapshots = [
            {
                "samples": stream["samples"],
                "fingerprint": None,
                "own": own,
                "generators": generators,
                "counters": {},
            }
        ]
    known = {"samples": stream["samples"], "ended": stream["ended"], "snapshots": snapshots}
    return {**from_bookmark(Bookmark(fingerprint=None)), **known}


def _from_start(start: Start) -> dict[str, Any]:
    return {
        "key": list(start.seeds.key),
        "base_seed": start.seeds.base_seed,
        "shared_seed": start.seeds.shared_seed,
        "earlier_passes": start.earlier_passes,
        "snapshot": _from_snapshot(start.snapshot),
        "first_size": start.first_size,
        "first_samples": start.first_samples,
        "first_fingerprint": start.first_fingerprint,
    }


def _to_start(plain: Mapping[str, Any]) -> Start:
    key = tuple(map(int, plain["key"]))
    earlier_passes = whole_number(plain["earlier_passes"])
    if earlier_passes >= _MOST_PASSES:
        raise ValueError(f"it counts {earlier_passes:,} passes")
    return Start(
        Seeds(key, whole_number(plain["base_seed"]), optional_number(plain["shared_seed"])),
        earlier_passes,
        _to_snapshot(plain["snapshot"]),
        max(whole_number(plain["first_size"]), 1),
        whole_number(plain["first_samples"]),
        optional_number(plain["first_fingerprint"]),
    )


def _from_snapshot(snapshot: Snapshot) -> dict[str, Any]:
    return {**snapshot._asdict(), "own": from_own_state(snapshot.own), "counters": dict(snapshot.counters)}


def _to_snapshot(plain: Mapping[str, Any]) -> Snapshot:
    if plain["generators"] is not None:
        GeneratorStates.from_plain(plain["generators"])  # damage shows now, and not in a worker
    own = to_own_state(plain["own"]) or OwnState()
    counters = tuple((str(name), operator.index(count)) for name, count in plain["counters"].items())
    return Snapshot(
        whole_number(plain["samples"]),
        optional_number(plain["fingerprint"]),
        own,
        plain["generators"],
        counters,
    )
