"""`state_dict` and `load_state_dict`: which place to save, and when saved state may be trusted."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from batchwell.base.errors import warn
from batchwell.loader import sampler_draws, state
from batchwell.loader.ordering import Order
from batchwell.loader.progress import Draws, Ledger, Place
from batchwell.loader.ranks import group_ranks
from batchwell.workers.stream_reading import is_stateful


def save(loader: Any, ledger: Ledger, order: Order | None, seed: int | None) -> dict[str, Any]:
    place = ledger.current.copy()
    if _is_complete(order, place):
        place = Place(place.epoch + 1)
    if order is not None and not place.done and not place.draws.snapshots:
        place.sampler_epoch = sampler_draws.epoch_of(order.source)
    if seed is None and place.draws.base_seed is None and loader.persistent_workers:
        place.draws = Draws(ledger.kept_base_seed)  # torch draws none for later epochs either
    if order is not None and seed is None:
        has_begun = ledger.current is not ledger.upcoming and place.epoch == ledger.current.epoch
        if has_begun and "next" not in place.draws.snapshots:  # without workers, the sampler has not run yet
            place.draws.snapshots["next"] = sampler_draws.take_snapshot(order.source)
    return state.encode(place, _identity(loader, order, seed, place))


def load(loader: Any, ledger: Ledger, order: Order | None, seed: int | None, saved: Any) -> None:
    try:
        place = _checked(loader, order, seed, saved)
    except ValueError as error:
        if seed is not None:
            raise ValueError(f"Cannot resume: {error}.") from None
        epoch = saved.get("epoch") if isinstance(saved, Mapping) else None
        place = Place(epoch if type(epoch) is int and epoch >= 0 else ledger.upcoming.epoch)
        warn(f"Epoch {place.epoch} starts again: {error}.")
    if order is not None and order.is_sharded_by_others and len(place.done.spans) > 1:
        warn(
            "This state was taken with in_order=False. If it is another rank's, a few of this rank's batches "
            "are repeated or left out. shard=True resumes exactly."
        )
    if order is not None and (place.sampler_epoch is not None or place.done):
        sampler_draws.put_epoch(
            order.source, place.epoch if place.sampler_epoch is None else place.sampler_epoch
        )
    ledger.begin_at(place)


def _is_complete(order: Order | None, place: Place) -> bool:
    if order is None:
        return bool(place.bookmarks) and all(bookmark.ended for bookmark in place.bookmarks)
    return order.is_complete(place)


def _identity(loader: Any, order: Order | None, seed: int | None, place: Place | None) -> dict[str, Any]:
    if order is not None:
        return order.identity()
    identity: dict[str, Any] = {"order": "iterable", "seed": seed}
    if place is not None and place.step:  # each worker of each rank has a stream of its own
        identity.update(
            {"num_workers": loader.num_workers, "world size": group_ranks()[1], "rank": group_ranks()[0]}
        )
    return identity


def _checked(loader: Any, order: Order | None, seed: int | None, saved: Any) -> Place:
    place = state.decode(saved, _identity(loader, order, seed, None))
    if order is None:
        return _checked_stream(loader, seed, saved, place)
    if place.packed_for and order.budget and len(place.packed_for.budgets) != len(order.budget.names):
        raise ValueError("the state is damaged (its budgets do not match the sizes)")
    if place.draws.snapshots or (seed is None and place.done):
        try:
            sampler_draws.check_snapshots(
                order.source, {"next": place.draws.snapshots["next"], **place.draws.snapshots}
            )
        except Exception as error:
            raise ValueError(f"the saved generators do not fit this sampler ({error!r})") from None
    return place


def _checked_stream(loader: Any, seed: int | None, saved: Any, place: Place) -> Place:
    if not place.step:
        place.bookmarks = []
        return place
    if not is_stateful(loader.dataset):
        raise ValueError(f"{type(loader.dataset).__name__} has no state_dict() and load_state_dict()")
    state.decode(saved, _identity(loader, None, seed, place))
    if len(place.bookmarks) != max(loader.num_workers, 1):
        raise ValueError("the state is damaged (it has not one stream for each worker)")
    return place
