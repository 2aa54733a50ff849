"""A loader's place as a dict of plain values, and back. A stored format.

torch.distributed.checkpoint loads into the keys of a fresh loader's state, and keeps one copy of a key that
several ranks have. So the keys are those of version 1 and never depend on progress. All that version 2 adds
is packed into a tuple under "streams", which it does not look into. A rank whose place is its own adds the
whole of it once more, under a key of its own.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from batchwell.order.budget import Limits
from batchwell.order.coverage import Coverage
from batchwell.order.leg import Leg
from batchwell.order.position import Position
from batchwell.progress import plain
from batchwell.progress.place import History, Place
from batchwell.progress.plain import whole_number

FORMAT, VERSION = "batchwell-loader", 2
RANK_KEY = "batchwell_rank_"
_DAMAGE = (KeyError, TypeError, ValueError, IndexError, OverflowError, RuntimeError, AttributeError)


class Saved(NamedTuple):
    """What a loader's state holds."""

    identity: dict[str, Any]
    place: Place
    dataset_state: bytes | None = None
    """That of the training process's copy of a map-style dataset."""
    ranks: tuple[int, int] | None = None
    """(rank, world size) of the process that saved it, if the place is that rank's alone."""


def encode(saved: Saved) -> dict[str, Any]:
    """As the newest version."""
    place, position = saved.place, saved.place.position
    limits = position.packed_for
    additions = {
        "errors": place.errors,
        "steps_to_skip": place.steps_to_skip,
        "snapshots": dict(position.snapshots or {}),
        "least_batches": 0 if limits is None else limits.least_batches,
        "sampler_start": plain.from_own_state(position.sampler_start),
        "sampler_state": plain.from_own_state(position.sampler_state),
        "dataset": plain.from_pickle(saved.dataset_state),
        "copies": [plain.from_copy_state(each) for each in place.copies],
        "bookmarks": [plain.from_bookmark(each) for each in place.bookmarks],
        "workers_epoch": place.history.workers_epoch,
        "spent_marks": list(place.history.spent_marks),
        "ranks": None if saved.ranks is None else list(saved.ranks),
        "legs": [list(leg) for leg in position.legs],
    }
    state = {
        "format": FORMAT,
        "version": VERSION,
        "identity": saved.identity,
        "epoch": place.epoch,
        "step": place.step,
        "done": [list(span) for span in position.done.spans],
        "sampler_batches": position.sampler_batches,
        "checksum": position.checksum,
        "sampler_epoch": position.sampler_epoch,
        "base_seed": place.base_seed,
        "snapshots": {},
        "packed_for": None if limits is None else [list(limits.budgets), limits.most_samples],
        "streams": (additions,),
        "turn": place.turn,
    }
    if saved.ranks is not None and saved.ranks[1] > 1:
        return {**state, f"{RANK_KEY}{saved.ranks[0]}": (state,)}
    return state


def decode(state: Any, rank: int) -> Saved:
    """This rank's own part if there is one. Raises ValueError with the reason if it cannot be read."""
    check_format(state, FORMAT, VERSION)
    try:
        if state["version"] == 1:
            return _decode(_migrated(state))
        own_part = state.get(f"{RANK_KEY}{rank}")
        return _decode(state if own_part is None else own_part[0])
    except _DAMAGE as error:
        raise ValueError(f"the state is damaged ({type(error).__name__}: {error})") from None


def check_format(state: Any, name: str, newest: int) -> None:
    """Raises ValueError unless it is a state of this format that this release can read."""
    if not isinstance(state, Mapping) or state.get("format") != name:
        raise ValueError(f"this is not the state of a {name.replace('-', ' ')}")
    version = state.get("version")
    if type(version) is not int or not 1 <= version <= newest:
        raise ValueError(f"the state has format version {version!r}; a newer batchwell is needed to read it")


def has_rank_parts(state: Mapping[str, Any]) -> bool:
    """Whether the ranks' states differ. It takes a loader's state or a mix's."""
    if "loaders" in state:
        return any(map(has_rank_parts, state["loaders"].values()))
    return any(key.startswith(RANK_KEY) for key in state)


def joined(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """One state that serves every rank, from the states of all ranks of a loader or a mix."""
    first, *others = states
    if "loaders" in first:
        loaders = {
            name: joined(each["loaders"][name] for each in (first, *others)) for name in first["loaders"]
        }
        return {**first, "loaders": loaders}
    parts = {key: value for state in others for key, value in state.items() if key.startswith(RANK_KEY)}
    return {**first, **parts}


def _migrated(state: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 as version 2. Its streams have no fingerprints, so their own state is trusted."""
    identity = dict(state["identity"])
    ranks = None
    if "rank" in identity:
        ranks = [identity["rank"], identity["world size"]]
    streams = state["streams"] if state["step"] else []
    additions = {
        "errors": 0,
        "steps_to_skip": 0,
        "snapshots": state["snapshots"],
        "least_batches": state.get("least_batches", 0),
        "sampler_start": None,
        "sampler_state": None,
        "dataset": None,
        "copies": [],
        "bookmarks": [plain.bookmark_of_version_1(each) for each in streams],
        "workers_epoch": None,
        "spent_marks": [],
        "ranks": ranks,
    }
    return {**state, "streams": (additions,)}


def _decode(state: Mapping[str, Any]) -> Saved:
    (additions,) = state["streams"]
    base_seed = plain.optional_number(state["base_seed"])
    history = History(
        workers_epoch=plain.optional_number(additions["workers_epoch"]),
        workers_seed=base_seed,
        spent_marks=tuple(map(whole_number, additions["spent_marks"])),
    )
    place = Place(
        epoch=whole_number(state["epoch"]),
        step=whole_number(state["step"]),
        errors=whole_number(additions["errors"]),
        base_seed=base_seed,
        position=_decode_position(state, additions),
        bookmarks=tuple(map(plain.to_bookmark, additions["bookmarks"])),
        copies=tuple(map(plain.to_copy_state, additions["copies"])),
        turn=whole_number(state["turn"]),
        history=history,
        is_loaded=True,
        steps_to_skip=whole_number(additions["steps_to_skip"]),
    )
    ranks = None
    if additions["ranks"] is not None:
        rank, world_size = map(whole_number, additions["ranks"])
        ranks = rank, world_size
    return Saved(dict(state["identity"]), place, plain.to_pickle(additions["dataset"]), ranks)


def _decode_position(state: Mapping[str, Any], additions: Mapping[str, Any]) -> Position:
    snapshots = dict(additions["snapshots"])
    if not set(snapshots) <= {"iter", "next"}:
        raise ValueError(f"unknown snapshots {list(snapshots)}")
    done = Coverage().plus((whole_number(start), whole_number(stop)) for start, stop in state["done"])
    return Position(
        done=done,
        sampler_batches=whole_number(state["sampler_batches"]),
        checksum=plain.optional_number(state["checksum"]),
        sampler_epoch=plain.optional_number(state["sampler_epoch"]),
        snapshots=snapshots,
        packed_for=_decode_limits(state["packed_for"], additions["least_batches"]),
        sampler_start=plain.to_own_state(additions["sampler_start"]),
        sampler_state=plain.to_own_state(additions["sampler_state"]),
        has_begun=bool(done or snapshots),
        legs=tuple(Leg(*map(whole_number, leg)) for leg in additions.get("legs", ())),
    )


def _decode_limits(packed_for: Any, least_batches: Any) -> Limits | None:
    if packed_for is None:
        return None
    budgets, most_samples = packed_for
    limits = Limits(
        tuple(map(float, budgets)), plain.optional_number(most_samples), whole_number(least_batches)
    )
    if not all(0 < budget < float("inf") for budget in limits.budgets):
        raise ValueError(f"{budgets!r} are not budgets")
    return limits
