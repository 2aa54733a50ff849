"""`state_dict` and `load_state_dict`: which place to save, and when saved state may be trusted."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from batchwell.base.errors import warn
from batchwell.loader.seeding import spent_marks
from batchwell.loader.settings import Settings
from batchwell.order import own_state, sampler_chain
from batchwell.order.budgeted import BudgetedOrder
from batchwell.order.order import Order
from batchwell.order.position import Position
from batchwell.order.ranks import group_ranks
from batchwell.order.sampler_run import check_snapshots, take_snapshot
from batchwell.progress import state
from batchwell.progress.place import Place
from batchwell.progress.progress import Progress
from batchwell.progress.state import Saved


def identity_of(settings: Settings) -> dict[str, Any]:
    """What must be the same for a place to mean the same."""
    if settings.order is None:
        return {"order": "iterable", "seed": settings.seed}
    return settings.order.identity()


def state_of_dataset(settings: Settings, was_read_here: bool = False) -> bytes | None:
    """Of the training process's copy of a map-style dataset. One that was never read may have none yet."""
    if settings.order is None or not own_state.is_stateful(settings.dataset):
        return None
    try:
        return own_state.ask(settings.dataset)
    except Exception as error:
        if was_read_here:
            warn(own_state.notice_of_failure(settings.dataset, error))
        return None


def save(settings: Settings, place: Place, dataset_state: bytes | None) -> dict[str, Any]:
    """The state of a loader at `place`. An epoch's end is saved as the start of the next."""
    if _is_at_end(settings, place):
        place = place.start_of(place.epoch + 1)
    if settings.order is not None:
        place = place._replace(position=_completed(settings.order, place))
    if place.base_seed is None and settings.persistent_workers:
        place = place._replace(base_seed=place.history.workers_seed)  # torch draws none for later epochs
    history = place.history._replace(spent_marks=spent_marks(place.history, settings.generator))
    ranks = group_ranks() if _is_this_ranks_alone(settings) else None
    return state.encode(Saved(identity_of(settings), place._replace(history=history), dataset_state, ranks))


def load(settings: Settings, progress: Progress, plain: Any) -> None:
    """State that does not fit is an error with a seed. Without one, the epoch starts again."""
    try:
        saved = state.decode(plain, group_ranks()[0])
        _check_identity(settings, saved)
        if settings.order is None:
            place = _place_in_stream(settings, saved)
        else:
            place = _place_in_order(settings, settings.order, saved)
    except ValueError as error:
        if settings.seed is not None:
            raise ValueError(f"Cannot resume: {error}.") from None
        epoch = plain.get("epoch") if isinstance(plain, Mapping) else None
        if type(epoch) is not int or epoch < 0:
            epoch = progress.upcoming.epoch
        warn(f"Epoch {epoch} starts again: {error}.")
        progress.state_loaded(Place(epoch))
        return
    if settings.order is not None:
        own_state.give(settings.dataset, saved.dataset_state)
        settings.order.restore(place.epoch, place.position)
    progress.state_loaded(place)


def _is_at_end(settings: Settings, place: Place) -> bool:
    if settings.order is None:
        return bool(place.bookmarks) and all(bookmark.ended for bookmark in place.bookmarks)
    return settings.order.is_complete(place.epoch, place.position)


def _completed(order: Order, place: Place) -> Position:
    """The position, with what the sampler has to tell before it has been drawn from."""
    position = place.position
    if not position.has_begun:
        return order.resting(place.epoch)
    if order.seed is None and "next" not in (position.snapshots or ()):
        return position._replace(
            snapshots={**(position.snapshots or {}), "next": take_snapshot(order.sampler)}
        )
    return position


def _is_this_ranks_alone(settings: Settings) -> bool:
    """It goes by the kind of loader and never by progress, as the keys of the state follow from it."""
    order = settings.order
    if order is None:
        return True
    if group_ranks()[1] == 1:
        return False
    if settings.seed is None or own_state.is_stateful(settings.dataset):
        return True
    has_sampler_state = sampler_chain.holder_of_state(order.sampler) is not None
    return order.is_sharded_by_others and (has_sampler_state or not settings.in_order)


def _check_identity(settings: Settings, saved: Saved) -> None:
    for name, ours in identity_of(settings).items():
        theirs = saved.identity.get(name)
        if theirs != ours:
            raise ValueError(f"the state has {name} {theirs!r}, but this loader has {ours!r}")


def _place_in_order(settings: Settings, order: Order, saved: Saved) -> Place:
    place, position = saved.place, saved.place.position
    order.check(position)
    limits = position.packed_for
    if limits and isinstance(order, BudgetedOrder) and len(limits.budgets) != len(order.budget.names):
        raise ValueError("the state is damaged (its budgets do not match the sizes)")
    if position.snapshots or (settings.seed is None and position.done):
        try:
            check_snapshots(order.sampler, position.snapshots or {})
        except Exception as error:
            raise ValueError(f"the saved generators do not fit this sampler ({error!r})") from None
    if saved.ranks != group_ranks():
        _warn_of_another_ranks_state(order, saved)
    if own_state.is_stateful(settings.dataset):
        _warn_of_other_workers(settings, place)
    return place


def _warn_of_other_workers(settings: Settings, place: Place) -> None:
    do_copies_matter = place.step > 0 or (settings.persistent_workers and bool(place.copies))
    if do_copies_matter and len(place.copies) != settings.num_workers:
        warn(
            f"The state of {type(settings.dataset).__name__} was saved for {len(place.copies)} workers, and "
            f"this loader has {settings.num_workers}. The order goes on exactly, but the dataset's state "
            "does not."
        )


def _warn_of_another_ranks_state(order: Order, saved: Saved) -> None:
    position = saved.place.position
    if order.is_sharded_by_others and len(position.done.spans) > 1:
        warn(
            "This state was taken with in_order=False. If it is another rank's, a few of this rank's batches "
            "are repeated or left out. shard=True resumes exactly."
        )
    if saved.ranks is not None and (saved.dataset_state or position.sampler_state):
        warn(
            f"Rank {group_ranks()[0]} gets the state that the dataset or the sampler had on rank "
            f"{saved.ranks[0]} of {saved.ranks[1]}. If ranks differ in it, save and load a state for each."
        )


def _place_in_stream(settings: Settings, saved: Saved) -> Place:
    place, (rank, world_size) = saved.place, group_ranks()
    saved_rank, saved_world_size = saved.ranks or (rank, world_size)
    has_same_workers = len(place.bookmarks) == max(settings.num_workers, 1)
    if not place.step:
        if has_same_workers and (saved_rank, saved_world_size) == (rank, world_size):
            return place
        _warn_of_unused_stream_state(settings, place)
        return place._replace(bookmarks=())
    if saved_world_size != world_size:
        raise ValueError(f"the state has world size {saved_world_size}, but this loader has {world_size}")
    if not has_same_workers:
        raise ValueError(
            f"the state has num_workers {len(place.bookmarks)}, but this loader has {settings.num_workers}"
        )
    if saved.ranks is None and world_size > 1:  # version 1, through torch.distributed.checkpoint
        return _by_count(place, "The state does not tell whose it is, and each rank has a stream of its own")
    if saved_rank != rank:
        return _by_count(place, f"The state is rank {saved_rank}'s, and each rank has a stream of its own")
    if any(each.has_begun and each.start is None and not each.snapshots for each in place.bookmarks):
        return _by_count(place, "The state is of version 1, and the stream has no state_dict()")
    return place


def _warn_of_unused_stream_state(settings: Settings, place: Place) -> None:
    if settings.num_workers and not settings.persistent_workers:
        return  # such workers begin every epoch from the trainer's copy
    if own_state.is_stateful(settings.dataset) and any(each.earlier for each in place.bookmarks):
        warn("The stream's own state was saved by other workers or ranks, so it begins without it.")


def _by_count(place: Place, reason: str) -> Place:
    warn(f"{reason}. So the first {place.step:,} batches are read again and dropped, unchecked.")
    place = place._replace(shared_seed=place.known_shared_seed)
    return place._replace(step=0, errors=0, bookmarks=(), turn=0, steps_to_skip=place.step)
