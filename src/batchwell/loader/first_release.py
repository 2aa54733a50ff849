"""A loader that the first release pickled, as one of today's."""

from __future__ import annotations

import pickle
from typing import Any

from batchwell.loader.options import Options
from batchwell.order.order import Dealing
from batchwell.order.sampled import SampledOrder
from batchwell.progress import state

_DROPPED = ("_ledger", "_seed", "_name", "_first_length")


class Remains:
    """The attributes of an object whose class is gone."""

    set_epoch = None  # a sampler held this method of the ledger

    def __setstate__(self, attributes: Any) -> None:
        if isinstance(attributes, tuple):  # the class had slots
            attributes = attributes[1]
        vars(self).update(attributes)


def take_apart(attributes: dict[str, Any]) -> tuple[Options, dict[str, Any]]:
    """Removes what has no use any more. Returns the options, and the upcoming place as version 1 state."""
    options, place = Options(**attributes["_options"]), attributes["_ledger"].upcoming
    for name in _DROPPED:
        del attributes[name]
    old = attributes.pop("_own_order")
    if old is not None:  # the loader takes its order over from its sampler
        dealing = Dealing(old.batch_size, old.drop_last, old.shard_option, old.tail)
        gives_batches = old.batch_sampler is not None
        sampler = old.batch_sampler if gives_batches else old.sampler
        attributes["sampler"].order = SampledOrder(
            old.dataset, dealing, old.seed, old.shuffle, sampler, gives_batches
        )
    return options, _as_version_1(place)


def _as_version_1(place: Any) -> dict[str, Any]:
    """All but the identity."""
    limits = place.packed_for
    names = ("epoch", "step", "sampler_batches", "checksum", "sampler_epoch", "turn")
    return {
        "format": state.FORMAT,
        "version": 1,
        **{name: getattr(place, name) for name in names},
        "done": place.done.spans,
        "base_seed": place.draws.base_seed,
        "snapshots": place.draws.snapshots,
        "packed_for": None if limits is None else [limits.budgets, limits.most_samples],
        "least_batches": 0 if limits is None else limits.least_batches,
        "streams": [_stream(*bookmark[:4]) for bookmark in place.bookmarks],
    }


def _stream(samples: int, ended: bool, own_state: bytes | None, generators: Any) -> dict[str, Any]:
    stream: dict[str, Any] = {"samples": samples, "ended": ended}
    if own_state is not None:
        stream["dataset"] = pickle.loads(own_state)  # part of the pickle that is being loaded
    if generators is not None:
        stream["generators"] = generators.to_plain()
    return stream
